"""Each test pins one row of docs/differences.md, in that page's order."""

import copy
import gc
import re
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import sot
from dy2st import to_static


def third(function, *args, **options):
    """What a wrapped function gives once its cached segments serve it."""
    wrapped = to_static(function, **options)
    result = [wrapped(*args) for _ in range(3)][-1]
    assert sot.stats().hits
    return result


def frame_of(function):
    def catch():
        try:
            function()
        except KeyError as error:
            return error.__traceback__.tb_next

    return catch


def test_traceback_locals():
    def fail():
        secret = 1
        try:
            raise KeyError(secret)
        finally:
            pass

    eager, ours = frame_of(fail)(), third(frame_of(fail))
    assert "secret" in eager.tb_frame.f_locals and "secret" not in ours.tb_frame.f_locals
    assert ours.tb_lineno == eager.tb_lineno == ours.tb_frame.f_lineno != eager.tb_frame.f_lineno


def test_caller_locals():
    def peek():
        return "secret" in sys._getframe(1).f_locals, sys._getframe(1).f_code.co_name

    def outer():
        secret = 1
        return *peek(), secret

    assert (outer(), third(outer)) == ((True, "outer", 1), (False, "outer", 1))


def test_extra_frames():
    def caller():
        return sys._getframe(1).f_code.co_name

    assert caller() == "test_extra_frames" != third(caller)


def test_operator_warnings():
    def noisy(x):
        return nn.functional.softmax(x) + 1

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrapped = to_static(noisy, backend="hostgraph")
        for _ in range(8):
            wrapped(torch.ones(2))
    assert sot.stats().replays
    assert 0 < len(caught) < 8 and caught[0].filename != __file__


def test_unused_tensors():
    def work(x, references):
        doubled = x * 2
        references.append(weakref.ref(doubled))
        print(end="")
        return references[-1]() is None

    assert (work(torch.ones(2), []), third(work, torch.ones(2), [])) == (False, True)


def test_late_finalizers():
    class Counted:
        alive = 0

        def __del__(self):
            Counted.alive -= 1

    def make():
        Counted.alive += 1
        return {"held": Counted()}

    def work():
        box = make()
        print(end="")
        del box
        return Counted.alive

    assert (work(), third(work), Counted.alive) == (0, 1, 0)


def test_object_internals():
    def computed(number):
        return number + 1

    wrapped = to_static(computed)
    assert computed(10**20) is not computed(10**20)
    assert [wrapped(10**20) for _ in range(2)][1] is wrapped(10**20)


def test_length_hints():
    class Sized:
        asked = 0

        def __iter__(self):
            return iter([1, 2])

        def __len__(self):
            self.asked += 1
            return 2

    eager, ours = Sized(), Sized()
    assert list(eager) == third(lambda sized: list(sized), ours)
    assert eager.asked > 0 == ours.asked


def test_set_order():
    def listed(members):
        members.add(8)
        return list(members)

    def shrunk():
        members = set(range(1, 20))
        for number in range(3, 20):
            members.remove(number)
        return members

    wrapped = to_static(listed)
    assert listed({1, 2}) == wrapped({1, 2}) == [8, 1, 2]
    assert (listed(shrunk()), wrapped(shrunk())) == ([1, 2, 8], [8, 1, 2])


def test_colliding_keys():
    class Key(str):
        compared = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Key.compared += 1
            return False

    table = {Key("a"): 1}
    assert third(lambda: "a" in table) is False
    wrapped, Key.compared = to_static(lambda: ("a" in table, "a" in table)), 0
    wrapped(), wrapped()
    Key.compared = 0
    assert "a" not in table
    one_lookup, Key.compared = Key.compared, 0  # With some hash seeds it meets the key twice.
    assert wrapped() == (False, False) and Key.compared == one_lookup


def test_later_writes():
    def work(target, other, source):
        other.add_(1)
        try:
            target[:2].copy_(source)
        except RuntimeError:
            return "refused"
        return "copied"

    wrapped, x = to_static(work, backend="eager"), torch.zeros(3)
    assert [wrapped(x, torch.zeros(1), torch.ones(2)) for _ in range(3)] == ["copied"] * 3
    assert work(x, torch.zeros(1), x[1:]) == "refused"
    with pytest.raises(RuntimeError, match="single memory location"):
        wrapped(x, torch.zeros(1), x[1:])


def test_custom_function_context():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            seen.append(type(context).__name__)
            return x * 2

    seen = []
    Double.apply(torch.ones(2))
    third(lambda x: Double.apply(x), torch.ones(2))
    assert seen[0] == "DoubleBackward" != seen[-1]


def test_autograd_internals():
    def work(x):
        return x.add_(1).mul_(2).sin()

    wrapped, eager, ours = to_static(work, backend="hostgraph"), torch.ones(2), torch.ones(2)
    for _ in range(4):
        wrapped(torch.ones(2))
    torch.testing.assert_close(wrapped(ours), work(eager))
    assert (eager._version, ours._version) == (2, 1)


def test_profiler():
    def names(function):
        with torch.profiler.profile() as profile:
            function(torch.ones(2, 2))
        return {event.name for event in profile.events()}

    def work(x):
        return x.T.contiguous().sin()

    wrapped = to_static(work, backend="hostgraph")
    for _ in range(4):
        wrapped(torch.ones(2, 2))
    assert "aten::permute" in names(work) - names(wrapped)


def test_module_lifetime():
    gc.disable()
    try:
        reference = weakref.ref(to_static(nn.Linear(2, 2)))
        assert reference() is not None
    finally:
        gc.enable()
    gc.collect()
    assert reference() is None


def test_shallow_copies():
    original = to_static(nn.PReLU())
    twin = copy.copy(original)
    twin._parameters = {"weight": nn.Parameter(torch.tensor([2.0]))}
    assert twin(torch.tensor([-1.0])).item() == -0.25


def test_the_page_and_the_tests_agree():
    page = (Path(__file__).parents[2] / "docs/differences.md").read_text()
    tests = [name for name in globals() if name.startswith("test_")][:-1]
    assert re.findall(r"^\| `(test_\w+)`", page, re.MULTILINE) == tests
