"""The page on testing names every export, and its examples run and give the table that it shows."""

import re
import unittest
from importlib import util

import dy2st.testing

from .conftest import ROOT

PAGE = (ROOT / "docs" / "testing.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_every_export_is_documented():
    assert [name for name in dy2st.testing.__all__ if f"`{name}" not in PAGE] == []


def test_examples_under_pytest(run):
    result = run("\n".join(blocks("python")), "-k", "TestModel")
    result.assert_outcomes(passed=9, deselected=10)
    assert blocks("text")[0] in result.stdout.str()


def test_marked_example(run):
    run("\n".join(blocks("python")), "-k", "activation").assert_outcomes(passed=10, deselected=9)


def test_class_under_unittest(tmp_path):
    script = tmp_path / "example.py"
    script.write_text(blocks("python")[0])
    spec = util.spec_from_file_location("example", script)
    spec.loader.exec_module(module := util.module_from_spec(spec))
    result = unittest.defaultTestLoader.loadTestsFromModule(module).run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures) == (9, [], [])
