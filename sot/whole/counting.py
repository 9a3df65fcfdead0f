"""`for` loops that can run by an index: over ranges, tensors, growing lists, and zips of them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from inspect import CO_GENERATOR
from typing import Any, NamedTuple

from sot.executor.frames import ITERATORS, Generator
from sot.executor.python import fields, mappings
from sot.executor.python.expressions import compute
from sot.executor.python.sequences import items_of, make_tuple
from sot.executor.pytorch import tensor_attributes
from sot.executor.table import NO_KEYWORDS, Result
from sot.instructions import semantics
from sot.trace import forms
from sot.trace.symbols import JOURNAL, Symbol
from sot.trace.values import DONE, FALSE, TENSORS, Var, literal
from sot.whole import branches, changes, growing, loops, markers, polyfills, regions
from sot.whole.errors import WholeRefusal
from sot.whole.rehearsal import Rehearsal
from sot.whole.stand_ins import is_growing, is_older, is_on_data
from sot.whole.table import PASS, whole

_ZERO, _ONE = literal(0), literal(1)
_POSTPONED = literal(object())


class Indexable(NamedTuple):
    """What iterating gives, as a length and a function of the index."""

    length: Callable[[], Var]
    item: Callable[[Var], Var]


@dataclass(slots=True)
class Counter:
    """The contents of the iterator of such a loop. Its cells make a loop carry its state."""

    label: int
    source: Indexable
    index: Var
    stopped: Var

    def vars(self) -> list[Var]:
        return []


def _apply(ex: Rehearsal, function: Callable[..., Any], *args: Var) -> Var:
    result = ex.call(ex.trace.constant(function), args, NO_KEYWORDS)
    assert result is not None
    return result


def _is_postponed(var: Var) -> bool:
    return (
        type(var.value) is tuple
        and var.fresh
        and var.value[:1] != ()
        and var.value[0] is _POSTPONED.value
    )


def _is_countable(ex: Rehearsal, var: Var) -> bool:
    kind = ex.trace.use(var)
    return (
        kind is range
        or kind in TENSORS
        and var.value.ndim > 0
        or is_growing(var)
        or _is_postponed(var)
    )


def _indexed(ex: Rehearsal, var: Var) -> Indexable:
    trace = ex.trace
    if type(var.value) is range:
        first, stop, step = (fields.field(trace, var, name) for name in ("start", "stop", "step"))
        sign = literal(1 if trace.pin(step) > 0 else -1)
        span = compute(trace, operator.sub, compute(trace, operator.sub, stop, first), sign)
        length = compute(trace, operator.add, compute(trace, operator.floordiv, span, step), _ONE)
        return Indexable(
            lambda: length,
            lambda at: compute(trace, operator.add, first, compute(trace, operator.mul, at, step)),
        )
    if type(var.value) in TENSORS:
        rows = tensor_attributes.call(ex, "size", [var, _ZERO], NO_KEYWORDS)
        return Indexable(lambda: rows, lambda at: _apply(ex, operator.getitem, var, at))
    if is_growing(var):
        return Indexable(lambda: growing.length(ex, var), lambda at: growing.item(ex, var, at))
    _, function, args, keywords = items_of(trace, var)
    given = [*items_of(trace, args), *(value for _, value in mappings.pairs_of(trace, keywords))]
    if function.value is enumerate:
        inner, offset = _indexed(ex, given[0]), [*given, _ZERO][1]
        return Indexable(
            inner.length,
            lambda at: make_tuple([compute(trace, operator.add, offset, at), inner.item(at)]),
        )
    parts = [_indexed(ex, arg) for arg in given]
    return Indexable(
        lambda: _apply(ex, min, *[part.length() for part in [*parts, parts[0]]]),
        lambda at: make_tuple([part.item(at) for part in parts]),
    )


def _make_real(ex: Rehearsal, function: Var, args: list[Var], kwargs: dict[str, Var]) -> Result:
    given = make_tuple(args), mappings.make_keywords(ex.trace, kwargs)
    return ex.run(polyfills.call_postponed, _POSTPONED, function, *given)


@whole(markers.counted)
def _counted(ex: Rehearsal, function: Var, /, *args: Var, **kwargs: Var) -> Result:
    trace = ex.trace
    trace.use(function)
    if function.value is enumerate and args and set(kwargs) <= {"start"}:
        offsets = [*args[1:], *kwargs.values()]
        fits = len(offsets) <= 1 and all(trace.use(offset) is int for offset in offsets)
        fits = fits and _is_countable(ex, args[0])
    else:
        fits = function.value is zip and bool(args) and not kwargs
        fits = fits and all(_is_countable(ex, arg) for arg in args)
    if not fits:
        return _make_real(ex, function, list(args), kwargs)
    keywords = mappings.make_keywords(trace, kwargs)
    return make_tuple([_POSTPONED, function, make_tuple(list(args)), keywords])


@whole(markers.for_loop)
def _for_loop(ex: Rehearsal, label: Var, iterable: Var, may_stop: Var = FALSE) -> Result:
    trace, frame = ex.trace, ex.frames[-1]
    if not _is_countable(ex, iterable):
        return iterable
    if ("unroll", ex.site_of(label.value)) not in ex.hints:
        source = _indexed(ex, iterable)
        may_yield = frame.program.code.co_flags & CO_GENERATOR
        if (
            is_on_data(source.length())
            or not may_yield
            and (may_stop.value or not trace.settle(source.length()))
        ):
            cells = fields.make_cell(trace, _ZERO), fields.make_cell(trace, FALSE)
            counter = Var(iter(()), Symbol(JOURNAL, forms.NOTHING, ()))
            counter.contents = Counter(label.value, source, *cells)
            return counter
    if _is_postponed(iterable):
        return ex.run(polyfills.call_postponed, *items_of(trace, iterable))
    return iterable


@whole(markers.stops)
def _stops(ex: Rehearsal, label: Var, flag: Var) -> Result:
    for var in ex.frames[-1].stack:
        if type(var.contents) is Counter and var.contents.label == label.value:
            fields.write_cell(ex.trace, var.contents.stopped, flag)
            return FALSE
    return branches.cond(ex, label, flag)


@whole(iter)
def _iter(ex: Rehearsal, iterable: Var, *more: Var) -> Result:
    if type(iterable.contents) is Counter:
        return iterable
    if not more and _is_countable(ex, iterable):
        length = _indexed(ex, iterable).length()
        if not ex.trace.settle(length):
            frame = next((frame for frame in reversed(ex.frames) if not frame.hidden), None)
            if frame is not None:
                ex.convert(frame, is_needed=False)
            if is_on_data(length):
                reason = "the number of these items depends on tensor values"
                raise WholeRefusal(
                    "unconverted", reason + ", and only a for statement can go through them"
                )
            if ex.trace.is_for_saving:
                ex.trace.pin(length)
    return PASS


@whole(semantics.advance, next, vars(type(_ for _ in ()))["send"])
def _advance(ex: Rehearsal, iterator: Var, *more: Var) -> Result:
    state = iterator.contents
    if type(state) is Counter:
        return _count(ex, state)
    if isinstance(state, ITERATORS):
        _note_advance(ex, iterator)
    return PASS


def _note_advance(ex: Rehearsal, iterator: Var) -> None:
    """An iterator's position is not merged, so only one path may move it, and nothing later."""
    open_regions, state = ex.trace.regions, iterator.contents
    _, mover = ex.moved.get(id(iterator), (None, None))
    is_older_than_region = bool(open_regions) and is_older(iterator, open_regions[-1].start)
    must_close = is_older_than_region and type(state) is Generator and state.needs_closing
    if must_close or mover is not None and mover not in open_regions:
        raise changes.refusal("the position of an iterator")
    if is_older_than_region:
        ex.moved[id(iterator)] = iterator, open_regions[-1]


def _count(ex: Rehearsal, counter: Counter) -> Var:
    trace, frame = ex.trace, ex.frames[-1]

    def read(cell: Var) -> Var:
        value = fields.read_cell(trace, cell)
        assert value is not None
        return value

    def take() -> Var:
        index = read(counter.index)
        fields.write_cell(trace, counter.index, compute(trace, operator.add, index, _ONE))
        return counter.source.item(index)

    length, stopped = counter.source.length(), read(counter.stopped)
    test = compute(trace, operator.lt, read(counter.index), length)
    if stopped.known and stopped.value:
        test = FALSE
    elif not stopped.known and (not test.known or test.value):
        test = compute(trace, operator.and_, test, compute(trace, operator.not_, stopped))
    regions.arrive(ex, counter.label, True, test)
    if test.known:
        return take() if test.value else DONE

    def enter() -> None:
        fields.write_cell(trace, counter.stopped, FALSE)
        frame.stack.append(take())

    remedy = "unroll", ex.site_of(counter.label)
    try:
        is_rolled = loops.roll(ex, counter.label, test, enter)
    except WholeRefusal as refusal:
        ex.locate(refusal)
        if not is_on_data(length) and not ex.is_new(refusal.remedy):
            refusal.remedy = remedy
        raise
    if is_rolled:
        if not is_on_data(length):
            ex.unrollable.append(remedy)
        return DONE
    fields.write_cell(trace, counter.stopped, FALSE)
    return take()
