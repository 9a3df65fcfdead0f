"""Exceptions reach eager's handlers, with eager's chain, traceback and state."""

import functools
import sys
import traceback
import types

import torch
import torch.nn.functional as F

import sot
from dy2st import to_static
from dy2st.testing import test_sot_only

from .course import Lesson, agrees, along, attempt, each, falls_back, sharing, vectors, whole


class Rejected(Exception):
    def __init__(self, value, *, why="bad"):
        super().__init__(why)
        self.value = value


def fail(error):
    raise error


def pause():
    print(end="")


class TestHandlers(Lesson):
    @whole(each(None, KeyError, IndexError("i"), ValueError, Rejected(1)), raises=Rejected)
    def test_every_clause(x, error):
        x += 1
        try:
            if error is not None:
                fail(error)
        except KeyError:
            x += 2
        except (LookupError, ValueError) as caught:
            x += 3 + len(caught.args)
        else:
            x += 5
        finally:
            x *= 2
        return x

    @whole(raises=Rejected)
    def test_exception_carries_a_tensor(x):
        try:
            raise Rejected(x + 1, why="first")
        except Rejected as error:
            error.value = error.value * 2
            raise

    @whole(sharing([]))
    def test_jumps_pass_through_finally(x, log):
        for step in range(3):
            try:
                if step < 2:
                    continue
                return x + step
            finally:
                x = x * 2
                log.append(x)

    @whole(raises=UnboundLocalError)
    def test_name_is_unbound_after_the_handler(x):
        try:
            fail(KeyError(x.add_(1)))
        except KeyError as error:  # noqa: F841
            pass
        return error  # noqa: F821

    @whole
    def test_errors_of_builtins(x):
        failing = [
            lambda: 1 / 0,
            lambda: {}["k"],
            lambda: [][0],
            lambda: int("a"),
            lambda: None.a,
            lambda: x.absent,
            lambda: "a" + 1,
            lambda: absent,  # noqa: F821
        ]
        return x + 1, [attempt(call) for call in failing]

    @whole(along(1, 1, 2, 3, 4, 5))
    def test_handler_that_is_not_entered(x, n):
        try:
            return x * (12 // n)
        except ZeroDivisionError:
            return x

    @agrees(along(1, 1, 2, 3, 0, 4, 0, 0))
    def test_changing_number_raises_later(x, n):
        try:
            x += 1
            12 // n
        except ZeroDivisionError as error:
            return error
        return x

    @agrees
    def test_raising_and_catching_what_is_no_exception(x):
        def catch():
            try:
                fail(KeyError)
            except 1:  # noqa: B030
                pass

        return x + 1, attempt(fail, 1), attempt(fail, Rejected), attempt(catch)

    @agrees
    def test_fields_of_builtin_errors(x):
        missing, stop = attempt(getattr, x + 1, "absent"), StopIteration(3)
        system = OSError(2, "gone", "file")
        system.add_note("note")
        return missing.name, missing.obj, stop.value, system, system.errno, str(KeyError("k"))

    @whole
    def test_base_exception_passes_except_exception(x):
        try:
            attempt(fail, SystemExit(2))
        except SystemExit:
            return x + 1


GROUPS = each([KeyError(1)], [KeyError(1), ValueError(2)], [OSError()])


class TestChains(Lesson):
    @whole(each(KeyError("cause"), KeyError, None), raises=ValueError)
    def test_raise_from(x, cause):
        try:
            fail(IndexError(x + 1))
        except IndexError:
            raise ValueError("outer") from cause

    @whole(raises=ValueError)
    def test_context_passes_through_calls_and_finally(x):
        try:
            try:
                fail(KeyError(x + 1))
            finally:
                fail(IndexError())
        except IndexError:
            attempt(fail, TypeError())
            fail(ValueError())

    @whole(raises=KeyError)
    def test_bare_raise_in_a_callee(x):
        def again():
            raise

        try:
            fail(KeyError(x + 1))
        except KeyError:
            attempt(fail, IndexError())
            again()

    @whole(raises=KeyError)
    def test_cycle_is_cut(x):
        try:
            fail(KeyError(x + 1))
        except KeyError as first:
            try:
                fail(IndexError())
            except IndexError:
                raise first  # noqa: B904

    @agrees
    def test_handled_exception_is_visible(x):
        seen = [sys.exception()]
        try:
            fail(KeyError(x + 1))
        except KeyError as error:
            try:
                fail(IndexError())
            except IndexError as inner:
                pause()
                seen += [sys.exc_info()[0], inner.__context__ is error]
            seen.append(sys.exception())
        return seen, sys.exception()

    @agrees(raises=ValueError)
    def test_break_raises_inside_a_handler(x):
        try:
            fail(KeyError(x + 1))
        except KeyError:
            pause()
            return float(x)

    @test_sot_only
    def test_callers_exception_is_the_context(self):
        def program(x):
            return attempt(fail, KeyError(x + 1)), attempt(reraise)

        def reraise():
            raise

        self.assert_agrees(program)
        try:
            fail(IndexError("the caller's"))
        except IndexError:
            self.assert_agrees(program)

    @falls_back("opcode", GROUPS, raises=(ExceptionGroup, TypeError))
    def test_groups(x, errors):
        try:
            x -= 3
            raise ExceptionGroup("several", errors)
        except* KeyError as group:
            x += len(group.exceptions)
        except* ValueError:
            x *= 2
            fail(TypeError("from a handler"))
        finally:
            x -= 1

    @falls_back("opcode", raises=ExceptionGroup)
    def test_lone_exception_is_wrapped_in_a_group(x):
        try:
            fail(KeyError(x + 1))
        except* KeyError:
            pause()
            raise


GOOD, BAD = torch.tensor([0, 3]), torch.tensor([1, 9])
INDICES = GOOD, GOOD + 0, GOOD + 0, BAD, GOOD + 0, BAD + 0, GOOD + 0


def lookups(*state):
    return [(x, at, *state) for x, at in along(*INDICES)]


fails, fails_whole = (functools.partial(kind, restarts=True) for kind in (agrees, whole))


class TestOperatorErrors(Lesson):
    """The index is bad only once the graph has been built."""

    @fails_whole(lookups(), raises=IndexError, traces=1)
    def test_uncaught(x, at):
        return (x + 1)[at] * 2

    @fails_whole(lookups([]))
    def test_handler_sees_the_effects_so_far(x, at, log):
        try:
            log.append("before")
            y = x + 1
            y = y[at]
            log.append("after")
        except IndexError as error:
            return y, error
        finally:
            log.append("finally")
        return y

    @fails([(x, at) for x, at in along(BAD, BAD, GOOD, GOOD, BAD, GOOD)])
    def test_failure_while_tracing(x, at):
        try:
            return (x + 1)[at]
        except IndexError:
            return -x

    @fails(lookups(torch.zeros(4), []), raises=IndexError)
    def test_write_before_the_failure_happens_once(x, at, total, log):
        total += x
        log.append("written")
        picked = total[at]
        total += 100
        return picked

    @fails(lookups(torch.zeros(4)))
    def test_write_that_fails_half_way(x, at, total):
        try:
            total.scatter_add_(0, at, x)
        except RuntimeError:
            return total * 2
        return total + 1

    @fails(lookups(torch.nn.BatchNorm1d(1)))
    def test_running_statistics_are_updated_once(x, at, norm):
        return attempt(lambda: norm(x[:, None])[at])

    @fails_whole(lookups(torch.Generator()))
    def test_random_numbers_are_drawn_once(x, at, generator):
        noise = torch.rand(4) + torch.rand(4, generator=generator)
        return noise, attempt(lambda: F.dropout(x)[at] + torch.rand(2))

    @fails_whole(lookups())
    def test_modes_are_left(x, at):
        try:
            with torch.no_grad(), torch.autocast("cpu"):
                x = (x[None] @ x[:, None]).expand(4, 1)[at]
        except IndexError:
            pass
        return x, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    @fails(lookups([]), raises=IndexError)
    def test_failure_after_a_break_in_a_generator(x, at, log):
        def steps():
            try:
                for step in range(2):
                    print(step)
                    yield (x + step)[at]
            finally:
                log.append("closed")

        return list(steps())

    @fails(along(*[torch.tensor(n) for n in (1, 2, 3, 0, 4)]))
    def test_division_by_zero_whose_result_is_unused(x, n):
        return attempt(lambda: (x.long() // n, x + 1)[1])

    @fails(along(*[torch.eye(2) * n for n in (1, 2, 3, 0, 4)]))
    def test_value_check_after_a_write(x, matrix):
        x += 1
        return attempt(torch.linalg.cholesky, matrix)

    @fails([(x, torch.ones(size)) for x, size in along(4, 4, 1, 1, 4, 3, 4)])
    def test_sizes_that_do_not_fit(x, y):
        x += 1
        return attempt(torch.add, x, y)

    @fails(along(0.1, 0.1, 0.2, 0.3, 1.5, 0.4))
    def test_changing_number_is_rejected_after_a_write(x, rate):
        x += 1
        return attempt(F.dropout, x, rate)

    @test_sot_only
    def test_write_to_a_leaf_is_rejected(self):
        @to_static
        def program(x):
            try:
                return x.add_(1) * 2
            except RuntimeError:
                return None

        leaf = torch.ones(2, requires_grad=True)
        assert [program(x) is None for x in (leaf * 1, leaf * 1, leaf)] == [False, False, True]

    @fails([(x, x[:2] * 1) for x in vectors()] + [(x, x[1:3]) for x in vectors(1)])
    def test_overlapping_write_is_rejected(x, source):
        return attempt(x[:2].copy_, source)


def lines_of(error):
    frames = traceback.extract_tb(error.__traceback__)
    return [(frame.name, frame.lineno) for frame in frames if frame.filename == __file__]


@test_sot_only
class TestTracebacks(Lesson):
    def assert_same_lines(self, program, inputs):
        static = to_static(program)
        failures = 0
        for args in inputs:
            want, got = attempt(program, *args), attempt(static, *args)
            if isinstance(want, Exception):
                assert lines_of(got) == lines_of(want)
                failures += 1
        assert failures >= 2 and sot.stats().fallbacks == 0

    def test_raise_in_a_callee(self):
        def program(x):
            try:
                fail(KeyError(x + 1))
            finally:
                x = x * 2

        self.assert_same_lines(program, sharing())

    def test_raised_again(self):
        def program(x):
            try:
                [fail(KeyError(y + 1)) for y in (x,)]
            except KeyError as error:
                pause()
                raise error

        self.assert_same_lines(program, sharing())

    def test_break_that_raises(self):
        def inner(x):
            yield (x + 1).item()

        self.assert_same_lines(lambda x: sum(inner(x)), sharing())

    def test_operator_at_replay(self):
        def pick(x, at):
            y = x + 1
            return y[at]

        self.assert_same_lines(lambda x, at: pick(x, at) * 2, lookups())

    def test_operator_after_a_write(self):
        def pick(x, at):
            x += 1
            return x[at]

        self.assert_same_lines(lambda x, at: pick(x, at) * 2, lookups())

    @agrees(sharing(types.SimpleNamespace()))
    def test_read_inside_the_handler(x, state):
        try:
            fail(KeyError(x + 1))
        except KeyError as error:
            state.lines = lines_of(error), error.__traceback__.tb_next.tb_frame.f_code.co_name
            return traceback.format_exc().count("in fail")
