"""Each test becomes one test per cell, and unittest's features keep working."""

import logging
import os
import unittest

import pytest
import torch

import dy2st
import sot
from dy2st import testing, to_static
from dy2st.testing import (
    IR_HANDLER_MAP,
    TO_STATIC_HANDLER_MAP,
    Dy2StTestBase,
    Dy2StTestMeta,
    IrMode,
    ToStaticMode,
    allow_uncompiled,
    disable_test_case,
    set_ir_mode,
    set_to_static_mode,
    test_ast_only,
    test_legacy_and_pir,
    test_legacy_and_pir_exe_and_pir_api,
    test_pir_api_only,
    test_sot_only,
)
from sot import flags

AST, SOT, SOT_MGS10 = ToStaticMode
DEFAULT = "ast_legacy_ir sot_legacy_ir sot_mgs10_legacy_ir"
SEVEN = "ast_legacy_ir ast_pir_api ast_pir_exe sot_legacy_ir sot_mgs10_legacy_ir sot_pir_api sot_pir_exe"  # noqa: E501


def names(case):
    return unittest.defaultTestLoader.getTestCaseNames(case)


def cells(case, test="test_x"):
    prefix = f"{test}__"
    return " ".join(name.removeprefix(prefix) for name in names(case) if name.startswith(prefix))


def run(case):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(case).run(result)
    return result


def failed(result):
    assert not result.errors
    return [test.id().partition("__")[2] for test, _ in result.failures]


def case_with(*decorators, body=None):
    def test_x(self):
        if body:
            body()

    for decorator in decorators:
        test_x = decorator(test_x)
    return type("Case", (Dy2StTestBase,), {"test_x": test_x})


def state():
    return flags.MIN_GRAPH_SIZE.get(), flags.SOT_IR_MODE.get(), flags.ENABLE_TO_STATIC.get()


@pytest.mark.parametrize(
    ("decorators", "expected"),
    [
        ([], DEFAULT),
        ([test_ast_only], "ast_legacy_ir"),
        ([test_sot_only], "sot_legacy_ir sot_mgs10_legacy_ir"),
        ([testing.test_legacy_only], DEFAULT),
        ([test_pir_api_only], "ast_pir_api sot_pir_api"),
        ([test_legacy_and_pir, test_ast_only], "ast_legacy_ir ast_pir_exe"),
        ([test_ast_only, testing.test_legacy_and_pir_api], "ast_legacy_ir ast_pir_api"),
        ([test_legacy_and_pir_exe_and_pir_api], SEVEN),
        ([set_to_static_mode(AST | SOT), test_sot_only], "sot_legacy_ir"),
        ([set_ir_mode(IrMode.ATEN | IrMode.PRIM), test_legacy_and_pir], "ast_pir_exe sot_pir_exe"),
        ([disable_test_case((SOT, IrMode.TORCH))], "ast_legacy_ir sot_mgs10_legacy_ir"),
        (
            [disable_test_case((AST | SOT, IrMode.TORCH)), test_ast_only, test_legacy_and_pir],
            "ast_pir_exe",
        ),
    ],
)
def test_decorators_on_a_method_or_a_class(decorators, expected):
    assert cells(case_with(*decorators)) == expected
    case = case_with()
    for decorator in reversed(decorators):
        case = decorator(case)
    assert names(case) == [f"test_x__{cell}" for cell in expected.split()]


def test_each_axis_comes_from_the_nearest_decorator():
    @test_legacy_and_pir
    @test_sot_only
    @disable_test_case((SOT_MGS10, IrMode.LEGACY_IR))
    class Parent(Dy2StTestBase):
        def test_x(self): ...

        @test_ast_only
        def test_y(self): ...

    @test_pir_api_only
    class Child(Parent):
        pass

    assert cells(Parent) == "sot_legacy_ir sot_pir_exe"
    assert cells(Parent, "test_y") == "ast_legacy_ir ast_pir_exe"
    assert names(Child) == ["test_x__sot_pir_api", "test_y__ast_pir_api"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: case_with(test_ast_only, test_sot_only),
        lambda: case_with(testing.test_legacy_only, test_pir_api_only),
        lambda: case_with(set_to_static_mode(SOT_MGS10), test_pir_api_only),
        lambda: case_with(test_ast_only, disable_test_case((AST, IrMode.LEGACY_IR))),
        lambda: test_pir_api_only(case_with(set_to_static_mode(SOT_MGS10))),
    ],
)
def test_combination_without_a_cell_is_an_error(build):
    with pytest.raises(ValueError, match="test_x leave it no cell"):
        build()


async def coroutine(self): ...


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: set_to_static_mode(ToStaticMode(0)), "at least one ToStaticMode"),
        (lambda: set_to_static_mode(IrMode.ATEN), "at least one ToStaticMode"),
        (lambda: set_ir_mode("aten"), "at least one IrMode"),
        (lambda: disable_test_case(AST), "takes a pair"),
        (lambda: disable_test_case((IrMode.ATEN, AST)), "at least one ToStaticMode"),
        (lambda: test_ast_only(3), "a test function or a class"),
        (lambda: case_with(lambda _: coroutine), "is a coroutine"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_fixtures_run_inside_a_fresh_cell_that_ends_on_failure():
    seen = []

    @test_legacy_and_pir_exe_and_pir_api
    class Case(Dy2StTestBase):
        def setUp(self):
            least = 10 if self.mode is SOT_MGS10 else 0
            assert (*state(), sot.stats().translations) == (least, self.ir, True, 0)
            self.addCleanup(lambda: seen.append(state() == (least, self.ir, False)))

        def test_x(self):
            to_static(lambda x: x + 1)(torch.ones(1))
            dy2st.enable_to_static(False)
            os.environ["SOT_CACHE_SIZE"] = "1"
            self.fail("on purpose")

    with sot.min_graph_size_guard(3):
        before = state(), flags.SOT_CACHE_SIZE.get()
        result = run(Case)
        assert (state(), flags.SOT_CACHE_SIZE.get()) == before
    assert " ".join(failed(result)) == SEVEN and seen == [True] * 7
    assert all("on purpose" in text for _, text in result.failures)


def test_handlers_wrap_functions():
    wrapped = TO_STATIC_HANDLER_MAP[SOT_MGS10](IR_HANDLER_MAP[IrMode.PIR_API](state))
    with sot.min_graph_size_guard(3):
        assert wrapped() == wrapped() == (10, IrMode.PRIM, True)
        assert state() == (3, IrMode.TORCH, True)


def test_handlers_can_be_replaced(monkeypatch):
    monkeypatch.setitem(TO_STATIC_HANDLER_MAP, SOT, sot.min_graph_size_guard(5))
    seen = []
    run(case_with(test_sot_only, body=lambda: seen.append(state()[0])))
    assert seen == [5, 10]


def test_metaclass_needs_no_base_class():
    seen = []

    class Case(unittest.TestCase, metaclass=Dy2StTestMeta):
        def setUp(self):
            seen.append(state()[0])

        def test_x(self): ...

    assert run(Case).wasSuccessful() and seen == [0, 0, 10]
    Case("test_x__sot_mgs10_legacy_ir").debug()
    assert seen == [0, 0, 10, 10]


def test_inheritance_overriding_mixins_and_removal():
    seen = []

    class Mixin:
        @test_ast_only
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

        @test_sot_only
        def test_replaced(self):
            super().test_replaced()
            seen.append("child")

    assert (len(names(Parent)), run(Child).testsRun) == (9, 6)
    assert seen == ["kept"] * 3 + ["mixed"] + ["parent", "child"] * 2


def test_skip_and_expected_failure():
    class Case(Dy2StTestBase):
        @unittest.skip("not now")
        @test_ast_only
        def test_skipped(self):
            self.fail()

        @test_sot_only
        @unittest.expectedFailure
        def test_known(self):
            self.fail()

    @unittest.skip("not now")
    class Skipped(Case):
        pass

    result = run(Case)
    assert result.wasSuccessful()
    assert (len(result.skipped), len(result.expectedFailures)) == (1, 2)
    assert len(run(Skipped).skipped) == 3


def call(times, operations=1):
    def program(x):
        for _ in range(operations):
            x = x + 1
        return x

    return lambda: [to_static(program)(torch.ones(1)) for _ in range(times)]


def test_cell_that_only_traced_fails():
    result = run(case_with(test_sot_only, body=call(1, operations=10)))
    assert failed(result) == ["sot_legacy_ir", "sot_mgs10_legacy_ir"]
    assert "[sot_legacy_ir] no compiled code ran" in result.failures[0][1]


def test_hits_without_a_graph_do_not_count():
    assert failed(run(case_with(test_sot_only, body=call(3, operations=0)))) == ["sot_legacy_ir"]


@pytest.mark.parametrize("body", [call(0), call(2), call(2, operations=10)])
def test_cell_that_traced_nothing_or_ran_a_graph_or_is_too_small_passes(body):
    assert run(case_with(body=body)).wasSuccessful()


def test_cell_that_opts_out_still_says_so(caplog):
    with caplog.at_level(logging.DEBUG, "sot"):
        assert run(allow_uncompiled(case_with(test_sot_only, body=call(1)))).wasSuccessful()
    assert "[sot_legacy_ir] no compiled code ran" in caplog.text


@test_legacy_and_pir_exe_and_pir_api
class TestUnderPytest(Dy2StTestBase):
    def test_backend_gets_the_cells_ir(self):
        targets = []

        def backend(graph, example_inputs):
            targets.extend(str(n.target) for n in graph.graph.nodes if n.op == "call_function")
            return graph

        inputs = [torch.full((2,), float(n)) for n in range(3)]
        self.assert_same_as_eager(lambda x: torch.nn.functional.silu(x), inputs, backend=backend)
        assert f"__{self.mode.name.lower()}_" in self.id()
        assert bool(targets) == (self.mode is not SOT_MGS10)
        if targets:
            assert any("aten" in target for target in targets) == (self.ir is not IrMode.TORCH)
            assert any("silu" in target for target in targets) == (self.ir is not IrMode.PRIM)
