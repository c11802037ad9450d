"""`fusedops compare`: how far one model's predictions are from another's."""

from __future__ import annotations

import math

import torch

from fusedops.checkpoints._contents import needed

from . import sources


@torch.inference_mode()
def compare(source: str, other: str, text_file: str, most_tokens: int | None) -> int:
    text = sources.read_text(text_file)
    (first, tokenizer), (second, other_tokenizer) = map(sources.load_for_text, (source, other))
    windows = [*sources.windows_of(text, first, tokenizer, most_tokens)]
    theirs = other_tokenizer.get_vocab()
    used = {token for window in windows for token in window[0].tolist()}
    if any(theirs.get(tokenizer.convert_ids_to_tokens(token)) != token for token in used):
        raise ValueError(f"{source} and {other} have different tokens")

    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for window in needed("tqdm").tqdm(windows, desc="Comparing", unit="window"):
        logits = [
            model(window.to(model.device), use_cache=False).logits[0, :-1].to(window.device)
            for model in (first, second)
        ]
        width = min(part.shape[-1] for part in logits)  # one may have padded or added tokens
        p, q = (part[:, :width].float().log_softmax(-1) for part in logits)
        losses = [-part.gather(1, window[0, 1:, None]).sum() for part in (p, q)]
        divergence = (p.exp() * (p - q)).where(p > -math.inf, 0).sum()
        sums += torch.stack([divergence, (p.argmax(1) == q.argmax(1)).sum(), *losses]).cpu()
        count += len(p)
    divergence, same, *losses = sums / count
    print(f"tokens           {count}")
    print(f"KL divergence    {divergence:.5f}")
    print(f"same top token   {same:.2%}")
    print(f"perplexity       {losses[0].exp():.3f} -> {losses[1].exp():.3f}")
    return 0
