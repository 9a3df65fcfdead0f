"""The ways to keep code out of tracing."""

import types

import pytest
import torch
from torch.testing import assert_close

import sot
from dy2st import enable_to_static, ignore_module, not_to_static, to_static

X = torch.arange(3.0)


def breaks_around(callee):
    sot.OpcodeExecutorCache().clear()
    static = to_static(lambda x: callee(x + 1) * 2)
    for step in range(3):
        assert_close(static(X + step), callee(X + step + 1) * 2)
    return sot.stats().breaks


def test_marked_function_is_a_break():
    def helper(x):
        return x.sin()

    assert breaks_around(helper) == 0
    assert not_to_static(helper) is helper
    assert breaks_around(helper) == 1


def test_marked_methods_are_breaks():
    class Helpers:
        @not_to_static()
        def method(self, x):
            return x.cos()

        @not_to_static
        @staticmethod
        def static(x):
            return x.tan()

    assert breaks_around(Helpers().method) == breaks_around(Helpers.static) == 1


@pytest.mark.parametrize("listed", [False, True])
def test_function_of_an_ignored_module_is_a_break(listed):
    module = types.ModuleType(f"ignored_library_{listed}")
    exec(compile("def helper(x): return x.exp()", module.__name__, "exec"), vars(module))
    assert breaks_around(module.helper) == 0
    ignore_module([module] if listed else module)
    assert breaks_around(module.helper) == 1


def test_enable_to_static(monkeypatch, is_traced):
    monkeypatch.setenv("ENABLE_TO_STATIC", "1")
    static = to_static(lambda x: x + 1)
    enable_to_static(False)
    assert not is_traced(static, X)
    with sot.enable_to_static_guard(True):
        assert is_traced(static, X)
    enable_to_static(True)
    assert is_traced(static, X)


@pytest.mark.parametrize(
    ("switch", "argument", "message"),
    [
        (not_to_static, torch.nn.ReLU(), "mark its class's forward"),
        (not_to_static, 3, "not int"),
        (ignore_module, "numpy", "not str"),
        (ignore_module, torch.nn.Sequential(), "not Sequential"),
        (enable_to_static, "no", "True or False"),
    ],
)
def test_bad_argument(switch, argument, message):
    with pytest.raises(TypeError, match=message):
        switch(argument)
