"""Frames, lifetimes and the order of sets, as code outside the trace sees them."""

import ctypes
import sys
import types
import weakref
from collections import deque

import pytest
import torch

import sot
from dy2st import not_to_static, to_static

X = torch.ones(3)
args = "a global"


def results(function, inputs, **options):
    wrapped = to_static(function, **options)
    found = [wrapped(*given) for given in inputs]
    assert sot.stats().hits
    return found


@not_to_static
def callers_locals(depth=1):
    return dict(sys._getframe(depth).f_locals)


class TestLocals:
    def test_unread_local_keeps_its_memory(self):
        def work(x):
            held = [x * 2]
            if x.sum() > 0:
                address, reference = held[0].data_ptr(), weakref.ref(held[0])
            print(end="")
            return reference() is not None and ctypes.c_float.from_address(address).value

        assert results(work, [(X,)] * 3) == [2.0] * 3

    def test_helper_sees_exactly_the_locals(self):
        def inner(x, *rest):
            cell, gone, dead = 1, 2, x * 2  # noqa: F841
            del gone
            if x.sum() > 0:
                mine, outer = callers_locals(), callers_locals(2)
            return mine, list(outer), (lambda: cell)()

        def work(x):
            name = "work"  # noqa: F841
            return inner(x, 5)

        for mine, outer, _ in results(work, [(X,)] * 3):
            assert mine.pop("dead").tolist() == [2.0] * 3 and mine.pop("x") is X
            assert (mine, outer) == ({"rest": (5,), "cell": 1}, ["x", "name", "inner"])

    def test_traced_helper_evaluates_in_its_caller(self):
        def evaluate(text):
            caller = sys._getframe(1)
            return eval(text, caller.f_globals, caller.f_locals)

        def work(x, scale):
            return evaluate("(x * scale).sum().item(), args")

        assert results(work, [(X, 1), (X, 2), (X, 3)]) == [(3 * n, args) for n in (1, 2, 3)]


class Noisy:
    """Notes its end in a list."""

    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("end")


class Slotted:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held


class Plain:
    pass


def watched(log):
    weakref.finalize(plain := Plain(), log.append, "end")
    return plain


DROPS = {
    "clear": (lambda o: [1, o], lambda box: box.clear()),
    "pop": (lambda o: [o], lambda box: box.pop()),
    "item": (lambda o: [o, 1], lambda box: box.__setitem__(0, 2)),
    "slice": (lambda o: [1, o], lambda box: box.__delitem__(slice(1, None))),
    "full deque": (lambda o: deque([o], 1), lambda box: box.append(1)),
    "dict": (lambda o: {"a": 1, "b": o}, lambda box: box.clear()),
    "nested": (lambda o: {"a": {"b": [o]}}, lambda box: box.update(a=None)),
    "set": (lambda o: {o}, lambda box: box.clear()),
    "attribute": (lambda o: types.SimpleNamespace(a=o), lambda box: setattr(box, "a", 1)),
    "slot": (lambda o: Slotted(Slotted(o)), lambda box: setattr(box, "held", 1)),
}


class TestFinalizers:
    @pytest.mark.parametrize("make", [Noisy, watched])
    @pytest.mark.parametrize("way", DROPS)
    def test_object_leaves_a_container(self, way, make):
        pack, drop = DROPS[way]

        def work(x, box, log):
            drop(box)
            return x + len(log)

        wrapped = to_static(work)
        for has_one in (False, False, True, True, True):
            log = []
            box = pack(make(log) if has_one else Plain())
            assert wrapped(X, box, log)[0] == 1 + has_one

    def test_deque_is_extended_once(self):
        def work(box, log):
            box.extend([1, 2])
            return list(box), len(log)

        wrapped = to_static(work)
        for log in ([], [], []):
            box = deque([0, Noisy(log), 0], 3)
            assert wrapped(box, log) == ([0, 1, 2], 1)

    def test_locals_end_with_their_frame(self):
        def scoped(x, log):
            boxed = [Noisy(log)]  # noqa: F841
            return x * 2

        def work(x, log):
            y = scoped(x, log) + len(log)
            box = {"held": Noisy(log)}
            del box
            return (y * len(log))[0].item()

        assert results(work, [(X, []) for _ in range(3)]) == [6.0] * 3


class TestSets:
    def test_new_set_of_objects(self):
        def work(x, items):
            unique = set(items)
            return unique, list(unique), x + 1

        batches = [(X, [Plain() for _ in range(6)]) for _ in range(8)]
        assert all(list(unique) == listed for unique, listed, _ in results(work, batches))

    def test_set_of_new_objects(self):
        def work(x):
            made = {Plain() for _ in range(6)}
            return made, [item for item in made], x + 1

        assert all(list(made) == listed for made, listed, _ in results(work, [(X,)] * 5))
        with pytest.raises(Exception, match="set-order"):
            to_static(work, full_graph=True)(X)

    @pytest.mark.parametrize("change", [lambda s: s.add(8) or s, lambda s: s | {8}])
    def test_past_of_an_outer_set(self, change):
        def shrunk():
            members = set(range(1, 20))
            for number in range(3, 20):
                members.remove(number)
            return members

        def work(members):
            return list(change(members))

        makers = [lambda: {1, 2}, lambda: {1, 2}, shrunk, shrunk]
        assert results(work, [(make(),) for make in makers]) == [work(make()) for make in makers]

    @pytest.mark.parametrize("full_graph", [False, True])
    def test_fixed_order_is_no_break(self, full_graph):
        weights, seen = [torch.ones(3), torch.ones(3)], {"a"}

        def work(x):
            seen.add("b")
            return sum(set(weights), x), [*{"p", "q", x.dtype}], sorted(seen)

        found = results(work, [(X,)] * 3, full_graph=full_graph)
        assert found[-1][1:] == work(X)[1:] and not sot.stats().breaks


def test_error_of_a_length_hint_passes():
    class Endless:
        def __iter__(self):
            return iter([1])

        def __len__(self):
            raise NotImplementedError

    def work(items):
        try:
            return list(items)
        except NotImplementedError:
            return "no length"

    assert results(work, [(Endless(),)] * 3) == ["no length"] * 3
