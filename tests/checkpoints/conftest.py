import pytest
import written

import fusedops


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    written.gptq(root / "gptq", "llama", desc_act=True)
    written.awq(root / "awq", "llama")
    written.fp8(root / "fp8", "llama")
    written.modelopt(root / "modelopt", "llama")
    written.mxfp4(root / "mxfp4")
    written.bitsandbytes(root / "nf4", "llama", load_in_4bit=True, bnb_4bit_use_double_quant=True)
    written.compressed_tensors(
        root / "int4",
        "llama",
        "pack-quantized",
        num_bits=4,
        symmetric=False,
        strategy="group",
        group_size=32,
    )
    model = written.model_of("mixtral", tie_word_embeddings=True)
    fusedops.nn.quantize_model(model, experts=True, embeddings=True).save_pretrained(root / "own")
    (root / "gguf").mkdir()
    written.write_gguf(root / "gguf/model.gguf", "llama")
    return root
