"""Branches, loops, comprehensions and `match`, on values that Python knows."""

from collections import OrderedDict, deque
from dataclasses import dataclass
from enum import Enum

import torch

from .course import Lesson, agrees, along, each, whole


class TestBranches(Lesson):
    @whole(each("relu", "tanh", None))
    def test_elif_chain(x, kind):
        if kind is None:
            x = x + 1
        elif kind == "relu":
            x = x.relu()
        else:
            return x.tanh()
        return x * 2

    @whole(each(0, 1, 0.0, "", "a", None, [], [0], {}, (), range(0), {1}))
    def test_truth(x, value):
        return x + 1 if value else x - 1

    @whole(each((0, "b"), ([1], []), (None, 2)))
    def test_and_or_not_give_an_operand(x, pair):
        left, right = pair
        return x + 1, left and right, left or right, not left, left and right or "neither"

    @whole(each([], [1, 2]))
    def test_assignment_expression(x, items):
        if (count := len(items)) > 1 and (y := x * count) is not None:
            return y
        return x + count

    @whole(each(True, False), raises=UnboundLocalError)
    def test_variable_bound_in_one_branch(x, bind):
        if bind:
            y = x + 1
        return y

    @whole(each(True, False), raises=UnboundLocalError)
    def test_deleted_variable(x, delete):
        y = x + 1
        if delete:
            del y
        return y


class TestLoops(Lesson):
    @whole(each(0, 3))
    def test_range(x, count):
        for step in range(count):
            x = x * 2 + step
        for step in range(5, count, -2):
            x = x - step
        return x, step

    @whole(each(2, 9))
    def test_break_continue_else(x, stop):
        for step in range(5):
            if step == stop:
                break
            if step % 2:
                continue
            x = x + step
        else:
            x = -x
        return x

    @whole(each(6, 7))
    def test_while(x, n):
        while n != 1:
            n = n // 2 if n % 2 == 0 else n + 1
            x = x + n
        else:
            x = x * 2
        return x

    @whole
    def test_return_from_nested_loops(x):
        for row in range(3):
            for column in "abc":
                x = x + row
                if (row, column) == (1, "b"):
                    return x, row, column

    @whole
    def test_rows_of_a_tensor(x):
        rows = [row * at for at, row in enumerate(x.view(2, 2))]
        return rows, [a + b for a, b in zip(x, reversed(x), strict=True)]

    @agrees(along(1, 1, 2, 3, 4, 5, 6, 7, 8, 0, 20), traces=9)
    def test_changing_count_settles(x, count):
        for step in range(count):
            x = x.sin() + step
        return x


class TestComprehensions(Lesson):
    @whole
    def test_each_kind(x):
        nested = [[x * row + column for column in range(row)] for row in range(3)]
        flat = [item for row in nested for item in row if item.ndim]
        return nested, flat, {n % 2 for n in range(4)}, {n: x + n for n in (1, 2)}

    @whole
    def test_variable_does_not_leak(x):
        step = "outer"
        items = [x + step for step in range(2)]
        return items, step, [x for x in items], x

    @whole
    def test_assignment_expression_does_leak(x):
        total = x
        partial = [total := total + step for step in range(3)]
        return partial, total

    @whole
    def test_closures_share_the_variable(x):
        late = [lambda: x + step for step in range(3)]  # noqa: B023
        early = [lambda step=step: x + step for step in range(3)]
        return [call() for call in late + early]

    @whole
    def test_error_restores_the_shadowed_variable(x):
        key = "outer"
        try:
            [{0: x + 1}[key] for key in range(2)]
        except KeyError:
            return x * 2, key


@dataclass
class Point:
    x: object
    y: object


class Mode(Enum):
    ON, OFF = 1, 2


class TestMatch(Lesson):
    @whole(each(0, 2, "a", None, True, Mode.ON, Mode.OFF, 1.5))
    def test_values(x, subject):
        match subject:
            case None | True:
                return x - 1
            case 0 | "a" as found:
                return x + 1, found
            case Mode.ON:
                return x * 2
            case int(n) if n > 1:
                return x * n
            case _:
                return -x

    @whole(each([], (1,), [1, 2, 3, 4], deque([1, 2]), "ab", ((1, 2), 3), range(3)))
    def test_sequences(x, subject):
        match subject:
            case []:
                return x + 1
            case [(a, b), _]:
                return x * a + b
            case [first, *middle, last]:
                return x * first + last, middle
            case [*_, only]:
                return x * only
        return -x

    @whole(each({"a": 1, "b": 2}, {"b": [3]}, OrderedDict(a=4), {}, [1]))
    def test_mappings(x, subject):
        match subject:
            case {"a": a, **rest}:
                return x * a, rest
            case {"b": [b]}:
                return x + b
            case {}:
                return x - 1
        return -x

    @whole(each(Point(0, 1), Point(2, 3), Point(torch.ones(4), "s"), torch.ones(2, 2)))
    def test_classes(x, subject):
        match subject:
            case Point(torch.Tensor() as t, str()):
                return x + t
            case Point(0, y):
                return x + y
            case Point(y=y, x=scale):
                return x * scale + y
            case torch.Tensor(shape=[rows, _], dtype=torch.float32):
                return x * rows

    @agrees(each(Point(1, 2)), raises=TypeError)
    def test_too_many_positions(x, subject):
        x += 1
        match subject:
            case Point(_, _, _):
                return x
