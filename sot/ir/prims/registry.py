"""Vector-Jacobian products: the rules that take the place of torch's derivatives, and `vjp`.

A rule is ordinary tensor code, so it can be recorded, and differentiated again.
"""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from sot import private_torch
from sot.ir.prims.derivative import Gradient, Stops, all_arguments, derivative, requests
from sot.private_torch import Operator
from sot.trees import tensors_in

Formula = Callable[..., torch.Tensor | None]


Formulas = Mapping[str, Formula]
"""A rule: for each argument that has a gradient, by name, the function that computes it."""

RULES: dict[Operator, Formulas] = {}


class Registration:
    """Undoes a `register_vjp` on `remove()`, or at the end of a `with` block."""

    def __init__(self, op: Operator, previous: Formulas | None) -> None:
        self._op, self._previous = op, previous

    def remove(self) -> None:
        if self._previous is None:
            RULES.pop(self._op, None)
        else:
            RULES[self._op] = self._previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.remove()


def register_vjp(op: Operator, /, **formulas: Formula) -> Registration:
    """Give an operator a rule: one function for each argument, named as in its schema.

    A function gets the call, whose attributes are the arguments, `result` and `grad` (of the first
    output), and `results` and `grads` (of all). For a list of tensors it also gets an index. It may
    leave broadcasting and dtype to `vjp`.
    """
    _check_operator(op)
    tensors = [arg.name for arg in private_torch.arguments(op) if "Tensor" in arg.type]
    if not formulas or not set(formulas) <= set(tensors):
        given = ", ".join(formulas) or "none"
        raise ValueError(f"a rule for {op} has formulas for {', '.join(tensors)}, not {given}")
    for name, formula in formulas.items():
        if not callable(formula):
            raise TypeError(f"the formula for {name} must be callable, not {formula!r}")
    registration = Registration(op, RULES.get(op))
    RULES[op] = formulas
    return registration


def vjp(
    op: Operator,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    cotangents: Sequence[torch.Tensor | None],
    stop_gradients: Stops | None = None,
) -> list[Gradient]:
    """Return a gradient for each input, given a cotangent (or None) for each output.

    `inputs` are in the order of the schema, and trailing defaults may be left out.
    `stop_gradients` has a bool for each input; for a list of tensors, it may have a list.
    An input that is stopped, or is no floating-point tensor, gets None and costs nothing.
    """
    _check_operator(op)
    if len(outputs) != len(cotangents):
        raise ValueError(f"{len(outputs)} outputs need as many cotangents, not {len(cotangents)}")
    return apply_rule(RULES.get(op), op, inputs, outputs, cotangents, stop_gradients)


def apply_rule(
    rule: Formulas | None,
    op: Operator,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    cotangents: Sequence[torch.Tensor | None],
    stop_gradients: Stops | None,
) -> list[Gradient]:
    """`vjp` by this rule. Where it does not apply, torch's derivative does."""
    arguments = all_arguments(op, inputs)
    names = list(arguments)
    wanted = requests(inputs, stop_gradients)
    if all(cotangent is None for cotangent in cotangents):
        wanted = []
    if wanted and not all(names[at] in (rule or ()) for at, _ in wanted):
        found = derivative(op, inputs, outputs, wanted)(cotangents)
    else:
        call = SimpleNamespace(**arguments)
        call.results, call.grads = outputs, cotangents
        call.result, call.grad = next(iter(outputs), None), next(iter(cotangents), None)
        found = []
        for at, index in wanted:
            assert rule is not None
            formula = rule[names[at]]
            if index is None:
                found.append(_fit(formula(call), inputs[at]))
            else:
                found.append(_fit(formula(call, index), inputs[at][index]))
    gradients: list[Any] = [
        [None] * len(value) if isinstance(value, list | tuple) and tensors_in(value) else None
        for value in inputs
    ]
    for (at, index), gradient in zip(wanted, found, strict=True):
        if index is None:
            gradients[at] = gradient
        else:
            gradients[at][index] = gradient
    return gradients


def _fit(gradient: torch.Tensor | None, tensor: torch.Tensor) -> torch.Tensor | None:
    """Undo broadcasting and type promotion."""
    if gradient is None:
        return None
    if gradient.shape != tensor.shape:
        gradient = gradient.sum_to_size(tensor.shape)
    return gradient.to(tensor.device, tensor.dtype)


def _check_operator(op: object) -> None:
    if not isinstance(op, Operator):
        raise TypeError(f"expected one overload, such as torch.ops.aten.add.Tensor, not {op!r}")
    if any(argument.written for argument in private_torch.arguments(op)):
        raise ValueError(f"{op} writes to an argument; use its out-of-place form")
