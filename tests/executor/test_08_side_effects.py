"""Writes to the world outside the call happen on every call, once, and in eager's order."""

import contextvars
import gc
import logging
import random
import sys
import types
import warnings
import weakref
from collections import deque

import numpy
import torch

import sot
from dy2st import to_static
from dy2st.testing import test_sot_only

from .course import Lesson, agrees, along, each, sharing, vectors, whole

Box = types.SimpleNamespace
CALLS = 0
DEPTH = contextvars.ContextVar("depth", default=0)


class TestObjects(Lesson):
    @whole(sharing([], count=6), traces=1)
    def test_append_does_not_depend_on_the_length(x, log):
        log.append(x + 1)
        return log[-1] * 2

    @whole(sharing(Box(steps=0, total=0.0), count=8), traces=2)
    def test_counters(x, state):
        state.steps += 1
        state.total += 0.5
        return x * state.steps + state.total

    @whole(sharing({}))
    def test_lazy_initialisation(x, cache):
        if "mean" not in cache:
            cache["mean"] = torch.zeros_like(x)
        cache["mean"] = 0.9 * cache["mean"] + 0.1 * x
        return cache["mean"]

    @whole(sharing(Box(a=1, b=2), ["x", "y"]))
    def test_swaps(x, box, pair):
        box.a, box.b = box.b, box.a
        pair[0], pair[1] = pair[1], pair[0]
        return x * box.a

    @whole(sharing(Box(last=None)))
    def test_old_value_is_returned(x, state):
        earlier, state.last = state.last, x + 1
        return earlier

    @whole(sharing({"a": 1, "b": 2}))
    def test_reinsertion_changes_the_order(x, table):
        table["a"] = table.pop("a")
        table["scratch"] = x + 1
        return table.pop("scratch"), list(table)

    @whole(sharing(Box()))
    def test_new_object_is_written_after_it_is_stored(x, state):
        state.items = items = []
        node = Box(items=items)
        items.append(node)
        node.value = x + 1

    @whole(sharing(set(), deque([1, 2, 3])))
    def test_set_and_deque(x, seen, queue):
        seen.add(x.shape[0])
        queue.append(queue.popleft())
        return x + 1

    @agrees(along(*[list(range(5000))] * 3))
    def test_long_list(x, items):
        items.reverse()
        return x * items[0] + sum(items)

    def test_globals_cells_and_classes(self):
        class Counter:
            calls = 0

        @to_static
        def program(x):
            global CALLS, TEMPORARY
            nonlocal calls
            TEMPORARY = 1
            CALLS += TEMPORARY
            del TEMPORARY
            calls += 2
            Counter.calls += 3
            return x + globals()["CALLS"] - start + calls + Counter().calls

        calls, start = 0, CALLS
        assert [int(program(torch.tensor(0))) for _ in range(4)] == [6, 12, 18, 24]
        assert (CALLS - start, calls, Counter.calls) == (4, 8, 12)
        assert "TEMPORARY" not in globals()

    @whole
    def test_context_variable_is_set_and_reset(x):
        token = DEPTH.set(DEPTH.get() + 1)
        try:
            x = x * DEPTH.get()
        finally:
            DEPTH.reset(token)
        return x + DEPTH.get()

    def test_context_variable_stays_set(self):
        latest = contextvars.ContextVar("latest")
        program = to_static(lambda x: latest.set(x + 1))
        for x in vectors():
            token = program(x)
            assert torch.equal(latest.get(), x + 1)
            latest.reset(token)
            assert latest.get(None) is None


class TestTensorWrites(Lesson):
    @whole
    def test_argument(x):
        before = x * 1
        x.mul_(2)[0] = 5
        return before, x + 1, x

    @whole(sharing(torch.zeros(3, 4), Box(row=0), count=6))
    def test_ring_buffer(x, buffer, state):
        buffer[state.row % 3] = x
        state.row += 1
        return buffer.sum(0)

    @whole(sharing(torch.zeros(4)))
    def test_through_views_and_data(x, total):
        total.view(2, 2).T[0].add_(1)
        total.data.mul_(x)
        total.detach()[1:] -= 1
        return total.clone()

    @agrees(sharing(torch.zeros(4)))
    def test_out_argument(x, out):
        torch.add(x, out, out=out)
        return torch.mul(out, 2, out=torch.empty(0))

    @agrees
    def test_changes_of_shape_and_flags(x):
        y = x + 1
        y.unsqueeze_(0)
        x.resize_(2, 2).t_()
        return y.shape, x.shape, x.stride(), x * 2, y.requires_grad_() * 2

    @agrees(sharing(torch.zeros(4, requires_grad=True)))
    def test_data_and_grad_are_assigned(x, weight):
        weight.data = weight.data + x
        weight.grad = x * 2 if weight.grad is None else None
        return weight * 2, weight.grad

    @agrees
    def test_numpy_shares_memory(x):
        y = x + 1
        array = y.numpy()
        y.mul_(2)
        first = float(array[0])
        array[1] = 7
        return y + first, torch.from_numpy(array).add_(1)

    @whole
    def test_constant_is_new_in_every_call(x):
        constant = torch.tensor([1.0, 2.0, 3.0, 4.0])
        constant += x
        return constant, torch.zeros(2)

    @agrees
    def test_version_counter_advances(x):
        before = x._version
        x.add_(1).mul_(2)
        return x._version > before


class TestRandomness(Lesson):
    @whole
    def test_draws_keep_their_order(x):
        torch.rand(2)
        noise = torch.randn_like(x)
        return torch.dropout(x, 0.5, True), noise, torch.randperm(4), x.clone().uniform_()

    @whole(sharing(torch.Generator().manual_seed(1)))
    def test_own_generator(x, generator):
        return x + torch.rand(4, generator=generator)

    @agrees
    def test_seeding_inside(x):
        first = x + torch.rand(4)
        torch.manual_seed(7)
        return first, torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(3))

    @agrees
    def test_forked_state(x):
        with torch.random.fork_rng(devices=[]):
            inside = x + torch.rand(4)
        return inside, x + torch.rand(4)

    @agrees(vectors(8), traces=8)
    def test_python_and_numpy(x):
        return x * random.random() + random.randint(0, 99) + float(numpy.random.rand())


class Noisy:
    def __del__(self):
        print("freed")


@test_sot_only
class TestOutput(Lesson):
    @agrees(sharing([]))
    def test_print_sees_the_state_of_its_moment(x, log):
        log.append(len(log))
        print(log, x.add_(1))
        log[-1] *= 2
        print(log, x.add_(1), file=sys.stdout, end="!")

    def test_warning_names_the_callers_line(self):
        def deprecated(x):
            warnings.warn("old", DeprecationWarning, stacklevel=2)
            return x + 1

        @to_static
        def program(x):
            return deprecated(x * 2)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for x in vectors():
                program(x)
        line = program.__code__.co_firstlineno + 2
        assert [(w.filename, w.lineno) for w in caught] == [(__file__, line)] * 3

    def test_log_record_names_the_function(self):
        @to_static
        def program(x):
            logging.getLogger("course").warning("sum %d", (x + 1).sum())

        with self.assertLogs("course") as logs:
            for size in (2, 2, 3):
                program(torch.ones(size))
        assert [record.getMessage() for record in logs.records] == ["sum 4", "sum 4", "sum 6"]
        assert {record.funcName for record in logs.records} == {"program"}

    @agrees(each(iter(range(9)), iter([1, 2, 3])))
    def test_outer_iterator_advances_once(x, numbers):
        return (x + 1) * next(numbers)


def scaled_by_global(x):
    return x * globals()["WEIGHT"]


@test_sot_only
class TestLifetimes(Lesson):
    @agrees
    def test_finalizer_runs_when_the_last_name_goes(x):
        noisy = Noisy()
        x = x + 1
        print("before")
        del noisy
        print("after")
        return x

    @agrees
    def test_unused_local_lives_to_the_end_of_its_frame(x):
        def hold(y):
            noisy = Noisy()  # noqa: F841
            print("holding")
            return y + 1

        x = hold(x)
        print("after")
        return x

    def test_finalizer_runs_when_a_slot_or_cell_is_written(self):
        class Lease:
            __slots__ = ("inner",)
            ended = 0

            def __del__(self):
                Lease.ended += 1

        @to_static
        def program(x):
            nonlocal lease
            outer.inner = None
            x = x * Lease.ended
            lease = None
            return x + Lease.ended

        outer, results = Lease(), []
        with sot.strict_mode_guard(False):
            for _ in range(6):
                outer.inner, lease = Lease(), Lease()
                results.append(int(program(torch.tensor(1))))
        assert results == [3, 7, 11, 15, 19, 23]

    def test_global_generator_is_replaced(self):
        def batches():
            try:
                yield 2
            finally:
                closed.append(None)

        @to_static
        def program(x):
            global BATCHES
            x = x + 1
            BATCHES = batches()
            return x * next(BATCHES)

        closed = []
        next(globals().setdefault("BATCHES", batches()))
        with sot.strict_mode_guard(False):
            assert [int(program(torch.tensor(n))) for n in range(6)] == [2, 4, 6, 8, 10, 12]
        assert len(closed) == 6
        assert not [record for record in sot.stats().records if record.kind == "fault"]
        globals().pop("BATCHES").close()

    @agrees
    def test_weak_references(x):
        y = x + 1
        reference = weakref.ref(y)
        alive = reference() is y
        del y
        return x * 2, alive, reference() is None

    def test_trace_keeps_no_global_alive(self):
        program = to_static(lambda x: scaled_by_global(x))
        gc.disable()
        self.addCleanup(gc.enable)
        for x in vectors():
            reference = weakref.ref(globals().setdefault("WEIGHT", x + 1))
            assert torch.equal(program(x), x * (x + 1))
            del globals()["WEIGHT"]
            assert reference() is None

    def test_cache_keeps_no_argument_alive(self):
        class Holder:
            pass

        @to_static
        def program(x, holder, callback):
            y = callback(x * holder.weight)
            return y + 1 if y.sum() > 0 else y

        references = []
        for _ in range(3):
            x, holder = torch.ones(2), Holder()
            holder.weight = torch.ones(2)
            result = program(x, holder, lambda y, holder=holder: y + holder.weight)
            references += map(weakref.ref, (x, holder, holder.weight, result))
        del x, holder, result
        gc.collect(1)
        assert [reference() for reference in references] == [None] * 12
        assert sot.stats().fallbacks == 0
