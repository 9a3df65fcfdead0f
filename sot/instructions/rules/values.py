"""Rules for the opcodes that load, store, compute and build values."""

import importlib
import opcode
import operator
from collections.abc import Callable
from typing import Any

from sot.instructions import semantics
from sot.instructions.cursor import CodeCursor
from sot.instructions.opcodes import GLOBALS, Literal, Op
from sot.instructions.rules.registry import (
    NOT,
    NULL_BESIDE_CALLABLE,
    NULL_FOLLOWS_CALLABLE,
    NULL_ON_TOP,
    POP,
    TRUTH,
    Rule,
    Step,
    Steps,
    apply,
    consume,
    fixed,
    rule,
    to_bool,
)


def with_arg(op: Op) -> Rule:
    return lambda at, arg: ((op, arg),)


def with_name(op: Op) -> Rule:
    return lambda at, arg: ((op, at.names[arg]),)


def with_name_and_null_flag(op: Op) -> Rule:
    def decode(at: CodeCursor, arg: int) -> Steps:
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
def end_prologue(at: CodeCursor, arg: int) -> Steps:
    at.started = True
    return ()


@rule("LOAD_COMMON_CONSTANT")
def load_common_constant(at: CodeCursor, arg: int) -> Steps:
    return ((Op.LOAD_CONST, vars(opcode)["_common_constants"][arg]),)


def load_local_or_cell(at: CodeCursor, slot: int) -> Step:
    return Op.LOAD_SLOT if slot in at.cell_slots else Op.LOAD_FAST, slot


rule("LOAD_FAST LOAD_FAST_BORROW", since=(3, 13))(lambda at, slot: (load_local_or_cell(at, slot),))


@rule("LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW")
def load_two(at: CodeCursor, arg: int) -> Steps:
    return load_local_or_cell(at, arg >> 4), load_local_or_cell(at, arg & 15)


@rule("STORE_FAST_LOAD_FAST")
def store_and_load(at: CodeCursor, arg: int) -> Steps:
    return (Op.STORE_FAST, arg >> 4), load_local_or_cell(at, arg & 15)


@rule("STORE_FAST_STORE_FAST")
def store_two(at: CodeCursor, arg: int) -> Steps:
    return (Op.STORE_FAST, arg >> 4), (Op.STORE_FAST, arg & 15)


@rule("LOAD_FAST_AND_CLEAR")
def load_and_clear(at: CodeCursor, slot: int) -> Steps:
    return (Op.LOAD_SLOT, slot), NULL_ON_TOP, (Op.STORE_FAST, slot)


# Attributes and imports

rule("LOAD_ATTR", until=(3, 11))(with_name(Op.LOAD_ATTR))
rule("LOAD_ATTR", since=(3, 12))(with_name_and_null_flag(Op.LOAD_ATTR))


@rule("LOAD_METHOD")
def load_method(at: CodeCursor, arg: int) -> Steps:
    return (Op.LOAD_ATTR, at.names[arg]), NULL_BESIDE_CALLABLE


@rule("LOAD_SUPER_ATTR")
def load_super_attr(at: CodeCursor, arg: int) -> Steps:
    name, two_arguments = Literal(at.names[arg >> 2]), Literal(bool(arg & 2))
    load = apply(semantics.load_super_attr, 3, 2, 1, name, two_arguments, pops=3)
    return (load, NULL_BESIDE_CALLABLE) if arg & 1 else (load,)


@rule("STORE_ATTR")
def store_attr(at: CodeCursor, arg: int) -> Steps:
    return apply(setattr, 1, Literal(at.names[arg]), 2, pops=2), POP


@rule("DELETE_ATTR")
def delete_attr(at: CodeCursor, arg: int) -> Steps:
    return apply(delattr, 1, Literal(at.names[arg]), pops=1), POP


@rule("IMPORT_NAME")
def import_name(at: CodeCursor, arg: int) -> Steps:
    return (apply(semantics.import_name, Literal(at.names[arg]), GLOBALS, 1, 2, pops=2),)


@rule("IMPORT_FROM")
def import_from(at: CodeCursor, arg: int) -> Steps:
    return (apply(semantics.import_from, 1, Literal(at.names[arg]), pops=0),)


# Operators

_BINARY = [
    (consume(getattr(operator, name), 2),)
    for name in """add and_ floordiv lshift matmul mul mod or_ pow rshift sub truediv xor iadd iand
        ifloordiv ilshift imatmul imul imod ior ipow irshift isub itruediv ixor getitem""".split()
]
_COMPARISONS = [consume(getattr(operator, name), 2) for name in "lt le eq ne gt ge".split()]
GET_ITEM = consume(operator.getitem, 2)
SET_ITEM = apply(operator.setitem, 2, 1, 3, pops=3)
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


@rule("COMPARE_OP", since=(3, 13))
def compare(at: CodeCursor, arg: int) -> Steps:
    comparison = _COMPARISONS[arg >> 5]
    return (comparison, TRUTH) if arg & 16 else (comparison,)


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
def dict_merge(at: CodeCursor, depth: int) -> Steps:
    function = depth + (4 if NULL_FOLLOWS_CALLABLE else 3)
    return apply(semantics.dict_merge, depth + 1, 1, function, pops=1), POP


@rule("BUILD_CONST_KEY_MAP")
def build_const_key_map(at: CodeCursor, count: int) -> Steps:
    operands: list[int | Literal] = []
    for position, key in enumerate(at.take_constant()):
        operands += Literal(key), count - position
    return (apply(semantics.build_map, *operands, pops=count),)


@rule("UNPACK_SEQUENCE")
def unpack_sequence(at: CodeCursor, count: int) -> Steps:
    return apply(semantics.unpack_sequence, 1, Literal(count), pops=1), (Op.SPREAD, count)


@rule("UNPACK_EX")
def unpack_starred(at: CodeCursor, arg: int) -> Steps:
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
def format_value(at: CodeCursor, arg: int) -> Steps:
    convert, has_spec = _CONVERSIONS.get(arg & 3), arg & 4
    if convert is None:
        return (consume(format, 2 if has_spec else 1),)
    if has_spec:
        return apply(convert, 2, pops=0), apply(format, 1, 2, pops=3)
    return consume(convert, 1), consume(format, 1)


@rule("BUILD_INTERPOLATION")
def build_interpolation(at: CodeCursor, arg: int) -> Steps:
    interpolation = importlib.import_module("string.templatelib").Interpolation
    conversion = Literal((None, "s", "r", "a")[arg >> 2])
    if arg & 1:
        return (apply(interpolation, 3, 2, conversion, 1, pops=3),)
    return (apply(interpolation, 2, 1, conversion, pops=2),)


@rule("BUILD_TEMPLATE")
def build_template(at: CodeCursor, arg: int) -> Steps:
    template = importlib.import_module("string.templatelib").Template
    return (apply(semantics.build_template, Literal(template), 2, 1, pops=2),)
