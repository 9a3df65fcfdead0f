"""Runs pytest, with the plugin and no other, on a project of one file."""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGIN = "-p", "dy2st_pytest", "-p", "no:cacheprovider", "--strict-markers"
HEADER = """
import pytest, torch, unittest
import sot
from dy2st import to_static
from dy2st.testing import *
from sot.flags import MIN_GRAPH_SIZE, SOT_IR_MODE
"""


@pytest.fixture(autouse=True)
def only_this_plugin(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


class ModuleKeeper(dict):
    """pytester forgets the modules that a run imports, but torch's cannot be imported twice."""

    __hash__ = object.__hash__

    def pytest_unconfigure(self):
        self.update({k: v for k, v in sys.modules.items() if k != "test_project"})


@pytest.fixture
def keeper():
    modules = ModuleKeeper()
    yield modules
    sys.modules.update(modules)


@pytest.fixture
def run(keeper, pytester):
    def run(source, *arguments):
        pytester.makepyfile(test_project=HEADER + source)
        quick = "-p", "no:unraisableexception"  # It ends each run with five full collections.
        return pytester.runpytest_inprocess(*PLUGIN, *quick, "-rA", *arguments, plugins=[keeper])

    return run
