"""Resumed frames and stubs look like the original from outside."""

import inspect
import sys
import traceback
import warnings
import weakref
from types import FunctionType

import pytest
from concrete import Frame, Generator, HandOver

from sot.instructions import NULL, Op, decode, resume, resume_generator, resumer, stub_code


class Thing:
    pass


def stopped(function, *args, budget=0):
    frame = Frame(function, args, budget=budget)
    with pytest.raises(HandOver):
        frame.run()
    return frame.program, frame.index, frame.globals, frame.slots, frame.stack, frame.handled


def place(error):
    entry = traceback.extract_tb(error.__traceback__)[-1]
    return entry.filename, entry.name, entry.lineno, entry.end_lineno, entry.colno, entry.end_colno


def failure(call, *args):
    with pytest.raises(ZeroDivisionError) as caught:
        call(*args)
    return caught.value


def test_resumed_frame_holds_the_only_references():
    def function(thing):
        reference = weakref.ref(thing)
        del thing
        return reference()

    for budget in range(4):
        state = stopped(function, Thing(), budget=budget)
        assert resume(*state) is None
        assert state[3] == state[4] == []


def test_traceback_is_the_originals():
    def function(x):
        y = x + 1
        return y + 1 / x

    assert place(failure(resume, *stopped(function, 0, budget=3))) == place(failure(function, 0))


def test_signature_and_locals_are_the_originals():
    def function(a, /, b, *rest, c, **options):
        del b
        return inspect.getargvalues(sys._getframe())[:3], dict(locals())

    slots = [1, 2, 4, (3,), {"d": 5}]
    actual = resume(decode(function.__code__), 0, globals(), slots, [], None)
    assert actual == function(1, 2, 3, c=4, d=5)


def test_unbound_parameter_stays_unbound():
    program = decode((lambda a, *rest: dict(locals())).__code__)
    assert resume(program, 0, globals(), [NULL, NULL], [], None) == {}


def test_resumer_adds_no_frame():
    assert resumer(*stopped(lambda: sys._getframe(1)))() is sys._getframe()


def test_resume_code_is_reused():
    def function(x):
        return sys._getframe().f_code

    assert resume(*stopped(function, 1)) is resume(*stopped(function, 2))


def test_a_step_inside_an_opcode_is_refused():
    program = decode((lambda x: x.method()).__code__)
    index = [step.resumable for step in program.instructions].index(False)
    with pytest.raises(ValueError, match="not resumable"):
        resume(program, index, globals(), [1], [2], None)


def test_trace_function_sees_the_same_events():
    def function(x):
        y = (lambda: x)()
        for _ in range(2):
            y += 1
        return y

    def events(call, *args):
        seen = []

        def tracer(frame, event, arg):
            if frame.f_code.co_name == "function":
                seen.append((event, frame.f_lineno, dict(frame.f_locals)))
                return tracer

        previous = sys.gettrace()
        sys.settrace(tracer)
        try:
            call(*args)
        finally:
            sys.settrace(previous)
        return seen

    assert events(resumer(*stopped(function, 1))) == events(function, 1)


def test_frame_stays_readable_after_reraising_from_a_handler():
    def function(manager):
        with manager:
            return 1 / 0

    frame = Frame(function, [warnings.catch_warnings()], budget=0)
    while frame.handled is None:
        frame.budget = 1
        with pytest.raises(HandOver):
            frame.run()
    run, frames = resumer(*frame.state()), []
    sys.setprofile(lambda frame, event, arg: frames.append(frame))
    try:
        failure(run)
    finally:
        sys.setprofile(None)
    lines = {frame.f_lineno for frame in frames if frame.f_code.co_name == "function"}
    assert lines == {function.__code__.co_firstlineno + 1}


@pytest.mark.parametrize("turns", [0, 1])
def test_real_generator_shows_the_originals_state(turns):
    def function(items):
        yield from items

    items = iter([1, 2, 3])
    original, ours = function(items), Generator(Frame(function, [items]))
    for _ in range(turns):
        next(original), ours.send(None)
    frame = ours.frame
    real = resume_generator(
        frame.program, frame.index, globals(), frame.slots, frame.stack, None, ours.state, "a", "b"
    )
    assert (real.__name__, real.__qualname__) == ("a", "b")
    assert inspect.getgeneratorstate(real) == inspect.getgeneratorstate(original)
    assert dict(real.gi_frame.f_locals) == dict(original.gi_frame.f_locals)
    assert real.gi_yieldfrom is original.gi_yieldfrom
    assert real.gi_frame.f_lineno == original.gi_frame.f_lineno


def test_stub_stands_at_the_users_call():
    def function(divide):
        return 1 + divide(
            1,
            by=0,
        )

    def divide(number, by):
        return number / by

    def callers_place(call, *args):
        error = failure(call, *args)
        last = error.__traceback__
        while last.tb_next.tb_next:
            last = last.tb_next
        last.tb_next = None
        return place(error), last.tb_frame.f_code.co_qualname

    program = decode(function.__code__)
    index = [step.op for step in program.instructions].index(Op.CALL)
    stub = FunctionType(stub_code(program, index), globals())
    assert callers_place(stub, divide, (1,), {"by": 0}) == callers_place(function, divide)
    assert stub_code(program, index) is stub.__code__
