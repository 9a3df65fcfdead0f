"""The iterators of `builtins` and `itertools`: lazy, resumable, and real once they escape."""

import collections
import itertools
import operator
import types

from .course import Lesson, agrees, attempt, each, sharing, whole


class Countdown:
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


def noting(log, items):
    for item in items:
        log.append(item)
        yield item


class TestBuiltins(Lesson):
    @whole
    def test_iter_and_next(x):
        items = iter([x + 1, 2, 3])
        first = next(items)
        return first, list(items), next(items, "done"), attempt(next, items), iter(items) is items

    @whole
    def test_exhausted_iterator_stays_so(x):
        items = [x + 1]
        cursor = iter(items)
        drained = list(cursor)
        items.append(2)
        return drained, list(cursor)

    @whole(each(0, 3))
    def test_own_iterator(x, count):
        return [x * n for n in Countdown(count)], 1 in Countdown(count), max(Countdown(2)), x + 1

    @whole
    def test_zip_takes_one_item_too_many(x):
        numbers = iter(range(7))
        pairs = list(zip(numbers, [x + 1, x], strict=False))
        return pairs, next(numbers), list(zip(numbers, numbers, strict=False)), list(zip())

    @whole(each("a", "ab", "abc"))
    def test_strict_zip(x, text):
        return x + 1, attempt(list, zip("ab", "ab", text, strict=True))

    @whole(sharing([]))
    def test_map_and_filter_are_lazy(x, log):
        scaled = map(operator.mul, filter(None, noting(log, [0, 1, 2, 3])), itertools.repeat(x))
        log.append("made")
        return next(scaled), next(enumerate(scaled, 5))

    @whole(sharing([]))
    def test_any_and_all_stop_early(x, log):
        return x + 1, any(noting(log, [0, 2, 3])), all(noting(log, [1, 0, 5])), all([])

    @whole
    def test_reductions(x):
        parts = [x, x + 1]
        return sum(parts), sum(parts, start=x), sum([[1], [2]], []), min([], default=x)

    @agrees
    def test_sentinel_form(x):
        return [x * n for n in iter([1, 2, 0, 4].pop, 0)]

    @agrees
    def test_iterator_goes_on_after_an_error(x):
        inverses = map(lambda n: x * (1 / n), [1, 0, 2])
        return next(inverses), attempt(next, inverses), next(inverses)


class TestItertools(Lesson):
    @whole
    def test_chain_slice_count_repeat_product(x):
        chained = itertools.chain([x + 1], (), itertools.repeat(2, 2))
        flat = itertools.chain.from_iterable(itertools.product("ab", (1, 2)))
        odd = itertools.islice(itertools.count(1, 2), 1, 6, 2)
        return list(chained), list(flat), list(odd)

    @agrees(each((2,), (1, 3), (0, 4, 3), (5, 2), (1, None, 2)))
    def test_slice_leaves_its_source_where_eager_does(x, bounds):
        numbers = iter(range(8))
        return x + 1, list(itertools.islice(numbers, *bounds)), list(numbers)

    @whole
    def test_pairs_and_running_totals(x):
        totals = list(itertools.accumulate([x, x + 1, x * 2]))
        steps = [b - a for a, b in itertools.pairwise(totals)]
        return totals, steps

    @whole
    def test_choices(x):
        parts = [x + n for n in range(3)]
        return (
            list(itertools.starmap(operator.mul, itertools.combinations(parts, 2))),
            list(itertools.combinations_with_replacement(parts, r=2)),
            list(itertools.permutations(parts)),
            list(itertools.combinations(parts, 4)),
            list(itertools.permutations(parts, 0)),
        )

    @whole
    def test_selections(x):
        rest = iter([1, 2, 5, 0, 3])
        return x * 2, [
            list(itertools.takewhile(lambda n: n < 3, rest)) + list(rest),
            list(itertools.dropwhile(lambda n: n < 3, [1, 2, 5, 0])),
            list(itertools.filterfalse(None, [1, 0, 2, ""])),
            list(itertools.compress("abcd", [1, 0, 1])),
            list(itertools.zip_longest([x], "abc", [], fillvalue=7)),
        ]

    @agrees
    def test_selections_that_escape_half_way(x):
        made = [
            itertools.starmap(operator.add, [(x, 1), (x, 2)]),
            itertools.zip_longest([x, x], "abc"),
            itertools.permutations([1, 2, 3], 2),
            itertools.dropwhile(lambda n: n < 3, [1, 4, 1, 5]),
            itertools.takewhile(lambda n: n < 3, [1, 2, 4, 1]),
            itertools.compress("abcd", [1, 0, 1, 1]),
        ]
        firsts = [next(iterator) for iterator in made]
        return x + 1, firsts, [collections.deque(iterator) for iterator in made], made[0].__class__

    @agrees
    def test_a_zip_longest_with_an_ended_source_crosses_a_break(x):
        class Padded(itertools.zip_longest):
            pass

        pairs = Padded([x], "abc")
        firsts = next(pairs), next(pairs)
        return x + 1, firsts, x.tolist(), list(pairs), x * 2

    @agrees
    def test_the_others(x):
        parts = [x + n for n in range(3)]
        left, right = itertools.tee(iter(parts))
        return (
            list(itertools.starmap(operator.mul, itertools.combinations(parts, 2))),
            [(key, len(list(group))) for key, group in itertools.groupby("aab")],
            list(itertools.takewhile(lambda part: part.sum() < 9, left)),
            list(itertools.zip_longest(parts, "a")),
            list(itertools.islice(itertools.cycle(right), 4)),
        )


MAKERS = [
    lambda items: iter(items),
    lambda items: reversed(items),
    lambda items: reversed(tuple(items)),
    lambda items: iter(range(1, 9, 3)),
    lambda items: iter("aéc"),
    lambda items: iter(dict(enumerate(items)).items()),
    lambda items: enumerate(items, 1),
    lambda items: zip(items, "abc", strict=True),
    lambda items: map(operator.neg, items),
    lambda items: filter(lambda item: item is not None, items),
    lambda items: itertools.chain(items[:1], items[1:]),
    lambda items: itertools.islice(items, 0, 3, 2),
    lambda items: itertools.product(items, "ab"),
    lambda items: (item * 2 for item in items),
]


class TestEscapes(Lesson):
    @agrees(each(*MAKERS))
    def test_half_used_iterator_goes_to_c_code(x, make):
        items = make([x + 1, x + 2, x + 3])
        first = next(items)
        return first, type(items).__name__, list(itertools.compress(items, [1] * 9)), list(items)

    @agrees(each(*MAKERS))
    def test_half_used_iterator_crosses_a_break(x, make):
        items = make([x + 1, x + 2, x + 3])
        first = next(items)
        print(end="")
        return first, list(items)

    @agrees(sharing(types.SimpleNamespace(items=iter(())), count=6))
    def test_iterator_is_kept_for_the_next_call(x, state):
        item = next(state.items, None)
        if item is None:
            state.items = iter([x + 1, x + 2])
        state.items, kept = iter(list(state.items)), item
        return kept
