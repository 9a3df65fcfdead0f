"""Calls, closures, recursion, imports, and the function tools of the standard library."""

import asyncio
import copy
import functools
import inspect
import operator
import sys
import types
import typing

import torch

from dy2st import to_static

from .course import Lesson, agrees, along, attempt, each, falls_back, whole


def every_kind(a, /, b, c=3, *rest, d, e=5, **more):
    return a * b + c + d + e, rest, more


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs), function.__name__

    return wrapper


@logged
def triple(x):
    return x * 3


@to_static
def wrapped_helper(x, shift=1):
    return x.sin() + shift


def nest(x, depth):
    return x + 1 if depth == 0 else nest(x, depth - 1)


class TestCalls(Lesson):
    @whole
    def test_every_kind_of_parameter(x):
        return every_kind(x, 2, d=4), every_kind(x, 1, 2, 3, 4, e=0, d=1, a="more", z=x)

    @whole(each({"d": 1}, {"e": 2, "d": 3, "z": 4}))
    def test_unpacked_arguments(x, keywords):
        return every_kind(*[x], *range(2), *(n for n in (7,)), **keywords, **{"y": 0})

    @whole(each({"a": 1}))
    def test_keywords_are_a_copy(x, keywords):
        def consume(**given):
            return given.pop("a")

        return x * consume(**keywords), keywords

    @agrees
    def test_arguments_that_do_not_fit(x):
        calls = [
            lambda: every_kind(x),
            lambda: every_kind(x, 1, b=2, d=3),
            lambda: every_kind(x, 1, d=1, **{"d": 2}),
            lambda: every_kind(*1),
            lambda: every_kind(**[]),
            lambda: every_kind(x, 1, **{1: 2}),
            lambda: nest(x, 1, 2),
            lambda: x(),
            lambda: len(x, x),
        ]
        return x + 1, [attempt(call) for call in calls]

    @whole
    def test_mutable_default_of_a_new_function(x):
        def collect(item, into=[]):  # noqa: B006
            into.append(item)
            return into

        return collect(x + 1), collect(x + 2)

    @whole
    def test_decorators(x):
        @logged
        def negate(y: torch.Tensor, *, by: int | None = None) -> list[int]:
            """Flip the sign."""
            return -y

        return triple(x), negate(x), negate.__name__, negate.__doc__

    @whole
    def test_wrapped_callee_is_inlined(x):
        return wrapped_helper(wrapped_helper(x), shift=2)

    @agrees
    def test_changing_a_new_function(x):
        def scale(y, by=2):
            return y * by

        scale.calls, first = 1, scale(x)
        scale.__defaults__ = (5,)
        return first, scale(x), scale.calls, str(inspect.signature(scale))


class TestClosures(Lesson):
    @whole
    def test_nonlocal(x):
        count = 0

        def bump(by):
            nonlocal count, x
            count += by
            x = x * count

        bump(1), bump(2)
        return x, count

    @whole
    def test_three_levels(x):
        def outer(a):
            return lambda b: lambda c: x * a + b - c

        return outer(2)(3)(x)

    @whole(raises=NameError)
    def test_empty_cell(x):
        def read():
            return y  # noqa: F821

        y = x + 1
        x += read()
        del y
        return read()

    def test_returned_closures_have_their_own_cells(self):
        @to_static
        def make_counter(x):
            total = x * 2

            def add(step):
                nonlocal total
                total = total + step
                return total.item()

            return add, lambda: total.item()

        counters = [make_counter(torch.tensor(float(start))) for start in range(3)]
        assert [(add(1), add(1), read()) for add, read in counters] == [
            (1, 2, 2),
            (3, 4, 4),
            (5, 6, 6),
        ]


class TestRecursion(Lesson):
    @whole(each([1, [2, {"a": (3, 4)}]], {"b": []}))
    def test_over_a_tree(x, tree):
        def visit(node):
            if isinstance(node, dict):
                return {key: visit(value) for key, value in node.items()}
            if isinstance(node, list | tuple):
                return type(node)(map(visit, node))
            return x * node

        return visit(tree), x + 1

    @agrees(along(600, 600, 600))
    def test_deep(x, depth):
        return nest(x * 2, depth)

    @agrees
    def test_endless(x):
        try:
            return nest(x * 2, -1)
        except RecursionError:
            return x - 1


@functools.lru_cache(maxsize=2)
def ramp(size):
    return torch.arange(size)


@functools.singledispatch
def weight(value):
    return 1


@weight.register
def _(value: str):
    return len(value)


class TestFunctionTools(Lesson):
    @whole
    def test_partial(x):
        add = functools.partial(every_kind, x, d=1, e=2)
        return add(2, e=3), add.args, add.keywords, functools.partial(torch.sum, dim=0)(x)

    @agrees
    def test_partial_of_a_partial(x):
        return functools.partial(functools.partial(every_kind, x, d=1), 2)(e=0)

    @whole(each([1, 2, 3], []))
    def test_reduce(x, numbers):
        total = functools.reduce(operator.mul, numbers, x + 1)
        return total, attempt(functools.reduce, max, numbers)

    @agrees(along(1, 1, 2, 1, 3, 4, 2, 1, 1))
    def test_cache_with_evictions(x, size):
        return x[:size] + ramp(size)

    @agrees(each(1.5, "abc"))
    def test_single_dispatch(x, value):
        return x * weight(value)

    @whole(each([(2, "b"), (1, "a")]))
    def test_operator_module(x, pairs):
        first = sorted(pairs, key=operator.itemgetter(1))[0]
        return operator.attrgetter("T.shape", "ndim")(x[None]), operator.add(x, first[0])

    @agrees(each([3, 1, 2]))
    def test_callbacks_from_c(x, numbers):
        seen = []

        def compare(a, b):
            seen.append((a, b))
            return a - b

        ordered = sorted(numbers, key=functools.cmp_to_key(compare))
        return operator.methodcaller("mul", ordered[0])(x) + len(seen), seen

    @whole(each({"a": [1, 2], "b": types.SimpleNamespace(c=3)}))
    def test_shallow_copy(x, data):
        twin = copy.copy(data)
        twin["a"].append(x + 1)
        twin["z"] = 0
        return twin

    @whole(each({"a": [1, 2], "b": (3, [4])}))
    def test_deep_copy(x, data):
        twin = copy.deepcopy([data, data])
        twin[0]["a"].append(x + 1)
        return twin

    @agrees
    def test_deep_copy_of_a_tensor(x):
        twin = copy.deepcopy({"x": x, "view": x[1:]})
        twin["x"].add_(1)
        return twin

    @whole
    def test_typing_helpers(x):
        return typing.cast(torch.Tensor, x) + 1, typing.TYPE_CHECKING


class TestImports(Lesson):
    @whole
    def test_forms(x):
        import os.path
        from math import pi, sqrt

        import torch.nn.functional as functional

        from . import course

        return functional.relu(x) * sqrt(pi), os.path.sep, course.__name__

    @agrees
    def test_failures(x):
        try:
            import a_module_that_is_absent  # noqa: F401
        except ImportError as error:
            x, first = x + 1, error
        try:
            from math import absent  # noqa: F401
        except ImportError as error:
            return x * 2, first, error.name


async def scaled(x):
    await asyncio.sleep(0)
    return x * 2


class TestFrames(Lesson):
    @agrees
    def test_coroutine_is_left_to_cpython(x):
        return asyncio.run(scaled(x + 1)) + 1

    @whole
    def test_globals(x):
        return globals()["nest"](x, 1)

    @falls_back("frame-inspection")
    def test_locals(x):
        y, count = x + 1, 2
        return dict(locals())

    @falls_back("frame-inspection")
    def test_eval_in_a_callee(x):
        def evaluate(y):
            z = y * 2  # noqa: F841
            return eval("y + z")

        return evaluate(x + 1) - 1

    @agrees
    def test_name_of_the_caller(x):
        def caller():
            return sys._getframe(1).f_code.co_name, sys._getframe(1).f_lineno

        return x + 1, caller()

    @falls_back("frame-inspection")
    def test_fallback_inside_a_loop_and_a_handler(x):
        for step in range(2):
            try:
                x = x + step
                raise KeyError(step)
            except KeyError:
                x = x * len(vars()), sys.exception()
                x = x[0] + x[1].args[0]
        return x
