"""Everyday work with transformers, PEFT and trl, against the dense model with the same values."""

import copy
import warnings

import pytest
import torch
import written
from written import IDS, assert_same_model, logits, model_of

import fusedops
from fusedops.integrations import enable, quantization_config
from fusedops.nn import QuantizedLinear, dequantize_model, quantize_model

pytestmark = pytest.mark.xdist_group("hosts")
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture
def peft():
    import peft

    return peft


def pair(architecture="llama", **changes):
    model = quantize_model(model_of(architecture, **changes), "Q8_0", experts=True, embeddings=True)
    return model, dequantize_model(copy.deepcopy(model))


def count_packed(model):
    return sum(weight.element_size() < 2 for weight in model.parameters())


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    with enable("transformers", packed=True):
        return type(model).from_pretrained(folder, **options)


@pytest.mark.parametrize("architecture", ["gemma3_text", "qwen3_moe"])
def test_hosts_count_it_and_do_not_make_it_dense(tmp_path, architecture):
    model, dense = pair(architecture)
    packed, model = count_packed(model), reloaded(model, tmp_path)
    assert model.num_parameters() == dense.num_parameters()
    assert model.get_memory_footprint() < 0.35 * dense.get_memory_footprint()
    model.requires_grad_(True).half().float().init_weights()
    logits(model)
    assert count_packed(model) == packed >= 13
    assert count_packed(model.dequantize()) == 0


@pytest.mark.parametrize("is_tied", [False, True])
def test_resizing(tmp_path, is_tied):
    models = pair(tie_word_embeddings=is_tied)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    assert count_packed(models[0]) == 14
    assert_same_model(*models)
    assert_same_model(reloaded(models[0], tmp_path), models[1])


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("llama", {"modules_to_save": ["layers.1.mlp"]}),
        ("gemma3_text", {"trainable_token_indices": [5, 9]}),
        ("qwen3_moe", {"target_parameters": STACKS}),
        ("gpt_oss", {"target_parameters": STACKS}),
    ],
)
def test_it_is_tuned_as_the_dense_model_is(tmp_path, peft, device, architecture, options):
    models, (base, _), ids = [], pair(architecture), IDS.to(device)
    for model in pair(architecture):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
        model = peft.get_peft_model(model, config).to(device).train()
        model.gradient_checkpointing_enable()
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), 0.05).step()
        models.append(model.eval())
    gradients = [
        {name: value.grad for name, value in model.named_parameters() if value.requires_grad}
        for model in models
    ]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)
    ours, theirs = (model.cpu() for model in models)
    assert count_packed(ours) == count_packed(base)
    if "target_parameters" in options:
        ran = fusedops.explain(logits, ours)
        assert not any(name.startswith("dequantize") for _, name in ran.kernels[1:])
        ran = fusedops.explain(ours.generate, IDS, max_new_tokens=4)
        assert ran.replayed == 3 and ran.result.equal(theirs.generate(IDS, max_new_tokens=4))
    theirs.save_pretrained(tmp_path)
    assert_same_model(peft.PeftModel.from_pretrained(base, tmp_path), theirs)
    assert_same_model(ours.merge_and_unload(), theirs, 2e-4)


def test_embeddings_that_an_adapter_saved_are_loaded(tmp_path, peft):
    model, dense = pair()
    tuned = peft.get_peft_model(dense, peft.LoraConfig(target_modules=["q_proj"])).eval()
    tuned.get_output_embeddings().weight.data.neg_()
    tuned.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_same_model(peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path), tuned)
    model.load_adapter(tmp_path)
    assert_same_model(model, tuned)


def test_an_adapter_moves_to_another_format(tmp_path, peft):
    config = peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False)
    tuned = peft.get_peft_model(pair()[0], config).eval()
    tuned.save_pretrained(tmp_path)
    other = quantize_model(model_of("llama"), "Q8_0")
    other = quantize_model(other, "Q4_0", embeddings=True)
    assert_same_model(peft.PeftModel.from_pretrained(other, tmp_path), tuned)


def test_a_new_head_of_another_size_is_trained(tmp_path, peft):
    from transformers import AutoModelForSequenceClassification

    dense = AutoModelForSequenceClassification.from_config(model_of("llama", num_labels=5).config)
    packed = quantize_model(copy.deepcopy(dense), "Q8_0")
    for source, options in [
        (packed, {}),
        (dense, {"quantization_config": quantization_config("nf4")}),
    ]:
        model = reloaded(source, tmp_path, num_labels=3, ignore_mismatched_sizes=True, **options)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
        model(IDS, labels=torch.tensor([2])).loss.backward()
        assert model.score.weight.grad.shape[0] == 3 and count_packed(model) == 14


def test_stock_transformers_never_fills_it_at_random(tmp_path):
    class Interrupting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if isinstance(model.model.layers[0].mlp.up_proj, QuantizedLinear):
                raise KeyboardInterrupt
            return op(*args, **kwargs or {})

    model = model_of("llama")
    with pytest.raises(KeyboardInterrupt), Interrupting():
        quantize_model(model, "Q8_0")
    assert_same_model(reloaded(model, tmp_path), model)
    with pytest.raises(ValueError, match="quant_method"):
        written.load(tmp_path, ignore_mismatched_sizes=True)


def test_skip_and_a_second_format():
    model = model_of("llama")
    with pytest.raises(UserWarning, match="dwon_proj"), warnings.catch_warnings():
        warnings.simplefilter("error")
        quantize_model(model, "Q8_0", skip=["dwon_proj"])
    assert count_packed(model) == 0
    quantize_model(model, "Q8_0", skip=["model.layers.0", "down_proj", "lm_head"])
    assert count_packed(model) == 6
    assert count_packed(quantize_model(model, "Q4_0")) == 15
    with pytest.raises(ValueError, match="already quantized"):
        quantize_model(model, "Q4_0")


def test_a_replayed_model_sees_a_write():
    model, dense = pair()
    for _ in range(2):
        ran = fusedops.explain(model.generate, IDS, max_new_tokens=12, min_new_tokens=12)
        assert ran.replayed and ran.result.equal(
            dense.generate(IDS, max_new_tokens=12, min_new_tokens=12)
        )
        for each in (model, dense):
            each.model.layers[0].mlp.up_proj.weight.data.mul_(-3)


def test_trl_trains_and_resumes(tmp_path, peft):
    import datasets
    import transformers
    import trl
    from tokenizers import Tokenizer, models

    def trained(folder, resumed_from=None):
        torch.manual_seed(0)
        model = peft.prepare_model_for_kbit_training(pair()[0])
        assert model.is_gradient_checkpointing
        steps = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01}
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(folder, **steps, use_cpu=True, bf16=False, report_to=[]),
            train_dataset=datasets.Dataset.from_dict({"input_ids": IDS.tolist()}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"]),
        )
        trainer.train(resumed_from)
        assert count_packed(model) == 16
        return trainer.model.eval()

    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="a")
    whole = trained(tmp_path / "a")
    assert (logits(whole) - logits(pair()[0])).abs().max() > 0.1
    assert_same_model(trained(tmp_path / "b", str(tmp_path / "a/checkpoint-2")), whole)
    with pytest.raises(ValueError, match="purely quantized"):
        transformers.Trainer(pair()[0], transformers.TrainingArguments(tmp_path, use_cpu=True))
