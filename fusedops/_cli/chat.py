"""`fusedops run`: answers a prompt with a model, or chats with it."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from fusedops._runtime.paths import explain

from .inspection import printable
from .sources import load


def _streamer_for(tokenizer: Any) -> Any:
    from transformers import TextStreamer

    class Printer(TextStreamer):
        def __init__(self) -> None:
            super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
            self.times: list[float] = []  # of the prompt, and then of each token

        def put(self, value: Any) -> None:
            self.times.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            shown = "".join(char if char in "\n\t" else printable(char) for char in text)
            super().on_finalized_text(shown, stream_end)

    return Printer()


def _answer(model: Any, tokenizer: Any, messages: list[dict[str, str]], max_tokens: int) -> str:
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(messages[-1]["content"], return_tensors="pt")
    ids, streamer = inputs["input_ids"].to(model.device), _streamer_for(tokenizer)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    room = positions - ids.shape[1] if positions else max_tokens
    if ids.numel() == 0 or room < 1:
        raise ValueError(
            f"the prompt has {ids.shape[1]} tokens, but needs 1 to {(positions or 2**31) - 1}"
        )
    settings = {"max_new_tokens": min(max_tokens, room), "attention_mask": torch.ones_like(ids)}
    ran = explain(model.generate, ids, streamer=streamer, **settings)

    # The first token waits for the prompt, and the second may wait for the recording.
    count, steady = len(streamer.times) - 1, streamer.times[2:]
    speed = f", {(len(steady) - 1) / (steady[-1] - steady[0]):.1f} a second" if steady[1:] else ""
    reason = ran.not_replayed or (count > 1 and not ran.replayed and "it is dense; try --format")
    note = f"; not replayed: {reason}" if reason else ""
    print(f"[{count} tokens{speed}{note}]", file=sys.stderr)
    return tokenizer.decode(ran.result[0, ids.shape[1] :], skip_special_tokens=True)


def _prompts_typed() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def run(name: str, prompt: str | None, format: str | None, max_tokens: int) -> int:
    model, tokenizer = load(name, format)
    if prompt is None and not tokenizer.chat_template:
        raise ValueError(f"{name} has no chat template, so give it a prompt to continue")
    messages: list[dict[str, str]] = []
    for text in _prompts_typed() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": text})
        answer = _answer(model, tokenizer, messages, max_tokens)
        messages.append({"role": "assistant", "content": answer})
    return 0
