import dis
import inspect
import operator
import sys
import types
import weakref

import language_corpus
import pytest

from sot.instructions import SUPPORTED, Op, decode, decoder, live_slots, rules, semantics
from sot.instructions.flow import JUMPS, successors
from sot.instructions.tables import read_exception_table, write_exception_table

CALLS = (Op.APPLY, Op.CALL, Op.CALL_EX, Op.LOAD_ATTR)
NEED_BOOL = (Op.NOT, Op.JUMP_IF_TRUE, Op.JUMP_IF_FALSE)


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def check_structure(code):
    """Stack depths agree on every path, and a jump never lands where a truth test was left out."""
    program = decode(code)
    steps = program.instructions
    assert program.slot_names == tuple(
        map(code._varname_from_oparg, range(len(program.slot_names)))
    )
    table = code.co_exceptiontable
    assert write_exception_table(read_exception_table(table)) == table
    depths, pending = {}, [(0, 0)]
    while pending:
        index, depth = pending.pop()
        if index in depths:
            assert depths[index] == depth
            continue
        depths[index] = depth
        step = steps[index]
        assert 0 <= depth <= (code.co_stacksize if step.resumable else code.co_stacksize + 5)
        if step.op is Op.APPLY:
            assert all(operand <= depth for operand in step.arg.operands if type(operand) is int)
        if step.op is Op.RETURN_VALUE:
            assert depth == 1
        if step.op is Op.UNSUPPORTED:
            assert step.resumable
        if step.op in CALLS:
            ahead = steps[index + 1 : index + 8]
            assert any(later.resumable or later.op is Op.RAISE for later in ahead)
        if step.op in JUMPS and steps[step.arg].op in NEED_BOOL and sys.version_info < (3, 13):
            pytest.fail(f"jump past a truth test in {code}")
        if step.handler:
            pending.append((step.handler.index, step.handler.depth + step.handler.push_offset + 1))
        pending += [(to, depth + effect) for to, effect in successors(program, index)]


def live_names(function, op):
    program = decode(function.__code__)
    index = next(index for index, step in enumerate(program.instructions) if step.op is op)
    return {program.slot_names[slot] for slot in live_slots(program, index + 1)}


def test_every_opcode_is_decoded_or_handed_over_on_purpose():
    real = {name for name, number in dis.opmap.items() if number < 256}
    names = {name for name in real if not name.startswith("INSTRUMENTED_")}
    names.update(rules.INTRINSICS_1, rules.INTRINSICS_2)
    assert SUPPORTED
    assert names - rules.RULES.keys() - rules.HANDED_TO_CPYTHON == set()
    assert not rules.RULES.keys() & rules.HANDED_TO_CPYTHON


@pytest.mark.parametrize("module", [language_corpus, semantics, dis], ids=lambda m: m.__name__)
def test_structure(module):
    for code in code_objects(compile(inspect.getsource(module), module.__file__, "exec")):
        check_structure(code)


def test_equal_code_from_different_files_is_kept_apart():
    first, second = (compile("x", filename, "eval") for filename in ("a.py", "b.py"))
    assert first == second
    assert decode(first) is decode(first)
    assert decode(second).code.co_filename == "b.py"


def test_cache_lets_old_code_go(monkeypatch):
    monkeypatch.setattr(decoder, "CACHE_SIZE", 8)
    monkeypatch.setattr(decoder, "_programs", {})
    oldest = weakref.ref(decode(compile("x", "old.py", "eval")).code)
    for number in range(8):
        decode(compile(str(number), "new.py", "eval"))
    assert oldest() is None


def test_only_the_users_handlers_appear():
    def bare(source):
        yield from source

    def guarded(source):
        try:
            yield from source
        finally:
            source.close()

    assert not any(step.handler for step in decode(bare.__code__).instructions)
    steps = decode(guarded.__code__).instructions
    [suspension] = [step for step in steps if step.op is Op.YIELD_VALUE]
    assert suspension.arg is True
    assert steps[suspension.handler.index].op is Op.PUSH_EXC_INFO


def test_a_sure_bool_is_not_tested_again():
    steps = decode(
        (lambda a, b: (not (a is b, a)[0], 1 if a in b else 2, a not in b)).__code__
    ).instructions
    assert sum(step.op is Op.APPLY and step.arg.function is operator.truth for step in steps) == 1


def test_prologue_is_not_resumable():
    def generator(captured):
        yield lambda: captured

    steps = decode(generator.__code__).instructions
    prologue = [step.op for step in steps[: [step.resumable for step in steps].index(True)]]
    assert prologue == [Op.MAKE_CELL, Op.RETURN_GENERATOR, Op.POP_TOP]


def test_slots_are_dead_after_their_last_read():
    def function(used, rewritten, looped, deleted, items):
        for _ in items:
            rewritten = looped + used()
            print(rewritten)
        del deleted

    assert live_names(function, Op.CALL) == {"used", "looped", "deleted"}


def test_slots_that_a_handler_reads_are_live():
    def function(call, fallback):
        try:
            return call()
        except KeyError:
            return fallback

    assert live_names(function, Op.CALL) == {"fallback"}


def test_every_slot_is_live_where_the_frame_is_inspected():
    assert live_names(lambda a, b: (a(), locals()), Op.CALL) == {"a", "b"}
