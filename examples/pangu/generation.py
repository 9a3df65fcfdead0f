"""Writing tokens one at a time from the KV cache."""

from collections.abc import Iterator

import torch

from .model import Pangu


@torch.no_grad()
def generate(model: Pangu, prompt: list[int], count: int, temperature: float) -> Iterator[int]:
    """Temperature 0 takes the likeliest token. A full cache starts again from its later half."""
    tokens, context = list(prompt), model.config.context
    device, cached = model.norm.weight.device, 0
    for _ in range(count):
        if cached in (0, context):
            window = tokens[-(context if not cached else max(context // 2, 1)) :]
            model.reset_cache()
            logits, cached = model(torch.tensor([window], device=device)), len(window)
            model.set_first_iteration(False)
        else:
            latest = torch.tensor([tokens[-1:]], device=device)
            logits, cached = model(latest, torch.tensor([cached], device=device)), cached + 1
        scores = logits[0, -1]
        token = (scores / temperature).softmax(0).multinomial(1) if temperature else scores.argmax()
        tokens.append(int(token))
        yield tokens[-1]
