"""`with` blocks: the user's, `contextlib`'s and torch's modes."""

import contextlib
import io
import threading

import torch

from .course import Lesson, agrees, attempt, breaks, each, sharing, signed, whole

LOCK = threading.Lock()


class Scope:
    def __init__(self, log, name, swallows=False):
        self.log, self.name, self.swallows = log, name, swallows

    def __enter__(self):
        self.log.append(f"enter {self.name}")
        return 2, 3

    def __exit__(self, kind, error, traceback):
        self.log.append((self.name, kind, error, traceback is None))
        return self.swallows


@contextlib.contextmanager
def scope(log, catches=()):
    log.append("enter")
    try:
        yield 2
    except catches as error:
        log.append(error)
    finally:
        log.append("exit")


class TestClasses(Lesson):
    @whole(sharing([]))
    def test_order(x, log):
        with Scope(log, "a") as (scale, shift), Scope(log, "b"):
            return x * scale + shift

    @whole(sharing([]))
    def test_leaving_a_loop(x, log):
        for step in range(4):
            with Scope(log, step):
                x = x + 1
                if step == 0:
                    continue
                break
        return x

    @whole([(x, [], swallows) for x, swallows in each(True, 1, None)], raises=KeyError)
    def test_exception(x, log, swallows):
        with Scope(log, "outer", swallows), Scope(log, "inner"):
            x = x + 1
            raise KeyError("inside")
        return x

    @breaks(1, [(x, []) for x in signed()])
    def test_break_inside(x, log):
        with Scope(log, "a", True):
            if (x + 1).sum() < 0:
                x = x * {}["absent"]
            x = x * 2
        return x

    @agrees
    def test_object_that_is_no_manager(x):
        def enter(manager):
            with manager:
                pass

        return x + 1, attempt(enter, 1), attempt(enter, type("Half", (), {"__enter__": id})())

    @agrees(signed())
    def test_managers_in_c(x):
        with LOCK, io.StringIO() as text:
            text.write(str((x + 1).sum() > 0))
            held, written = LOCK.locked(), text.getvalue()
        return held, written, LOCK.locked(), text.closed


class TestContextlib(Lesson):
    @whole(sharing([]))
    def test_generator_manager(x, log):
        with scope(log) as scale, contextlib.nullcontext(3) as shift:
            return x * scale + shift

    @agrees([(x, [], kind) for x, kind in each(KeyError, IndexError)], raises=KeyError)
    def test_exception_is_thrown_in(x, log, catches):
        with scope(log, catches):
            x = x + 1
            raise KeyError("inside")
        return x

    @breaks(1, [(x, []) for x in signed()], traces=3)
    def test_break_inside(x, log):
        with scope(log) as scale:
            return x * scale if x.sum() > 0 else -x

    @whole(sharing([]))
    def test_as_a_decorator(x, log):
        return scope(log)(lambda: x + 1)()

    @whole
    def test_suppress(x):
        with contextlib.suppress(KeyError, IndexError):
            x = x + 1
            x = x * {}["absent"]
        return x

    @agrees(sharing([]), raises=KeyError)
    def test_exit_stack(x, log):
        with contextlib.ExitStack() as stack:
            for name in "ab":
                x = x * stack.enter_context(Scope(log, name))[0]
            stack.callback(log.append, x)
            raise KeyError("inside")

    @agrees
    def test_redirected_output(x):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            print(x + 1)
        print("outside")
        return text.getvalue()


WEIGHT = torch.linspace(1, 2, 4, requires_grad=True)


@torch.no_grad()
def frozen(x):
    return x * WEIGHT


class TestTorchModes(Lesson):
    @whole
    def test_grad_mode(x):
        with torch.no_grad():
            off = x * WEIGHT
            with torch.enable_grad():
                on = x * WEIGHT
        with torch.set_grad_enabled(False):
            also_off = on * 2
        return off, on, also_off, frozen(x), off * WEIGHT

    @breaks(1, signed())
    def test_break_under_no_grad(x):
        with torch.no_grad():
            y = x * WEIGHT
            y = y * WEIGHT if y.sum() > 0 else y + WEIGHT
        return y, y * WEIGHT

    @whole
    def test_autocast(x):
        square = x.view(2, 2)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            low = square @ square
            with torch.autocast("cpu", enabled=False):
                high = square @ square
        return low, high, low.dtype, square @ square

    @agrees
    def test_break_under_autocast(x):
        square = x.view(2, 2)
        with torch.autocast("cpu"):
            low = square @ square
            print(torch.is_autocast_enabled("cpu"))
            return low @ square

    @agrees
    def test_inference_mode(x):
        with torch.inference_mode():
            y = x * WEIGHT
        return y, y.is_inference(), (x * WEIGHT).is_inference(), attempt(y.add_, 1)

    @agrees
    def test_default_dtype_and_device(x):
        torch.set_default_dtype(torch.float64)
        try:
            wide = torch.ones(4) + x
        finally:
            torch.set_default_dtype(torch.float32)
        with torch.device("meta"):
            absent = torch.ones(4)
        return wide, torch.ones(4) + x, absent.is_meta

    @agrees
    def test_profiler_range(x):
        with torch.profiler.record_function("inside"):
            return x + 1
