"""Branches and loops on tensor values: one graph gives eager's results on every path."""

import collections
import dataclasses
import math
import types

import pytest
import torch
from torch import nn

import sot
from dy2st import InputSpec, to_static

VECTORS = [torch.tensor([v, 0.5, -0.25]) for v in (4.0, -20.0, 0.125, 9.0, -0.5)]
State = collections.namedtuple("State", "h count")
FACTOR = 2.0


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    tag: str = "box"


def branches(x):
    if x[0] > 5:
        y, name = x * 2, "large"
    elif x[0] > 0:
        y, name = x + 1, "small"
    else:
        y, name = -x, "negative"
    return y, name, (x if x.sum() > 1 else x.abs())


def early_returns(x):
    if x[0] > 0:
        if x[0] > 5:
            return x * 2
        y = x + 1
    else:
        y = x - 1
    with torch.no_grad():
        if y.sum() < -10:
            return y
    return y * 3


def logic(x):
    first, total = x[0], x.sum()
    if first > 0 and not total > 5 or len(x) > 3:
        x = x + 1
    return x, first.floor() and total, (first > 1 or total > 0), not first > 0, bool(0 < first < 5)


def nested_loops(x):
    steps = 0
    while x.abs().max() > 1:
        x = x / 2 if x.sum() > 0 else x / -3
        for _ in range(x.abs().argmax() + 1):
            steps += 1
    return x, steps


def jumps(x):
    total = x * 0
    for turn in range(10):
        x = x * 1.5
        if x[0].abs() < 1:
            continue
        if x[0].abs() > 12:
            break
        total = total + x * turn
    else:
        total = -total
    return total, turn


def endless_until_return(x):
    while True:
        x = x * 2
        if x.abs().sum() > 30:
            return x


def search(x):
    for index, (value, weight) in enumerate(zip(x, range(5, 9)), 1):  # noqa: B905
        if value < 0:
            found = value * weight + index
            break
    else:
        found = x.sum()
    return found


def stops_early_in_a_python_list(x):
    for scale in [2.0, 3.0, 4.0]:
        x = x * scale
        if x.abs().max() > 10:
            break
    return x


def indexes_a_python_list_by_the_turn(x):
    steps = [torch.sin, torch.exp, torch.cos]
    for at in range(3):
        if x[0] > 2:
            break
        x = steps[at](x)
    return x


def rows_of_a_mask(x):
    total = x.sum()
    for at, value in enumerate(x[x > 0]):
        total = total + value * at
    return total


def appends(x):
    history, pairs = [x], []
    while history[-1].abs().max() > 1:
        history.append(history[-1] / 3)
        if x[0] > 0:
            pairs.append((len(history), x.sum()))
    total = x * 0
    for item in history:
        total = total + item
    return torch.stack(history, dim=1), torch.cat(history), pairs, total, bool(pairs)


def containers(x):
    state, box, parts = State(x, 0), Box(x), {"all": [x, x], "n": 0}
    while state.h.abs().max() > 1:
        state = State(state.h / 2, state.count + 1)
        box = Box(box.value + 1)
        parts["all"][0] = parts["all"][0] * 2
        parts["n"] += 1
    return state, box, parts, ({"y": [x]} if x[0] > 0 else {"y": [-x]})


def casts(x):
    first = x[0].item()
    count = int(x.abs().sum())
    scale = max(0, first) ** 0.5 + math.sqrt(abs(float(x[1]))) + 1 / (count or 7)
    text = f"{first:.2f} {x.tolist()[1]} {x[2]}"
    return x * scale, count, torch.ones(count), text, torch.equal(x, x.abs())


def first_turn_changes_types(x):
    total, best = 0, None
    x = x.abs() + 2
    while x.max() > 1:
        x = x / 2
        total = total + x
        best = x if best is None else torch.maximum(best, x)
        last = x
    return total, best, last


def closures_and_callees(x):
    count = 0

    def halve(value):
        nonlocal count
        if value.abs().max() <= 1:
            return value
        count += 1
        return value / 2

    clip = lambda value: value if value[0] > 0 else -value  # noqa: E731
    signs = [v if v > 0 else -v for v in x]
    return clip(halve(halve(x))), count, signs, any(v > 3 for v in x), max(x[0], x[1])


def writes_in_place(x):
    y = x.clone()
    while y.abs().max() > 1:
        y /= 2
        if y[0] > 0:
            x[1] += 1
    return y


def shapes_differ(x):
    y = x[:1] if x[0] > 0 else x
    while y.sum() < 3:
        y = torch.cat([y, y.abs() + 1])
    return y, len(y)


def passes_a_bool(x):
    is_large = x.abs().sum().item() > 5
    return x.sort(descending=is_large).values * is_large, (2, 3)[is_large]


def guarded_index(x):
    at = x[0].long()
    return x[at] if 0 <= at < 3 else x.sum()


def draws(x):
    while x.abs().max() > 1:
        x = x * torch.rand(3)
    return x + torch.rand(3)


@pytest.mark.parametrize(
    "function",
    [
        *(branches, early_returns, logic, nested_loops, jumps, endless_until_return, search),
        *(stops_early_in_a_python_list, indexes_a_python_list_by_the_turn, rows_of_a_mask),
        *(appends, containers, casts, first_turn_changes_types, closures_and_callees),
        *(writes_in_place, shapes_differ, guarded_index, draws, passes_a_bool),
    ],
)
def test_one_graph_serves_every_path(function, same_as_eager):
    same_as_eager(function, VECTORS)


def test_a_branch_is_traced_although_this_call_selects_nothing(same_as_eager):
    def function(x):
        chosen = x[x > 5]
        return chosen.max() + chosen[0] if len(chosen) else x.min()

    same_as_eager(function, VECTORS)


def test_outer_objects_are_carried(same_as_eager):
    def function(x, state, log):
        while x.abs().max() > 1:
            x = x / 3
            state.total = state.total + x
            state.seen["turns"] += 1
            log.append(x.sum())
        return x

    def arguments(x):
        return x, types.SimpleNamespace(total=torch.zeros(3), seen={"turns": 0}), []

    same_as_eager(function, list(map(arguments, VECTORS)))


def test_print_keeps_its_order(capsys):
    def function(x):
        print("start", x, sep=": ")
        while x.abs().max() > 4:
            x = x / 2
            print(f"{x[0]:.1f}", [x], end="!\n")
        if x[0] < 0:
            print("negative")
        print("end")
        return x

    wrapped = to_static(function, full_graph=True)
    for x in VECTORS:
        function(x)
        want = capsys.readouterr().out
        wrapped(x)
        assert capsys.readouterr().out == want
    assert sot.stats().hits == len(VECTORS) - 1


def test_a_changed_global_or_attribute_is_never_stale(monkeypatch):
    config = types.SimpleNamespace(shift=1.0)

    @to_static(full_graph=True)
    def function(x):
        return x * FACTOR if x[0] > 0 else x + config.shift

    up, down = VECTORS[:2]
    for value in (2.0, 3.0, 4.0, 5.0):
        monkeypatch.setitem(globals(), "FACTOR", value)
        config.shift = -value
        torch.testing.assert_close([function(up), function(down)], [up * value, down - value])
    assert sot.stats().translations == 2


def test_a_raise_on_a_tensor_path_is_eagers():
    def function(x, buffer, log):
        buffer += 1
        log.append("before")
        assert x[0] < 5, "too large"
        if x[0] < -10:
            raise KeyError(f"{x[0]:.0f}")
        return x * 2

    wrapped, buffer, log = to_static(function, full_graph=True), torch.zeros(()), []
    torch.testing.assert_close(wrapped(VECTORS[0], buffer, log), VECTORS[0] * 2)
    with pytest.raises(KeyError, match="-20"):
        wrapped(VECTORS[1], buffer, log)
    with pytest.raises(AssertionError, match="too large"):
        wrapped(VECTORS[3], buffer, log)
    assert (buffer.item(), log) == (3, ["before"] * 3)
    assert (sot.stats().translations, sot.stats().fallbacks) == (1, 0)


def test_a_loop_that_must_have_a_turn_runs_eagerly_without_one():
    @to_static(full_graph=True)
    def function(x):
        total = 0
        while x.abs().max() > 1:
            x = x / 2
            total = total + x
        return total

    torch.testing.assert_close(function(VECTORS[0]), VECTORS[0] * 0.75)
    assert function(VECTORS[2]) == 0
    assert sot.stats().fallbacks == 1 and sot.stats().records[-1].code == "other-path"


def test_only_the_taken_branch_runs():
    calls = []

    @torch.library.custom_op("dy2st_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x + 1

    counted.register_fake(torch.empty_like)
    operator = torch.ops.dy2st_tests.counted
    wrapped = to_static(lambda x: operator(x) if x[0] > 0 else x, full_graph=True)
    for x in VECTORS:
        torch.testing.assert_close(wrapped(x), x + 1 if x[0] > 0 else x)
    assert len(calls) == 3 and sot.stats().hits == 4


def test_a_free_length_is_one_loop():
    def function(rows):
        h, outputs = None, []
        for row in rows:
            h = row if h is None else (h + row).tanh()
            outputs.append(h)
        return torch.stack(outputs)

    wrapped = to_static(function, full_graph=True, input_spec=[InputSpec([None, 2], "float32")])
    for length in (3, 1, 7, 4):
        rows = torch.randn(length, 2)
        torch.testing.assert_close(wrapped(rows), function(rows))
    assert wrapped.get_traced_count() == 1 and "while_loop" in str(wrapped.concrete_program)


class Halting(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        seen = [x]
        while x.abs().max() > 1:
            if x.sum() > 0:
                x = x * 0.5 + 0.01 * self.up(x).tanh()
            else:
                x = x * 0.25 + 0.01 * self.down(x).sin()
            seen.append(x)
        return torch.stack(seen).square().sum() + self.up(x).sum()


@pytest.mark.parametrize("mode", [sot.IrMode.TORCH, sot.IrMode.ATEN, sot.IrMode.PRIM])
def test_gradients_in_every_ir_mode(mode):
    model, lowered = Halting(), set()

    def backend(graph, inputs):
        lowered.add(graph.meta.get("ir_mode", sot.IrMode.TORCH))
        return graph.forward

    wrapped = to_static(model.forward, full_graph=True, backend=backend)
    with sot.ir_mode_guard(mode):
        for x in VECTORS:
            leaves = [x.clone().requires_grad_(), *model.parameters()]
            got, want = (
                torch.autograd.grad(f(leaves[0]), leaves, materialize_grads=True)
                for f in (wrapped, model)
            )
            torch.testing.assert_close(got, want)
    assert mode in lowered
    assert (sot.stats().translations, sot.stats().fallbacks) == (1, 0)


@pytest.mark.parametrize(
    ("backend", "device"),
    [("hostgraph", "cpu"), pytest.param("cudagraph", "cuda", marks=pytest.mark.gpu)],
)
@torch.no_grad()
def test_bodies_replay(backend, device):
    model = Halting().to(device)
    wrapped = to_static(model.forward, full_graph=True, backend=backend)
    for x in VECTORS * 2:
        torch.testing.assert_close(wrapped(x.to(device)), model(x.to(device)))
    before = sot.stats().replays
    wrapped(torch.full((3,), 1000.0, device=device))
    assert sot.stats().replays - before >= 3 * 10


def test_a_callable_backend_gets_one_graph(same_as_eager):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    same_as_eager(nested_loops, VECTORS, backend=backend)
    [graph] = graphs
    assert "while_loop" in [getattr(node.target, "__name__", "") for node in graph.graph.nodes]


def test_a_returned_generator_is_closed_once():
    log = []

    @to_static(full_graph=True)
    def function(x):
        def items():
            try:
                yield x + 1
                yield x + 2
            finally:
                log.append("closed")

        return next(started := items()), started

    for calls, x in enumerate(VECTORS):
        first, rest = function(x)
        assert len(log) == calls
        torch.testing.assert_close([first, *rest], [x + 1, x + 2])
    assert sot.stats().hits == 4


def test_a_full_cache_makes_room():
    wrapped = to_static(lambda x, name: getattr(x, name)(), full_graph=True)
    with sot.cache_size_guard(2):
        for name in ("sin", "cos", "exp", "exp"):
            torch.testing.assert_close(wrapped(VECTORS[0], name), getattr(VECTORS[0], name)())
        assert (wrapped.get_traced_count(), sot.stats().hits, sot.stats().fallbacks) == (2, 1, 0)
