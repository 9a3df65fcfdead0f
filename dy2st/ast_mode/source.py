"""From a code object to its syntax tree, and from a rewritten tree back to a code object."""

import __future__

import ast
import copy
import dis
import functools
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from dy2st.ast_mode.passes.syntax import MARKER_PREFIX
from sot.whole import markers
from sot.whole.errors import NoSource

_NAMELESS: dict[type, str] = {
    ast.Lambda: "<lambda>",
    ast.ListComp: "<listcomp>",
    ast.SetComp: "<setcomp>",
    ast.DictComp: "<dictcomp>",
    ast.GeneratorExp: "<genexpr>",
}
_OPERAND_OPCODES = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst, *dis.hascompare}
_PLACEHOLDER = "\0\udcff"
"""Marks the constants that stand for markers while the compiler runs."""


class Definition(NamedTuple):
    node: Any
    class_name: str | None
    """The innermost class around it, which private names are mangled with."""


def find(code: CodeType, scope: dict[str, Any] | None = None) -> Definition:
    """A private copy of the tree that `code` was compiled from."""
    text = "".join(linecache.getlines(code.co_filename, scope))
    if not text:
        raise NoSource("its source is not available")
    # A test runner's rewritten asserts have temporaries that no source can name.
    is_rewritten = any(name.startswith("@") for name in code.co_varnames)
    for node, class_name in _definitions(text).get((code.co_name, code.co_firstlineno), ()):
        found = Definition(copy.deepcopy(node), class_name)
        if is_rewritten or _outline(_compile(found, code)) == _outline(code):
            return found
    raise NoSource(f"{code.co_filename} no longer holds its source")


@functools.lru_cache(maxsize=8)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    found = defaultdict(list)
    try:
        with warnings.catch_warnings(action="ignore"):
            pending = [Definition(ast.parse(text), None)]
    except (SyntaxError, ValueError):
        return {}
    while pending:
        definition = pending.pop()
        node: Any = definition.node
        class_name = definition.class_name
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            found[node.name, first_line].append(definition)
        elif name := _NAMELESS.get(type(node)):
            found[name, node.lineno].append(definition)
        for child in ast.iter_child_nodes(node):
            is_member = isinstance(node, ast.ClassDef) and isinstance(child, ast.stmt)
            pending.append(Definition(child, node.name if is_member else class_name))
    return dict(found)


def _outline(code: CodeType) -> list[Any]:
    """What a code object computes with, in order. Unlike its bytes, no context changes this."""
    outline: list[Any] = []
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if isinstance(value, CodeType):
            outline.append(value.co_name)
        elif "CELL" in name or "CLOSURE" in name or isinstance(value, frozenset):
            continue
        elif instruction.opcode in _OPERAND_OPCODES or name.endswith(("_OP", "SMALL_INT")):
            is_pair = instruction.opcode in dis.haslocal and type(value) is tuple
            outline += map(repr, value) if is_pair else [repr(value)]
        elif name.startswith(("POP_JUMP", "UNARY", "RETURN", "RAISE")):
            outline.append(name)
    return outline


def build(definition: Definition, original: CodeType) -> CodeType:
    """Compile a rewritten tree into code that can take the original's place in a frame."""
    node = _Placeholders().visit(copy.deepcopy(definition.node))
    code = _compile(definition._replace(node=node), original)
    return _finish(code, original).replace(
        co_name=original.co_name, co_qualname=original.co_qualname
    )


def _compile(definition: Definition, original: CodeType) -> CodeType:
    """Compile the tree in scopes that give it the original's free variables and private names."""
    node: Any = copy.copy(definition.node)
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        node.args = _bare(node.args)
    if isinstance(node, ast.FunctionDef):
        # Under its own name, it would hide a global of that name from its body.
        node.name, node.decorator_list, node.returns = "<converted>", [], None
        node.type_params, node.lineno = [], original.co_firstlineno  # type: ignore[attr-defined]
    outer: Any = ast.parse("def outer(): pass").body[0]
    outer.args.args = [ast.arg(name) for name in original.co_freevars]
    outer.body, depth = [node if isinstance(node, ast.stmt) else ast.Expr(node)], 2
    if definition.class_name is not None:
        holder: Any = ast.parse("class Holder:\n def method(): pass").body[0]
        holder.name = "_" * 9 + definition.class_name  # Mangling drops these underscores.
        holder.body[0].body, outer.body, depth = outer.body, [holder], 4
    flags = original.co_flags & __future__.annotations.compiler_flag
    module = ast.fix_missing_locations(ast.Module([outer], []))
    with warnings.catch_warnings(action="ignore"):
        try:
            code = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
        except SyntaxError as error:
            raise NoSource(f"its source cannot be converted ({error.msg})") from None
    for _ in range(depth):
        code = list(_nested(code))[-1]
    if not set(code.co_freevars) <= set(original.co_freevars):
        raise NoSource("its source does not match its code")
    return code


def _bare(arguments: ast.arguments) -> ast.arguments:
    """The same parameters, without what the enclosing scope evaluates."""
    bare = copy.deepcopy(arguments)
    bare.defaults, bare.kw_defaults = [], [None] * len(bare.kwonlyargs)
    for parameter in ast.walk(bare):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    return bare


def _nested(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


class _Placeholders(ast.NodeTransformer):
    """Markers are constants of the code, so that the user's namespaces stay as they are."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not node.id.startswith(MARKER_PREFIX):
            return node
        text = ast.Constant(_PLACEHOLDER + node.id.removeprefix(MARKER_PREFIX))
        return ast.copy_location(text, node)


def _finish(code: CodeType, original: CodeType | None) -> CodeType:
    """Put the markers in, and the original nested functions back."""
    theirs, ours = _by_place(original), _by_place(code)
    replacements = {
        id(new): old
        for place, group in ours.items()
        if len(group) == len(theirs[place])
        for new, old in zip(group, theirs[place], strict=True)
        if new.co_freevars == old.co_freevars
    }

    def final(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return replacements.get(id(constant)) or _finish(constant, None)
        if type(constant) is str and constant.startswith(_PLACEHOLDER):
            return getattr(markers, constant.removeprefix(_PLACEHOLDER), constant)
        return constant

    return code.replace(co_consts=tuple(map(final, code.co_consts)))


def _by_place(code: CodeType | None) -> defaultdict[Any, list[CodeType]]:
    groups = defaultdict(list)
    for nested in () if code is None else _nested(code):
        groups[nested.co_name, nested.co_firstlineno].append(nested)
    return groups
