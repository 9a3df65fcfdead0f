"""The decorators that choose a test's cells, and how a test's and its class's choices combine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from dy2st.testing.cells import CELLS, Cell, ToStaticMode
from sot.flags import IrMode

T = TypeVar("T")
Decorator = Callable[[T], T]

EVERY_MODE, EVERY_IR = ~ToStaticMode(0), ~IrMode(0)
ATTRIBUTE = "_dy2st_choice"


@dataclass(frozen=True)
class Choice:
    """What decorators say about one test or class. None leaves an axis open."""

    modes: ToStaticMode | None = None
    irs: IrMode | None = None
    disabled: frozenset[Cell] = frozenset()
    allows_uncompiled: bool = False

    def over(self, outer: "Choice") -> "Choice":
        """Fill the open axes from the choice of a class or base class."""
        return Choice(
            outer.modes if self.modes is None else self.modes,
            outer.irs if self.irs is None else self.irs,
            self.disabled | outer.disabled,
            self.allows_uncompiled or outer.allows_uncompiled,
        )

    def beside(self, other: "Choice") -> "Choice":
        """Stack two decorators of one target, each of which can only take cells away."""
        return Choice(_both(self.modes, other.modes), _both(self.irs, other.irs)).over(
            self.over(other)
        )

    def cells(self) -> list[Cell]:
        modes = EVERY_MODE if self.modes is None else self.modes
        irs = IrMode.LEGACY_IR if self.irs is None else self.irs
        return [c for c in CELLS if c.mode in modes and c.ir in irs and c not in self.disabled]

    def require_cells(self, owner: str) -> None:
        if not self.cells():
            raise ValueError(
                f"The decorators of {owner} leave it no cell to run in. Stacked ones intersect, "
                "the default IR is LEGACY_IR, and SOT_MGS10 pairs with LEGACY_IR only."
            )


def _both(one: Any, other: Any) -> Any:
    return None if one is None or other is None else one & other


def choice_of(test: object, owner: type | None = None) -> Choice:
    """The choice of a test, over those of its class and that class's bases."""
    choice: Choice = getattr(test, ATTRIBUTE, Choice())
    for cls in getattr(owner, "__mro__", ()):
        choice = choice.over(vars(cls).get(ATTRIBUTE, Choice()))
    return choice


_widenings: list[Callable[[Choice], Choice]] = []


@contextmanager
def widened(widen: Callable[[Choice], Choice]) -> Iterator[None]:
    """Let a test runner's options add cells while it collects."""
    _widenings.append(widen)
    try:
        yield
    finally:
        _widenings.pop()


def cells_to_collect(choice: Choice) -> list[Cell]:
    return (_widenings[-1](choice) if _widenings else choice).cells()


def _decorator(choice: Choice) -> Decorator[Any]:
    def decorate(target: T) -> T:
        if not callable(target) or not hasattr(target, "__dict__"):
            raise TypeError(f"This decorator takes a test function or a class, not {target!r}.")
        stacked = choice.beside(vars(target).get(ATTRIBUTE, Choice()))
        # An axis that is still open may yet be set by another decorator.
        stacked.over(Choice(EVERY_MODE, EVERY_IR)).require_cells(getattr(target, "__name__", "it"))
        setattr(target, ATTRIBUTE, stacked)
        if check := getattr(type(target), "require_cells", None):
            check(target)
        return target

    decorate.__test__ = False  # type: ignore[attr-defined]  # Most of their names begin with "test".
    return decorate


def _checked(value: T, kind: type, caller: str) -> T:
    if not isinstance(value, kind) or not value:
        raise ValueError(f"{caller}() needs at least one {kind.__name__}, not {value!r}.")
    return value


def from_marker(*args: object, **chosen: Any) -> Choice:
    """The choice that `pytest.mark.dy2st(modes=..., irs=...)` makes."""
    kinds = {"modes": ToStaticMode, "irs": IrMode}
    if args or not chosen.keys() <= kinds.keys():
        raise TypeError("pytest.mark.dy2st() takes only the keywords modes and irs.")
    given = {name: value for name, value in chosen.items() if value is not None}
    return Choice(**{k: _checked(v, kinds[k], "pytest.mark.dy2st") for k, v in given.items()})


def set_to_static_mode(modes: ToStaticMode) -> Decorator[Any]:
    """Run a test, or a class's tests, in these modes only."""
    return _decorator(Choice(modes=_checked(modes, ToStaticMode, "set_to_static_mode")))


def set_ir_mode(irs: IrMode) -> Decorator[Any]:
    """Run a test, or a class's tests, on these IRs in place of LEGACY_IR."""
    return _decorator(Choice(irs=_checked(irs, IrMode, "set_ir_mode")))


def disable_test_case(cell: tuple[ToStaticMode, IrMode]) -> Decorator[Any]:
    """Leave out a cell. Either part of the pair may name several members."""
    if not isinstance(cell, tuple) or len(cell) != 2:
        raise TypeError(f"disable_test_case() takes a pair (ToStaticMode, IrMode), not {cell!r}.")
    modes = _checked(cell[0], ToStaticMode, "disable_test_case")
    irs = _checked(cell[1], IrMode, "disable_test_case")
    return _decorator(Choice(disabled=frozenset(Choice(modes, irs).cells())))


allow_uncompiled = _decorator(Choice(allows_uncompiled=True))
test_ast_only = set_to_static_mode(ToStaticMode.AST)
test_sot_only = set_to_static_mode(ToStaticMode.SOT | ToStaticMode.SOT_MGS10)
test_legacy_only = set_ir_mode(IrMode.LEGACY_IR)
test_pir_api_only = set_ir_mode(IrMode.PIR_API)
test_legacy_and_pir = set_ir_mode(IrMode.LEGACY_IR | IrMode.PIR_EXE)
test_legacy_and_pir_api = set_ir_mode(IrMode.LEGACY_IR | IrMode.PIR_API)
test_legacy_and_pir_exe_and_pir_api = set_ir_mode(EVERY_IR)
