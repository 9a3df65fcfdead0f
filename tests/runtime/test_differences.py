"""Each test pins one row of docs/differences.md, in that page's order."""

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
        return sorted(sys._getframe(1).f_locals)

    def outer():
        numbers, secret = iter([1]), 1
        return peek(), next(numbers) + secret

    assert outer()[0] == ["numbers", "peek", "secret"] and third(outer)[0] == ["peek", "secret"]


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


def test_warnings_and_log_records():
    def work(x):
        warnings.warn("before", stacklevel=1)
        return x.var(0)

    def order(function):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                function(torch.ones(1))
        return [str(warning.message) == "before" for warning in caught[-2:]]

    assert order(work) == [True, False]
    assert order(to_static(work, backend="eager")) == [False, True]


def test_late_finalizers():
    class Noisy:
        def __del__(self):
            log.append("end")

    def work(box):
        box.clear()
        return len(log)

    eager, ours, log = [[[[[[Noisy()]]]]]], [[[[[[Noisy()]]]]]], []
    assert (work(eager), to_static(work)(ours), len(log)) == (1, 1, 2)


def test_object_internals():
    def computed(number):
        return number + 1

    wrapped = to_static(computed)
    assert computed(10**20) is not computed(10**20)
    assert [wrapped(10**20) for _ in range(2)][1] is wrapped(10**20)


def test_length_hints():
    class Sized:
        def __iter__(self):
            return iter([1, 2])

        def __len__(self):
            asked.append(self)
            return 2

    def gather(sized):
        return [*sized]

    eager, ours, asked = Sized(), Sized(), []
    assert gather(eager) == third(gather, ours)
    assert eager in asked and ours not in asked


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


def test_autograd_internals():
    def work(x):
        return x.add_(1).mul_(2).sin()

    wrapped, eager, ours = to_static(work, backend="hostgraph"), torch.ones(2), torch.ones(2)
    for _ in range(4):
        wrapped(torch.ones(2))
    torch.testing.assert_close(wrapped(ours), work(eager))
    assert (eager._version, ours._version) == (2, 1)


def test_assumed_conditions():
    def work(x, flag):
        y = x.sin().cos()
        return y + 1 if flag.any() else y

    wrapped = to_static(work, backend="eager")
    for _ in range(3):
        wrapped(torch.ones(2), torch.tensor(True))
    with torch.profiler.profile() as profile:
        wrapped(torch.ones(2), torch.tensor(False))
    assert [event.name for event in profile.events()].count("aten::sin") == 2


def test_a_refused_update():
    def has_gradient_after_a_refusal(wrap):
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.Adam([weight])

        @wrap
        def step():
            weight.sin().sum().backward()
            optimizer.step()

        for _ in range(4):
            step()
            weight.grad = None
        with torch.inference_mode():
            optimizer.state[weight]["exp_avg"] = torch.zeros(2)
        with pytest.raises(RuntimeError, match="inference tensor"):
            step()
        return weight.grad is not None

    assert has_gradient_after_a_refusal(lambda step: step)
    assert not has_gradient_after_a_refusal(to_static(backend="eager"))


def test_masks():
    def work(x, mask):
        return x.sin().cos()[mask].exp().sin().sum()

    def is_refused(function):
        mask = torch.tensor([True, False, True])
        total = function(torch.ones(3, requires_grad=True), mask)
        mask.logical_not_()
        try:
            total.backward()
        except RuntimeError:
            return True
        return False

    wrapped = to_static(work, backend="hostgraph")
    assert is_refused(work) and not [is_refused(wrapped) for _ in range(5)][-1]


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


def test_the_page_and_the_tests_agree():
    page = (Path(__file__).parents[2] / "docs/differences.md").read_text()
    tests = [name for name in globals() if name.startswith("test_")][:-1]
    subjects = re.findall(r"^\| (?!Subject)([\w ]+) \|", page, re.MULTILINE)
    assert [f"test_{subject.lower().replace(' ', '_')}" for subject in subjects] == tests
