"""A file's tokenizer, built with the `tokenizers` package."""

from __future__ import annotations

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from .._contents import Contents
from .metadata import Metadata
from .splitting import SPLITTINGS
from .vocabulary import CONTROL, NORMAL, UNKNOWN, USER_DEFINED, Vocabulary

_SPACE = "\u2581"  # as SentencePiece writes one


def _numbers(file: Vocabulary) -> dict[str, int]:
    """A token that is empty or repeated gets a stand-in, so that every id has a text."""
    numbers: dict[str, int] = {}
    for number, token in enumerate(file.tokens):
        numbers[f"[EMPTY_{number}]" if not token or token in numbers else token] = number
    return numbers


def _stated_merges(file: Vocabulary, numbers: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.split(" ") for merge in file.items("merges", (str,)))
    return [
        (pair[0], pair[1])
        for pair in pairs
        if len(pair) == 2 and all(map(numbers.__contains__, (*pair, pair[0] + pair[1])))
    ]


def _scored_merges(file: Vocabulary, numbers: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token of the highest score."""
    scores = file.for_each_token("scores", 0)
    best_first = sorted(numbers, key=lambda token: -scores[numbers[token]])
    return [
        (token[:cut], token[cut:])
        for token in best_first
        if file.types[numbers[token]] == NORMAL
        for cut in range(len(token[:256]) - 1, 0, -1)
        if token[:cut] in numbers and token[cut:] in numbers
    ]


def _byte_level(file: Vocabulary) -> tuple[Tokenizer, dict[str, bool]]:
    if (splitting := SPLITTINGS.get(file.text("pre", "") or "default")) is None:
        raise file.refusal("pre", "fusedops does not know how that tokenizer cuts text")
    numbers = _numbers(file)
    merges = _stated_merges(file, numbers)
    tokenizer = Tokenizer(models.BPE(numbers, merges, ignore_merges=splitting.takes_whole_words))
    if file.flag("normalizer.nfc", False):
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, {"bos": splitting.adds_bos, "eos": False}


def _sentencepiece(file: Vocabulary) -> tuple[Tokenizer, dict[str, bool]]:
    numbers, has_scores = _numbers(file), file.text("model") == "llama"
    merges = (_scored_merges if has_scores else _stated_merges)(file, numbers)
    unknown = file.id_of("unknown", len(numbers))
    stand_in = None if unknown is None else [*numbers][unknown]
    tokenizer = Tokenizer(
        models.BPE(numbers, merges, unk_token=stand_in, fuse_unk=True, byte_fallback=True)
    )
    forth: list[Any] = [normalizers.Replace(" ", _SPACE)]
    back: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.flag("add_space_prefix", has_scores):  # also after each special token
        forth.append(normalizers.Prepend(_SPACE))
        back.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(forth), decoders.Sequence(back)
    return tokenizer, {"bos": True, "eos": False}


def _unigram(file: Vocabulary) -> tuple[Tokenizer, dict[str, bool]]:
    pieces = [*zip(_numbers(file), map(float, file.for_each_token("scores", 0)), strict=True)]
    tokenizer = Tokenizer(models.Unigram(pieces, file.id_of("unknown", len(pieces))))
    steps: list[Any] = []
    if table := file.items("precompiled_charsmap", (int,), []):
        steps.append(normalizers.Precompiled(bytes(byte & 255 for byte in table)))
    if file.flag("remove_extra_whitespaces", False):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    tokenizer.normalizer = normalizers.Sequence(steps)
    prefix = "always" if file.flag("add_space_prefix", False) else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prefix)
    tokenizer.decoder = decoders.Metaspace(_SPACE, prefix)
    return tokenizer, {"bos": False, "eos": True}


_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece, "t5": _unigram}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}


def _added_tokens(file: Vocabulary) -> list[AddedToken]:
    """Those that are cut out of a text first. Phi-3's take the spaces after them along."""
    is_phi3 = file.contents.metadata.get("general.architecture") == "phi3"
    strips = is_phi3 and file.text("model") == "llama"
    return [
        AddedToken(
            token,
            special=kind != USER_DEFINED,
            normalized=False,
            rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(file.tokens, file.types, strict=True)
        if token and kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]


def _chat_templates(contents: Contents) -> str | dict[str, str] | None:
    file = Metadata(contents, "tokenizer.")
    default = file.text("chat_template", None)
    named = {}
    for name in file.items("chat_templates", (str,), []):
        if not name.replace("_", "").isalnum():  # saving makes a file of that name
            raise file.refusal("chat_templates", "a name has only letters, digits and _")
        named[name] = file.text(f"chat_template.{name}")
    return named | ({"default": default} if default else {}) if named else default


def tokenizer_arguments(contents: Contents) -> dict[str, Any]:
    """For transformers' `PreTrainedTokenizerFast`."""
    file = Vocabulary(contents)
    if (build := _BUILDERS.get(file.text("model"))) is None:
        raise file.refusal("model", f"fusedops reads only {', '.join(_BUILDERS)}")
    if not file.tokens:
        raise file.refusal("tokens", "must list the tokens")
    tokenizer, adds = build(file)
    tokenizer.add_tokens(_added_tokens(file))
    numbers = {name: file.id_of(role, len(file.tokens)) for name, role in _ROLES.items()}
    named = {name: tokenizer.id_to_token(at) for name, at in numbers.items() if at is not None}
    adds = {name: file.flag(f"add_{name}_token", usual) for name, usual in adds.items()}
    adds["bos"] |= file.text("model") == "gemma4"  # its first files wrongly say no
    return {
        "tokenizer_object": tokenizer,
        "chat_template": _chat_templates(contents),
        "clean_up_tokenization_spaces": False,
        **{f"{name}_token": token for name, token in named.items()},
        **{f"add_{name}_token": flag and name in named for name, flag in adds.items()},
    }
