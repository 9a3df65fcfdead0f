"""From a target and its `input_spec` to an `ExportedProgram`.

The target is traced on blank tensors. torch's exporter then sees only the graph, inside a skeleton
of plain modules that holds the target's weights under their own names.
"""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from dy2st.ast_mode.convert import convert_for_tracing
from dy2st.input_spec import InputCheck, InputSpec, Spec
from dy2st.saving import replaying
from dy2st.saving.values import SYMBOLIC, Number, Rows, translated_errors, unsaveable
from sot.ir.plan import leaves, map_leaves
from sot.private_torch import exporter
from sot.trace.codegen import Recording
from sot.whole.entry import Variant, WholeEntry, WholeSegment
from sot.whole.errors import OperatorFailed, WholeGraphError

# What to try for the free sizes, by dimension. The first with which the target works is taken.
_SIZES: tuple[Callable[[int], int], ...] = (lambda dim: 3 + 2 * dim, lambda dim: 4, lambda dim: 64)


def export(target: Any, function: Callable[..., Any], specs: Sequence[Spec]) -> Any:
    """`function` is what `target` runs, and gives the parameters' names."""
    with contextlib.suppress(WholeGraphError):
        return _export(target, function, specs, branches_on_sizes=True)
    # A test of a free size then holds as it did for the examples, and each call checks that.
    return _export(target, function, specs, branches_on_sizes=False)


def _export(
    target: Any, function: Callable[..., Any], specs: Sequence[Spec], branches_on_sizes: bool
) -> Any:
    slots = [(slot, spec) for slot, spec in InputCheck(function, specs)._pairs if spec is not None]
    flat: list[InputSpec] = []
    trees = [_number(spec, flat) for _, spec in slots]
    positional = 0
    while positional < len(slots) and slots[positional][0].position == positional:
        positional += 1
    keywords = {
        s.keyword: tree for (s, _), tree in zip(slots[positional:], trees[positional:], strict=True)
    }
    if None in keywords:
        raise ValueError("input_spec leaves out an argument that can only be passed by position.")
    fixed = target, trees[:positional], keywords
    owner = target if isinstance(target, nn.Module) else getattr(target, "__self__", None)
    skeleton = _Skeleton(owner if isinstance(owner, nn.Module) else nn.Module())
    with torch.inference_mode(False), torch.enable_grad():
        segment, examples = _trace(fixed, flat, skeleton.example_device, branches_on_sizes)
        program = _Program(segment, fixed, skeleton, examples)
        names = [
            s.name if s.name.isidentifier() else f"input_{at}" for at, (s, _) in enumerate(slots)
        ]
        skeleton.take(program, names)
        free = [
            {dim: torch.export.Dim.DYNAMIC for dim, size in enumerate(spec.shape) if size is None}
            for spec in flat
        ]
        with translated_errors():
            arguments, shapes = (tuple(_fill(trees, each)) for each in (examples, free))
            exported = torch.export.export(skeleton, arguments, dynamic_shapes=shapes, strict=False)
    exporter.spell_out_constants(exported)
    exporter.drop_unused_ranges(exported)
    return exported


def _number(spec: Spec, flat: list[InputSpec]) -> Any:
    """The spec with a position in `flat` in place of each `InputSpec`."""
    if isinstance(spec, InputSpec):
        flat.append(spec)
        return len(flat) - 1
    if isinstance(spec, Mapping):
        return {key: _number(item, flat) for key, item in spec.items()}
    return None if spec is None else [_number(item, flat) for item in spec]


def _fill(tree: Any, flat: Sequence[Any]) -> Any:
    if type(tree) is list:
        return [_fill(item, flat) for item in tree]
    if type(tree) is dict:
        return {key: _fill(item, flat) for key, item in tree.items()}
    return None if tree is None else flat[tree]


def _call(target: Callable[..., Any], args: Any, kwargs: Any, *flat: Tensor) -> Any:
    """This is traced, so that each tensor is an argument whose sizes can be declared free."""
    return target(*_fill(args, flat), **_fill(kwargs, flat))


def _trace(
    fixed: Any, flat: list[InputSpec], device: torch.device, branches_on_sizes: bool
) -> tuple[WholeSegment, list[Tensor]]:
    free = {
        f"args[{at}]": [dim for dim, size in enumerate(spec.shape) if size is None]
        for at, spec in enumerate(flat)
    }
    entry, problem = WholeEntry(convert_for_tracing, "eager", free), ""
    for size_of in _SIZES:
        shapes = [[size_of(dim) if n is None else n for dim, n in enumerate(s.shape)] for s in flat]
        pairs = zip(shapes, flat, strict=True)
        examples = [torch.zeros(shape, dtype=spec.dtype, device=device) for shape, spec in pairs]
        try:
            segment = entry.trace_for_saving(_call, (*fixed, *examples), branches_on_sizes)
        except OperatorFailed as failure:
            problem = problem or str(failure)
            continue
        if segment.error is None:
            if segment.changed:
                raise unsaveable(f"a change of {', '.join(segment.changed)}")
            return segment, examples
        problem = problem or segment.error
    raise ValueError(f"On tensors that fit input_spec, the target fails with {problem}")


class _Program:
    """The segment's own function, without its guards and side effects."""

    def __init__(
        self, segment: WholeSegment, fixed: Any, skeleton: "_Skeleton", examples: list[Tensor]
    ) -> None:
        recording = segment.recording
        graph = copy.copy(recording.graph)
        graph.generators = []
        recording = Recording(recording.arity, [], graph, [], recording.result)
        self._fixed, self._skeleton = fixed, skeleton
        self._variant = Variant(segment, recording, self._graph)
        # A first run, which stops at the graph, shows which other tensors it reads.
        try:
            Variant(segment, recording, _stop).run(_call, *fixed, *examples)
        except _Inputs as inputs:
            for value in leaves(inputs.args):
                if isinstance(value, torch.Generator):
                    raise unsaveable("a torch.Generator") from None
                if isinstance(value, Tensor) and not any(value is given for given in examples):
                    skeleton.adopt(value)

    def __call__(self, *flat: Tensor) -> Any:
        outcome = self._variant.run(_call, *self._fixed, *flat)
        if type(outcome) is int:
            raise unsaveable("what this function does with a free size")
        return self._plain(outcome[1])

    def _graph(self, module: GraphModule, inputs: list[Any]) -> list[Any]:
        results = replaying.run(module, map_leaves(self._skeleton.stand_in, inputs))
        if any(isinstance(result, Rows) for result in results):
            raise unsaveable("a returned list whose length depends on tensor values")
        return [value.returned() if isinstance(value, Number) else value for value in results]

    def _plain(self, value: Any) -> Any:
        """Only builtin containers can be loaded where their classes are missing."""
        if isinstance(value, (Tensor, int, float, str, *SYMBOLIC)) or value is None:
            return self._skeleton.stand_in(value)
        if isinstance(value, Mapping):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._plain, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {f.name: self._plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
        raise unsaveable(f"a returned {type(value).__name__}")


class _Inputs(BaseException):
    pass


def _stop(module: GraphModule, inputs: list[Any]) -> None:
    raise _Inputs(*inputs)


class _Skeleton(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        places: dict[int, tuple[nn.Module, str]] = {}
        # Behind a function, the exporter does not take the table for state of the module.
        self._places = lambda: places
        persistent = set(model.state_dict())
        weights = [
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ]
        for path, tensor in weights:
            self._register(path, tensor, path in persistent)
        self.example_device = weights[0][1].device if weights else torch.get_default_device()

    def _register(self, path: str, tensor: Tensor, is_persistent: bool) -> None:
        *parents, name = path.split(".")
        owner: nn.Module = self
        for parent in parents:
            if parent not in dict(owner.named_children()):
                owner.add_module(parent, nn.Module())
            owner = owner.get_submodule(parent)
        if isinstance(tensor, nn.Parameter):
            owner.register_parameter(name, tensor)
        else:
            owner.register_buffer(name, tensor.detach(), is_persistent)
        self._places().setdefault(id(tensor), (owner, name))

    def adopt(self, tensor: Tensor) -> None:
        """Keep a tensor that is no weight of the model, such as a global."""
        if id(tensor) not in self._places():
            self._register(f"captured_{len(self._places())}", tensor, False)

    def stand_in(self, value: Any) -> Any:
        """What the exporter has put in a weight's place."""
        place = self._places().get(id(value))
        return value if place is None else getattr(*place)

    def take(self, program: _Program, names: list[str]) -> None:
        def forward(*args: Any) -> Any:
            return program(*_flatten(args))

        parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def _flatten(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    items = tree.values() if isinstance(tree, dict) else tree or ()
    return [tensor for item in items for tensor in _flatten(item)]
