"""Compare the gradients that two calls' results give, without writing to any `grad`."""

from collections.abc import Sequence
from typing import Any

import torch

from dy2st.testing.compare import Comparison
from dy2st.testing.outcome import Outcome

_Pair = tuple[str, torch.Tensor, torch.Tensor]


def gradient_difference(got: Outcome, want: Outcome, compare: Comparison) -> str | None:
    """The outcomes must have been found equal in everything else."""
    results = _differentiable(compare, got.result, want.result, "result")
    outputs = [pair for pair in results if not pair[2].is_leaf]
    if not outputs:
        return None
    sources = _differentiable(compare, got.arguments, want.arguments, "arguments")
    sources += _differentiable(compare, got.keywords, want.keywords, "keywords")
    sources += _differentiable(compare, got.target, want.target, "target")
    _, ours, theirs = zip(*outputs, strict=True)
    named = {id(pair[2]) for pair in sources}
    reached = _leaves(ours)
    for key, leaf in _leaves(theirs).items():
        if key in reached and key not in named:
            sources.append((f"a shared tensor of shape {tuple(leaf.shape)}", leaf, leaf))
    if not sources:
        return None
    names, our_sources, their_sources = zip(*sources, strict=True)
    try:
        expected = _pull_back(theirs, their_sources)
    except RuntimeError:  # The call has freed its own graph, or has overwritten a saved tensor.
        return None
    try:
        actual = _pull_back(ours, our_sources)
    except RuntimeError as error:
        return f"backward raised {error!r}, but eager's returned"
    for name, one, other in zip(names, actual, expected, strict=True):
        if found := compare.afresh().difference(one, other, f"the gradient of {name}"):
            return found
    return None


def _differentiable(compare: Comparison, got: Any, want: Any, path: str) -> list[_Pair]:
    walk = compare.afresh()
    walk.difference(got, want, path)
    return [pair for pair in walk.tensors if pair[2].requires_grad]


def _leaves(outputs: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """The leaves of the autograd graph, by id. This finds those in globals and closures."""
    found, seen = {}, set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                found[id(leaf)] = leaf
            pending += [parent for parent, _ in node.next_functions]
    return found


def _pull_back(outputs: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> list[Any]:
    # Equal weights would hide a permuted gradient, and give zero through a softmax.
    draws = torch.Generator().manual_seed(0)
    weights = [torch.randn(t.shape, generator=draws, device="cpu").to(t.detach()) for t in outputs]
    found = torch.autograd.grad(outputs, sources, weights, retain_graph=True, allow_unused=True)
    # Backward may return one tensor for several sources, which nobody may rely on.
    return [None if gradient is None else gradient.clone() for gradient in found]
