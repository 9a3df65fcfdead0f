"""What each opcode of the running Python decodes to, and which ones are left to CPython."""

import dis
import opcode

from sot.instructions.rules import control, values  # noqa: F401 (they register their rules)
from sot.instructions.rules.registry import RULES, Rule, lookup, rule

__all__ = ["BY_OPCODE", "HANDED_TO_CPYTHON", "INTRINSICS_1", "INTRINSICS_2", "RULES"]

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


rule("CALL_INTRINSIC_1")(lambda at, arg: lookup(INTRINSICS_1[arg])(at, arg))
rule("CALL_INTRINSIC_2")(lambda at, arg: lookup(INTRINSICS_2[arg])(at, arg))


BY_OPCODE: list[Rule] = [lookup(name) for name in dis.opname[:256]]
