"""Tensor operations: each runs for real, and becomes a node of the graph."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from sot.executor import handlers
from sot.executor.base import Executor
from sot.executor.pytorch import (
    counters,
    deferred,
    failures,
    late_numbers,
    modes,
    rehearsals,
    subclasses,
    undoing,
)
from sot.executor.pytorch.masks import without_mask
from sot.executor.pytorch.operands import Operands
from sot.executor.pytorch.results import Results, may_share, validate
from sot.executor.pytorch.tensor_table import TensorOperation, describe
from sot.executor.table import NO_KEYWORDS, Keywords, unsupported
from sot.ir.callbacks import stopped
from sot.ops import effects
from sot.ops.calls import operations_in
from sot.private_torch import transforms
from sot.private_torch.autograd import StopRecomputation
from sot.trace import forms
from sot.trace.graph import BY_DATA, BY_SIZES, FIXED
from sot.trace.signals import Break, Raised, Split, Stop
from sot.trace.symbols import GRAPH, START, Node
from sot.trace.trace import Trace, values_of
from sot.trace.values import NONE, TENSORS, Var
from sot.trees import tensors_in


def apply(
    ex: Executor, op: TensorOperation, function: Any, args: Sequence[Var], kwargs: Keywords
) -> Var:
    """Run `function`, the callable behind `op`, on the witnesses and record it."""
    trace, graph = ex.trace, ex.trace.graph
    if op.name in effects.HOST_READS:
        return _read_value(ex, op, args)
    if op.name in effects.NOT_TRACED:
        raise unsupported(f"torch's {op.name}")
    modes.guard_ambient(trace)
    ex.keep_interruptible()
    if late_numbers.is_among(args, kwargs):
        call = op, function, args, kwargs
        op, function, args, kwargs = late_numbers.without(trace, *call) or call
    if op.target is operator.getitem:
        args = [args[0], without_mask(ex, args[0], args[1], apply)]
    if "dropout" in op.stem:  # At a rate of zero it returns its input.
        for arg in (*args, *kwargs.values()):
            if trace.use(arg) is float:
                trace.pin(arg)
    operands = Operands(trace, op.name)
    trees = tuple([operands.convert(arg) for arg in args])
    keywords = {name: operands.convert(value) for name, value in kwargs.items()}
    layout = _result_layout(op, args, kwargs, operands)
    written = _written(op, args, kwargs, operands)
    if rehearsal := rehearsals.running(trace):
        rehearsal.before_operation(op, operands.tensors, written, operands.generators)
    writes_outer = op.custom or any(var.contents.outer for var in written)
    if writes_outer and trace.memo.get("routine"):
        trace.memo["routine wrote"] = True
    reshapes = "out" in kwargs or op.stem in effects.RESHAPES_IN_PLACE
    sources = [(v.value, v.value.shape) for v in written if reshapes and v.symbol.stage != GRAPH]
    keeps_sizes = "out" in kwargs and (layout == FIXED or not sources)
    if writes_outer and reshapes and written and not keeps_sizes:
        raise unsupported("changing the sizes or flags of an outer tensor")
    sharded = subclasses.involved(trace, operands.tensors, op.stem == "gradients")
    if "read later" in trace.memo:
        for var in operands.tensors if op.custom else written:
            if not may_share(trace, var.value).isdisjoint(trace.memo["read later"]):
                raise Split("tensor-value", "a tensor is changed after its value was asked for")
        lasting = writes_outer or op.stem == "gradients" or sharded is not None
        deferred.before_operation(
            trace, operands.tensors, operands.tensors if op.custom else written, lasting, op, layout
        )
    fails = partial(_may_fail, op, operands, layout, args, kwargs)
    may_fail = (writes_outer or graph.wrote_outer) and fails()
    # The first write is either rejected or done, unless it can fail half-way.
    is_lasting = graph.wrote_outer or writes_outer and (may_fail or len(written) != 1)
    if is_lasting and not (may_fail or op.total or sharded) and _refusal_shows(ex, writes_outer):
        may_fail = failures.may_be_refused(trace, operands.tensors, written)
    targets = undoing.targets(trace, op, kwargs, operands.tensors, written) if writes_outer else []
    if may_fail:
        try:
            ex.keep_failure_exact(op)
        except Stop:
            if not undoing.allow_restart(trace, targets):
                raise
            is_lasting, writes_outer, targets = False, False, []
    checks_rank = _ensure_rank(trace, op, operands, layout)
    if written or writes_outer:
        _before_writes(trace, written, operands, writes_outer and not _writes_statistics(op))
    is_known = graph.wrote_outer or layout != FIXED or op.stem == "gradients"
    watcher = sharded.watcher() if sharded and not is_known else None
    node = Node(op.target, trees, keywords)
    try:
        with watcher or nullcontext():
            result = _run(ex, op, function, args, kwargs, operands, written)
    except StopRecomputation:
        _record(ex, node, is_lasting or graph.wrote_outer)
        graph.nodes.append(Node(stopped, (node,)))
        graph.wrote_outer |= writes_outer
        raise Raised(trace.create(StopRecomputation)) from None
    if any(tensor.shape != shape for tensor, shape in sources):
        raise unsupported("changing the sizes of an outer tensor").after(False, result)
    if sharded and (watcher is None or watcher.has_communicated):
        _note_collective(ex, op, not may_fail and fails(), result)
    validate(trace, op, result, layout, bool(written))
    _record(ex, node, is_lasting or graph.wrote_outer)
    if writes_outer or graph.wrote_outer:
        ex.note_lasting(node)
    if writes_outer and not graph.wrote_outer and not sharded:
        graph.first_written = next(filter(None, (var.contents.base for var in written)), None)
    graph.is_final |= targets is None
    graph.writes += targets or ()
    if checks_rank:
        graph.check(Node("dim", (node,)), result.dim())
    for var in written if reshapes else ():
        var.contents.layout = max(var.contents.layout, layout)
    counters.note_writes(trace, op, args, kwargs, written)
    found = Results(trace, op, operands.tensors, written, layout).wrap(result, node)
    if "requires_grad" in (op.stem, *kwargs) and type(result) in TENSORS and result.requires_grad:
        graph.differentiable += [] if _is_wrapped(found) else [found]
    return found


def _refusal_shows(ex: Executor, writes_outer: bool) -> bool:
    """Whether a failure here would skip a handler, or lose a Python write of a graph's result.

    Guarding each write of torch's own code to its state would tax every optimizer step.
    """
    is_torchs_own = writes_outer and ex.frames[-1].is_torch
    return ex.trace.effects.needs_graph and not is_torchs_own or handlers.runs_users_code(ex.frames)


def _read_value(ex: Executor, op: TensorOperation, args: Sequence[Var]) -> Var:
    """A read of a tensor's value is a break, unless it can be worked out or put off."""
    is_plain = len(args) == 1 and type(args[0].value) not in subclasses.SHARDED
    if is_plain and not (_is_wrapped(args[0]) or rehearsals.running(ex.trace)):
        if op.name == "item" and (count := counters.read(ex.trace, args[0])):
            return count
        if op.name == "item" and deferred.waits_as_a_copy(ex.trace, args[0]):
            args = [apply(ex, describe(torch.clone, "clone"), torch.clone, args, NO_KEYWORDS)]
        read = {"item": deferred.item, "__bool__": deferred.condition}.get(op.name)
        if read is not None and (value := read(ex, args[0])):
            return value
    code = "tensor-branch" if op.name == "__bool__" else "tensor-value"
    raise Break(code, "this needs a tensor's value")


def _is_wrapped(var: Var) -> bool:
    return type(var.value) in TENSORS and transforms.is_wrapped(var.value)


def _ensure_rank(trace: Trace, op: TensorOperation, on: Operands, layout: int) -> bool:
    """Break if the result's rank can change unseen. Say whether the graph must check it."""
    if (
        layout == BY_DATA != on.layout
        and op.stem in effects.RANK_BY_SIZES | effects.RANK_BY_ARGUMENTS
    ):
        raise Break("tensor-value", "a tensor's value decides the rank of this result")
    if not _rank_may_change(op, on):
        return False
    trace.graph.ensure_checkable(Node("dim", (), None, on.layout == BY_DATA))
    return True


def _before_writes(trace: Trace, written: list[Var], on: Operands, is_tracked: bool) -> None:
    if is_tracked and torch.is_grad_enabled():
        _guard_history(trace, written, on)
    for var in written:  # Reading a DTensor as a counter could communicate.
        var.contents.is_written |= type(var.value) in subclasses.SHARDED
    counters.before_writes(written)


def _record(ex: Executor, node: Node, is_lasting: bool) -> None:
    """Add a node. A failure that cannot be undone needs the user's stack for its traceback."""
    node.place = ex.place()
    ex.trace.graph.nodes.append(node)
    ex.trace.graph.size += operations_in(getattr(node.target, "__name__", None))
    ex.progress()
    if is_lasting:
        node.stack = ex.call_stack() or (ex.frames[-1].stub(),)
        node.modes = modes.left_by_failure(ex) if ex.trace.graph.modes else ()


def _note_collective(ex: Executor, op: TensorOperation, may_fail: bool, result: Any) -> None:
    """Other ranks have seen the operation, so like a write it must never be repeated."""
    if may_fail:
        try:
            ex.keep_failure_exact(op)
        except Stop:
            stop = Break("failure-after-write", f"{op.name} can fail after it has communicated")
            raise stop.after(False, result) from None
    ex.trace.graph.wrote_outer = True


def _run(
    ex: Executor,
    op: TensorOperation,
    function: Any,
    args: Sequence[Var],
    kwargs: Keywords,
    on: Operands,
    written: list[Var],
) -> Any:
    values = [arg.value for arg in args]
    keywords = {name: value.value for name, value in kwargs.items()}
    random = op.custom or effects.RANDOM.search(op.stem)
    before = modes.generator_states(on.generators) if random else None
    try:
        result = ex.operate(op, function, values, keywords, written)
    except Exception as error:
        if type(error) is StopRecomputation and ex.trace.memo.get("routine"):
            if before is not None:
                modes.note_draws(ex.trace, before, on.generators, False)
            raise
        stop = Break("tensor-error", f"{op.name} raised {type(error).__name__} while tracing")
        raise stop.after(True, error.with_traceback(None)) from None
    if before is not None:
        is_sampler = not (op.custom or effects.RANDOM_IF_ASKED.search(op.stem))
        may_draw_later = is_sampler or not all(t.numel() for t in values_of(on.tensors))
        modes.note_draws(ex.trace, before, on.generators, may_draw_later)
    return result


def _result_layout(op: TensorOperation, args: Sequence[Var], kwargs: Keywords, on: Operands) -> int:
    stem = op.stem
    if op.custom or stem in effects.DATA_DEPENDENT or _sizes_come_from_values(op, args, kwargs, on):
        return BY_DATA
    if _is_elementwise(stem) or not on.free_ints and stem in _FLOAT_OPERANDS:
        return on.layout
    return max(on.layout, BY_SIZES) if on.free_ints or on.free_floats else on.layout


def _is_elementwise(stem: str) -> bool:
    """Whether numbers among the arguments are operands, which decide no size."""
    takes_numbers = effects.TAKES_A_DIM.search(stem) or effects.TAKES_SIZES.search(stem)
    return (stem in effects.OPERANDS_ONLY or stem in ("div", "pow")) and not takes_numbers


_FLOAT_OPERANDS = frozenset({"full", "full_like", "new_full", "tensor", "as_tensor"})


def _sizes_come_from_values(
    op: TensorOperation, args: Sequence[Var], kwargs: Keywords, on: Operands
) -> bool:
    stem = op.stem
    if op.total or op.name.startswith("_foreach_"):
        return False
    if stem == "where":
        return len(args) + len(kwargs) == 1
    if stem in ("min", "max") and len(args) == len(on.tensors) == 2:
        return False
    if stem == "full" and args and not tensors_in(args[0].value):
        return False
    if stem == "one_hot":
        classes = args[1] if len(args) > 1 else kwargs.get("num_classes")
        return classes is None or not classes.known or classes.value == -1
    if stem == "repeat_interleave":
        return len(on.tensors) > 1 or len(args) + len(kwargs) == 1
    if stem == "getitem":
        return _selects_by_value(args[1].value)
    if effects.TAKES_A_DIM.search(stem):
        return type((args[1] if args[1:] else kwargs.get("dim", NONE)).value) in TENSORS
    if stem in effects.OPERANDS_ONLY or stem in effects.INDEXING:
        takes_sizes = effects.TAKES_SIZES.search(stem)
        return bool(takes_sizes) and not all(
            t.is_floating_point() or t.numel() > 1 for t in values_of(on.tensors)
        )
    has_subject = op.takes_tensor_first or stem.endswith("_like") or stem == "as_tensor"
    first = 1 if args and type(args[0].value) in TENSORS and has_subject else 0
    # torch's C parser takes a tensor for a number only if it has one element.
    given = [*zip(op.parameters, args, strict=False), *kwargs.items()]
    reads_lists = stem in effects.SIZES_FROM_INTEGERS or any(
        name in op.not_tensors and type(var.value) in TENSORS for name, var in given
    )
    return any(
        tensor.ndim == 0 or not tensor.is_floating_point() and (reads_lists or tensor.numel() == 1)
        for tensor in values_of(on.tensors[first:])
    )


def _selects_by_value(index: Any) -> bool:
    if isinstance(index, tuple | list):
        return any(map(_selects_by_value, index))
    if type(index) is slice:
        return any(type(part) in TENSORS for part in (index.start, index.stop, index.step))
    return type(index) in TENSORS and index.dtype in (torch.bool, torch.uint8)


def _written(op: TensorOperation, args: Sequence[Var], kwargs: Keywords, on: Operands) -> list[Var]:
    """The tensors that an operation writes to."""
    if op.custom:
        return []
    if "out" in kwargs and kwargs["out"].value is not None:
        return _tensors_in(kwargs["out"], on)
    flag = dict(zip(op.parameters, args, strict=False)).get("inplace") or kwargs.get("inplace")
    if op.in_place or flag is not None and flag.value:
        return _tensors_in(args[0], on) if args else on.tensors
    everything = [*args, *kwargs.values()]
    if _writes_statistics(op):
        flags = [var.value for var in everything if type(var.value) is bool]
        training = not flags or flags[0]
        return on.tensors[1:] if training and len(on.tensors) > 1 else []
    if op.name.startswith("embedding"):
        limit = args[3] if len(args) > 3 else kwargs.get("max_norm", NONE)
        return on.tensors if type(limit.value) in (int, float) else []
    return []


def _writes_statistics(op: TensorOperation) -> bool:
    """Running statistics are written without the schema saying so, and autograd does not see it."""
    return "batch_norm" in op.name or "instance_norm" in op.name or "fused_moving" in op.name


def _tensors_in(var: Var, on: Operands) -> list[Var]:
    values = var.value if isinstance(var.value, tuple | list) else [var.value]
    wanted = set(map(id, values))
    return [tensor for tensor in on.tensors if id(tensor.value) in wanted]


def _guard_history(trace: Trace, written: list[Var], on: Operands) -> None:
    """Autograd refuses a write to a leaf, and any other may make its aliases require grad."""
    for var in () if "history written" in trace.memo else written:
        if var.value.requires_grad and var.symbol.stage == START and not var.contents.is_written:
            trace.guard_that(var.value.is_leaf, forms.IS_LEAF, var.symbol)
    if any(var.value.requires_grad for var in on.tensors):
        trace.memo.setdefault("history written", []).extend(written)


def _may_fail(
    op: TensorOperation, on: Operands, layout: int, args: Sequence[Var], kwargs: Keywords
) -> bool:
    """Whether an operation that ran in this call might raise in another with the same guards."""
    if op.total or op.name in effects.TAKE_ANY_TENSOR:
        return False
    if layout != FIXED or failures.checks_values(op, args, kwargs):
        return True
    if on.free_floats and not _is_elementwise(op.stem):
        return True
    has_free_number = on.free_ints or on.free_floats
    if has_free_number and op.stem in effects.CHECKS_NUMBERS:
        return True
    if has_free_number and op.stem in effects.CONVERTS_NUMBERS:
        return any(var.value.dtype in effects.NARROW_DTYPES for var in on.tensors)
    if op.stem in effects.OPERANDS_ONLY or len(on.tensors) < 2 and op.stem not in effects.INDEXING:
        return False
    # An accelerator reports a bad index later, and fatally, so no handler could tell.
    return any(var.value.is_cpu and not var.value.is_floating_point() for var in on.tensors)


def _rank_may_change(op: TensorOperation, on: Operands) -> bool:
    if op.stem in effects.RANK_BY_SIZES:
        return on.layout != FIXED or on.free_ints
    return op.stem in effects.RANK_BY_ARGUMENTS and on.free_ints
