"""torch.compile's backends. They take fixed sizes and tensor inputs and outputs only.

Inductor is the exception: it is a second tier above the replay, and no call waits for it.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from sot import private_torch
from sot.backends import partition
from sot.drivers import overlaps
from sot.ir.checks import CheckFailed
from sot.ir.modes import MODE_SWITCHES
from sot.ir.subgraph import Subgraph, arguments_of, call_node, substitute, to_function
from sot.private_torch import Operator
from sot.record import keys, rules
from sot.report import note
from sot.trees import map_leaves, tensors_in

_MOST_COMPILATIONS = 8
_MOST_SIGHTINGS = 2048
Run = Callable[..., tuple[Any, ...]]


@dataclass(frozen=True)
class NamedCompiler:
    name: str

    def __call__(self, graph_module: GraphModule, inputs: list[Any]) -> Run:
        subgraph = Subgraph.whole(graph_module)
        eager = {
            node
            for node in subgraph.nodes
            if node.target in MODE_SWITCHES or rules.call_name(node) in rules.STORAGE_READS
        }
        return partition.split(subgraph, eager, bool, lambda part: _Specialised(self.name, part))


class _Specialised:
    """Compiles for the first key, then for keys that recur. Other calls run eagerly."""

    def __init__(self, name: str, subgraph: Subgraph) -> None:
        self._name, self._subgraph = name, subgraph
        self._eager = to_function(subgraph)
        self._compiled: dict[Hashable, Run] = {}
        self._seen: set[int] = set()

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if private_torch.interposed_mode() or not all(map(rules.is_plain, tensors_in(inputs))):
            return self._eager(*inputs)
        key = keys.exact(inputs)
        run = self._compiled.get(key) or self._compile_if_due(key, inputs)
        return run(*inputs)

    def _compile_if_due(self, key: Hashable, inputs: Sequence[Any]) -> Run:
        if len(self._compiled) >= _MOST_COMPILATIONS:
            self._note("budget", f"{self._name} has compiled {_MOST_COMPILATIONS} variants already")
            return self._eager
        if self._compiled and hash(key) not in self._seen:
            if len(self._seen) >= _MOST_SIGHTINGS:
                self._seen.clear()
            self._seen.add(hash(key))
            return self._eager
        try:
            run = _compile(self._name, self._subgraph, inputs)
        except CheckFailed:
            return self._eager
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            self._note("compiler-failed", f"{self._name} raised {type(error).__name__}: {summary}")
            run = self._eager
        self._compiled[key] = run
        return run

    def _note(self, code: str, reason: str) -> None:
        note("refusal", code, reason, self._subgraph.place)


class _Writes(private_torch.Interceptor):
    """Collects the storages that operators write to."""

    def __init__(self) -> None:
        self.storages: set[torch.UntypedStorage] = set()

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = [argument.name for argument in private_torch.arguments(op)]
        given = dict(zip(names, args, strict=False)) | kwargs
        targets = tensors_in([given.get(name) for name in rules.written_arguments(op, given)])
        self.storages.update(tensor.untyped_storage() for tensor in targets)
        return op(*args, **kwargs)


def _compile(name: str, subgraph: Subgraph, inputs: Sequence[Any]) -> Run:
    compiler = private_torch.lookup_compiler(name)
    with private_torch.fake_tensors() as to_fake:
        fakes = list(map(to_fake, tensors_in(inputs)))
        with (writes := _Writes()):
            module, template = _specialise(subgraph, inputs, to_fake)
    written = {at for at, fake in enumerate(fakes) if fake.untyped_storage() in writes.storages}
    with torch.random.fork_rng(devices=[]):
        compiled = compiler(module, tensors_in(inputs))
    eager = to_function(subgraph)

    def run(*inputs: Any) -> tuple[Any, ...]:
        tensors = tensors_in(inputs)
        # Compilers postpone writes, and fix the offsets of the aliases that they know of.
        if written and overlaps.hides_a_write(tensors, written):
            note("refusal", *overlaps.REFUSAL, subgraph.place)
            return eager(*inputs)
        results = iter(compiled(*tensors))
        return tuple(map_leaves(lambda v: next(results) if v is torch.Tensor else v, template))

    return run


def _specialise(
    subgraph: Subgraph, inputs: Sequence[Any], to_fake: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[GraphModule, list[Any]]:
    """Fold sizes and scalars into the graph. The template has `torch.Tensor` for each output."""
    graph = Graph()
    fakes: dict[Node, Any] = {}
    copies: dict[Node, Any] = {}

    def placeholder(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor)
        return graph.placeholder(f"input_{len(graph.nodes)}") if is_tensor else leaf

    for node, value in zip(subgraph.inputs, inputs, strict=True):
        fakes[node] = map_leaves(lambda v: to_fake(v) if isinstance(v, torch.Tensor) else v, value)
        copies[node] = map_leaves(placeholder, value)
    for node in subgraph.nodes:
        args, kwargs = arguments_of(node, fakes)
        result = fakes[node] = call_node(node, args, kwargs)
        on_tensors = tensors_in([args, list(kwargs.values()), result])
        if (
            not tensors_in(result)
            and rules.call_name(node) in rules.METADATA
            or (not on_tensors and rules.is_pure(node))
        ):
            copies[node] = result
        else:
            args, kwargs = arguments_of(node, copies)
            copies[node] = _unpacked(
                graph.create_node(node.op, node.target, tuple(args), kwargs), result
            )
    outputs: list[Node] = []

    def output(leaf: Any) -> Any:
        if not isinstance(leaf, Node):
            return leaf
        outputs.append(leaf)
        return torch.Tensor

    template = map_leaves(output, substitute(list(subgraph.outputs), copies))
    graph.output(tuple(outputs))
    return GraphModule(torch.nn.Module(), graph), template


def _unpacked(node: Node, result: Any) -> Any:
    """Give each tensor of a tuple a node of its own, so that any of them can be an output."""
    if not isinstance(result, list | tuple):
        return node
    items = [
        _unpacked(node.graph.call_function(operator.getitem, (node, index)), item)
        for index, item in enumerate(result)
    ]
    return items if isinstance(result, list) else getattr(result, "_make", type(result))(items)
