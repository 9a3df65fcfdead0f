"""The decoded corpus behaves as CPython does, wherever its frame is handed back."""

import itertools
import re
import sys

import pytest
from concrete import NEVER, Frame, Generator
from language_corpus import FUNCTIONS, GENERATORS, Child, from_source

SCRIPTS = {
    "exhaust": [("send", None)] * 9,
    "send": [("send", 1), ("send", None), ("send", 2), ("send", 3)],
    "throw-first": [("throw", KeyError), ("send", None)],
    "throw": [("send", None), ("throw", KeyError), ("throw", ValueError), ("send", None)],
    "close": [("send", None), ("send", None), ("close",), ("send", None)],
}


def show(value):
    return re.sub("0x[0-9a-f]+", "", repr(value))


def describe(error):
    if error is None:
        return None
    chain = describe(error.__cause__), describe(error.__context__), error.__suppress_context__
    return type(error), show(str(error)), *chain


def outcome(call, *args):
    try:
        return "returned", show(call(*args))
    except BaseException as error:
        return "raised", describe(error)


def observe(run, caller_is_handling=False):
    seen = []
    if not caller_is_handling:
        return outcome(run, seen.append), show(seen), sys.exception()
    try:
        raise LookupError("the caller's")
    except LookupError:
        return outcome(run, seen.append), show(seen), repr(sys.exception())


def interpret(function, caller_is_handling=False, bound=(), **options):
    frames = []

    def run(log):
        frames.append(Frame(function, [*bound, log], **options))
        return frames[0].call()

    return observe(run, caller_is_handling), frames[0]


def check_every_step(function, caller_is_handling=False, bound=(), stride=1):
    expected = observe(lambda log: function(*bound, log), caller_is_handling)
    for budget in itertools.count(0, stride):
        actual, frame = interpret(function, caller_is_handling, bound, budget=budget)
        assert actual == expected, f"handed over after {budget} steps"
        if frame.budget > 0:
            return


def name(function):
    return function.__name__


@pytest.mark.parametrize("caller_is_handling", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS, ids=name)
def test_function_handed_over_at_every_step(function, caller_is_handling):
    check_every_step(function, caller_is_handling)


@pytest.mark.parametrize("function", FUNCTIONS, ids=name)
def test_semantics_can_themselves_be_interpreted(function):
    assert interpret(function, inline=True)[0] == observe(function)


@pytest.mark.parametrize("method", [Child.__call__, Child.captured])
def test_super(method):
    check_every_step(method, bound=[Child()])


def test_arguments_that_need_extended_arg():
    names = [f"v{number}" for number in range(300)]
    body = "".join(f"  {name} = {number}.5\n" for number, name in enumerate(names))
    from_source(f"for _ in 'a':\n if log:\n{body}return echo({', '.join(names[-9:])}, k=v0)")
    function = FUNCTIONS.pop()
    check_every_step(function, stride=47)


def drive(generator, script):
    return [outcome(getattr(generator, method), *args) for method, *args in script]


@pytest.mark.parametrize("limit", ["budget", "turns"])
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
@pytest.mark.parametrize("function", GENERATORS, ids=name)
def test_generator_handed_over_at_every_step(function, script, limit):
    def observe_script(make):
        seen = []
        generator = make(seen.append)
        results = drive(generator, [*script, ("close",)])
        return results, seen, generator

    def make(log):
        frame = Frame(function, [log], budget=count if limit == "budget" else NEVER)
        return Generator(frame, turns=count if limit == "turns" else NEVER)

    expected = observe_script(function)[:2]
    for count in itertools.count():
        *actual, generator = observe_script(make)
        assert tuple(actual) == expected, f"handed over after {count}"
        if (generator.frame.budget if limit == "budget" else generator.turns) > 0:
            break
