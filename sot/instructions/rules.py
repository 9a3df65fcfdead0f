"""What each CPython opcode decodes to.

A rule holds for every version that has its opcode, unless `since` or `until` narrows it. It gives
the steps to emit, or None if the opcode is a prefix of the next one. Jumps hold byte offsets,
which the decoder turns into indices.
"""

import dis
import importlib
import inspect
import opcode
import operator
from collections.abc import Callable
from typing import Any

from sot.instructions import semantics
from sot.instructions.cursor import Cursor
from sot.instructions.opcodes import GLOBALS, Apply, FrameGlobals, Literal, Op
from sot.instructions.versions import NEWEST, OLDEST, VERSION

Step = tuple[Op, Any]
Steps = tuple[Step, ...]
Rule = Callable[[Cursor, int], Steps | None]
Version = tuple[int, int]

RULES: dict[str, Rule] = {}

_LEFT_TO_CPYTHON = {
    "asynchronous code": """
        ASYNC_GEN_WRAP BEFORE_ASYNC_WITH END_ASYNC_FOR GET_AITER GET_ANEXT GET_AWAITABLE
        INTRINSIC_ASYNC_GEN_WRAP""",
    "module and class bodies": """
        DELETE_NAME IMPORT_STAR LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS
        LOAD_LOCALS LOAD_NAME PRINT_EXPR SETUP_ANNOTATIONS STORE_NAME INTRINSIC_IMPORT_STAR
        INTRINSIC_PRINT""",
    "type parameters": """
        INTRINSIC_PARAMSPEC INTRINSIC_SET_FUNCTION_TYPE_PARAMS INTRINSIC_SET_TYPEPARAM_DEFAULT
        INTRINSIC_SUBSCRIPT_GENERIC INTRINSIC_TYPEALIAS INTRINSIC_TYPEVAR INTRINSIC_TYPEVARTUPLE
        INTRINSIC_TYPEVAR_WITH_BOUND INTRINSIC_TYPEVAR_WITH_CONSTRAINTS""",
    "`except*` once it has caught something, for it tells groups apart by traceback identity": """
        CHECK_EG_MATCH PREP_RERAISE_STAR INTRINSIC_PREP_RERAISE_STAR""",
    "implicit handlers, which no decoded instruction leads to": """
        CLEANUP_THROW INTRINSIC_STOPITERATION_ERROR""",
    "the interpreter's own, never in co_code as an instruction": """
        CACHE ENTER_EXECUTOR EXIT_INIT_CHECK INTERPRETER_EXIT RESERVED INTRINSIC_1_INVALID
        INTRINSIC_2_INVALID""",
}
HANDED_TO_CPYTHON = frozenset(" ".join(_LEFT_TO_CPYTHON.values()).split())

INTRINSICS_1: list[str] = getattr(opcode, "_intrinsic_1_descs", [])
INTRINSICS_2: list[str] = getattr(opcode, "_intrinsic_2_descs", [])


def rule(names: str, since: Version = OLDEST, until: Version = NEWEST) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        if since <= VERSION <= until:
            RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def fixed(names: str, *steps: Step, since: Version = OLDEST, until: Version = NEWEST) -> None:
    """Register opcodes whose steps do not depend on their argument."""
    rule(names, since, until)(lambda at, arg: steps)


def lookup(name: str) -> Rule:
    return RULES.get(name) or (lambda at, arg: ((Op.UNSUPPORTED, name),))


def apply(function: Callable[..., Any], *operands: int | Literal | FrameGlobals, pops: int) -> Step:
    return Op.APPLY, Apply(function, operands, pops)


def consume(function: Callable[..., Any], count: int) -> Step:
    """Replace the top `count` values by what `function` makes of them, deepest first."""
    return apply(function, *range(count, 0, -1), pops=count)


POP: Step = (Op.POP_TOP, None)
NOT: Step = (Op.NOT, None)
RETURN: Step = (Op.RETURN_VALUE, None)
NULL_ON_TOP: Step = (Op.PUSH_NULL, 0)
TRUTH = consume(operator.truth, 1)
GET_ITEM = consume(operator.getitem, 2)
SET_ITEM = apply(operator.setitem, 2, 1, 3, pops=3)
NULL_FOLLOWS_CALLABLE = VERSION >= (3, 13)
NULL_BESIDE_CALLABLE: Step = (Op.PUSH_NULL, 0 if NULL_FOLLOWS_CALLABLE else 1)


def with_arg(op: Op) -> Rule:
    return lambda at, arg: ((op, arg),)


def with_name(op: Op) -> Rule:
    return lambda at, arg: ((op, at.names[arg]),)


def with_name_and_null_flag(op: Op) -> Rule:
    def decode(at: Cursor, arg: int) -> Steps:
        load = (op, at.names[arg >> 1])
        return (load, NULL_BESIDE_CALLABLE) if arg & 1 else (load,)

    return decode


def with_constant(op: Op) -> Rule:
    return lambda at, arg: ((op, at.constants[arg]),)


# The stack, constants and variables

for _name in """COPY SWAP STORE_FAST DELETE_FAST MAKE_CELL COPY_FREE_VARS LOAD_DEREF STORE_DEREF
        DELETE_DEREF BUILD_TUPLE BUILD_LIST""".split():
    rule(_name)(with_arg(Op[_name]))

fixed("NOP NOT_TAKEN")
fixed("POP_TOP POP_ITER", POP)
fixed("PUSH_NULL", NULL_ON_TOP)
fixed("LOAD_ASSERTION_ERROR", (Op.LOAD_CONST, AssertionError))
fixed("LOAD_BUILD_CLASS", consume(semantics.load_build_class, 0))
rule("LOAD_CONST")(with_constant(Op.LOAD_CONST))
rule("LOAD_SMALL_INT")(with_arg(Op.LOAD_CONST))
rule("LOAD_FAST_CHECK")(with_arg(Op.LOAD_FAST))
rule("LOAD_FAST", until=(3, 12))(with_arg(Op.LOAD_FAST))
rule("LOAD_CLOSURE")(with_arg(Op.LOAD_SLOT))
rule("LOAD_GLOBAL")(with_name_and_null_flag(Op.LOAD_GLOBAL))
rule("STORE_GLOBAL")(with_name(Op.STORE_GLOBAL))
rule("DELETE_GLOBAL")(with_name(Op.DELETE_GLOBAL))


@rule("RESUME")
def end_prologue(at: Cursor, arg: int) -> Steps:
    at.started = True
    return ()


@rule("LOAD_COMMON_CONSTANT")
def load_common_constant(at: Cursor, arg: int) -> Steps:
    return ((Op.LOAD_CONST, vars(opcode)["_common_constants"][arg]),)


@rule("LOAD_FAST LOAD_FAST_BORROW", since=(3, 13))
def load_local_or_cell(at: Cursor, slot: int) -> Steps:
    return ((Op.LOAD_SLOT if slot in at.cell_slots else Op.LOAD_FAST, slot),)


@rule("LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW")
def load_two(at: Cursor, arg: int) -> Steps:
    return *load_local_or_cell(at, arg >> 4), *load_local_or_cell(at, arg & 15)


@rule("STORE_FAST_LOAD_FAST")
def store_and_load(at: Cursor, arg: int) -> Steps:
    return (Op.STORE_FAST, arg >> 4), *load_local_or_cell(at, arg & 15)


@rule("STORE_FAST_STORE_FAST")
def store_two(at: Cursor, arg: int) -> Steps:
    return (Op.STORE_FAST, arg >> 4), (Op.STORE_FAST, arg & 15)


@rule("LOAD_FAST_AND_CLEAR")
def load_and_clear(at: Cursor, slot: int) -> Steps:
    return (Op.LOAD_SLOT, slot), NULL_ON_TOP, (Op.STORE_FAST, slot)


# Attributes and imports

rule("LOAD_ATTR", until=(3, 11))(with_name(Op.LOAD_ATTR))
rule("LOAD_ATTR", since=(3, 12))(with_name_and_null_flag(Op.LOAD_ATTR))


@rule("LOAD_METHOD")
def load_method(at: Cursor, arg: int) -> Steps:
    return (Op.LOAD_ATTR, at.names[arg]), NULL_BESIDE_CALLABLE


@rule("LOAD_SUPER_ATTR")
def load_super_attr(at: Cursor, arg: int) -> Steps:
    name, two_arguments = Literal(at.names[arg >> 2]), Literal(bool(arg & 2))
    load = apply(semantics.load_super_attr, 3, 2, 1, name, two_arguments, pops=3)
    return (load, NULL_BESIDE_CALLABLE) if arg & 1 else (load,)


@rule("STORE_ATTR")
def store_attr(at: Cursor, arg: int) -> Steps:
    return apply(setattr, 1, Literal(at.names[arg]), 2, pops=2), POP


@rule("DELETE_ATTR")
def delete_attr(at: Cursor, arg: int) -> Steps:
    return apply(delattr, 1, Literal(at.names[arg]), pops=1), POP


@rule("IMPORT_NAME")
def import_name(at: Cursor, arg: int) -> Steps:
    return (apply(semantics.import_name, Literal(at.names[arg]), GLOBALS, 1, 2, pops=2),)


@rule("IMPORT_FROM")
def import_from(at: Cursor, arg: int) -> Steps:
    return (apply(semantics.import_from, 1, Literal(at.names[arg]), pops=0),)


# Operators

_BINARY = [
    (consume(getattr(operator, name), 2),)
    for name in """add and_ floordiv lshift matmul mul mod or_ pow rshift sub truediv xor iadd iand
        ifloordiv ilshift imatmul imul imod ior ipow irshift isub itruediv ixor getitem""".split()
]
_COMPARISONS = [consume(getattr(operator, name), 2) for name in "lt le eq ne gt ge".split()]
_CONTAINS = apply(operator.contains, 1, 2, pops=2)

fixed("UNARY_POSITIVE INTRINSIC_UNARY_POSITIVE", consume(operator.pos, 1))
fixed("UNARY_NEGATIVE", consume(operator.neg, 1))
fixed("UNARY_INVERT", consume(operator.invert, 1))
fixed("UNARY_NOT", NOT, since=(3, 13))
fixed("BINARY_SUBSCR", GET_ITEM)
fixed("STORE_SUBSCR", SET_ITEM, POP)
fixed("DELETE_SUBSCR", consume(operator.delitem, 2), POP)
fixed("BINARY_SLICE", consume(slice, 2), GET_ITEM)
fixed("STORE_SLICE", consume(slice, 2), SET_ITEM, POP)
rule("BINARY_OP")(lambda at, arg: _BINARY[arg])
rule("IS_OP")(lambda at, arg: ((Op.IS, bool(arg)),))
rule("CONTAINS_OP")(lambda at, arg: (_CONTAINS, NOT) if arg else (_CONTAINS,))
rule("COMPARE_OP", until=(3, 11))(lambda at, arg: (_COMPARISONS[arg],))
rule("COMPARE_OP", since=(3, 12), until=(3, 12))(lambda at, arg: (_COMPARISONS[arg >> 4],))
rule("CALL_INTRINSIC_1")(lambda at, arg: lookup(INTRINSICS_1[arg])(at, arg))
rule("CALL_INTRINSIC_2")(lambda at, arg: lookup(INTRINSICS_2[arg])(at, arg))


@rule("COMPARE_OP", since=(3, 13))
def compare(at: Cursor, arg: int) -> Steps:
    comparison = _COMPARISONS[arg >> 5]
    return (comparison, TRUTH) if arg & 16 else (comparison,)


def to_bool(at: Cursor) -> Steps:
    return () if at.top_is_bool() else (TRUTH,)


rule("TO_BOOL")(lambda at, arg: to_bool(at))
rule("UNARY_NOT", until=(3, 12))(lambda at, arg: (*to_bool(at), NOT))

# Containers

fixed("LIST_TO_TUPLE INTRINSIC_LIST_TO_TUPLE", consume(tuple, 1))
rule("BUILD_SLICE")(lambda at, count: (consume(slice, count),))
rule("BUILD_SET")(lambda at, count: (consume(semantics.build_set, count),))
rule("BUILD_MAP")(lambda at, count: (consume(semantics.build_map, 2 * count),))


def add_to_container(function: Callable[..., Any]) -> Rule:
    return lambda at, depth: (apply(function, depth + 1, 1, pops=1), POP)


rule("LIST_APPEND")(add_to_container(list.append))
rule("LIST_EXTEND")(add_to_container(semantics.list_extend))
rule("SET_ADD")(add_to_container(set.add))
rule("SET_UPDATE")(add_to_container(set.update))
rule("DICT_UPDATE")(add_to_container(semantics.dict_update))
rule("MAP_ADD")(lambda at, depth: (apply(dict.__setitem__, depth + 2, 2, 1, pops=2), POP))


@rule("DICT_MERGE")
def dict_merge(at: Cursor, depth: int) -> Steps:
    function = depth + (4 if NULL_FOLLOWS_CALLABLE else 3)
    return apply(semantics.dict_merge, depth + 1, 1, function, pops=1), POP


@rule("BUILD_CONST_KEY_MAP")
def build_const_key_map(at: Cursor, count: int) -> Steps:
    operands: list[int | Literal] = []
    for position, key in enumerate(at.take_constant()):
        operands += Literal(key), count - position
    return (apply(semantics.build_map, *operands, pops=count),)


@rule("UNPACK_SEQUENCE")
def unpack_sequence(at: Cursor, count: int) -> Steps:
    return apply(semantics.unpack_sequence, 1, Literal(count), pops=1), (Op.SPREAD, count)


@rule("UNPACK_EX")
def unpack_starred(at: Cursor, arg: int) -> Steps:
    after, before = divmod(arg, 256)
    unpack = apply(semantics.unpack_starred, 1, Literal(before), Literal(after), pops=1)
    return unpack, (Op.SPREAD, before + 1 + after)


# Strings

_CONVERSIONS: dict[int, Callable[[Any], str]] = {1: str, 2: repr, 3: ascii}

fixed("FORMAT_SIMPLE", consume(format, 1))
fixed("FORMAT_WITH_SPEC", consume(format, 2))
rule("CONVERT_VALUE")(lambda at, arg: (consume(_CONVERSIONS[arg], 1),))
rule("BUILD_STRING")(lambda at, count: (consume(semantics.build_string, count),))


@rule("FORMAT_VALUE")
def format_value(at: Cursor, arg: int) -> Steps:
    convert, has_spec = _CONVERSIONS.get(arg & 3), arg & 4
    if convert is None:
        return (consume(format, 2 if has_spec else 1),)
    if has_spec:
        return apply(convert, 2, pops=0), apply(format, 1, 2, pops=3)
    return consume(convert, 1), consume(format, 1)


@rule("BUILD_INTERPOLATION")
def build_interpolation(at: Cursor, arg: int) -> Steps:
    interpolation = importlib.import_module("string.templatelib").Interpolation
    conversion = Literal((None, "s", "r", "a")[arg >> 2])
    if arg & 1:
        return (apply(interpolation, 3, 2, conversion, 1, pops=3),)
    return (apply(interpolation, 2, 1, conversion, pops=2),)


@rule("BUILD_TEMPLATE")
def build_template(at: Cursor, arg: int) -> Steps:
    template = importlib.import_module("string.templatelib").Template
    return (apply(semantics.build_template, Literal(template), 2, 1, pops=2),)


# Calls and functions

_FUNCTION_ATTRIBUTES = "__defaults__ __kwdefaults__ __annotations__ __closure__ __annotate__".split()

fixed("RETURN_VALUE", RETURN)
fixed("CALL_FUNCTION_EX", (Op.CALL_EX, None), since=(3, 14))
fixed("MAKE_FUNCTION", (Op.MAKE_FUNCTION, ()), since=(3, 13))
rule("RETURN_CONST")(lambda at, arg: ((Op.LOAD_CONST, at.constants[arg]), RETURN))
rule("CALL_KW")(lambda at, count: ((Op.CALL, (count, at.take_constant())),))
rule("PRECALL EXTENDED_ARG")(lambda at, arg: None)


@rule("KW_NAMES")
def keyword_names(at: Cursor, arg: int) -> None:
    at.keywords = at.constants[arg]


@rule("CALL")
def call(at: Cursor, count: int) -> Steps:
    keywords, at.keywords = at.keywords, ()
    return ((Op.CALL, (count, keywords)),)


@rule("CALL_FUNCTION_EX", until=(3, 13))
def call_unpacked(at: Cursor, has_keywords: int) -> Steps:
    return ((Op.CALL_EX, None),) if has_keywords else (NULL_ON_TOP, (Op.CALL_EX, None))


def function_attributes(flags: int) -> tuple[str, ...]:
    return tuple(name for bit, name in enumerate(_FUNCTION_ATTRIBUTES) if flags >> bit & 1)


@rule("MAKE_FUNCTION", until=(3, 12))
def make_function(at: Cursor, flags: int) -> Steps:
    return ((Op.MAKE_FUNCTION, function_attributes(flags)),)


@rule("SET_FUNCTION_ATTRIBUTE")
def set_function_attribute(at: Cursor, flag: int) -> Steps:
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
def send(at: Cursor, units: int) -> Steps:
    return *_SEND, (Op.JUMP_IF_FALSE, at.target(0)), *_DROP_RECEIVER, (Op.JUMP, at.target(units))


@rule("YIELD_VALUE")
def yield_value(at: Cursor, arg: int) -> Steps:
    # Only the RESUME that follows says, on every version, what kind of suspension this is.
    return ((Op.YIELD_VALUE, at.raw[at.following() + 1] & 3 >= 2),)


@rule("GET_YIELD_FROM_ITER")
def get_yield_from_iter(at: Cursor, arg: int) -> Steps:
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
def load_special(at: Cursor, arg: int) -> Steps:
    name = vars(opcode)["_special_method_names"][arg]
    if name not in ("__enter__", "__exit__"):
        return ((Op.UNSUPPORTED, "LOAD_SPECIAL"),)
    return apply(semantics.context_method, 1, Literal(name), pops=1), NULL_BESIDE_CALLABLE


# Pattern matching

fixed("GET_LEN", apply(len, 1, pops=0))
fixed("MATCH_SEQUENCE", apply(semantics.is_sequence, 1, pops=0))
fixed("MATCH_MAPPING", apply(semantics.is_mapping, 1, pops=0))
fixed("MATCH_KEYS", apply(semantics.match_keys, 2, 1, pops=0))
rule("MATCH_CLASS")(lambda at, count: (apply(semantics.match_class, 3, 2, Literal(count), 1, pops=3),))

BY_OPCODE: list[Rule] = [lookup(name) for name in dis.opname[:256]]
