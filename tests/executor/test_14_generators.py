"""Generators: run inside a trace, carried across breaks, and made real when they escape."""

import inspect

import torch

from dy2st import not_to_static, to_static
from dy2st.testing import test_sot_only

from .course import Lesson, agrees, attempt, breaks, each, sharing, signed, vectors, whole


def powers(x, count=3):
    for _ in range(count):
        yield x
        x = x * 2
    return x


def accumulator(total):
    while (item := (yield total)) is not None:
        total = total + item
    return total


def guarded(x, log):
    try:
        log.append("started")
        yield x + 1
        yield x + 2
    except KeyError:
        yield x * 10
    finally:
        log.append("closed")


def leaves(tree):
    if isinstance(tree, list):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


@not_to_static
def opaque(function, *args):
    return function(*args)


class TestInsideATrace(Lesson):
    @whole
    def test_loops_and_builtins(x):
        first, *rest = powers(x)
        return first, rest, sum(powers(x)), torch.stack(tuple(y + 1 for y in powers(x)))

    @whole(sharing([]))
    def test_body_runs_only_when_asked(x, log):
        items = guarded(x, log)
        log.append("made")
        first = next(items)
        log.append("between")
        return first, list(items), list(items)

    @whole
    def test_expression_binds_its_first_iterable_early(x):
        scales, shift = [1, 2], 0
        items = (x * scale + shift for scale in scales)
        scales, shift = [5], 100
        return list(items)

    @whole
    def test_send_and_the_returned_value(x):
        totals = accumulator(x)
        seen = [next(totals), totals.send(x * 2), totals.send(1)]
        return seen, attempt(totals.send, None).value, attempt(next, totals)

    @agrees
    def test_send_a_new_object(x):
        totals = accumulator([])
        next(totals)
        return totals.send([x + 1])

    @agrees
    def test_yield_from(x):
        def outer():
            last = yield from powers(x, 2)
            yield from [last, 0]
            yield (yield from accumulator(x))

        items = outer()
        return [next(items) for _ in range(5)], items.send(x + 1), next(items)

    @whole(each([1, [2, [3]], []], [[[4]]]))
    def test_recursion(x, tree):
        return [x * leaf for leaf in leaves(tree)]

    @whole
    def test_two_are_interleaved(x):
        return [a - b for a, b in zip(powers(x), powers(x + 1, 5), strict=False)]

    @whole(raises=RuntimeError)
    def test_stop_iteration_inside_is_an_error(x):
        def careless():
            yield x.add_(1)
            next(iter(()))

        return list(careless())

    @whole
    def test_error_ends_it(x):
        items = (x * (1 / n) for n in (1, 0, 2))
        return next(items), attempt(next, items), list(items)

    @whole
    def test_each_has_its_own_handled_exception(x):
        def handling():
            try:
                raise KeyError("inside")
            except KeyError:
                yield x + 1
                raise

        items = handling()
        first = next(items)
        return first, attempt(lambda: 1 / 0), attempt(next, items)


class TestControl(Lesson):
    @agrees([(x, [], error) for x, error in each(KeyError("k"), IndexError("i"))])
    def test_throw(x, log, error):
        def outer():
            yield from guarded(x, log)

        items = outer()
        return next(items), attempt(items.throw, error), list(items)

    @agrees(sharing([]))
    def test_close(x, log):
        started, unstarted = guarded(x, log), guarded(x, log)
        first = next(started)
        started.close(), unstarted.close()
        log.append("after")
        return first, list(started), list(unstarted)

    @agrees(sharing([]))
    def test_dropped_generator_is_closed_at_once(x, log):
        for y in guarded(x, log):  # noqa: B007
            break
        log.append("after the loop")
        next(guarded(x, log))
        log.append("after next")
        items = guarded(x, log)
        return y, next(items)

    @agrees(sharing([]), raises=IndexError)
    def test_error_in_the_loop_body_closes_it(x, log):
        try:
            for y in guarded(x, log):
                raise IndexError(y)
        finally:
            log.append("finally")

    @agrees
    def test_misuse(x):
        def itself():
            yield next(items)

        def stubborn():
            try:
                yield x + 1
            finally:
                yield

        items, other = itself(), stubborn()
        first = next(other)
        return first, attempt(next, items), attempt(powers(x).send, 1), attempt(other.close)

    @agrees
    def test_introspection(x):
        items = powers(x + 1)
        states = [inspect.getgeneratorstate(items), inspect.isgenerator(items), items.__name__]
        return next(items), states, items.gi_running, inspect.getgeneratorstate(items)


class TestAcrossBreaks(Lesson):
    @agrees(vectors(4), traces=5)
    def test_break_in_the_body(x):
        return sum(y.sum().item() for y in powers(x, 40))

    @agrees(signed(), traces=8)
    def test_break_in_the_consumer(x):
        for y in powers(x, 9):
            if y.sum() > 20:
                break
        return y

    @breaks(1, [(x, []) for x in signed()])
    def test_waiting_generator_is_carried(x, log):
        items = guarded(x, log)
        first = next(items)
        second = next(items) * (2 if first.sum() > 0 else 3)
        return second, list(items)

    @agrees(signed())
    def test_break_under_yield_from_and_a_handler(x):
        def inner():
            try:
                yield float(x + 1)
            except ValueError:
                yield x * (yield x.sum().item())
                raise

        def outer():
            yield from inner()

        items = outer()
        return next(items), items.send(2), attempt(next, items)

    @agrees
    def test_no_grad_is_left_between_items(x):
        @torch.no_grad()
        def frozen():
            for step in range(2):
                yield x + step, torch.is_grad_enabled()

        return [(item, torch.is_grad_enabled()) for item in frozen()]


class TestEscapes(Lesson):
    @whole(sharing([]))
    def test_returned_half_used(x, log):
        items = guarded(x, log)
        log.append(next(items))
        return items

    @whole
    def test_returned_expression_keeps_its_cells(x):
        y = x + 1
        return (y * n for n in range(3))

    @agrees
    def test_untraced_code_advances_it(x):
        items = powers(x + 1, 4)
        box = [items]
        return next(items), opaque(lambda: next(box[0])), next(items), opaque(list, items)

    @agrees
    def test_untraced_code_reaches_it_through_a_cell(x):
        items = powers(x + 1)
        return next(items), opaque(lambda: next(items)), list(items)

    @test_sot_only
    def test_wrapped_generator_function(self):
        @to_static
        def stream(x):
            yield from guarded(x * 2, log)

        log = []
        program = to_static(lambda x: (x + 1, stream(x)))
        for x in vectors():
            items = program(x)[1]
            assert torch.equal(next(items), x * 2 + 1)
            assert torch.equal(items.throw(KeyError()), x * 20)
            items.close()
        assert log == ["started", "closed"] * 3
