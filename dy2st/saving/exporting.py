"""From a target and its `input_spec` to an `ExportedProgram`.

The target is traced on blank tensors. torch's exporter then sees only the graph, inside a skeleton
of plain modules that holds the target's weights under their own names.
"""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import GraphModule

from dy2st.ast_mode.convert import convert_for_tracing
from dy2st.input_spec import InputCheck, InputSpec, Spec
from dy2st.saving import (
    assumptions,
    checks,
    control,
    pinning,
    pruning,
    ranks,
    recurrent,
    replaying,
    small_sizes,
    strides,
)
from dy2st.saving.checks import SYMBOLIC
from dy2st.saving.lists import Rows
from dy2st.saving.values import (
    ON_SIZES,
    Number,
    as_tensor,
    on_sizes,
    translated_errors,
    unsaveable,
)
from sot.private_torch import exporter, shares_storage, version
from sot.report import Place, is_library
from sot.trace.codegen import Recording
from sot.trace.symbols import Constant, Node, symbols_in
from sot.trees import leaves, map_leaves
from sot.whole.entry import Variant, WholeEntry, WholeSegment
from sot.whole.errors import OperatorFailed, WholeGraphError

Sizes = Sequence[Callable[[int], int]]
# What to try for the free sizes, by dimension. The first with which the target works is taken.
_SIZES: Sizes = (lambda dim: 3 + 2 * dim, lambda dim: 4, lambda dim: 64)


def export(target: Any, function: Callable[..., Any], specs: Sequence[Spec]) -> Any:
    """`function` is what `target` runs, and gives the parameters' names."""
    job = _Job(target, function, specs)
    with torch.inference_mode(False), torch.enable_grad(), recurrent.of_any_length():
        exported = job.export(job.flat)
        with checks.collected(job.place), translated_errors():
            small_sizes.cover(exported, job.export_at)
            exporter.tell_apart(exported, checks.input_sizes(exported))
    for module in exported.graph_module.modules():
        if isinstance(module, GraphModule):
            module.recompile()
    exporter.drop_unused_ranges(exported)
    return exported


class _Job:
    """What all exports of one target share."""

    def __init__(self, target: Any, function: Callable[..., Any], specs: Sequence[Spec]) -> None:
        pairs = InputCheck(function, specs)._pairs
        slots = [slot for slot, spec in pairs if spec is not None]
        self.flat: list[InputSpec] = []
        self._trees = [_number(spec, self.flat) for _, spec in pairs if spec is not None]
        positional = 0
        while positional < len(slots) and slots[positional].position == positional:
            positional += 1
        named = zip(slots[positional:], self._trees[positional:], strict=True)
        keywords = {slot.keyword: tree for slot, tree in named}
        if None in keywords:
            raise ValueError(
                "input_spec leaves out an argument that can only be passed by position."
            )
        self._fixed = target, self._trees[:positional], keywords
        self._names = [
            s.name if s.name.isidentifier() else f"input_{n}" for n, s in enumerate(slots)
        ]
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.place = code and Place(code.co_filename, code.co_firstlineno, code.co_qualname)
        owner = target if isinstance(target, nn.Module) else getattr(target, "__self__", None)
        self._skeleton = _Skeleton(owner if isinstance(owner, nn.Module) else nn.Module())

    def export(self, flat: list[InputSpec]) -> Any:
        with contextlib.suppress(WholeGraphError), checks.collected(self.place):
            return self._export(flat, branches_on_sizes=True)
        # A test of a free size then holds as it did for the examples, and each call checks that.
        with checks.collected(self.place):
            return self._export(flat, branches_on_sizes=False)

    def export_at(self, sizes: assumptions.Sizes) -> Any:
        """The program with these free sizes fixed, or None if there is none."""
        flat = [
            InputSpec([sizes.get((at, dim), n) for dim, n in enumerate(spec.shape)], spec.dtype)
            for at, spec in enumerate(self.flat)
        ]
        try:
            return self.export(flat)
        except (ValueError, WholeGraphError):
            return None

    def _export(self, flat: list[InputSpec], branches_on_sizes: bool) -> Any:
        fixed, skeleton = self._fixed, self._skeleton
        trace = partial(_trace, fixed, flat, skeleton.example_device, branches_on_sizes)
        segment, examples = trace(_SIZES)
        program = _Program(segment, fixed, skeleton, examples)
        others = _at_small_sizes(trace, fixed, examples, flat)
        program.indifferent = program.outline.indifferent(others)
        skeleton.take(program, self._names)
        free = [
            {dim: torch.export.Dim.DYNAMIC for dim, size in enumerate(spec.shape) if size is None}
            for spec in flat
        ]
        with translated_errors(), exporter.small_sizes():
            arguments, shapes = (tuple(_fill(self._trees, each)) for each in (examples, free))
            exported = torch.export.export(skeleton, arguments, dynamic_shapes=shapes, strict=False)
            checks.explain(exported, pinning.calls(exported))
            pruning.drop_unused(exported.graph_module)
            exporter.spell_out_constants(exported)
            pinning.drop_empty_splits(exported)
            pinning.pin_dtypes(exported)
            strides.ask_at_each_call(pinning.calls(exported))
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
    fixed: Any, flat: list[InputSpec], device: torch.device, branches_on_sizes: bool, sizes: Sizes
) -> tuple[WholeSegment, list[Tensor]]:
    free = {
        f"args[{at}]": [dim for dim, size in enumerate(spec.shape) if size is None]
        for at, spec in enumerate(flat)
    }
    entry, problem = WholeEntry(convert_for_tracing, "eager", free), ""
    for size_of in sizes:
        shapes = [[size_of(dim) if n is None else n for dim, n in enumerate(s.shape)] for s in flat]
        pairs = zip(shapes, flat, strict=True)
        examples = [torch.zeros(shape, dtype=spec.dtype, device=device) for shape, spec in pairs]
        try:
            segment = entry.trace_for_saving(_call, (*fixed, *examples), branches_on_sizes)
        except OperatorFailed as failure:
            problem = problem or str(failure)
            continue
        except WholeGraphError as error:
            if error.code in ("untraceable-call", "not-saveable") and _in_a_library(error.place):
                error.add_note("If the library does this only at first use, call the model once.")
            raise
        if segment.error is None:
            return segment, examples
        problem = problem or segment.error
    raise ValueError(f"On tensors that fit input_spec, the target fails with {problem}")


def _in_a_library(place: Place | None) -> bool:
    return place is not None and is_library(place.file)


def _at_small_sizes(
    trace: Callable[[Sizes], Any], fixed: Any, examples: list[Tensor], flat: list[InputSpec]
) -> Iterator[ranks.Outline]:
    """The traces in which the free sizes of one dimension are 1 or 2."""
    usual = {
        dim: tensor.shape[dim]
        for spec, tensor in zip(flat, examples, strict=True)
        for dim, size in enumerate(spec.shape)
        if size is None
    }
    for dim, size in product(usual, (1, 2)):
        with contextlib.suppress(ValueError, WholeGraphError):
            segment, small = trace([(usual | {dim: size}).__getitem__])
            yield _Program(segment, fixed, _Skeleton(nn.Module()), small).outline


class _Program:
    """The segment's own function, without its guards and side effects."""

    def __init__(
        self, segment: WholeSegment, fixed: Any, skeleton: "_Skeleton", examples: list[Tensor]
    ) -> None:
        recording = segment.recording
        graph = copy.copy(recording.graph)
        graph.generators = []
        recording = Recording(recording.arity, [], graph, [], recording.result)
        self._reasons_on_sizes = _keep_sizes_free(recording)
        self._fixed, self._skeleton = fixed, skeleton
        self._variant = Variant(recording, self._graph)
        # A first run, which stops at the graph, shows which other tensors it reads.
        first, module = Variant(recording, _stop), None
        try:
            first.run(_call, *fixed, *examples)
        except _Inputs as stop:
            module, *inputs = stop.args
            for value in leaves(inputs):
                if isinstance(value, torch.Generator):
                    raise unsaveable(
                        "a torch.Generator", "Draw from the default generator."
                    ) from None
                if isinstance(value, Tensor) and not any(value is given for given in examples):
                    skeleton.adopt(value)
            self._reasons_on_sizes |= any(map(_reasons_on_sizes, ranks.all_nodes(module)))
        self.outline = ranks.Outline.of(first.source.text, module)
        self.indifferent: set[int] = set()

    def __call__(self, *flat: Tensor) -> Any:
        if self._reasons_on_sizes:  # The exporter simplifies as if every free size were positive.
            checks.current().least = 1
            for size in (n for tensor in flat for n in tensor.shape if isinstance(n, SYMBOLIC)):
                message = "this model was saved for sizes of 1 or more"
                checks.require(as_tensor(size) > 0, message, size)
        outcome = self._variant.run(_call, *self._fixed, *flat)
        if type(outcome) is int:
            raise unsaveable("what this function does with a free size", "Fix it in input_spec.")
        return self._plain(outcome[1])

    def _graph(self, module: GraphModule, inputs: list[Any]) -> list[Any]:
        strides.prepare(module)
        control.prepare(module)
        ranks.mark(module, self.indifferent)
        with exporter.one_allowed():
            results = replaying.run(module, map_leaves(self._skeleton.stand_in, inputs))
        for rows in (result for result in results if isinstance(result, Rows)):
            what = f"a returned list, {rows.name}, whose length depends on tensor values"
            raise unsaveable(what, "Return its torch.stack, torch.cat or torch.tensor.")
        return list(map(_returned, results))

    def _plain(self, value: Any, where: str = "") -> Any:
        """Only builtin containers can be loaded where their classes are missing."""
        if isinstance(value, torch.SymBool):
            return as_tensor(value)
        if isinstance(value, (Tensor, int, float, str, *SYMBOLIC)) or value is None:
            return self._skeleton.stand_in(value)
        if isinstance(value, Mapping):
            return {key: self._plain(item, f"{where}[{key!r}]") for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._plain(item, f"{where}[{at}]") for at, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value)]
            return {name: self._plain(getattr(value, name), f"{where}.{name}") for name in names}
        way_out = "Return tensors and numbers, in tuples, lists, dicts or dataclasses."
        raise unsaveable(
            f"a returned {type(value).__name__}{where and ' at result'}{where}", way_out
        )


def _returned(value: Any) -> Any:
    if isinstance(value, Tensor) and exporter.is_view_by_value(value):
        return value.clone()  # Other tools would make the view again, and fail.
    return value.returned() if isinstance(value, Number) else value


def _reasons_on_sizes(node: fx.Node) -> bool:
    is_measure = ranks.name_of(node) in ("size", "numel", "nelement", "len")
    return (
        node.target in (min, max, abs) or is_measure and node.all_input_nodes[0].op != "placeholder"
    )


def _keep_sizes_free(recording: Recording) -> bool:
    """Outside the graph, a builtin such as `max` would decide by the example. Says if one did."""
    found = False
    waiting, seen = list(symbols_in([recording.graph.nodes, recording.result])), set()
    while waiting:
        if (symbol := waiting.pop()) in seen:
            continue
        seen.add(symbol)
        waiting += symbols_in([symbol.args, symbol.writes or []])
        if isinstance(symbol, Node):
            waiting += symbols_in(symbol.kwargs)
        elif symbol.form.is_call and isinstance(callee := symbol.args[0], Constant):
            if any(callee.value is function for function in ON_SIZES):
                symbol.args = Constant(partial(on_sizes, callee.value)), *symbol.args[1:]
                found |= callee.value in (min, max, abs)
    return found


class _Inputs(BaseException):
    pass


def _stop(module: GraphModule, inputs: list[Any]) -> None:
    raise _Inputs(module, *inputs)


class _Skeleton(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        places: dict[int, tuple[nn.Module, str]] = {}
        originals: dict[int, Tensor] = {}
        # Behind a function, the exporter does not take a table for state of the module.
        self._places, self._originals = lambda: places, lambda: originals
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
        stored = tensor
        if tensor.is_conj() or tensor.is_neg():  # The file has the memory, and not these flags.
            stored = tensor.detach().resolve_conj().resolve_neg()
            if isinstance(tensor, nn.Parameter):
                is_tied = id(tensor) in self._places()
                stored = (
                    self.stand_in(tensor) if is_tied else nn.Parameter(stored, tensor.requires_grad)
                )
        if isinstance(stored, nn.Parameter):
            owner.register_parameter(name, stored)
        else:
            owner.register_buffer(name, stored.detach(), is_persistent)
        self._originals()[id(tensor)] = tensor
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
        weights = self._originals().values()
        resolved = [tensor for tensor in weights if tensor.is_conj() or tensor.is_neg()]
        pairs = [(a, b) for a in resolved for b in weights if a is not b and shares_storage(a, b)]
        parted = [tensor for pair in pairs for tensor in pair]

        def forward(*args: Any) -> Any:
            before = [version(self.stand_in(tensor)) for tensor in parted]
            inputs = dict(_flatten(args, names))
            checks.current().name_sizes(inputs)
            result = program(*inputs.values())
            if before != [version(self.stand_in(tensor)) for tensor in parted]:
                what = "a write in place to a tensor that has a conjugate view"
                raise unsaveable(what, "Call conj() inside the function.")
            return result

        parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def _flatten(trees: Iterable[Any], names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    for name, tree in zip(names, trees, strict=True):
        if isinstance(tree, Tensor):
            yield name, tree
        elif tree:
            items = tree if isinstance(tree, dict) else dict(enumerate(tree))
            yield from _flatten(items.values(), [f"{name}[{key!r}]" for key in items])
