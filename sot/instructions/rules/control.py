"""Rules for calls, jumps, generators, exceptions and pattern matching."""

import inspect
import opcode
import operator

from sot.instructions import semantics
from sot.instructions.cursor import CodeCursor
from sot.instructions.opcodes import Literal, Op
from sot.instructions.rules.registry import (
    NULL_BESIDE_CALLABLE,
    NULL_ON_TOP,
    POP,
    Rule,
    Step,
    Steps,
    apply,
    consume,
    fixed,
    rule,
    to_bool,
)

# Calls and functions

_FUNCTION_ATTRIBUTES = (
    "__defaults__ __kwdefaults__ __annotations__ __closure__ __annotate__".split()
)
RETURN: Step = (Op.RETURN_VALUE, None)

fixed("RETURN_VALUE", RETURN)
fixed("CALL_FUNCTION_EX", (Op.CALL_EX, None), since=(3, 14))
fixed("MAKE_FUNCTION", (Op.MAKE_FUNCTION, ()), since=(3, 13))
rule("RETURN_CONST")(lambda at, arg: ((Op.LOAD_CONST, at.constants[arg]), RETURN))
rule("CALL_KW")(lambda at, count: ((Op.CALL, (count, at.take_constant())),))
rule("PRECALL EXTENDED_ARG")(lambda at, arg: None)


@rule("KW_NAMES")
def keyword_names(at: CodeCursor, arg: int) -> None:
    at.keywords = at.constants[arg]


@rule("CALL")
def call(at: CodeCursor, count: int) -> Steps:
    keywords, at.keywords = at.keywords, ()
    return ((Op.CALL, (count, keywords)),)


@rule("CALL_FUNCTION_EX", until=(3, 13))
def call_unpacked(at: CodeCursor, has_keywords: int) -> Steps:
    return ((Op.CALL_EX, None),) if has_keywords else (NULL_ON_TOP, (Op.CALL_EX, None))


def function_attributes(flags: int) -> tuple[str, ...]:
    return tuple(name for bit, name in enumerate(_FUNCTION_ATTRIBUTES) if flags >> bit & 1)


@rule("MAKE_FUNCTION", until=(3, 12))
def make_function(at: CodeCursor, flags: int) -> Steps:
    return ((Op.MAKE_FUNCTION, function_attributes(flags)),)


@rule("SET_FUNCTION_ATTRIBUTE")
def set_function_attribute(at: CodeCursor, flag: int) -> Steps:
    make = at.instructions[-1]
    make.arg = function_attributes(flag) + make.arg
    return ()


# Jumps and loops


def jump(op: Op, direction: int = 1) -> Rule:
    return lambda at, units: ((op, at.target(direction * units)),)


def jump_on_truth(op: Op, direction: int = 1) -> Rule:
    return lambda at, units: (*to_bool(at), (op, at.target(direction * units)))


def jump_or_pop(op: Op) -> Rule:
    return lambda at, units: (apply(operator.truth, 1, pops=0), (op, at.target(units)), POP)


rule("JUMP_FORWARD")(jump(Op.JUMP))
rule("JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT")(jump(Op.JUMP, -1))
for _test in ("IF_NONE", "IF_NOT_NONE"):
    rule(f"POP_JUMP_{_test} POP_JUMP_FORWARD_{_test}")(jump(Op[f"JUMP_{_test}"]))
    rule(f"POP_JUMP_BACKWARD_{_test}")(jump(Op[f"JUMP_{_test}"], -1))
for _test in ("IF_TRUE", "IF_FALSE"):
    _op = Op[f"JUMP_{_test}"]
    rule(f"POP_JUMP_{_test}", since=(3, 13))(jump(_op))
    rule(f"POP_JUMP_{_test} POP_JUMP_FORWARD_{_test}", until=(3, 12))(jump_on_truth(_op))
    rule(f"POP_JUMP_BACKWARD_{_test}")(jump_on_truth(_op, -1))
    rule(f"JUMP_{_test}_OR_POP")(jump_or_pop(_op))

_ADVANCE = apply(semantics.advance, 1, pops=0)


def for_iter(skipped: int) -> Rule:
    """An exhausted loop jumps over the `skipped` opcodes that would pop its iterator."""
    return lambda at, units: (_ADVANCE, (Op.JUMP_IF_DONE, at.target(units + skipped)))


fixed("GET_ITER", consume(iter, 1))
fixed("END_FOR")
rule("FOR_ITER", until=(3, 11))(for_iter(0))
rule("FOR_ITER", since=(3, 12), until=(3, 12))(for_iter(1))
rule("FOR_ITER", since=(3, 13))(for_iter(2))

# Generators

_SEND: Steps = (apply(semantics.send, 2, 1, pops=1), (Op.SPREAD, 2))
_DROP_RECEIVER: Steps = ((Op.SWAP, 2), POP)

fixed("RETURN_GENERATOR", (Op.RETURN_GENERATOR, None))
fixed("END_SEND", *_DROP_RECEIVER)
rule("SEND", since=(3, 12))(lambda at, units: (*_SEND, (Op.JUMP_IF_TRUE, at.target(units))))


@rule("SEND", until=(3, 11))
def send(at: CodeCursor, units: int) -> Steps:
    return *_SEND, (Op.JUMP_IF_FALSE, at.target(0)), *_DROP_RECEIVER, (Op.JUMP, at.target(units))


@rule("YIELD_VALUE")
def yield_value(at: CodeCursor, arg: int) -> Steps:
    # Only the RESUME that follows says, on every version, what kind of suspension this is.
    return ((Op.YIELD_VALUE, at.raw[at.following() + 1] & 3 >= 2),)


@rule("GET_YIELD_FROM_ITER")
def get_yield_from_iter(at: CodeCursor, arg: int) -> Steps:
    if at.code.co_flags & inspect.CO_ITERABLE_COROUTINE:
        return ((Op.UNSUPPORTED, "GET_YIELD_FROM_ITER"),)
    return (consume(semantics.delegate_to, 1),)


# Exceptions and `with`

_RAISES: list[Steps] = [
    ((Op.RAISE_HANDLED, None),),
    (consume(semantics.make_exception, 1), (Op.RAISE, None)),
    (consume(semantics.make_exception_from, 2), (Op.RAISE, None)),
]


def call_exit(depth: int) -> Steps:
    """Call the `__exit__` at `depth` with the exception that is on top."""
    return (
        (Op.COPY, depth),
        NULL_BESIDE_CALLABLE,
        apply(type, 3, pops=0),
        (Op.COPY, 4),
        (Op.COPY, 1),
        (Op.LOAD_ATTR, "__traceback__"),
        (Op.CALL, (3, ())),
    )


rule("RAISE_VARARGS")(lambda at, count: _RAISES[count])
fixed("RERAISE", (Op.RERAISE, None))
fixed("PUSH_EXC_INFO", (Op.PUSH_EXC_INFO, None))
fixed("POP_EXCEPT", (Op.POP_EXCEPT, None))
fixed("CHECK_EXC_MATCH", apply(semantics.exception_matches, 2, 1, pops=1))
fixed("WITH_EXCEPT_START", *call_exit(4), until=(3, 13))
fixed("WITH_EXCEPT_START", *call_exit(5), since=(3, 14))
fixed(
    "BEFORE_WITH",
    apply(semantics.context_method, 1, Literal("__enter__"), pops=0),
    apply(semantics.context_method, 2, Literal("__exit__"), pops=0),
    (Op.SWAP, 3),
    POP,
    NULL_BESIDE_CALLABLE,
    (Op.CALL, (0, ())),
)


@rule("LOAD_SPECIAL")
def load_special(at: CodeCursor, arg: int) -> Steps:
    name = vars(opcode)["_special_method_names"][arg]
    if name not in ("__enter__", "__exit__"):
        return ((Op.UNSUPPORTED, "LOAD_SPECIAL"),)
    return apply(semantics.context_method, 1, Literal(name), pops=1), NULL_BESIDE_CALLABLE


# Pattern matching

fixed("GET_LEN", apply(len, 1, pops=0))
fixed("MATCH_SEQUENCE", apply(semantics.is_sequence, 1, pops=0))
fixed("MATCH_MAPPING", apply(semantics.is_mapping, 1, pops=0))
fixed("MATCH_KEYS", apply(semantics.match_keys, 2, 1, pops=0))
rule("MATCH_CLASS")(
    lambda at, count: (apply(semantics.match_class, 3, 2, Literal(count), 1, pops=3),)
)
