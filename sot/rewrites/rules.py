"""Make autograd use registered VJP rules, in a graph's calls and so in all that records them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from sot import private_torch
from sot.ir.modes import MODE_SWITCHES
from sot.ir.nodes import TRUSTED, WITHIN, is_differentiation
from sot.ir.prims.derivative import all_arguments
from sot.ir.prims.registry import RULES, Formulas, apply_rule
from sot.ops.kernels import facts_of, positional
from sot.private_torch import Operator
from sot.trees import leaves, map_leaves, tensors_in


def use_rules(module: GraphModule) -> None:
    """From now on, the graph's nodes are called under the rules that are registered now."""
    within = partial(_call, dict(RULES))
    for node in module.graph.nodes if RULES else ():
        if node.op.startswith("call") and not (
            node.target in MODE_SWITCHES or is_differentiation(node)
        ):
            node.meta[WITHIN] = within
        if any(node.target in (op, op.overloadpacket) for op in RULES):
            node.meta[TRUSTED] = True


def _call(
    rules: Mapping[Operator, Formulas], callee: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    tensors = tensors_in([getattr(callee, "__self__", None), args, [*kwargs.values()]])
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return callee(*args, **kwargs)
    # A checkpoint must find the same saved tensors as in its forward, which may have been traced.
    is_watched = private_torch.autograd_observer() or private_torch.interposed_mode()
    if is_watched and not private_torch.is_intercepted():
        return callee(*args, **kwargs)
    with _Ruler(rules):
        return callee(*args, **kwargs)


class _Ruler(private_torch.EarlyInterceptor):
    def __init__(self, rules: Mapping[Operator, Formulas]) -> None:
        self._rules = rules

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rule = self._rules.get(op)
        # Only torch's own node keeps a view tied to its base through later writes.
        if rule is None or op.is_view:
            return op(*args, **kwargs)
        # A rule may read what torch's derivative does not, and what the program then changes.
        named = all_arguments(op, args, **kwargs)
        written = set(map(id, facts_of(op).written(named)))
        inputs = [value if id(value) in written else _copies(value) for value in named.values()]
        return _copies(ByRule.apply(op, rule, inputs, *tensors_in(inputs)))


def _copies(values: Any) -> Any:
    return map_leaves(lambda v: v.clone() if isinstance(v, Tensor) else v, values)


class ByRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Operator, rule: Formulas, inputs: list[Any], *tensors: Tensor) -> Any:
        args, kwargs = positional(op, facts_of(op).named(tuple(inputs), {}))
        result = op(*args, **kwargs)
        outputs = leaves(result)
        ctx.op, ctx.rule = op, rule
        ctx.frame = map_leaves(lambda v: Tensor if isinstance(v, Tensor) else v, [inputs, outputs])
        ctx.save_for_backward(*tensors, *tensors_in(outputs))
        ctx.set_materialize_grads(False)
        return result if isinstance(result, Tensor) else tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        saved, needed = iter(ctx.saved_tensors), iter(ctx.needs_input_grad[3:])
        inputs, outputs = map_leaves(lambda v: next(saved) if v is Tensor else v, ctx.frame)
        stops = map_leaves(lambda v: v is not Tensor or not next(needed), ctx.frame[0])
        found = apply_rule(ctx.rule, ctx.op, inputs, outputs, cotangents, stops)
        pairs = [
            zip(leaves(v), leaves(g), strict=False) for v, g in zip(inputs, found, strict=True)
        ]
        return None, None, None, *[g for pair in pairs for v, g in pair if isinstance(v, Tensor)]
