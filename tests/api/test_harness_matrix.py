"""Each test becomes one test per mode, and unittest's features keep working."""

import unittest

import pytest
import torch

import sot
from dy2st import to_static
from dy2st.testing import Dy2StTestBase, ToStaticMode, set_to_static_mode
from sot.flags import MIN_GRAPH_SIZE


def names(case):
    return unittest.defaultTestLoader.getTestCaseNames(case)


def run(case):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(case).run(result)
    return result


def test_set_up_runs_inside_a_fresh_cell_that_ends_on_failure():
    seen = []

    class Case(Dy2StTestBase):
        def setUp(self):
            seen.append((self.mode, MIN_GRAPH_SIZE.get(), sot.stats().translations))

        def test_one(self):
            to_static(lambda x: x + 1)(torch.ones(1))
            self.fail()

    with sot.min_graph_size_guard(3):
        assert len(run(Case).failures) == 2
        assert MIN_GRAPH_SIZE.get() == 3
    assert names(Case) == ["test_one__sot", "test_one__sot_mgs10"]
    assert seen == [(ToStaticMode.SOT, 0, 0), (ToStaticMode.SOT_MGS10, 10, 0)]


def test_inheritance_overriding_mixins_and_removal():
    seen = []

    class Mixin:
        def test_mixed(self):
            seen.append("mixed")

    class Parent(Dy2StTestBase):
        test_data = (1, 2)

        def test_kept(self):
            seen.append("kept")

        def test_replaced(self):
            seen.append("parent")

        def test_removed(self):
            seen.append("removed")

    class Child(Mixin, Parent):
        test_removed = None

        def test_replaced(self):
            super().test_replaced()
            seen.append("child")

    assert run(Child).testsRun == len(names(Parent)) == 6
    assert seen == ["kept"] * 2 + ["mixed"] * 2 + ["parent", "child"] * 2


def test_skip_and_expected_failure():
    class Case(Dy2StTestBase):
        @unittest.skip("not now")
        def test_skipped(self):
            self.fail()

        @unittest.expectedFailure
        def test_known(self):
            self.fail()

    @unittest.skip("not now")
    class Skipped(Case):
        pass

    result = run(Case)
    assert result.wasSuccessful()
    assert len(result.skipped) == len(result.expectedFailures) == 2
    assert len(run(Skipped).skipped) == 4


def test_modes_can_be_chosen():
    @set_to_static_mode(ToStaticMode.SOT)
    class Case(Dy2StTestBase):
        def test_a(self): ...

        @set_to_static_mode(ToStaticMode.SOT_MGS10)
        def test_b(self): ...

    assert names(Case) == ["test_a__sot", "test_b__sot_mgs10"]
    with pytest.raises(ValueError, match="at least one"):
        set_to_static_mode(ToStaticMode(0))


class TestUnderPytest(Dy2StTestBase):
    def test_name_and_threshold_match_the_mode(self):
        assert self.id().endswith(f"__{self.mode.name.lower()}")
        assert MIN_GRAPH_SIZE.get() == (0 if self.mode is ToStaticMode.SOT else 10)
