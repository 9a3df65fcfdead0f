"""The command-line options that choose cells. They go by names, so that they need no torch."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import pytest

MODES = ("ast", "sot", "sot_mgs10")
IRS = ("legacy_ir", "pir_exe", "pir_api")
_ALIASES = {"torch": "legacy_ir", "aten": "pir_exe", "prim": "pir_api"}


class Selection(NamedTuple):
    modes: list[str]
    irs: list[str]
    is_full: bool

    def widen(self, choice: Any) -> Any:
        """Add the cells that the options ask for to a test's own choice."""
        from dy2st.testing import IrMode, ToStaticMode  # This imports torch.

        if self.is_full:
            return dataclasses.replace(choice, modes=~ToStaticMode(0), irs=~IrMode(0))
        if choice.irs is not None:
            return choice
        irs = [IrMode[name.upper()] for name in self.irs]
        return dataclasses.replace(choice, irs=functools.reduce(operator.or_, irs, IrMode.TORCH))

    def selects(self, mode: str, ir: str) -> bool:
        return mode in (self.modes or MODES) and ir in (self.irs or IRS)


def _names(known: tuple[str, ...], aliases: dict[str, str], text: str) -> list[str]:
    names: list[str] = []
    for name in text.lower().replace(" ", "").split(","):
        if name not in (*known, *aliases, "all"):
            valid = ", ".join([*known, *aliases])
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {valid} or all")
        names += known if name == "all" else [aliases.get(name, name)]
    return names


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("dy2st", "the dy2st test matrix")
    group.addoption(
        "--dy2st-mode",
        action="extend",
        type=lambda text: _names(MODES, {}, text),
        metavar="MODES",
        help=f"run only these modes, separated by commas: {', '.join(MODES)}",
    )
    group.addoption(
        "--dy2st-ir",
        action="extend",
        type=lambda text: _names(IRS, _ALIASES, text),
        metavar="IRS",
        help=f"run only these IRs, also in tests that choose none: {', '.join(IRS)} or all",
    )
    group.addoption(
        "--dy2st-full-matrix",
        action="store_true",
        help="run every matrix test in all cells but those that disable_test_case names",
    )


def read(config: pytest.Config) -> Selection:
    option = config.option
    selection = Selection(option.dy2st_mode or [], option.dy2st_ir or [], option.dy2st_full_matrix)
    if set(selection.modes) == {"sot_mgs10"} and not selection.selects("sot_mgs10", "legacy_ir"):
        raise pytest.UsageError("--dy2st-mode=sot_mgs10 pairs with --dy2st-ir=legacy_ir only.")
    return selection
