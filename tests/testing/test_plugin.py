"""The pytest plugin, run by pytest on small projects."""

import importlib.metadata
import re
import tomllib

import pytest

from dy2st.testing.cells import CELLS
from dy2st_pytest import options

from .conftest import PLUGIN, ROOT

MIXED = """
@pytest.mark.dy2st
def test_default(): pass

@test_sot_only
@test_legacy_and_pir
@disable_test_case((ToStaticMode.SOT, IrMode.PIR_API))
def test_chosen(): pass

def test_plain(): pass

class TestCase(Dy2StTestBase):
    @test_ast_only
    def test_method(self): pass
"""


def passed(result):
    return sorted(re.findall(r"^PASSED \S*::(\S+)", result.stdout.str(), re.MULTILINE))


def table(result):
    lines = result.outlines
    start = next(at for at, line in enumerate(lines) if "dy2st matrix" in line)
    return [re.split(r"\s{3,}", line) for line in lines[start + 1 : start + 5]]


def test_marker_combines_with_parametrize(run):
    result = run("""
@pytest.mark.parametrize("scale", [2, 3])
@pytest.mark.dy2st(modes=ToStaticMode.SOT, irs=IrMode.LEGACY_IR | IrMode.PIR_EXE)
def test_scale(scale, dy2st_cell):
    assert (SOT_IR_MODE.get(), sot.stats().translations) == (dy2st_cell.ir, 0)
    assert_same_as_eager(lambda x: x * scale, [torch.rand(2) for _ in range(3)])
""")
    cells = "sot_legacy_ir", "sot_pir_exe"
    assert passed(result) == [f"test_scale[{n}-{cell}]" for n in (2, 3) for cell in cells]
    result.assert_outcomes(passed=4)


def test_marker_of_a_module_and_decorators_of_a_plain_class(run):
    result = run("""
pytestmark = pytest.mark.dy2st(irs=IrMode.PIR_API)

@test_ast_only
class TestPlain:
    def test_a(self): pass

    @test_legacy_only
    def test_b(self): pass
""")
    assert passed(result) == ["test_a[ast_pir_api]", "test_b[ast_legacy_ir]"]


def test_fixtures_of_a_test_run_inside_its_cell(run):
    result = run("""
seen = []

@pytest.fixture(scope="module")
def wide():
    seen.append(("wide", MIN_GRAPH_SIZE.get()))

@pytest.fixture(autouse=True)
def narrow():
    seen.append(MIN_GRAPH_SIZE.get())
    yield
    seen.append(MIN_GRAPH_SIZE.get())

@pytest.mark.dy2st(modes=ToStaticMode.SOT)
def test_fails(wide):
    assert False

def test_afterwards():
    assert seen == [("wide", 10), 0, 0, 10]
""")
    result.assert_outcomes(passed=1, failed=1)
    assert passed(result) == ["test_afterwards"]


@pytest.mark.parametrize(
    ("arguments", "default", "chosen", "method"),
    [
        ("", "AL SL ML", "SL SE ML", "AL"),
        ("--dy2st-mode=sot", "SL", "SL SE", ""),
        ("--dy2st-mode=AST,sot_mgs10", "AL ML", "ML", "AL"),
        ("--dy2st-ir=aten", "AE SE", "SE", "AE"),
        ("--dy2st-ir=all", "AL AE AP SL SE SP ML", "SL SE ML", "AL AE AP"),
        ("--dy2st-ir=prim --dy2st-ir=torch --dy2st-mode=ast", "AL AP", "", "AL AP"),
        (
            "--dy2st-full-matrix",
            "AL AE AP SL SE SP ML",
            "AL AE AP SL SE ML",
            "AL AE AP SL SE SP ML",
        ),
        ("--dy2st-full-matrix --dy2st-ir=pir_api", "AP SP", "AP", "AP SP"),
    ],
)
def test_options(run, arguments, default, chosen, method):
    """A cell is written as two letters: Ast, Sot or Mgs10, then Legacy, Exe or aPi."""
    name = dict(zip("AL AE AP SL SE SP ML".split(), map(str, CELLS), strict=True))
    expected = [
        "test_plain",
        *[f"test_default[{name[cell]}]" for cell in default.split()],
        *[f"test_chosen[{name[cell]}]" for cell in chosen.split()],
        *[f"test_method__{name[cell]}" for cell in method.split()],
    ]
    assert passed(run(MIXED, *arguments.split())) == sorted(expected)


def test_options_know_every_cell():
    assert {cell.names for cell in CELLS} <= {(m, i) for m in options.MODES for i in options.IRS}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dy2st-mode=jit", "'jit' is not one of ast, sot, sot_mgs10 or all"),
        ("--dy2st-mode=sot_mgs10 --dy2st-ir=aten", "pairs with --dy2st-ir=legacy_ir only"),
    ],
)
def test_bad_options(run, arguments, message):
    result = run(MIXED, *arguments.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR and message in result.stderr.str()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ToStaticMode.SOT", "only the keywords modes and irs"),
        ("modes='sot'", "at least one ToStaticMode"),
        ("modes=ToStaticMode.SOT_MGS10, irs=IrMode.PIR_EXE", "test_x leave it no cell"),
    ],
)
def test_bad_marker(run, arguments, message):
    result = run(f"@pytest.mark.dy2st({arguments})\ndef test_x(): pass")
    result.assert_outcomes(errors=1)
    assert message in result.stdout.str()


OUTCOMES = """
@test_sot_only
def test_traces_only():
    to_static(lambda x: x + 1)(torch.ones(1))

@allow_uncompiled
@set_to_static_mode(ToStaticMode.SOT)
def test_opts_out():
    to_static(lambda x: x + 1)(torch.ones(1))

@test_ast_only
class TestCase(Dy2StTestBase):
    @test_legacy_and_pir_exe_and_pir_api
    def test_by_ir(self):
        if self.ir is IrMode.PIR_EXE:
            self.skipTest("not here")
        assert self.ir is IrMode.LEGACY_IR

    @unittest.expectedFailure
    def test_known(self):
        assert False
"""
TABLE = [
    ["", "LEGACY_IR", "PIR_EXE", "PIR_API"],
    ["AST", "1 passed, 1 xfailed", "1 skipped", "1 failed"],
    ["SOT", "1 failed, 1 passed (1 uncompiled)", "-", "-"],
    ["SOT_MGS10", "1 passed (1 uncompiled)", "-", "-"],
]


def test_summary(run):
    result = run(OUTCOMES)
    assert table(result) == TABLE
    assert "[sot_legacy_ir] no compiled code ran" in result.stdout.str()


def test_summary_under_xdist(run):
    pytest.importorskip("xdist")
    assert table(run(OUTCOMES, "-p", "xdist.plugin", "-n", "1")) == TABLE


def test_the_plugin_keeps_to_what_old_releases_of_pytest_have():
    source = "".join(path.read_text() for path in ROOT.glob("dy2st_pytest/*.py"))
    assert not re.findall(r"\bwrapper=|StashKey|\.stash\b", source)


def test_other_projects_are_left_alone(pytester):
    pytester.makepyfile("""
import sys

def test_it(request):
    assert not {"torch", "dy2st", "sot"} & sys.modules.keys()
    assert request.fixturenames == ["request"]
""")
    outputs = [pytester.runpytest_subprocess("-q", *plugin) for plugin in (PLUGIN, ())]
    outputs[0].assert_outcomes(passed=1)
    assert outputs[0].outlines[:-1] == outputs[1].outlines[:-1]


def test_entry_point_names_the_plugin():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [(name, value)] = project["entry-points"]["pytest11"].items()
    assert hasattr(importlib.metadata.EntryPoint(name, value, "pytest11").load(), "ARGUMENT")
