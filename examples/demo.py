"""Embed sentences with MiniLM and decode with a tiny transformer, eagerly and under to_static."""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from tiny_decoder import TinyDecoder, greedy_steps
from torch import Tensor

import sot
from dy2st import to_static

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = (
    "A cat sleeps on the warm windowsill.",
    "The kitten is having a nap in the sun.",
    "Interest rates rose again this quarter.",
)
WARM_UP_ROUNDS = 8
TIMED_ROUNDS = 10
TOLERANCE = 1e-4

Model = Callable[..., Tensor]
Calls = Sequence[tuple[Any, ...]]


def run(model: Model, calls: Calls) -> tuple[list[Tensor], float]:
    """Return the results of the calls, and the milliseconds that one took on average."""
    start = time.perf_counter()
    results = [model(*call) for call in calls]
    if results[0].is_cuda:
        torch.cuda.synchronize(results[0].device)
    return results, (time.perf_counter() - start) * 1e3 / len(calls)


def compare(eager: Model, static: Model, calls: Calls) -> bool:
    """Print how the wrapped model does beside the eager one, and return whether they agree."""
    sot.OpcodeExecutorCache().clear()
    run(eager, calls)  # Torch's own start-up costs belong to neither side.
    _, first_call = run(static, calls[:1])
    for _ in range(2):
        for _ in range(WARM_UP_ROUNDS):
            run(static, calls)
        sot.settle()

    replays_before = sot.stats().replays
    errors, eager_ms, static_ms = [], float("inf"), float("inf")
    for _ in range(TIMED_ROUNDS):
        wanted, one = run(eager, calls)
        got, other = run(static, calls)
        errors += [(a - b).abs().max() for a, b in zip(got, wanted, strict=True)]
        eager_ms, static_ms = min(eager_ms, one), min(static_ms, other)

    stats, error = sot.stats(), float(torch.stack(errors).max())
    agrees, replays = error <= TOLERANCE, stats.replays - replays_before
    kind = "CUDA graph" if got[0].is_cuda else "host graph"
    print(f"  same as eager  {'yes' if agrees else 'NO'} (largest difference {error:.1e})")
    print(f"  graphs         {stats.graphs} ({stats.breaks} breaks, {stats.fallbacks} fallbacks)")
    print(f"  replays        {replays} {kind} replays in {len(errors)} calls")
    if got[0].is_cuda and torch.cuda.get_device_name(got[0].device) == "cudasim":
        print("  times          none, since the device is simulated")
        return agrees
    print(f"  first call     {first_call:.0f} ms")
    speedup = eager_ms / static_ms
    print(f"  per call       {static_ms:.2f} ms, eager {eager_ms:.2f} ms ({speedup:.2f}x)")
    return agrees


def embed_sentences(sentences: Sequence[str], device: torch.device) -> bool:
    print(f"{MINILM} on {device}, one sentence per call")
    try:
        # Deferred: the import is slow, and the rest of the demo works without it.
        from transformers import AutoModel, AutoTokenizer, logging

        logging.disable_progress_bar()
        tokenizer = AutoTokenizer.from_pretrained(MINILM)
        model = AutoModel.from_pretrained(MINILM).to(device).eval()
    except (ImportError, OSError) as error:
        print(f"  skipped, the model could not be loaded: {str(error).splitlines()[0]}")
        return True

    def embed(token_ids: Tensor) -> Tensor:
        return F.normalize(model(token_ids).last_hidden_state.mean(dim=1), dim=-1)

    encoded = (tokenizer(text, truncation=True, return_tensors="pt") for text in sentences)
    calls = [(batch["input_ids"].to(device),) for batch in encoded]
    static = to_static(embed)
    agrees = compare(embed, static, calls)
    vectors = torch.cat(run(static, calls)[0])
    print("  similarity to the first sentence")
    for text, similarity in zip(sentences, vectors @ vectors[0], strict=True):
        print(f"    {similarity:5.2f}  {text}")
    return agrees


def decode(prompt: str, device: torch.device) -> bool:
    print(f"Tiny decoder with random weights on {device}, one token per call")
    torch.manual_seed(0)
    eager = TinyDecoder().to(device).eval()
    static = to_static(copy.deepcopy(eager))
    return compare(eager, static, greedy_steps(eager, prompt))


def device_named(text: str) -> torch.device:
    count = torch.cuda.device_count()
    known = ["cpu", *["cuda"][:count], *[f"cuda:{index}" for index in range(count)]]
    if (name := text.strip().lower()) not in known:
        found = ", ".join(known)
        raise argparse.ArgumentTypeError(f"torch {torch.__version__} has no {text!r}, only {found}")
    return torch.device(name)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="the sentences to embed")
    parser.add_argument("--offline", action="store_true", help="run only the tiny decoder")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=device_named, default=default, help="cpu, cuda or cuda:N")
    args = parser.parse_args()
    agrees = args.offline or embed_sentences(args.sentences, args.device)
    return 0 if decode(args.sentences[0], args.device) and agrees else 1


if __name__ == "__main__":
    sys.exit(main())
