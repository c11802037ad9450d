"""A file's special tokens: those that begin and pad a text, and those that end generation."""

from __future__ import annotations

from typing import Any

from .._contents import Contents
from .metadata import Metadata

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # as `token_type` has them
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Many files give only one of a model's ends a role, so llama.cpp also knows them by their text.
_ENDINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "</s>"),
    *("<|end_of_text|>", "<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<EOT>"),
    *("<|tool_response>", "[EOT]", "[EOS]", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
}
# With the first in a vocabulary, the second ends only a part of an answer, or is plain text.
_REPLACING = {"<|return|>": "<|end|>", "<|tool_response>": "</s>"}


class Vocabulary(Metadata):
    def __init__(self, contents: Contents) -> None:
        super().__init__(contents, "tokenizer.ggml.")
        self.tokens: list[str] = self.items("tokens", (str,), [])
        self.types: list[int] = self.for_each_token("token_type", NORMAL)

    def for_each_token(self, key: str, default: float) -> list[Any]:
        values = self.items(key, (int, float), [default] * len(self.tokens))
        if len(values) < len(self.tokens):
            raise self.refusal(key, f"must have a value for each of {len(self.tokens)} tokens")
        return values[: len(self.tokens)]

    def id_of(self, role: str, size: int) -> int | None:
        """As in llama.cpp, one outside the vocabulary counts as none."""
        usual = _USUAL_IDS.get(self.text("model", ""), {}).get(role)
        number = self.size(f"{role}_token_id", usual, least=-(2**63), most=2**64)
        return number if number is not None and 0 <= number < size else None


def token_ids(contents: Contents, size: int) -> dict[str, Any]:
    """For a config whose embedding has `size` rows. The file's own end comes first."""
    file = Vocabulary(contents)
    by_text = {
        token: number
        for number, (token, kind) in enumerate(zip(file.tokens[:size], file.types, strict=False))
        if token in _ENDINGS and (kind != NORMAL or token != "</s>")
    }
    by_role = [file.id_of(role, size) for role in _ENDING_ROLES]
    replaced = {by_text.get(old) for new, old in _REPLACING.items() if new in by_text}
    others = [number for number in (*by_role, *by_text.values()) if number not in replaced]
    ends = [number for number in dict.fromkeys([by_role[0], *others]) if number is not None]
    return {
        "bos_token_id": file.id_of("bos", size),
        "pad_token_id": file.id_of("padding", size),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }


def suppressed_ids(contents: Contents, size: int) -> list[int]:
    numbers = Vocabulary(contents).items("suppress_tokens", (int,), [])
    return [number for number in numbers if 0 <= number < size]
