"""Recurrent layers on a free length. torch finds their shapes by unrolling, which would fix it."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sot.ops.calls import RECURRENT
from sot.private_torch import arguments, exporter

_PARAMETERS = [argument.name for argument in arguments(torch.ops.aten.lstm.input)]
"""All four layers have these."""
_swapping = threading.RLock()
"""torch's tables are the process's, and must be restored in the order of their changes."""


@contextlib.contextmanager
def of_any_length() -> Iterator[None]:
    with _swapping, contextlib.ExitStack() as stack:
        for name in RECURRENT:
            stack.enter_context(exporter.shaped_by(getattr(torch.ops.aten, name).input, _results))
        yield


def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Tools that trace the file again would unroll the example's length, and keep it unnoticed.

    So the layer gets a length that comes from a tensor, at which they raise instead.
    """
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    if given.keys() != set(_PARAMETERS) or given["input"].dim() != 3:  # packed sequences
        return layer(*args, **kwargs)
    x, *rest = (given[name] for name in _PARAMETERS)
    dim = int(given["batch_first"])
    if type(length := x.shape[dim]) is int:
        return layer(x, *rest)
    steps = torch.arange(length, device=x.device)
    output, *states = layer(x.index_select(dim, steps.add(1).nonzero()[:, 0]), *rest)
    return output.transpose(0, dim).index_select(0, steps).transpose(0, dim), *states


def _results(
    x: Tensor, state: Tensor | Sequence[Tensor], weights: Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    *_, is_bidirectional, is_batch_first = settings
    states = [state] if isinstance(state, Tensor) else state
    length, batch = x.shape[1::-1] if is_batch_first else x.shape[:2]
    # Through this, the results require a gradient if an operand does.
    zero = torch.stack([operand.sum() for operand in (x, *states, *weights)]).sum()
    output = x.new_empty(length, batch, states[0].shape[2] * (1 + is_bidirectional)) + zero
    last = [x.new_empty(each.shape) + zero for each in states]
    return output.transpose(0, 1) if is_batch_first else output, *last
