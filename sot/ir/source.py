"""Write a Python function line by line, remembering which node or kernel each line stands for."""

import keyword
from collections.abc import Callable, Iterable
from typing import Any

from sot.ir.culprits import Culprit, accuse

_LITERALS = (int, bool, str, type(None))
_HANDLER = """
  except BaseException as error:
    accuse(error, culprits.get(error.__traceback__.tb_lineno))
    raise
"""


class Name(str):
    """Source text, as opposed to a string constant."""

    __slots__ = ()


class FunctionWriter:
    """The source of one function, and the objects that it refers to."""

    def __init__(self, name: str, parameters: Iterable[str]) -> None:
        self._name = name
        self._lines = [f"def {name}({', '.join(parameters)}):", "  try:"]
        self._culprits: dict[int, Culprit] = {}
        self._globals: dict[str, Any] = {"__name__": __name__}

    def line(self, text: str, culprit: Culprit | None = None) -> None:
        self._lines.append(f"    {text}")
        if culprit is not None:
            self._culprits[len(self._lines)] = culprit

    def constant(self, value: object) -> Name:
        name = Name(f"c{id(value):x}")
        self._globals[name] = value
        return name

    def expression(self, value: Any) -> str:
        """Spell a value. Containers are rebuilt, so they may hold names."""
        if isinstance(value, Name):
            return value
        if type(value) in _LITERALS:
            return repr(value)
        if isinstance(value, slice):
            return f"slice{self.expression((value.start, value.stop, value.step))}"
        if not isinstance(value, list | tuple):
            return self.constant(value)
        items = "".join(f"{self.expression(item)}, " for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        if type(value) is tuple:
            return f"({items})"
        return f"{self.constant(getattr(value, '_make', type(value)))}(({items}))"

    def call(self, callee: str, args: Iterable[Any], kwargs: dict[str, Any]) -> str:
        parts = [self.expression(arg) for arg in args]
        for key, arg in kwargs.items():
            text = self.expression(arg)
            parts.append(f"**{{{key!r}: {text}}}" if keyword.iskeyword(key) else f"{key}={text}")
        return f"{callee}({', '.join(parts)})"

    def build(self) -> Callable[..., Any]:
        self._globals |= {"accuse": accuse, "culprits": self._culprits}
        exec(
            compile("\n".join(self._lines) + _HANDLER, f"<dy2st {self._name}>", "exec"),
            self._globals,
        )
        # Left in its own globals, the function would be a cycle that only the collector frees.
        function: Callable[..., Any] = self._globals.pop(self._name)
        return function
