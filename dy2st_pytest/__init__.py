"""The pytest plugin of `dy2st.testing`: a marker, options, and a summary table.

pytest loads this in every project of the environment. So it lives outside `dy2st`, whose import
loads torch, and reaches the harness only for a test that asks for the matrix. For the same reason
it keeps to what pytest 6.2 has: no stash, no new-style hook wrappers, and no types at run time.
"""

from __future__ import annotations

import sys
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from dy2st_pytest import options, table

ARGUMENT = "dy2st_cell"
_CHOICE = "_dy2st_choice"
_CELL = "_dy2st_cell"
_IS_OPEN = "_dy2st_is_open"


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


def pytest_configure(config: pytest.Config) -> None:
    options.read(config)
    config.pluginmanager.register(_AfterTheTest())
    config.addinivalue_line(
        "markers", "dy2st(modes=None, irs=None): run a test once in each cell of the dy2st matrix"
    )


# Collecting


def _is_matrix_class(cls: object) -> bool:
    matrix = sys.modules.get("dy2st.testing.matrix")
    return matrix is not None and isinstance(cls, matrix.Dy2StTestMeta)


def _choice_of(test: Any) -> Any:
    """What a plain test function's decorators and markers choose, or None if it has neither."""
    markers = list(test.iter_markers("dy2st"))
    if not markers and not hasattr(test.obj, _CHOICE) and not hasattr(test.cls, _CHOICE):
        return None
    from dy2st.testing import choices  # This imports torch.

    choice = choices.choice_of(test.obj, test.cls)
    for marker in markers:
        choice = choice.over(choices.from_marker(*marker.args, **marker.kwargs))
    choice.require_cells(test.name)
    return choice


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, None]:
    with ExitStack() as stack:
        if isinstance(collector, pytest.Class) and _is_matrix_class(collector.obj):
            widen = options.read(collector.config).widen
            stack.enter_context(sys.modules["dy2st.testing.choices"].widened(widen))
        yield


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    choice = _choice_of(metafunc.definition)
    if choice is not None:
        if ARGUMENT not in metafunc.fixturenames:
            metafunc.fixturenames.append(ARGUMENT)
        metafunc.parametrize(ARGUMENT, options.read(metafunc.config).widen(choice).cells(), ids=str)


def _cell_of(item: pytest.Item) -> Any:
    if not isinstance(item, pytest.Function):
        return None
    if _is_matrix_class(item.cls):
        origin = sys.modules["dy2st.testing.matrix"].origin_of(getattr(item.cls, item.name, None))
        return origin and origin.cell
    return item.callspec.params.get(ARGUMENT) if hasattr(item, "callspec") else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    chosen = options.read(config)
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        cell = _cell_of(item)
        if cell is not None:
            setattr(item, _CELL, cell)
        (kept if cell is None or chosen.selects(*cell.names) else dropped).append(item)
    if dropped:
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept


# Running. A matrix class opens its own cells.


def _open_cell(item: Any) -> None:
    if not hasattr(item, _CELL) or _is_matrix_class(item.cls) or hasattr(item, _IS_OPEN):
        return
    stack = ExitStack()
    item.addfinalizer(stack.close)
    setattr(item, _IS_OPEN, True)
    stack.callback(delattr, item, _IS_OPEN)
    stack.enter_context(getattr(item, _CELL).running(_choice_of(item).allows_uncompiled))


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> None:
    """The fixtures of one test run inside its cell, as `setUp` does. Wider ones stay outside."""
    if request.scope == "function":
        _open_cell(request.node)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    _open_cell(item)


class _AfterTheTest:
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        """A test that has raised never gets here."""
        __tracebackhide__ = True
        if hasattr(item, _IS_OPEN):
            sys.modules["dy2st.testing.cells"].require_compiled_code()


# Reporting. What is set on a report travels with it from an xdist worker.


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    outcome = yield
    if hasattr(item, _CELL) and outcome.excinfo is None:
        report = outcome.get_result()
        report.dy2st_cell = list(getattr(item, _CELL).names)
        report.dy2st_tiers = sys.modules["dy2st.testing.cells"].tiers_reached()


def pytest_terminal_summary(terminalreporter: Any) -> None:
    counts = table.count(terminalreporter.stats)
    if counts:
        terminalreporter.section("dy2st matrix")
        for line in table.render(counts):
            terminalreporter.line(line)
