"""The notation of the course: a decorator turns a program into a test of that program.

Each one runs the program through `assert_same_as_eager`, so compiled code must run and agree with
eager. They differ in what else they assert:

    @whole              no graph break
    @breaks(2)          exactly this many traced segments end in a break
    @agrees             nothing else, for programs whose breaks are incidental
    @falls_back("why")  a frame goes to CPython, with this code in its record

`inputs` defaults to `vectors()`. `traces` bounds the number of traced segments. `restarts`
allows a graph to raise, after which eager code gives the result and so hides what was wrong.

To save time, the programs stop short of the final tier, unless SOT_TIERING=0 is set.
"""

import functools

import torch

import sot
from dy2st.testing import Dy2StTestBase, ToStaticMode, assert_same_as_eager, test_sot_only

IS_QUICK = sot.flags.SOT_TIERING.get()


def vectors(count=3, size=4):
    """Different vectors of one size, each with both signs."""
    return [torch.linspace(-1, 2, size) * (index + 1) for index in range(count)]


def signed():
    """Vectors whose sums are positive, positive, negative, negative and positive."""
    return [x * sign for x, sign in zip(vectors(5), (1, 1, -1, -1, 1), strict=True)]


def sized(*sizes):
    return [torch.linspace(-1, 2, size) for size in sizes]


def each(*values):
    """Inputs `(x, value)`. Each value comes twice, so that the trace made for it is also hit."""
    return [(x, value) for value in values for x in vectors(2)]


def along(*values):
    """Inputs `(x, value)`, one for each value."""
    return list(zip(vectors(len(values)), values, strict=True))


def sharing(*state, count=4):
    """Inputs `(x, *state)`, in which every call gets the same state."""
    return [(x, *state) for x in vectors(count)]


def explain(stats):
    return "\n".join(map(str, stats.records))


def run(program, inputs=None, *, traces=None, raises=(), restarts=False, **options):
    __tracebackhide__ = True
    inputs = vectors() if inputs is None else inputs
    with sot.tiering_guard(IS_QUICK):
        stats = assert_same_as_eager(
            program, inputs, raises=raises, final_tier=not IS_QUICK, **options
        )
    assert traces is None or stats.translations <= traces, (
        f"{stats.translations} traces\n{explain(stats)}"
    )
    codes = {record.code for record in stats.records}
    assert restarts or not codes & {"restart", "other-path"}, explain(stats)
    return stats


class Lesson(Dy2StTestBase):
    def assert_agrees(self, program, inputs=None, **options):
        __tracebackhide__ = True
        return run(program, inputs, **options)

    def assert_whole(self, program, inputs=None, **options):
        __tracebackhide__ = True
        return self.assert_breaks(program, 0, inputs, **options)

    def assert_breaks(self, program, count, inputs=None, **options):
        __tracebackhide__ = True
        stats = run(program, inputs, **options)
        # A call that is found too small runs the original, so it may never reach later breaks.
        is_fewer = self.mode is ToStaticMode.SOT_MGS10 and stats.breaks < count
        assert stats.breaks == count or is_fewer, f"{stats.breaks} breaks\n{explain(stats)}"
        return stats

    def assert_falls_back(self, program, code, inputs=None, **options):
        __tracebackhide__ = True
        with sot.strict_mode_guard(False):
            stats = run(program, inputs, **options)
        assert {r.code for r in stats.records if r.kind in ("fallback", "fault")} == {code}, (
            explain(stats)
        )
        return stats


def _test_of(check, program, *args, **options):
    def test(self):
        __tracebackhide__ = True
        check(self, program, *args, **options)

    test.__name__, test.__doc__ = program.__name__, program.__doc__
    return test


def whole(inputs=None, **options):
    if callable(inputs):
        return _test_of(Lesson.assert_whole, inputs)
    return functools.partial(_test_of, Lesson.assert_whole, inputs=inputs, **options)


def agrees(inputs=None, **options):
    if callable(inputs):
        return agrees()(inputs)
    return lambda program: test_sot_only(_test_of(Lesson.assert_agrees, program, inputs, **options))


def breaks(count, inputs=None, **options):
    return lambda program: test_sot_only(
        _test_of(Lesson.assert_breaks, program, count, inputs, **options)
    )


def falls_back(code, inputs=None, **options):
    return lambda program: test_sot_only(
        _test_of(Lesson.assert_falls_back, program, code, inputs, **options)
    )


def attempt(function, *args):
    """The result of a call, or the exception that it raises."""
    try:
        return function(*args)
    except Exception as error:
        return error
