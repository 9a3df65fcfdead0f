"""Two names for one object, in one call and not in the next."""

import contextvars
import copy
import types
from collections import OrderedDict, deque

import torch

from dy2st.testing import test_sot_only

from .course import Lesson, agrees, along, vectors, whole

Box = types.SimpleNamespace
SHARED = {"limit": 1}


def pairs(make, first=False):
    """Inputs `(x, a, b)` in which `b` is `a` for some calls, beginning as `first` says."""
    inputs = []
    for x, is_one in zip(
        vectors(6), (first, first, not first, not first, first, first), strict=True
    ):
        a = make()
        inputs.append((x, a, a if is_one else make()))
    return inputs


class Plain:
    value = 0


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 0


def make_class():
    return type("Local", (), {"value": 0})


def make_cell_functions():
    value = 0

    def write(new):
        nonlocal value
        value = new

    return write, lambda: value


class TestWriteThenRead(Lesson):
    def check(self, make, write, read):
        def program(x, a, b):
            before = read(b)
            write(a)
            return x + 1, before, read(b)

        def blind(x, a, b):
            write(a)
            return x + 1, read(b)

        self.assert_whole(program, pairs(make))
        self.assert_whole(blind, pairs(make))
        self.assert_whole(lambda x, a, b: program(x, a, b), pairs(make, first=True))

    def test_attribute(self):
        for make in (Plain, Slotted):
            self.check(make, lambda a: setattr(a, "value", 5), lambda b: b.value)

    def test_list(self):
        self.check(lambda: [1], lambda a: a.append(5), lambda b: (len(b), b[-1]))

    def test_list_item(self):
        self.check(lambda: [1, 2], lambda a: a.reverse(), lambda b: b[0])

    def test_truth_of_a_deque(self):
        self.check(deque, lambda a: a.append(5), bool)

    def test_dict_key(self):
        self.check(dict, lambda a: a.update(k=5), lambda b: b.get("k"))

    def test_dict_size(self):
        self.check(lambda: {"k": 1}, lambda a: a.clear(), len)

    def test_order_of_a_dict(self):
        self.check(lambda: OrderedDict(a=1, b=2), lambda a: a.move_to_end("a"), list)

    def test_set(self):
        self.check(set, lambda a: a.add(5), lambda b: 5 in b)

    def test_tensor(self):
        self.check(lambda: torch.ones(2), lambda a: a.add_(1), lambda b: b * 2)

    def test_cell(self):
        def program(x):
            write, read = cells[0][0], cells[1][1]
            write(5)
            value = read()
            write(0)
            return x + value

        cells = make_cell_functions(), make_cell_functions()
        self.assert_whole(program)
        cells = cells[0], cells[0]
        self.assert_whole(program)

    def test_context_variable(self):
        first, second = contextvars.ContextVar("a", default=0), contextvars.ContextVar("b")
        second.set(0)

        def program(x):
            token = first.set(5)
            value = other.get()
            first.reset(token)
            return x + value

        for other in (second, first, second):  # noqa: B007
            self.assert_whole(program)

    @test_sot_only
    def test_context_variable_is_reset_to_an_earlier_value(self):
        level = contextvars.ContextVar("level", default=1)

        def program(x):
            token = level.set(5)
            print(end="")
            before = alias.get()
            level.reset(token)
            return x + before, alias.get()

        alias = level
        self.assert_agrees(program)

    def test_class_attribute(self):
        def program(x, a, b):
            a.value = 5
            value = b().value
            a.value = 0
            return x + value

        self.assert_whole(program, pairs(make_class))


class TestIndirectAliases(Lesson):
    @whole([(x, a, vars(b)) for x, a, b in pairs(Plain)])
    def test_object_and_its_dict(x, box, table):
        table["value"] = 5
        return x + box.value

    @whole(pairs(dict))
    def test_writes_keep_their_order(x, a, b):
        a["k"] = 1
        b["k"] = 2
        a["j"] = x + 1

    @whole(pairs(lambda: [1, 2]))
    def test_list_that_is_walked(x, a, b):
        for item in a:
            if len(b) < 3:
                b.append(7)
            x = x + item
        return x

    @whole(pairs(lambda: [torch.ones(4)]))
    def test_list_that_is_joined(x, a, b):
        a.append(x)
        return torch.stack(b)

    @whole([(x, [Plain(), Plain()], at) for x, at in along(0, 0, 1, 1, 0, 1, 0)])
    def test_item_that_a_changing_index_selects(x, boxes, at):
        boxes[0].value = 1
        boxes[at].value = 3
        return x + boxes[0].value

    @whole([(x, {"a": [], "b": []}, key) for x, key in along(*"aabbabab")])
    def test_value_that_a_changing_key_selects(x, table, key):
        table[key].append(1)
        return x + len(table["a"])

    @agrees(pairs(lambda: torch.ones(4))[:4])
    def test_write_that_makes_a_tensor_require_grad(x, a, b):
        a.add_(x.requires_grad_())
        return b.requires_grad, b * 2

    @whole(pairs(lambda: {"k": 1}))
    def test_delete_then_write(x, a, b):
        del a["k"]
        b["j"] = 2
        return x + 1, b.pop("k", None), list(a)

    @whole(pairs(dict))
    def test_key_that_the_call_makes(x, a, b):
        key = Plain()
        a[key] = 2
        scale = b.get(key, 1)
        del a[key]
        return x * scale

    def test_global_and_argument(self):
        def program(x):
            table["limit"] = 2
            limit = SHARED["limit"]
            table["limit"] = 1
            return x * limit

        for table in ({}, SHARED, {}):  # noqa: B007
            self.assert_whole(program)

    def test_globals_and_module(self):
        def program(x):
            table["SHARED"], earlier = None, SHARED
            seen = SHARED
            table["SHARED"] = earlier
            return x + 1, seen

        for table in ({}, globals(), {}):  # noqa: B007
            self.assert_whole(program)


class TestIdentity(Lesson):
    @whole(pairs(Plain) + pairs(lambda: torch.ones(2)) + pairs(list))
    def test_is_and_id(x, a, b):
        return x + 1, a is b, id(a) == id(b), len({id(a), id(b)})

    @whole(pairs(Plain) + pairs(lambda: torch.ones(2)))
    def test_objects_as_keys(x, a, b):
        return x + 1, {a: 1}.get(b), len({a, b}), b in {a}

    @whole(pairs(Plain))
    def test_tuples_of_objects_as_keys(x, a, b):
        return x + 1, {(a, 1): 1}.get((b, 1)), a in (b,)

    @test_sot_only
    def test_bound_c_method_as_a_key(self):
        log = []
        listeners = {log.append: 2}
        self.assert_agrees(lambda x: (x + 1) * listeners.get(log.append, 1))

    @whole(pairs(lambda: [1]))
    def test_deep_copy_keeps_the_sharing(x, a, b):
        return x + 1, copy.deepcopy([a, b])

    @whole(pairs(lambda: torch.ones(2)))
    def test_operation_that_returns_its_operand(x, a, b):
        return a.contiguous() is b, a.float(), a.add_(1) is b, a.view(2) is a, +a is a

    @whole(pairs(lambda: torch.ones(2)))
    def test_key_that_an_operation_returns_unchanged(x, a, b):
        return x + 1, {a: 1}.get(b.float()), len({a, b.contiguous()})

    @whole([(x, a, {b: 2}) for x, a, b in pairs(lambda: torch.ones(2))])
    def test_outer_key_that_an_operation_returns_unchanged(x, a, scales):
        return x * scales.get(a.to(x.dtype), 1)

    @agrees([torch.ones(3, size).T for size in (2, 3, 4, 4, 1, 5)])
    def test_key_that_is_a_copy_for_some_sizes(x):
        return x + 1, x.contiguous() in {x}

    @whole
    def test_results_keep_their_sharing(x):
        y, items = x + 1, []
        pair = y, items
        return y, y, x + 1, items, pair, pair[:] is pair, Box(items=items), [], []


class TestCoincidences(Lesson):
    def test_id_that_was_taken_earlier(self):
        boxes = [Plain(), Plain()]
        table = {id(boxes[1]): 3}

        def program(x):
            return x * dict(table).get(id(box), 1), id(box) in set(table) | {0}

        for box in (*boxes, boxes[0]):  # noqa: B007
            self.assert_whole(program)

    def test_local_classes_of_one_structure(self):
        first, second = make_class(), make_class()
        inputs = along(second, second, first, Plain, second, first)
        self.assert_whole(lambda x, cls: x + isinstance(first(), cls), inputs)
        self.assert_whole(lambda x, cls: x + isinstance(cls(), Plain), inputs)

    def test_many_local_classes(self):
        classes = [make_class() for _ in range(8)]
        inputs = along(classes, classes, [*classes[:-1], classes[0]], classes)
        self.assert_whole(lambda x, kinds: x + issubclass(kinds[0], tuple(kinds[1:])), inputs)

    def test_local_class_with_the_structure_of_none(self):
        marker = type("Marker", (), {"__slots__": ()})()
        inputs = along(marker, marker, None, marker)
        self.assert_whole(lambda x, value: x + callable(value) + (value is None), inputs)


def overlapping():
    """Inputs `(x, a, b)` whose tensors are apart, overlap, or are views of the same elements."""
    inputs = []
    for x, start in zip(vectors(7), (None, None, None, 0, 1, 4, None), strict=True):
        base = torch.arange(8.0)
        inputs.append((x, base[:4], torch.ones(4) if start is None else base[start : start + 4]))
    return inputs


class TestViews(Lesson):
    @whole(overlapping())
    def test_write_shows_through_an_overlapping_argument(x, a, b):
        before = b * 1
        a.add_(x)
        return before, b * 1

    @whole(overlapping())
    def test_both_are_written(x, a, b):
        a.mul_(2)
        b.sub_(x)
        return a + b

    @whole
    def test_results_that_are_views(x):
        y = x * 2
        return y, y[1:], y.view(2, 2).T, x[:2], x.detach(), x.expand(2, 4), y.clone()

    @whole
    def test_write_through_a_view_of_a_result(x):
        y = x + 1
        head = y[:2]
        before = head.sum()
        y.mul_(2)
        head.add_(1)
        return before, head, y

    @agrees
    def test_views_cross_a_break(x):
        y = x + 1
        head = y[:2]
        print(end="")
        head.zero_()
        return y * 2, head

    @whole([(x, torch.tensor(at)) for x, at in zip(vectors(4), (0, 0, 3, 1), strict=True)])
    def test_view_that_a_tensor_selects(x, at):
        row = x[at]
        row += 10
        return row, x * 1
