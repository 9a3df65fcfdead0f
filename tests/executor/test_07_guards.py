"""Whatever a trace read may change before the next call, and that call must see it."""

import builtins
import contextvars
import functools
import math
import os
import sys
import types
from unittest import mock

import torch
from torch import nn

from dy2st.testing import test_sot_only

from .course import Lesson, agrees, along, attempt, each, vectors, whole

SCALE = 2
THIS = sys.modules[__name__]


class Changing(Lesson):
    def assert_follows(self, program, *changes):
        """Check the program before each change, during it, and after it is undone."""
        x = vectors()[0]
        before = repr(program(x))
        self.assert_whole(program)
        for change in changes:
            with change:
                assert repr(program(x)) != before, "the change has no effect"
                self.assert_whole(program)
        self.assert_whole(program)


def patch(target, name, value):
    return mock.patch.object(target, name, value, create=True)


class swapped:
    """Sets an attribute that cannot be deleted afterwards."""

    def __init__(self, target, name, value):
        self.target, self.name, self.value = target, name, value

    def __enter__(self, *error):
        earlier = getattr(self.target, self.name)
        setattr(self.target, self.name, self.value)
        self.value = earlier

    __exit__ = __enter__


class TestNames(Changing):
    def test_global(self):
        values = 3, 2.5, torch.ones(4)
        self.assert_follows(lambda x: x * SCALE, *[patch(THIS, "SCALE", v) for v in values])

    def test_builtin_is_shadowed_or_replaced(self):
        self.assert_follows(
            lambda x: x + round(2.2),
            patch(THIS, "round", math.ceil),
            patch(builtins, "round", lambda *_: 7),
        )

    def test_function_of_a_module(self):
        self.assert_follows(
            lambda x: torch.sin(x).cos() * math.tau,
            patch(torch, "sin", torch.tanh),
            patch(torch.Tensor, "cos", lambda self: self + 1),
            patch(math, "tau", 1.0),
        )

    def test_operator_of_tensors(self):
        self.assert_agrees(lambda x: x.sin() - 1)
        with patch(torch.Tensor, "__sub__", lambda self, other: self * 5):
            self.assert_agrees(lambda x: x.sin() - 1)

    test_operator_of_tensors = test_sot_only(test_operator_of_tensors)

    def test_cell(self):
        activate = torch.relu

        def program(x):
            return activate(x)

        cell = program.__closure__[0]
        values = torch.tanh, lambda x: -x, nn.Sigmoid(), torch.Tensor.exp
        self.assert_follows(program, *[swapped(cell, "cell_contents", v) for v in values])

    def test_closures_of_one_code(self):
        def comparing(compare):
            return lambda x: compare(x, 1)

        for compare in (torch.Tensor.__lt__, torch.Tensor.__ge__, torch.eq):
            self.assert_whole(comparing(compare))

    def test_one_code_with_other_globals(self):
        def program(x):
            return x * SCALE

        for scale in (1, 5):
            twin = types.FunctionType(program.__code__, {"SCALE": scale})
            self.assert_whole(lambda x, twin=twin: twin(x))

    def test_defaults_and_code(self):
        def affine(x, slope=2, *, offset=1):
            return x * slope + offset

        def edited(x, slope=2, *, offset=1):
            return x - slope

        self.assert_follows(
            lambda x: affine(x),
            swapped(affine, "__defaults__", (3,)),
            swapped(affine, "__defaults__", (0, 4)),
            mock.patch.dict(affine.__kwdefaults__, offset=5),
            swapped(affine, "__code__", edited.__code__),
        )

    def test_partial(self):
        total = functools.partial(torch.sum, dim=0)
        self.assert_follows(lambda x: total(x), mock.patch.dict(total.keywords, keepdim=True))

    def test_environment(self):
        self.assert_follows(
            lambda x: x + int(os.environ.get("COURSE_SHIFT", "0")),
            mock.patch.dict(os.environ, COURSE_SHIFT="3"),
        )

    def test_context_variable(self):
        gain = contextvars.ContextVar("gain", default=1)
        for value in (2, 3, torch.ones(4)):
            self.assert_whole(lambda x: x * gain.get())
            gain.set(value)

    def test_imported_module(self):
        def program(x):
            from course_plugin import scale

            return x * scale

        for scale in (2, 3):
            plugin = types.ModuleType("course_plugin")
            plugin.scale = scale
            with mock.patch.dict(sys.modules, course_plugin=plugin):
                self.assert_whole(program)


class Parent:
    scale = 2

    def apply(self, x):
        return x * self.scale


class Child(Parent):
    pass


class Stranger:
    scale = 9
    apply = Parent.apply


class TestClasses(Changing):
    def check_lookups(self, parent, child):
        box = child()
        box.own = 1
        self.assert_follows(
            lambda x: box.apply(x) + box.own + getattr(box, "extra", 0) + bool(box),
            patch(parent, "scale", 3),
            patch(child, "scale", 4),
            patch(box, "scale", 5),
            patch(box, "apply", torch.neg),
            patch(child, "apply", staticmethod(torch.neg)),
            patch(parent, "own", property(lambda self: 6)),
            patch(parent, "__getattr__", lambda self, name: 7),
            patch(parent, "__len__", lambda self: 0),
            swapped(box, "__class__", type("Other", (child,), {"scale": 8})),
            swapped(box, "__dict__", {"own": 2}),
            swapped(child, "__bases__", (Stranger,)),
        )

    def test_lookups_in_global_classes(self):
        self.check_lookups(Parent, Child)

    def test_lookups_in_local_classes(self):
        parent = type("Parent", (), {"scale": 2, "apply": Parent.apply})
        self.check_lookups(parent, type("Child", (parent,), {}))

    def test_descriptor_gains_a_setter(self):
        class Five:
            def __get__(self, instance, owner):
                return 5

        class Box:
            value = Five()

        box = Box()
        box.value = 1
        self.assert_follows(lambda x: x * box.value, patch(Five, "__set__", None))

    def test_constructor(self):
        self.assert_follows(
            lambda x: Child().apply(x),
            patch(Parent, "__init__", lambda self: setattr(self, "scale", 3)),
        )

    def test_key_gains_an_equality(self):
        class Key:
            pass

        first, second = Key(), Key()

        def program(x):
            return x * len({first, second})

        self.assert_whole(program)
        Key.__eq__, Key.__hash__ = lambda self, other: True, lambda self: 0
        self.assert_agrees(program)

    test_key_gains_an_equality = test_sot_only(test_key_gains_an_equality)

    def test_class_is_renamed(self):
        self.assert_follows(
            lambda x: (x + 1, Child.__name__, f"{Child}"), swapped(Child, "__qualname__", "Other")
        )


class TestArguments(Lesson):
    @whole(each(1, True, 1.0, 1 + 0j, (1,), (True,), (1.0,)))
    def test_equal_numbers_of_other_types(x, value):
        return (x > 0) * (value[0] if isinstance(value, tuple) else value)

    @whole(each(0.0, -0.0, 0.0, 1.0, -0.0))
    def test_signed_zero(x, zero):
        return torch.full_like(x, zero).reciprocal(), math.copysign(1, zero), str(zero)

    @whole(each(math.nan, math.inf, -math.inf, float("nan"), 2.0))
    def test_nan_and_infinity(x, fill):
        return x.masked_fill(x < 0, fill), fill != fill, fill in [fill], min(fill, 1)

    @whole(each([1, 2], [1, 3], (1, 2), [1, 2, 3], [[1], 2]))
    def test_sequences(x, items):
        return x + len(items), items[:1], [item * 2 for item in items]

    @whole(each(torch.float32, torch.int64), traces=2)
    def test_dtype(x, dtype):
        return x.to(dtype)

    @whole(each(torch.device("cpu"), "cpu"))
    def test_device(x, device):
        return x + torch.ones(4, device=device)

    @whole(each(slice(1), slice(1, 3), slice(None, None, 2), 0, None, ..., (None, 1)))
    def test_index(x, index):
        return x[index] + 1

    @whole(each(range(2), range(1, 4), range(4, 0, -2)))
    def test_range(x, steps):
        return [x + step for step in steps]

    @whole(each(*[lambda x, by=by: x.roll(by) for by in range(3)]))
    def test_callbacks_with_other_defaults(x, callback):
        return callback(x)

    @whole(each([1].count, [1, 1].count, [0, 1].index, Child().apply, Stranger().apply))
    def test_bound_methods(x, method):
        return x * method(1)

    @whole(along("a", 1, None, [2], Child(), torch.ones(2)), traces=1)
    def test_value_that_is_only_passed_along(x, value):
        return x + 1, value, {"value": [value]}

    @whole(along({"a": 1}, {"a": 1, "b": 2}, {"c": 3, "a": 1}), traces=1)
    def test_keys_that_are_not_read(x, table):
        return x * table["a"]

    @whole(along([1], [1, 2], [1, None, "a"]), traces=1)
    def test_items_that_are_not_read(x, items):
        return x * items[0]

    @whole(along([1, 2], [1, 2], [2], [3, 1, 2], [], [2, 1]))
    def test_last_item(x, items):
        return x + 1, attempt(lambda: items[-1] * items[0])


def layouts():
    base = torch.arange(16.0).view(4, 4)
    plain = base[:2, :2].clone()
    return plain, plain.T, base[2:, ::2], base[0, :2].expand(2, 2), base.flatten()[4:8].view(2, 2)


class TestTensors(Lesson):
    @whole(each(*layouts()))
    def test_strides_and_offset(x, y):
        return (y + 1).stride(), y.reshape(-1), y.contiguous(), y.storage_offset(), y * 2

    @whole(each(torch.ones(4), torch.ones(2, 2), torch.tensor(1.0), torch.ones(4).long()))
    def test_rank_and_dtype(x, y):
        return y / 2 if y.is_floating_point() else y // 2, y.ndim

    @whole(each(torch.ones(4), torch.ones(4, requires_grad=True), nn.Parameter(torch.ones(4))))
    def test_requires_grad(x, y):
        return x * y, (x * y).requires_grad, isinstance(y, nn.Parameter)

    @whole(each(torch.tensor([1j]), torch.tensor([1j]).conj(), torch.tensor([1j])))
    def test_lazy_conjugate(x, z):
        return (z * 2).imag + x

    @agrees(each(torch.ones(4), torch.ones(4).to_sparse()))
    def test_sparse(x, y):
        return x.exp() + (y * 2).to_dense()

    def test_tensor_that_is_changed_in_place(self):
        weight = torch.ones(4)
        changes = [
            lambda: weight.mul_(3),
            lambda: setattr(weight, "data", torch.rand(4)),
            lambda: setattr(weight, "data", torch.rand(4).double()),
            lambda: weight.unsqueeze_(1),
            lambda: weight.requires_grad_(),
            lambda: setattr(weight, "sin", weight.cos),
        ]
        for change in [lambda: None, *changes]:
            change()
            self.assert_whole(lambda x: x * weight.sin())


class TestAmbientState(Changing):
    def test_grad_mode(self):
        weight = torch.ones(4, requires_grad=True)

        def program(x):
            return (x * weight).detach(), (x * weight).requires_grad, torch.is_grad_enabled()

        self.assert_follows(program, torch.no_grad(), torch.inference_mode())

    def test_autocast(self):
        dtypes = torch.bfloat16, torch.float16
        self.assert_follows(
            lambda x: x[None] @ x[:, None], *[torch.autocast("cpu", dtype) for dtype in dtypes]
        )

    def test_default_dtype(self):
        self.addCleanup(torch.set_default_dtype, torch.float32)
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            self.assert_whole(lambda x: (torch.ones(2), x.long() / 2, torch.tensor(1.5)))

    def test_default_device(self):
        self.assert_follows(lambda x: (x + 1, torch.ones(2).is_meta), torch.device("meta"))

    @test_sot_only
    def test_function_mode_sees_every_operation(self):
        class Swapping(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                return (torch.cos if function is torch.sin else function)(*args, **kwargs or {})

        def program(x):
            return torch.sin(x)

        self.assert_whole(program)
        with Swapping():
            self.assert_falls_back(program, "foreign-mode")
