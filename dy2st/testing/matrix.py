"""The test matrix: the modes, the state that each one runs in, and one test per cell."""

import enum
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import sot

T = TypeVar("T")


class ToStaticMode(enum.Flag):
    """How a cell traces. `SOT` compiles every graph; `SOT_MGS10` has the default threshold."""

    SOT = enum.auto()
    SOT_MGS10 = enum.auto()


_MIN_GRAPH_SIZES = {ToStaticMode.SOT: 0, ToStaticMode.SOT_MGS10: 10}
_EVERY_MODE = ~ToStaticMode(0)


def cell_name(mode: ToStaticMode) -> str:
    return str(mode.name).lower()


@contextmanager
def cell(mode: ToStaticMode) -> Iterator[None]:
    """Start from an empty cache, under the mode's flags."""
    sot.OpcodeExecutorCache().clear()
    with sot.min_graph_size_guard(_MIN_GRAPH_SIZES[mode]):
        yield


def set_to_static_mode(modes: ToStaticMode) -> Callable[[T], T]:
    """Run a test, or a class's tests, in these modes only. A test's own choice comes first."""
    if not isinstance(modes, ToStaticMode) or not modes:
        raise ValueError(f"set_to_static_mode() needs at least one ToStaticMode, not {modes!r}.")

    def mark(target: Any) -> Any:
        target._to_static_modes = modes
        return target

    return mark


class Dy2StTestMeta(type):
    """Gives a class one test `test_x__<mode>` per mode in place of each `test_x`.

    Test loaders go by `dir`, so `test_x` is hidden there and stays callable through `super()`.
    """

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Inherited tests are expanded again: they may come from a plain mixin.
        for name in filter(_is_test_name, type.__dir__(cls)):
            test = getattr(cls, name)
            if callable(test) and not hasattr(test, "_cell"):
                for mode in ToStaticMode:
                    setattr(cls, f"{name}__{cell_name(mode)}", _cell_test(test, name, mode))

    def __dir__(cls) -> list[str]:
        return [name for name in type.__dir__(cls) if not _is_test_name(name) or _runs(cls, name)]


def _is_test_name(name: str) -> bool:
    return name.startswith("test")


def _runs(cls: type, name: str) -> bool:
    member = getattr(cls, name)
    if not hasattr(member, "_cell"):
        return not callable(member)
    origin, mode = member._cell
    test = getattr(cls, origin)
    modes = getattr(test, "_to_static_modes", getattr(cls, "_to_static_modes", _EVERY_MODE))
    return callable(test) and mode in modes


def _cell_test(test: Callable[..., Any], name: str, mode: ToStaticMode) -> Callable[..., Any]:
    @functools.wraps(test)  # This carries skips, expected failures and pytest's marks.
    def run(self: object, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    run.__name__ = f"{name}__{cell_name(mode)}"
    run._cell = name, mode  # type: ignore[attr-defined]
    return run


def mode_of(test: object) -> ToStaticMode:
    """The mode of a cell's test. A test that is run by its plain name gets the first mode."""
    return getattr(test, "_cell", (None, ToStaticMode.SOT))[1]
