"""A cell of the test matrix: a mode and an IR, and the state that a test runs in there."""

import enum
import os
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

import sot
from sot import flags
from sot.flags import IrMode
from sot.report import logger


class ToStaticMode(enum.Flag):
    """How `to_static` converts in a cell. Members combine with `|`."""

    AST = enum.auto()
    """One graph or an error, as with `full_graph=True`."""
    SOT = enum.auto()
    """Tracing with breaks, and every graph is compiled."""
    SOT_MGS10 = enum.auto()
    """Tracing with breaks, and a MIN_GRAPH_SIZE of 10."""


class Guards(ContextDecorator):
    """Guards with their values, as one decorator and context manager that can be used again."""

    def __init__(self, *guards: tuple[Callable[[Any], Any], object]) -> None:
        self._guards = guards
        self._open: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for guard, value in self._guards:
                stack.enter_context(guard(value))
            self._open.append(stack.pop_all())

    def __exit__(self, *error: object) -> None:
        self._open.pop().close()


def _handler(is_sot: bool, min_graph_size: int) -> Guards:
    return Guards((sot.sot_mode_guard, is_sot), (sot.min_graph_size_guard, min_graph_size))


TO_STATIC_HANDLER_MAP: dict[ToStaticMode, Any] = {
    ToStaticMode.AST: _handler(is_sot=False, min_graph_size=0),
    ToStaticMode.SOT: _handler(is_sot=True, min_graph_size=0),
    ToStaticMode.SOT_MGS10: _handler(is_sot=True, min_graph_size=10),
}
IR_HANDLER_MAP: dict[IrMode, Any] = {ir: Guards((sot.ir_mode_guard, ir)) for ir in IrMode}

IR_NAMES = {IrMode[name.upper()]: name for name in ("legacy_ir", "pir_exe", "pir_api")}
_running: list[tuple["Cell", bool]] = []
"""The open cells, each with whether its test allows uncompiled code."""


class Cell(NamedTuple):
    mode: ToStaticMode
    ir: IrMode

    @property
    def names(self) -> tuple[str, str]:
        return str(self.mode.name).lower(), IR_NAMES[self.ir]

    def __str__(self) -> str:
        return "_".join(self.names)

    @contextmanager
    def running(self, allows_uncompiled: bool = False) -> Iterator[None]:
        """Start from an empty cache under the cell's flags, and put every flag back afterwards."""
        with ExitStack() as stack:
            for flag in flags.ALL:
                stack.callback(_restore_variable, flag.name, os.environ.get(flag.name))
            # A StrictModeError passes `no_grad` by, which would fail every later test.
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            stack.enter_context(TO_STATIC_HANDLER_MAP[self.mode])
            stack.enter_context(IR_HANDLER_MAP[self.ir])
            stack.enter_context(sot.tiering_guard(False))
            _running.append((self, allows_uncompiled))
            stack.callback(_running.pop)
            sot.OpcodeExecutorCache().clear()
            yield


CELLS = tuple(
    Cell(mode, ir)
    for mode in ToStaticMode
    for ir in IrMode
    # The threshold acts before lowering, so the other IRs would add nothing.
    if mode is not ToStaticMode.SOT_MGS10 or ir is IrMode.LEGACY_IR
)


def running_cell() -> Cell | None:
    return _running[-1][0] if _running else None


def failure(message: str) -> AssertionError:
    cell = running_cell()
    return AssertionError(message if cell is None else f"[{cell}] {message}")


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def traced_in_vain() -> bool:
    stats = sot.stats()
    return stats.translations > 0 and not stats.compiled


def tiers_reached() -> list[str]:
    """What the summary table says of the code that has run in this cell."""
    stats = sot.stats()
    facts = {
        "replayed": stats.replays,
        "fused": stats.replays and stats.fused,
        "uncompiled": traced_in_vain(),
    }
    return [name for name, holds in facts.items() if holds]


def report_uncompiled() -> None:
    """Say that only eager code ran, and fail unless the test or MIN_GRAPH_SIZE excuses that."""
    __tracebackhide__ = True
    stats = sot.stats()
    is_small = not stats.graphs or any(record.kind == "small" for record in stats.records)
    if not stats.translations:
        reason, is_small = "Nothing was traced.", False
    elif not stats.graphs:
        reason = "No trace has a graph that reaches MIN_GRAPH_SIZE."
    else:
        reason = "The call that traces is eager, so add one that can reuse its graph."
    advice = f"no compiled code ran. {reason} To accept that, use @allow_uncompiled."
    error = failure("\n".join([advice, *map(str, stats.records)]))
    is_allowed = bool(_running) and _running[-1][1]
    if not is_allowed and not (is_small and flags.MIN_GRAPH_SIZE.get() > 1):
        raise error
    logger.debug("%s", error)


def require_compiled_code() -> None:
    """The check that ends each test. One that traced nothing makes no claim, and passes."""
    __tracebackhide__ = True
    if traced_in_vain():
        report_uncompiled()
