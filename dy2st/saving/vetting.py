"""Refusing a `.pt2` file that would make torch run code of its own.

torch unpickles some members, loads compiled libraries, and evaluates or pastes into Python source
some of the program's strings. Each of these is held to what a saved graph needs.
"""

import ast
import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_INERT_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.*"
    r"|data/(weights/weight|constants/tensor)_\d+"
)
_CONFIG = re.compile(r"(data/(weights|constants)/)\w+_config\.json")
_NAME = re.compile(r"[\w.]*")
_QUOTABLE = re.compile(r"""[^'"\\\r\n]*""")
_OPERATOR = re.compile(
    r"torch\.ops\.(?!higher_order\.|aten\.(from_file|save)\.)\w+\.\w+\.\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop\w*|map_impl|\w*scan|wrap_with_\w+|with_effects"
    r"|auto_functionalized\w*|flex_attention)"
    r"|torch\._?sym_\w+|math\.\w+|_operator\.(?!call|attrgetter|methodcaller)[a-z]\w*"
)
_ATOM = re.compile(r"[a-z]{1,3}\d+|[\d.e+-]+")
_ANY = re.compile(r".*", re.DOTALL)
_BY_FIELD = {
    **dict.fromkeys(["target", "as_operator"], _OPERATOR),
    **dict.fromkeys(["name", "as_name", "forward_arg_names", "user_input_name"], _NAME),
}
# In the formulas of sizes: sympy's and torch's classes, symbols, and a few functions.
_WORD = re.compile(
    r"[A-Z]\w*|[a-z]{1,3}\d+|int_oo|z?oo|nan|inf|true|false|floor|ceiling|math|torch"
    r"|min|max|abs|round|int|float"
)
_ATTRIBUTE = re.compile(r"math\.[a-z]\w*|torch\._?sym_\w+|L\[.*\.(size|stride|storage_offset)")
_SYNTAX = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Subscript, ast.Tuple, ast.IfExp, ast.Load),
    *(ast.Constant, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


def code_in(archive: zipfile.ZipFile) -> str | None:
    """The first thing in the file that is more than data."""
    return next(_in_archive(archive), None)


def _in_archive(archive: zipfile.ZipFile) -> Iterator[str]:
    paths = archive.namelist()
    root = paths[0].partition("/")[0] + "/"
    if len({path.lower() for path in paths if path.startswith(root)}) < len(paths):
        yield "members that hide each other"
    for path in paths:
        name = path.removeprefix(root)
        if re.fullmatch(r"models/\w+\.json", name):
            yield from _in_program(json.loads(archive.read(path)), "")
        elif re.fullmatch(r"data/(sample_inputs|weights|constants)/\w+\.pt", name):
            yield from _in_pickle(archive.read(path))
        elif config := _CONFIG.fullmatch(name):
            for key, entry in json.loads(archive.read(path))["config"].items():
                if not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
                    yield f"the pickled object {key}"
                elif entry["use_pickle"]:
                    yield from _in_pickle(archive.read(root + config[1] + entry["path_name"]))
        elif not _INERT_MEMBER.fullmatch(name):
            yield name


def _in_pickle(data: bytes) -> Iterator[str]:
    try:
        value = torch.load(io.BytesIO(data), "cpu", weights_only=True) if data else None
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        yield f"a pickle of {named[1] if named else 'more than tensors'}"
    else:
        yield from _in_texts(value, _QUOTABLE)


def _in_texts(value: Any, allowed: re.Pattern[str]) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _in_texts(item, allowed)
    elif isinstance(value, str | bytes) and not allowed.fullmatch(str(value)):
        yield repr(value)


def _in_program(value: Any, key: str) -> Iterator[str]:
    """`key` is the nearest field's name."""
    if key in ("metadata", "as_string", "as_strings"):  # Never read as code, or quoted properly.
        return
    if key == "constant_input":
        yield from _in_texts(value, _QUOTABLE)
    if isinstance(value, dict):
        yield from _in_texts(list(value), _QUOTABLE if key != "range_constraints" else _ANY)
        for name, item in value.items():
            yield from _in_program(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _in_program(item, key)
    elif not isinstance(value, str):
        return
    elif key in ("expr_str", "guards_code"):
        nodes = list(ast.walk(ast.parse(value, mode="eval")))
        if not all(map(_is_arithmetic, nodes)) or re.search(r'["#\\\n]', value):
            yield repr(value)
        if key == "expr_str":  # sympy evaluates a string that it is given.
            yield from _in_texts([n.value for n in nodes if isinstance(n, ast.Constant)], _ATOM)
    elif key in ("in_spec", "out_spec"):
        tree = json.loads(value)[1]
        yield from _in_structure(tree, _QUOTABLE if key == "in_spec" else _ANY)
        for keywords in tree["children_spec"][1:] if key == "in_spec" else ():
            yield from _in_structure(keywords | {"children_spec": []}, _NAME)
    else:
        yield from _in_texts(value, _BY_FIELD.get(key, _QUOTABLE))


def _in_structure(tree: dict[str, Any], allowed: re.Pattern[str]) -> Iterator[str]:
    """The containers of inputs or outputs. An enum or a defaultdict would import a module."""
    context = tree["context"]
    if isinstance(context, dict):
        yield f"a {tree['type']}"
    elif context is not None and context.lstrip()[:1] in ("[", "{", '"'):
        objects: list[Any] = []
        yield from _in_texts(json.loads(context, object_hook=objects.append), allowed)
        yield from map(repr, objects)
    for child in tree["children_spec"]:
        yield from _in_structure(child, allowed)


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return bool(_WORD.fullmatch(node.id))
    if isinstance(node, ast.Attribute):
        return bool(_ATTRIBUTE.fullmatch(ast.unparse(node)))
    return isinstance(node, _SYNTAX)
