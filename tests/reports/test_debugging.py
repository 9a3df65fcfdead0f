import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import sot
from dy2st import to_static
from sot import psdb


@pytest.fixture(autouse=True)
def everything_is_traced():
    sot.OpcodeExecutorCache().clear()
    with sot.min_graph_size_guard(0):
        yield


def thrice(function, **options):
    wrapped = to_static(function, **options)
    results = [wrapped(torch.full((2,), float(value))) for value in range(3)]
    assert sot.stats().hits
    return results


def in_two(x):
    x = x + 1
    psdb.breakgraph()
    return x * 2


def test_breakgraph_splits():
    assert thrice(in_two)[2].tolist() == [6, 6]
    assert [(r.kind, r.code) for r in sot.stats().records] == [("break", "psdb")]
    assert sot.stats().graphs == 2


def test_fallback_and_in_sot():
    def work(x):
        before = psdb.in_sot()
        psdb.fallback()
        return before, psdb.in_sot()

    with sot.strict_mode_guard(False):
        assert thrice(work) == [(True, False)] * 3
    assert work(None) == (False, False)


def test_print_needs_no_break(capsys):
    thrice(lambda x: psdb.print("sum", x.sum() + 1, end=";"))
    assert capsys.readouterr().out == "sum tensor(1.);sum tensor(3.);sum tensor(5.);"
    assert sot.stats().breaks == 0


def prints_between_writes(x, other, weight):
    y = x * weight
    psdb.print(x, y, [y[:1], {"x": x}], weight)
    other.add_(1)
    y.mul_(2)
    with torch.no_grad():
        weight.add_(1)
    psdb.print((x, y))


def prints_an_object(x, other, weight):
    box = SimpleNamespace(y=x + 1)
    psdb.print(box)
    box.y.add_(1)
    psdb.print(box)


def prints_a_gradient(x, other, weight):
    (x * weight).sum().backward()
    psdb.print(weight.grad)
    weight.sum().backward()


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (prints_between_writes, {}),
        (prints_an_object, {}),
        (prints_a_gradient, {}),
        (lambda x, other, weight: (psdb.print(x), other.add_(1)), {"full_graph": True}),
    ],
)
def test_print_shows_no_later_write(function, options, capsys):
    def output(target):
        weight = torch.nn.Parameter(torch.ones(2))
        for turn in range(6):
            x = torch.full((2,), float(turn))
            target(x, x[:] if turn > 2 else x.clone(), weight)
        return capsys.readouterr().out

    with sot.tiering_guard(False):
        assert output(to_static(function, **options)) == output(function)
    assert sot.stats().hits
    assert function is not prints_between_writes or sot.stats().breaks == 0


def test_breakpoint_stops_once_with_the_frames_variables(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals))

    def work(x):
        y = x + 1
        psdb.breakpoint()
        return y

    thrice(work)
    assert [scope["variables"]["y"].tolist() for scope in seen] == [[1, 1]]


def test_the_checks_raise_for_a_callee_and_only_for_their_kind():
    with pytest.raises(AssertionError, match="(?s)in_two.*psdb.*marked to have none"):
        thrice(psdb.check_no_breakgraph(lambda x: in_two(x)))
    assert thrice(psdb.check_no_fallback(lambda x: in_two(x) + 0))[0].tolist() == [2, 2]
    with sot.strict_mode_guard(False), pytest.raises(AssertionError, match="frame-inspection"):
        thrice(psdb.check_no_fallback(lambda x: locals()))
    with pytest.raises(TypeError, match="takes a Python function"):
        psdb.check_no_fallback(len)


def wrong_at(operator):
    def backend(module, inputs):
        is_hit = any(
            getattr(node.target, "__name__", "") == operator for node in module.graph.nodes
        )
        return lambda *inputs: tuple(output + is_hit for output in module(*inputs))

    return backend


@pytest.mark.parametrize(("ids", "result"), [("1", 7), ("2", 6), ("1-2,9", 6)])
def test_forcing_graphs_to_run_eagerly_finds_the_wrong_one(ids, result):
    with sot.force_fallback_guard(ids):
        assert thrice(in_two, backend=wrong_at("mul"))[2].tolist() == [result] * 2


def test_check_names_the_first_graph_that_differs():
    with (
        sot.check_guard(True),
        pytest.raises(sot.StrictModeError, match="graph 2 .* mul at .*in_two"),
    ):
        thrice(in_two, backend=wrong_at("mul"))


def test_check_leaves_writes_and_random_numbers_alone():
    def work(x):
        with torch.no_grad():
            total.add_(x + torch.rand(2))
        return total[:1] * 2

    runs = []
    for checks in (False, True):
        total = torch.zeros(2)
        torch.manual_seed(0)
        with sot.check_guard(checks):
            runs.append([*thrice(work, backend="hostgraph"), total])
    torch.testing.assert_close(*runs)


def test_an_exported_graph_runs_without_dy2st(tmp_path):
    def work(x):
        y = torch.nn.functional.relu(x - 1).repeat(2).clamp(max=float("inf"))
        return y.sum() if len(y) > 2 else y

    wrapped = to_static(work)
    with sot.export_guard(tmp_path):
        for size in (2, 3, 4):
            wrapped(torch.full((size,), 3.0))
    [script] = tmp_path.glob("*.py")
    assert "check(" in script.read_text() and "import sot" not in script.read_text()
    done = subprocess.run([sys.executable, "-I", script], capture_output=True, text=True)
    assert done.stdout == "tensor(16.)\n", done.stderr


def test_an_export_replaces_only_what_it_wrote_and_nobody_changed(tmp_path):
    def export():
        sot.OpcodeExecutorCache().clear()
        with sot.export_guard(tmp_path):
            thrice(in_two)
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    (tmp_path / "graph_2.pt").write_text("theirs")
    names = {"graph_1.py", "graph_1.pt", "graph_2.pt", "graph_2_2.py", "graph_2_2.pt"}
    assert set(export()) == set(export()) == names
    script = tmp_path / "graph_1.py"
    script.write_bytes(edited := b"print(1)\n" + script.read_bytes())
    found = export()
    assert found["graph_1.py"] == edited and found["graph_2.pt"] == b"theirs"
    assert set(found) == names | {"graph_1_2.py", "graph_1_2.pt"}


@pytest.mark.parametrize("value", ["x", "3-1", "1,"])
def test_a_bad_list_of_graphs_is_refused(value):
    with pytest.raises(ValueError, match="SOT_FORCE_FALLBACK_SIR_IDS must be numbers"):
        sot.force_fallback_guard(value)


def test_graphs_have_names_in_the_profiler():
    thrice(in_two)
    with torch.profiler.profile() as profile:
        to_static(in_two)(torch.ones(2))
    assert {"dy2st graph 1", "dy2st graph 2"} < {event.name for event in profile.events()}
