"""The metaclass that turns each test of a `unittest` class into one test per cell."""

import functools
import inspect
import unittest
from collections.abc import Callable
from typing import Any, NamedTuple

from dy2st.testing.cells import CELLS, Cell, require_compiled_code, running_cell
from dy2st.testing.choices import cells_to_collect, choice_of


class Origin(NamedTuple):
    """What a generated test was made from."""

    name: str
    cell: Cell


class Dy2StTestMeta(type):
    """Gives a class one test `test_x__<mode>_<ir>` per cell in place of each `test_x`.

    Test loaders go by `dir`, which lists only the chosen cells. So a class decorator can still
    change the choice, and `test_x` stays callable through `super()`.
    """

    def __init__(cls, name: str, bases: tuple[type, ...], *args: Any, **kwargs: Any) -> None:
        super().__init__(name, bases, *args, **kwargs)
        # Inherited tests are expanded again: they may come from a plain mixin.
        for test in cls._written_tests():
            for cell in CELLS:
                setattr(cls, f"{test}__{cell}", _cell_test(getattr(cls, test), Origin(test, cell)))
        if issubclass(cls, unittest.TestCase):
            for runner in ("run", "debug"):
                if not hasattr(getattr(cls, runner), "_opens_cell"):
                    setattr(cls, runner, _inside_cell(getattr(cls, runner)))
        cls.require_cells()

    def __dir__(cls) -> list[str]:
        others = [name for name in type.__dir__(cls) if not _is_test(cls, name)]
        return others + [
            f"{test}__{cell}"
            for test in cls._written_tests()
            for cell in cells_to_collect(choice_of(getattr(cls, test), cls))
        ]

    def require_cells(cls) -> None:
        for test in cls._written_tests():
            choice_of(getattr(cls, test), cls).require_cells(f"{cls.__name__}.{test}")

    def _written_tests(cls) -> list[str]:
        tests = [name for name in sorted(type.__dir__(cls)) if _is_test(cls, name)]
        return [name for name in tests if origin_of(getattr(cls, name)) is None]


def _is_test(cls: type, name: str) -> bool:
    return name.startswith("test") and callable(getattr(cls, name))


def origin_of(test: object) -> Origin | None:
    return getattr(test, "_dy2st_origin", None)


def _cell_test(test: Callable[..., Any], origin: Origin) -> Callable[..., Any]:
    if inspect.iscoroutinefunction(test):
        raise TypeError(f"{origin.name} is a coroutine, which cannot run on the matrix.")

    @functools.wraps(test)  # This carries skips, expected failures and pytest's marks.
    def run(self: object, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if running_cell() != origin.cell:
            with origin.cell.running(choice_of(test, type(self)).allows_uncompiled):
                return run(self, *args, **kwargs)
        result = getattr(self, origin.name)(*args, **kwargs)
        require_compiled_code()
        return result

    run.__name__ = f"{origin.name}__{origin.cell}"
    run._dy2st_origin = origin  # type: ignore[attr-defined]
    return run


def cell_of(case: unittest.TestCase) -> Cell:
    """A test that is run by its plain name gets the first of its cells."""
    test = getattr(case, case._testMethodName, None)
    origin = origin_of(test)
    return origin.cell if origin else (choice_of(test, type(case)).cells() or CELLS)[0]


def _inside_cell(runner: Callable[..., Any]) -> Callable[..., Any]:
    """Make `setUp`, the test, `tearDown` and the clean-ups share one cell."""

    @functools.wraps(runner)
    def run(self: unittest.TestCase, *args: Any, **kwargs: Any) -> Any:
        choice = choice_of(getattr(self, self._testMethodName, None), type(self))
        with cell_of(self).running(choice.allows_uncompiled):
            return runner(self, *args, **kwargs)

    run._opens_cell = True  # type: ignore[attr-defined]
    return run
