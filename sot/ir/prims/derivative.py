"""torch's own derivative of one operator, from a call that has already happened."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from sot import private_torch
from sot.ir.dry_run import DryRun
from sot.ops.kernels import facts_of, positional
from sot.private_torch import Operator
from sot.trees import map_leaves

Gradient = torch.Tensor | list[torch.Tensor | None] | None
Stops = Sequence[bool | Sequence[bool]]
Request = tuple[int, int | None]
"""The position of an input, and the index in it if it is a list."""


def all_arguments(op: Operator, inputs: Sequence[Any], /, **named: Any) -> dict[str, Any]:
    """Name the arguments of a call, in the order of the schema, and fill in the defaults."""
    schema = private_torch.parameters(op)
    if len(inputs) > len(schema):
        raise ValueError(f"{op} takes {len(schema)} inputs, not {len(inputs)}")
    found = {argument.name: value for argument, value in zip(schema, inputs, strict=False)}
    for argument in schema[len(inputs) :]:
        if argument.name not in named and not argument.has_default_value():
            raise ValueError(f"{op} needs a value for {argument.name}")
        found[argument.name] = named.get(argument.name, argument.default_value)
    return found


def requests(inputs: Sequence[Any], stop_gradients: Stops | None) -> list[Request]:
    """The tensors that can have a gradient and are not stopped."""
    stops = [False] * len(inputs) if stop_gradients is None else stop_gradients
    if len(stops) != len(inputs):
        raise ValueError(f"{len(inputs)} inputs need as many stop_gradients, not {len(stops)}")
    found: list[Request] = []
    for at, (value, stop) in enumerate(zip(inputs, stops, strict=True)):
        if isinstance(value, list | tuple):
            each = stop if isinstance(stop, Sequence) else [stop] * len(value)
            pairs = enumerate(zip(value, each, strict=True))
            found += [(at, i) for i, (item, off) in pairs if _is_inexact(item) and not off]
        elif _is_inexact(value) and not stop:
            found.append((at, None))
    return found


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _uncast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def derivative(
    op: Operator, inputs: Sequence[Any], outputs: Sequence[Any], wanted: Sequence[Request]
) -> Callable[[Sequence[torch.Tensor | None]], Sequence[torch.Tensor | None]]:
    """Return the function from cotangents to the wanted gradients.

    Under grad mode, the gradients can be differentiated again.
    """
    differentiable = torch.is_grad_enabled()
    copies = list(map_leaves(lambda v: v if differentiable else _detached(v), list(inputs)))
    sources = []
    with torch.enable_grad():
        for at, index in wanted:
            if index is not None:
                copies[at] = list(copies[at])
            holder, key = (copies, at) if index is None else (copies[at], index)
            tensor = holder[key]
            # An alias of its own keeps the gradient apart from that of a repeated or related input.
            alias = torch.ops.aten.alias(tensor) if tensor.requires_grad else tensor.detach()
            holder[key] = alias.requires_grad_()
            sources.append(alias)
        args, kwargs = positional(op, facts_of(op).named(tuple(copies), {}))
        # Autograd gets the known outputs, so no kernel runs twice and no random number is drawn.
        known = outputs[0] if private_torch.returns_one_tensor(op) else list(outputs)
        with _uncast(sources[0].device), nullcontext() if op.is_view else DryRun([(op, known)]):
            result = op(*args, **kwargs)
    again = result if isinstance(result, list | tuple) else [result]

    def pull(cotangents: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        pairs = zip(again, cotangents, strict=True)
        reached = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
        if not reached:
            return [None] * len(sources)
        roots, grads = zip(*reached, strict=True)
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(
                roots, sources, grads, create_graph=differentiable, allow_unused=True
            )

    return pull
