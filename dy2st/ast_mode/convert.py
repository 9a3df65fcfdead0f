"""Converting one function. The tracer asks for each that turns out to branch on a tensor."""

import ast
import sys
import weakref
from types import CodeType
from typing import Any, NamedTuple

from dy2st.ast_mode import passes, source

_code_level = 0


class Converted(NamedTuple):
    code: CodeType
    text: str


# By identity, because equal code objects may come from different files.
_converted: dict[int, Converted] = {}


def convert(code: CodeType, scope: dict[str, Any] | None = None) -> Converted:
    """Raise `NoSource` unless the source is there, and still is what `code` was compiled from."""
    found = _converted.get(id(code))
    if found is None:
        definition = source.find(code, scope)
        if isinstance(definition.node, ast.FunctionDef):
            definition.node.decorator_list = []
        passes.run(definition.node)
        found = _converted[id(code)] = Converted(
            source.build(definition, code), ast.unparse(definition.node)
        )
        weakref.finalize(code, _converted.pop, id(code), None)
    return found


def convert_for_tracing(code: CodeType, scope: dict[str, Any]) -> CodeType:
    converted = convert(code, scope)
    if _code_level:
        heading = f"# {code.co_qualname} ({code.co_filename}:{code.co_firstlineno}), converted"
        print(heading, converted.text, sep="\n", file=sys.stderr)
    return converted.code


def set_code_level(level: int = 1) -> None:
    """Above 0, AST mode writes each function that it converts to standard error."""
    global _code_level
    if type(level) is not int or level < 0:
        raise ValueError(f"set_code_level() takes a whole number, 0 or more, not {level!r}.")
    _code_level = level
