"""Random programs give the same results and effects wrapped as they do plain.

`tools/fuzz` runs this with new seeds for as long as you like.
"""

import contextlib
import io
import warnings

import torch
from fuzzing import seeds
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st
from programs import CALLS, PRELUDE, programs

import dy2st
import sot

SEEDS = seeds("FUZZ_EXAMPLES", 60)


def snapshot(value, seen):
    """Plain data that shows values, types and which objects are one."""
    if isinstance(value, int | float | str | type(None)):
        return repr(value)
    if isinstance(value, tuple):
        return tuple(snapshot(item, seen) for item in value)
    if id(value) in seen:
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        storage = seen.setdefault(("storage", value.untyped_storage().data_ptr()), len(seen))
        return "tensor", repr(value.tolist()), value.dtype, storage if value.numel() else None
    if isinstance(value, list | set):
        return type(value), [snapshot(item, seen) for item in value]
    if isinstance(value, dict):
        return {repr(key): snapshot(item, seen) for key, item in value.items()}, list(value)
    if hasattr(value, "__next__"):
        return type(value).__name__
    if callable(value):
        return "function", snapshot(value(), seen)
    return type(value).__name__, snapshot(vars(value), seen)


def arguments(scope, call, kept):
    torch.manual_seed(call["seed"])
    size, aliases = call["size"], call["aliases"]
    x, y = torch.randint(-3, 4, (2, size)).float().unbind()
    if call["fresh"] or not kept:
        scope["W"] = torch.ones(size)
        kept.update(l=[1, 2, 3], m=[call["a"]], d={"k": 1}, e={"j": 2, 1: 0}, s={1})
        kept.update(o=scope["Box"](1), p=scope["Sub" if call["seed"] > 7 else "Box"](2))
    given = dict(kept, x=x.clone(), y=y.clone(), a=call["a"], b=2, f=call["f"], flag=call["flag"])
    given["index"] = torch.tensor([0, call["far"]])
    same = {"x": "y = x", "l": "m = l", "d": "e = d", "o": "p = o", "v": "y = x[:]"}
    exec((same | {"i": "l = o.items"}).get(aliases, ""), {}, given)
    scope["o"] = given["o"]
    exec(call["change"], scope)
    del scope["o"]
    return given


def observe(code, calls, wrap):
    scope, kept, seen_so_far = {"__name__": "fuzzed"}, {}, []
    exec(code, scope)
    program = wrap(scope["program"])
    for call in calls:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            given = arguments(scope, call, kept)
            try:
                result = program(**given)
            except Exception as error:
                result = scope["describe"](error)
            state = [result, given, scope["G"], scope["W"], scope["Box"].shared, scope["log"]]
            seen_so_far.append((snapshot(state, {}), printed.getvalue(), torch.rand(1).item()))
        scope["log"].clear()
    return seen_so_far


@seed(SEEDS.start)
@settings(
    max_examples=len(SEEDS),
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs(), CALLS, st.sampled_from(["eager", "auto", "auto"]), st.integers(0, 5))
def test_a_random_program_is_the_same_as_eager(source, calls, backend, luck):
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(PRELUDE + source, "<fuzzed>", "exec")
    except SyntaxError:  # such as an assignment expression where none is allowed
        assume(False)
    calls = [*calls, calls[0], calls[0]]
    expected = observe(code, calls, lambda function: function)
    sot.OpcodeExecutorCache().clear()
    # A tiny cache makes frames fall back at arbitrary points.
    with sot.min_graph_size_guard(0), sot.cache_size_guard(32 if luck else 1):
        with sot.strict_mode_guard(False), sot.tiering_guard(False):
            found = observe(code, calls, lambda f: dy2st.to_static(f, backend=backend))
    for position, (one, other) in enumerate(zip(found, expected, strict=True)):
        assert one == other, f"call {position} differs in\n{source}"
    assert sot.stats().translations
    assert not [record for record in sot.stats().records if record.kind == "fault"], source
