"""Running a whole graph under torch's exporter, with its control nodes as torch's own."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from dy2st.saving import checks, ranks, recurrent, strides, subscripts, values
from dy2st.saving.aliases import Aliases
from dy2st.saving.checks import SYMBOLIC
from dy2st.saving.control import SavedCond, SavedLoop
from dy2st.saving.lists import Rows, use_rows
from dy2st.saving.values import Number, as_tensor, translated_errors, unsaveable
from sot import private_torch
from sot.ir.checks import check
from sot.ir.control import Cond, Control, Read, Require
from sot.ir.modes import MODE_SWITCHES, TRANSFORM_STEPS
from sot.ir.nodes import call_name
from sot.ir.subgraph import Subgraph, arguments_of, call_node, substitute
from sot.ops.calls import RECURRENT
from sot.private_torch import exporter
from sot.private_torch.modes import (
    set_attention_choice,
    set_forward_grad_enabled,
    set_inference_mode,
    set_saved_tensor_hooks_ban,
)
from sot.trees import map_leaves


def run(module: GraphModule, inputs: Sequence[Any], aliases: Aliases | None = None) -> list[Any]:
    whole, aliases = Subgraph.whole(module), aliases or Aliases()
    found = dict(zip(whole.inputs, inputs, strict=True))
    wants_grad = True
    for node in whole.nodes:
        args, kwargs = arguments_of(node, found)
        args = list(map(exporter.folded, args))
        # The exporter fails on a branch under `no_grad`, so operands are detached instead.
        if node.target is private_torch.set_grad_enabled:
            [wants_grad] = args
            continue
        if node.target in (set_inference_mode, set_forward_grad_enabled, set_attention_choice):
            continue  # a saved program runs in its caller's modes
        if not wants_grad:
            args, kwargs = map_leaves(_detached, args), {k: _detached(v) for k, v in kwargs.items()}
        place = node.meta.get("place") or getattr(node.target, "place", None)
        with checks.at(place), translated_errors(f"this {call_name(node)}"):
            if not isinstance(node.target, Control):
                found[node] = _call(node, list(args), kwargs)
                continue
            kind = SavedCond if isinstance(node.target, Cond) else SavedLoop
            control = kind(node, args, run, aliases)
            results = control.run()
            live = [v for n, v in found.items() if n.op == "placeholder" or _outlives(n, node)]
            control.follow_copies(results, live)
            found[node] = results
    aliases.ensure_unwritten()
    return list(map(exporter.folded, substitute(list(whole.outputs), found)))


def _outlives(value: Node, node: Node) -> bool:
    return max(value.users, default=value) > node


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _call(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
    target = node.target
    if isinstance(target, Read):
        name = target.__name__.removeprefix("read_")
        if name not in values.READS:
            raise unsaveable(f"{name} of a tensor", "Return the tensor, and do that outside.")
        return values.READS[name](*args, **kwargs)
    if isinstance(target, Require):
        if args[0] is not True:
            reason = target.message.removeprefix(f"{target.place}: ")
            checks.require(as_tensor(args[0]), reason, args[0])
        return None
    if target is check:
        return _check(node, *args)
    if strides.is_read(node):
        return strides.read(node, *args)
    if target in TRANSFORM_STEPS or target is set_saved_tensor_hooks_ban:
        place, way_out = node.meta.get("place"), "Write it with batched operations."
        raise unsaveable("a torch.func transform", way_out, place and (place.caller or place))
    if target in MODE_SWITCHES:
        raise unsaveable("an autocast block", "Cast the weights and the inputs with to().")
    if target is operator.getitem and isinstance(args[0], list | tuple):
        return args[0][args[1]]
    if any(isinstance(arg, Rows) for arg in args):
        return use_rows(target, args, kwargs)
    if not node.meta.get("place") and not isinstance(target, str):
        return values.calculate(target, args)

    if target is operator.setitem and subscripts.assign(*args):
        return None
    if target in (operator.getitem, operator.setitem):
        args[:2] = subscripts.narrowed(*args[:2])

    def plain(value: Any) -> Any:
        if isinstance(value, slice):
            return slice(*map(plain, (value.start, value.stop, value.step)))
        return value.tensor.item() if isinstance(value, Number) else value

    if target in (torch.tensor, torch.as_tensor) and values.holds_numbers(args[:1]):
        if kwargs.keys() <= {"dtype", "device"}:
            return values.to_tensor(*args, **kwargs)
    args, kwargs = map_leaves(plain, args), {k: map_leaves(plain, v) for k, v in kwargs.items()}
    ranks.ensure_kept(node, args, kwargs)
    if target in ("contiguous", Tensor.contiguous):  # The method skips itself for the example.
        return torch.ops.aten.contiguous(torch.ops.aten.alias(args[0]), **kwargs)
    if call_name(node) in RECURRENT:
        return recurrent.call(target, *args, **kwargs)
    if target is torch.nn.functional.scaled_dot_product_attention:
        with exporter.guessing():
            return call_node(node, args, kwargs)
    return call_node(node, args, kwargs)


def _check(node: Node, value: Any, expected: Any) -> None:
    if isinstance(value, Number):
        message = "a test of a size goes another way than when this model was saved"
        is_of_strides = any(map(strides.is_tested_by, node.all_input_nodes))
        message = strides.CHANGED if is_of_strides else message
        checks.require(value.tensor == expected, message, value)
    elif isinstance(value, SYMBOLIC):
        sizes = " and ".join(sorted(checks.sizes_in(value)))
        what = f"code that needs the exact value of a free size{sizes and ', '}{sizes}"
        way_out = "Fix it in input_spec, or use a for statement or tensor operations here."
        raise unsaveable(what, way_out)
    elif value != expected:
        raise ValueError(f"it gives {value}, but gave {expected} when it was traced")
