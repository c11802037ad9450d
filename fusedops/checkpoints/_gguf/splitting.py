"""How each kind of byte-level tokenizer cuts text into words, by `tokenizer.ggml.pre`.

A file only names the kind. Each pattern cuts the pieces that those before it have left.
"""

from __future__ import annotations

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges
    adds_bos: bool = False  # unless the file says


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"


def _by_letters(digits: str, marks: str = "") -> tuple[str]:
    signs = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return (rf"{_SUFFIX}|{_LEAD}[\p{{L}}{marks}]+|{digits}|{signs}|{_SPACES}",)


def _by_case(digits: str, suffix: str = "", but: str = "", tail: str = "/") -> str:
    upper, lower = f"[{_UPPER}{but}]", f"[{_LOWER}{but}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}|{_SIGNS}[\r\n{tail}]*|{_SPACES}"


_DEEPSEEK = (
    r"[\r\n]",
    r"\s?[\p{LC}&&[^\u0560-\u0588\u10d0-\u10ff]]+",  # small Armenian and Georgian letters are not
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_KIMI = r"\p{Han}+|" + _by_case(_THREE_DIGITS, _SUFFIX + "?", r"&&[^\p{Han}\p{M}]", "")

SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion granite-docling": Splitting((_GPT2,)),
        "starcoder refact smollm command-r exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
        "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
        "viking": Splitting((_BLOOM, _DIGIT)),
        "minicpm5": Splitting((_THREE_DIGITS, *_by_letters(r"\p{N}+")), True),
        "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": Splitting(
            _by_letters(_THREE_DIGITS), True, True
        ),
        "dbrx smaug-bpe chatglm-bpe": Splitting(_by_letters(_THREE_DIGITS)),
        "glm4": Splitting(_by_letters(_THREE_DIGITS), True),
        "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2": Splitting(_by_letters(_DIGIT)),
        "qwen35": Splitting(_by_letters(_DIGIT, r"\p{M}")),
        "tekken pixtral": Splitting((_by_case(_DIGIT),), True, True),
        "gpt-4o llama4 minimax-m2 kanana2": Splitting((_by_case(_THREE_DIGITS, _SUFFIX + "?"),)),
        "kimi-k2": Splitting((_KIMI,)),
        "deepseek-llm": Splitting(_DEEPSEEK),
        "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
        "deepseek-v3 joyai-llm": Splitting(_DEEPSEEK3),
    }.items()
    for name in names.split()
}
