"""Lists, tuples, dicts, sets and the containers of `collections`."""

import bisect
import heapq
import operator
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque
from types import MappingProxyType

import torch

from .course import Lesson, agrees, along, attempt, each, sharing, vectors, whole


class TestSequences(Lesson):
    @whole
    def test_list_methods(x):
        items = [x, x + 1]
        items.append(x * 2)
        items.insert(-1, "in")
        items.extend((1, 2))
        last, first = items.pop(), items.pop(0)
        items.reverse()
        copy = items.copy()
        items.clear()
        return items, copy, last, first

    @whole
    def test_slices(x):
        items = [x + step for step in range(6)]
        items[1:3] = [None]
        del items[::3]
        items[len(items) :] = items
        items[0], items[-1] = items[-1], items[0]
        return items, items[::-2], items[10:], tuple(items)[-2:]

    @whole
    def test_operators(x):
        items = alias = [x + 1]
        items += (2,)
        pair = before = (x,)
        pair += (items,)
        return alias, items + [3], 2 * items, pair, before, [[]] * 2, items * -1

    @agrees
    def test_repeating_in_place(x):
        items = alias = [x + 1, 0]
        items *= 2
        return alias

    @whole(each([3, 1, 2, 1], (1, 5)))
    def test_searching(x, items):
        return x * items.index(1), items.count(1), 5 in items, 7 not in items, items < items[::-1]

    @whole
    def test_search_finds_a_tensor_by_identity(x):
        y = x + 1
        return y in [y, x], [y].index(y), [y] == [y], (y, 1) < (y, 2)

    @whole(each([3, 1, 2], [2, 2, 9, 0]))
    def test_sorting(x, numbers):
        pairs = [(n, x * at) for at, n in enumerate(numbers)]
        pairs.sort(key=lambda pair: pair[0], reverse=True)
        return pairs, sorted(numbers), min(numbers), max(numbers, key=operator.neg)

    @agrees
    def test_sort_that_fails_half_way(x):
        items = [3, 1, 2, "a", 0]
        return x + 1, attempt(items.sort), items

    @whole
    def test_extending_with_itself(x):
        items, table = [x + 1], {"a": 1}
        items.extend(items)
        items += items
        table.update(table)
        return items, table

    @whole(each((1, (2, 3), 4, 5), [0, "ab", 1]))
    def test_unpacking(x, data):
        first, (left, right), *rest = data
        return x + first, left, right, [*rest, *data], (*rest,)

    @agrees(each([1], [1, 2], [1, 2, 3], None))
    def test_unpacking_the_wrong_number(x, data):
        try:
            first, second = data
        except (TypeError, ValueError) as error:
            return x - 1, error
        return x * first, second

    @agrees(along(0, 0, 1, 2, -1, 3, -4, 1))
    def test_changing_index(x, index):
        return x + 1, attempt(operator.getitem, [x, "b", None], index)

    @whole
    def test_list_that_contains_itself(x):
        items = [x + 1]
        items.append(items)
        return items[1][1]

    @whole
    def test_list_that_grows_while_it_is_walked(x):
        items = [x]
        for item in items:
            if len(items) < 4:
                items.append(item + 1)
        return items

    @whole([(x, [1, 2, 3, 4]) for x in vectors()])
    def test_list_that_shrinks_while_it_is_walked(x, items):
        for item in items:
            items.remove(item)
            x = x + item
        return x

    @agrees(each(1, "yes"))
    def test_sort_checks_its_direction_before_its_keys(x, reverse):
        asked = []
        return x + 1, attempt(lambda: sorted([1], key=asked.append, reverse=reverse)), asked

    @agrees(each(range(1, 3), frozenset({1, 2}), None, torch.float32))
    def test_tuple_is_compared_with_another_type(x, other):
        return x + 1, (1, 2) == other, (1, x) != other, attempt(operator.lt, (1, x), other)


class Name(str):
    pass


class TestDicts(Lesson):
    @whole
    def test_methods(x):
        table = {"a": x, "b": x + 1}
        table.update({"c": 1}, d=2)
        table.update([("a", x * 2)])
        got = table.get("z"), table.setdefault("e", []), table.pop("b"), table.pop("b", 0)
        del table["c"]
        table["c"] = "last"
        return table, got, table.copy().popitem(), list(reversed(table)), len(table.items())

    @whole(each({"a": 1, "b": 2}, {"b": 1, "a": 2}, {}))
    def test_order_follows_the_argument(x, table):
        for key, value in table.items():
            x = x * 2 + value + ord(key)
        return x + 1, list(table.values()), {**table, "a": 0}, table | {"z": 1}

    @whole
    def test_equal_keys_keep_the_first(x):
        table = {1: x, 1.0: x + 1, True: x + 2}  # noqa: F601
        table[0.0] = 1
        table[False] = 2
        return table, list(table)

    @whole(each({1: "a"}, {1.0: "a"}, {True: "a"}, {}))
    def test_store_keeps_an_equal_outer_key(x, table):
        table[1] = x + 1
        return list(table)

    @whole
    def test_keys_of_other_types(x):
        y = x + 1
        table = {(1, "a"): 1, torch.float32: 2, int: 3, None: 4, y: 5}
        return y * table[1, "a"], table[x.dtype], table[type(len(x))], table[y], x in table

    @agrees(each({"a": 0}, {Name("a"): 0}))
    def test_key_of_a_subclass_of_str(x, table):
        return x + 1, [type(key) for key in table]

    @whole(each({"a": 1}, {"a": 2, "b": 3}))
    def test_views_are_live(x, outer):
        table = dict(outer)
        keys, values = table.keys(), table.values()
        table["new"] = x + 1
        return len(keys), list(values), "new" in keys

    @agrees(each({"a": 1, "b": 2}, {"a": 1}))
    def test_views_act_as_sets(x, table):
        return x + 1, table.keys() & {"b"}, table.keys() - {"a"}, table.keys() == {"a"}

    @whole(each({"a": 1}, {"a": 2}))
    def test_equality(x, table):
        return x + 1, table == {"a": 1}, table != {"a": 1.0}

    @whole(each(("a", "b"), ("c",)))
    def test_constructors(x, keys):
        pairs = zip(keys, (x + 1, x + 2), strict=False)
        return dict(pairs), dict.fromkeys(keys, 0), dict(k=x), {key: x * 2 for key in keys}

    @whole([(x, {"a": 1, "b": 2}, key) for x, key in along(*"aabzbza")])
    def test_changing_key(x, table, key):
        return x * table.get(key, 9), attempt(operator.getitem, table, key)

    @whole([(x, {"a": 1, "b": 2}, key) for x, key in along(*"aabbaab")])
    def test_changing_key_meets_a_written_one(x, table, key):
        before = table[key]
        table["a"] = 5
        return x * table[key], before

    @agrees(raises=RuntimeError)
    def test_dict_that_grows_while_it_is_walked(x):
        table = {"a": x + 1}
        for key in table:
            table[key * 2] = x

    @whole(each({"a": 1, "b": 2}))
    def test_values_change_while_it_is_walked(x, table):
        for key, value in table.items():
            table["b"] = 7
            x = x + value + len(key)
        return x

    @whole([(x, {"a": 1}) for x in vectors()])
    def test_read_only_proxy(x, table):
        proxy = MappingProxyType(table)
        table["b"] = x + proxy["a"]
        return dict(proxy.items()), len(proxy), proxy.get("b")


class TestSets(Lesson):
    @whole(each([1, 2, 2], [9, 1]))
    def test_methods(x, numbers):
        seen = set(numbers)
        seen.add(4)
        seen.discard(1)
        seen |= {8, 16}
        return x * len(seen), seen, list(seen), seen & {2, 8}, seen - {4}, seen <= {2}, 9 in seen

    @whole(each({1, 2}, {2, 3}, frozenset("ab")))
    def test_outer_set(x, members):
        return x + (1 in members), sorted(members), {member * 2 for member in members}

    @whole
    def test_order_after_collisions(x):
        seen = {8, 0, 16, 3}
        seen.discard(0)
        seen.update([24, 0])
        return x + 1, list(seen), list(frozenset(n * 8 for n in range(9)))

    @agrees
    def test_other_writes(x):
        seen = alias = {1, 2, 3, 4}
        seen -= {1}
        seen &= {2, 3}
        seen ^= {5}
        return x * seen.pop(), alias

    @whole
    def test_set_of_tensors_goes_by_identity(x):
        y = x + 1
        return y * len({x, y, x, y.contiguous()}), y in {x}


class Doubling(dict):
    def __getitem__(self, key):
        return super().__getitem__(key) * 2

    def __missing__(self, key):
        return len(key)


class Attributes(OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        super().__setattr__(key, value)


class Backwards(list):
    def __iter__(self):
        return reversed(self[:])

    def __len__(self):
        return 99


class TestCollections(Lesson):
    @whole(sharing(deque(maxlen=2), count=6))
    def test_bounded_deque(x, window):
        window.append(x + 1)
        return sum(window), window[0], len(window)

    @whole
    def test_deque_methods(x):
        queue = deque([x, 1, 2], maxlen=4)
        queue.appendleft(x + 1)
        queue.append(3)
        queue.rotate(2)
        return queue.popleft(), queue.pop(), queue, list(reversed(queue)), queue.maxlen

    @whole(sharing(defaultdict(list)))
    def test_defaultdict(x, groups):
        groups["all"].append(x + 1)
        counts = defaultdict(int)
        for key in "aba":
            counts[key] += 1
        return counts, groups.get("absent"), "absent" in groups

    @whole(sharing(OrderedDict(a=1, b=2, c=3), count=7))
    def test_ordered_dict(x, cache):
        oldest = next(iter(cache))
        cache.move_to_end(oldest)
        made = OrderedDict(cache)
        return x * cache[oldest], made.popitem(last=False), made

    @agrees(each("abca", "bb"))
    def test_counter(x, text):
        counts = Counter(text)
        counts["z"] += 2
        return x * counts["a"], counts.most_common(2), counts + counts

    @whole(each({"a": 1}, {"b": 5}))
    def test_chain_map_and_user_dict(x, table):
        chain, user = ChainMap({}, table, {"a": 2}), UserDict(table)
        chain["c"] = user["c"] = x * chain["a"]
        return chain.maps, user.data, list(user.items())

    @agrees(each([5, 1, 3]))
    def test_heapq_and_bisect(x, numbers):
        heap = list(numbers)
        heapq.heapify(heap)
        heapq.heappush(heap, 2)
        return x * heap[0], heapq.heappop(heap), heap, bisect.bisect(sorted(numbers), 2)

    @whole(each(Doubling(a=1), Doubling()))
    def test_dict_subclass(x, table):
        return x * table["a"], table.get("a"), dict(table), {**table}, list(table.values())

    @whole
    def test_ordered_dict_subclass(x):
        output = Attributes(hidden=x + 1)
        output["extra"] = output.hidden * 2
        return output, output.extra, tuple(output.values())

    @whole(each(Backwards([1, 2, 3])))
    def test_list_subclass(x, items):
        first, *_ = items
        return x * first, len(items), items[0], list(items), [*items], 2 in items, bool(items)

    @agrees(each(bytearray(b"ab"), bytearray(b"xy")))
    def test_bytearray(x, data):
        data[0] += 1
        return x * data[0], bytes(data)
