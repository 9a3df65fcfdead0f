"""Run a torch-level graph under a tape, and follow its changing numbers into the kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx import Node
from torch.fx.node import map_arg

from sot.distributed.tape import FLOATS, Tape
from sot.ir.checks import check
from sot.ir.modes import MODE_SWITCHES
from sot.ir.subgraph import Subgraph, arguments_of, call_node, last_uses, substitute
from sot.private_torch import dtensor
from sot.record import rules
from sot.trees import leaves, map_leaves, tensors_in


def is_operand(value: Any) -> bool:
    """Whether the local graph takes this input anew on each call."""
    return isinstance(value, torch.Tensor) or type(value) in (int, float)


class Recording:
    def __init__(self, subgraph: Subgraph, inputs: Sequence[Any], tape: Tape) -> None:
        self.tape = tape
        self.inputs: list[Node] = []
        """The local graph's placeholders, one for each operand."""
        self.numbers: dict[Node, Node] = {}
        """The local node of each torch-level number that may change."""
        self.pinned: set[int] = set()
        """The positions of the number inputs whose values are frozen into the local graph."""
        self._subgraph = subgraph
        self._values = dict(zip(subgraph.inputs, inputs, strict=True))
        self._origins: dict[Node, frozenset[int]] = {}
        for position, (source, value) in enumerate(self._values.items()):
            if is_operand(value):
                node = tape.placeholder(value, source.name)
                node.meta["static"] = source.meta.get("static", False)
                self.inputs.append(node)
                if not isinstance(value, torch.Tensor):
                    self.numbers[source], self._origins[source] = node, frozenset([position])

    def run(self) -> tuple[Any, ...]:
        nodes, values = self._subgraph.nodes, self._values
        torch.clear_autocast_cache()  # A cached cast would be missing from the tape.
        try:
            with torch.autograd.set_multithreading_enabled(False):
                for node, dead in zip(
                    nodes, last_uses(nodes, self._subgraph.results()), strict=True
                ):
                    self.tape.source = node
                    self._run_node(node)
                    for finished in dead:
                        del values[finished]
            return substitute(tuple(self._subgraph.outputs), values)
        except BaseException:
            failed_node = self.tape.source  # noqa: F841 - `blame` reads it from the traceback
            raise
        finally:
            self.tape.source = None
            values.clear()

    def _run_node(self, node: Node) -> None:
        tape, first = self.tape, len(self.tape.calls)
        args, kwargs = arguments_of(node, self._values)
        operands = [*args, *kwargs.values()]
        with tape:
            result = self._values[node] = call_node(node, args, kwargs)
        given, made = tensors_in(operands), tensors_in(result)
        calls = [call for call in tape.calls[first:] if call is not None]
        if reason := _objection(node, operands, given, calls):
            tape.refuse(reason)
        for tensor in made:
            tape.label(tensor)
        changing = [arg for arg in node.all_input_nodes if arg in self.numbers]
        if changing and not (given or made or node.target is check or node.target in MODE_SWITCHES):
            self._copy_arithmetic(node, changing)
        elif changing:
            # Autograd would freeze the number into a derivative.
            is_tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (*given, *made))
            is_linear = not any(type(t) is DTensor and dtensor.is_nonlinear(t) for t in given)
            if not is_tracked and is_linear and rules.consumes_numbers(node):
                changing = self._bind(node, changing, operands, calls)
            self.pinned.update(*[self._origins[number] for number in changing])

    def _copy_arithmetic(self, node: Node, changing: list[Node]) -> None:
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda n: self.numbers.get(n, self._values[n])
        )
        copy = self.numbers[node] = self.tape.graph.create_node(node.op, node.target, args, kwargs)
        copy.meta.update({FLOATS: True, "origin": node})
        self._origins[node] = frozenset().union(*[self._origins[number] for number in changing])

    def _bind(
        self, node: Node, changing: list[Node], operands: list[Any], calls: list[Node]
    ) -> list[Node]:
        """Put numbers' nodes in place of their values. Return those that have no sure place."""
        calls = [call for call in calls if rules.consumes_numbers(call)]
        last: Any = node.args[-1]
        if len(calls) == 1 and isinstance(last, list | tuple) and set(changing) <= set(last):
            # A foreach call's numbers are often equal, so they are told apart by position.
            (call,) = calls
            if len(call.args) != len(node.args) or call.args[-1] != substitute(
                list(last), self._values
            ):
                return changing
            pairs = zip(last, leaves(call.args[-1]), strict=True)
            call.args = (
                *call.args[:-1],
                [self.numbers.get(ours, theirs) for ours, theirs in pairs],
            )
            return []
        return [number for number in changing if not self._bind_one(number, operands, calls)]

    def _bind_one(self, number: Node, operands: list[Any], calls: list[Node]) -> bool:
        value = self._values[number]

        def is_it(other: Any) -> bool:
            return type(other) is type(value) and repr(other) == repr(value)

        def swap(other: Any) -> Any:
            return self.numbers[number] if is_it(other) else other

        uses = [c for c in calls for arg in leaves([c.args, [*c.kwargs.values()]]) if is_it(arg)]
        if len(uses) != 1 or sum(map(is_it, leaves(operands))) != 1:
            return False
        uses[0].args = map_leaves(swap, uses[0].args)
        uses[0].kwargs = {name: swap(arg) for name, arg in uses[0].kwargs.items()}
        return True


def _objection(
    node: Node, operands: list[Any], given: list[torch.Tensor], calls: list[Node]
) -> str | None:
    """Find what a call does out of the tape's sight."""
    is_ours = str(getattr(node.target, "__module__", "")).startswith("sot.")
    if is_ours or node.target is torch.autograd.grad:
        return None
    if any(call.target is torch.tensor for call in calls):
        listed = tensors_in([arg for arg in operands if isinstance(arg, list | tuple)])
        if any(tensor.numel() == 1 for tensor in listed):
            return "reads tensors in a list on the host"
    refusal = rules.call_objection(node, given)
    if refusal is None or refusal.code == "autocast":
        return None
    return f"cannot be recorded ({refusal.reason})"
