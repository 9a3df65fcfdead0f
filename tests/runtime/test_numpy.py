"""NumPy at the edges of a graph: one segment where that is exact, and eager's results always."""

import collections
import copy
import math
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import dy2st
import sot
from dy2st import InputSpec, WholeGraphError, to_static
from dy2st.testing import assert_same_as_eager


class Agent:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.mean, self.limit = np.linspace(-1, 1, 4), np.full(3, 0.2, "f4")
        self.frames = collections.deque([np.zeros(1)] * 4, 4)
        self.seen, self.done, self.log = np.zeros((2, 4), "f4"), np.zeros((2, 3)), []

    @torch.no_grad()
    def __call__(self, x):
        return self.net(x)


def calls(*odd, sizes=(3, 3, 5, 4, 7, 2)):
    """Each is an agent, one observation and a batch. `odd` values fill some in the middle."""
    torch.manual_seed(0)
    agent, random = Agent(), np.random.default_rng(0)
    made = [(agent, random.normal(size=4), random.normal(size=(n, 4)).astype("f4")) for n in sizes]
    filled = [(agent, np.full(4, value), np.full((3, 4), value, "f4")) for value in odd]
    return made[:4] + filled + made[4:]


def greedy(agent, state, batch):
    values = agent.net(torch.from_numpy(state).float().unsqueeze(0))
    return np.argmax(values.cpu().data.numpy()), int(values.argmax()), float(values.detach().max())


def continuous(agent, state, batch):
    x = torch.FloatTensor(((state - agent.mean) / (state.std() + 1e-8)).reshape(1, -1))
    action = agent(x).cpu().numpy().flatten() * np.float32(2)
    return np.clip(action, -agent.limit, agent.limit), len(action), action.dtype == np.float32


def preprocessing(agent, state, batch):
    x = batch.astype("float32")
    x /= 255.0
    x[x < 0] = 0
    x[0, 0] = len(batch)
    if isinstance(batch, np.ndarray) and batch.ndim == 2 and state.dtype.kind == "f":
        x = np.ascontiguousarray(x[:, ::-1]) + np.eye(4, dtype=x.dtype)[np.arange(len(x)) % 4]
    return agent(torch.as_tensor(x)).tolist()


def constructors(agent, state, batch):
    first, second, *_ = state
    x = torch.tensor(batch) + torch.Tensor(state) + torch.tensor([state], dtype=torch.float32)
    x = x + x.new_tensor(state) + torch.tensor([first, np.sin(second), 0, 1]).float()
    return agent(x.mul_(2)), torch.tensor(np.float32(2)), torch.LongTensor(state)


def stacked_frames(agent, state, batch):
    agent.frames.append(state[:1])
    low, _, high = agent(torch.from_numpy(np.concatenate(agent.frames)).float()).tolist()
    agent.log += [low / 2, f"{high:.1f}"]


def metrics(agent, state, batch):
    scores = agent(torch.from_numpy(batch))
    chances = np.exp(scores.numpy() - scores.numpy().max(-1, keepdims=True))
    chances /= chances.sum(-1, keepdims=True)
    right = (chances.argmax(axis=1) == batch.argmin(1)).mean()
    return chances, right, chances[chances > 0.3].sum(), np.sqrt(scores.square().mean().item())


def scalars(agent, state, batch):
    x, count = agent(torch.from_numpy(batch)), np.int64(2)
    for _ in range(count):
        x = np.float32(0.5) * x + state[0] - x / np.float64(3) + (state[1] < x) + [1, 2, 3][count]
    return x[:count] * np.pi, x.long() * np.True_, torch.zeros(count, count)


def sizes(agent, state, batch):
    x = agent(torch.from_numpy(batch))[None]
    half = torch.ones(int(np.ceil(x.size(1) / 2))).sum()
    flat = x.view(-1, np.prod(x.shape[1:])) / np.sqrt(x.size(1)) * np.log(len(batch)) + half
    return flat * np.log(x.size(1)), np.prod(x.shape)


def subscripts(agent, state, batch):
    x, chosen = agent(torch.from_numpy(batch)), batch[:, :3].argmax(1)
    x[chosen % 2] = math.sqrt(np.prod(x.shape[1:]))
    return x[np.arange(len(batch)), chosen]


def rollout(agent, state, batch):
    action, row = agent(torch.from_numpy(state).float()), len(batch) % 2
    agent.seen[row] = state
    agent.done[row] = action.numpy()
    agent.done[row, 0] = action.sum().item()


WHOLE = [greedy, continuous, preprocessing, constructors, stacked_frames, metrics, scalars, sizes]
pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list of numpy")


@pytest.mark.parametrize("program", [*WHOLE, subscripts, rollout])
def test_one_segment_and_one_replay(program):
    assert assert_same_as_eager(program, calls()).breaks == 0
    wrapped, given = to_static(program), calls(sizes=[3] * 4)
    with sot.tiering_guard(False):
        for arguments in given:
            before = sot.stats()
            wrapped(*arguments)
    assert (sot.stats().hits - before.hits, sot.stats().replays - before.replays) == (1, 1)


@pytest.mark.parametrize("program", [p for p in WHOLE if p is not stacked_frames])
def test_a_whole_graph(program):
    assert assert_same_as_eager(program, calls(), final_tier=False, full_graph=True).compiled


def test_a_check_for_nan_is_no_break():
    def program(agent, state, batch):
        scores = agent(torch.from_numpy(batch))
        if np.isnan(scores.sum().item()):
            raise ValueError("diverged")
        return scores * 2

    assert assert_same_as_eager(program, calls()).breaks == 0
    assert assert_same_as_eager(program, calls(np.nan), raises=ValueError).replays


def test_a_training_step():
    def step(agent, optimizer, norm, batch):
        scores = agent.net(norm(torch.tensor(batch)))
        loss = (scores - torch.tensor(agent.limit)).square().mean()
        agent.log.append(float(loss.detach()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return scores.detach().numpy().argmax(1), scores.tolist()

    given = calls(sizes=[3] * 4)
    parts = torch.optim.SGD(given[0][0].net.parameters(), 0.1), nn.BatchNorm1d(4)
    stats = assert_same_as_eager(step, [(agent, *parts, batch) for agent, _, batch in given])
    assert stats.breaks == 0 and stats.replays


# Shared memory


def written_through_a_tensor(agent, state, batch):
    first, copied = state.sum(), torch.tensor(state)
    torch.from_numpy(state).mul_(2)
    torch.Tensor(batch).add_(1)
    return first, copied, state.sum(), torch.tensor(state), batch * 1


def written_through_an_array(agent, state, batch):
    view, doubled = torch.from_numpy(state), state * 2
    lent = torch.from_numpy(doubled)
    before = view * 1, lent * 1
    state[0] = 5
    doubled += 1
    return before, state[:2].sum(), view * 1, lent * 1


def written_after_it_was_read(agent, state, batch):
    x = agent(torch.from_numpy(batch))
    array, items = x.numpy(), x.tolist()
    largest = array.max()
    x.add_(1)
    array[0] = 5
    return largest, items, array.max(), x * 1


def a_weight_is_written_after_it_was_read(agent, state, batch):
    bias = agent.net[0].bias.detach()
    arrays = bias.numpy(), bias[:2].numpy()
    before = [array.copy() for array in arrays]
    bias.add_(1)
    return before, [array.max() for array in arrays]


def a_gradient_grows_after_it_was_read(agent, state, batch):
    agent.net(torch.from_numpy(batch)).sum().backward()
    gradient = agent.net[0].bias.grad.numpy()
    before = gradient.copy()
    agent.net(torch.from_numpy(batch) * 2).sum().backward()
    return before, gradient.copy()


def identities(agent, state, batch):
    array = agent(torch.from_numpy(batch)).numpy()
    return (array[0, 0] > 0) is np.True_, np.asarray(array) is array, np.asarray(state) is state


@pytest.mark.parametrize(
    "program",
    [
        written_through_a_tensor,
        written_through_an_array,
        written_after_it_was_read,
        a_weight_is_written_after_it_was_read,
        a_gradient_grows_after_it_was_read,
        identities,
    ],
)
def test_memory_is_shared_as_in_eager(program):
    assert assert_same_as_eager(program, calls(sizes=[3] * 4), final_tier=False).hits


def test_an_argument_that_overlaps_a_written_array_only_later():
    def program(x, target, other):
        y = x + 1
        target[0] = other[1]
        return y, other.sum()

    wrapped = to_static(program)
    for overlaps in (False, False, True, False):
        outcomes = []
        for function in (program, wrapped):
            memory = np.arange(6.0)
            other = memory[:3] if overlaps else -memory
            outcomes.append(function(torch.ones(1), memory[:3], other))
        assert outcomes[0] == outcomes[1]


def test_results_share_a_tensors_memory_and_no_later_calls():
    wrapped = to_static(lambda x: ((y := x.tanh() + 1), y.numpy()[1:]))
    with sot.tiering_guard(False):
        results = [wrapped(torch.zeros(2) + n) for n in range(4)]
    assert sot.stats().replays
    for n, (tensor, array) in enumerate(results):
        assert array[0] == pytest.approx(np.tanh(n) + 1)
        tensor.zero_()
        assert array[0] == 0


# Warnings and errors


def observed(function, arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = repr(function(*arguments))
        except (ValueError, ArithmeticError) as error:
            result = repr(error)
    agent, issued = arguments[0], [(str(w.message), w.filename, w.lineno) for w in caught]
    return result, issued, repr(agent.log), agent.seen.tobytes(), np.random.rand(), torch.rand(1)


def on_the_way_in(agent, state, batch):
    agent.log.append(1)
    x = torch.rand(4) * torch.from_numpy(np.log(np.abs(state)))
    agent.seen[0] = state * 1e20
    return x.shape, state[state != 0].mean().round()


def on_the_way_out(agent, state, batch):
    y = torch.from_numpy(state).abs() * 2
    agent.log.append(1)
    try:
        agent.log += [np.log(y.numpy()).round(), int(y.sum())]
    except OverflowError:
        agent.log.append("too large")
    return (y + torch.rand(4)).shape, np.random.rand()


@pytest.mark.parametrize("how", ["warn", "raise", "ignore"])
@pytest.mark.parametrize("odd", [0.0, np.inf, np.nan, 1e30])
@pytest.mark.parametrize("program", [on_the_way_in, on_the_way_out])
def test_a_hot_call_warns_and_raises_as_eager_does(program, odd, how):
    given, outcomes = calls(odd), []
    for function in (program, to_static(program)):
        np.random.seed(0), torch.manual_seed(0)
        with np.errstate(all=how):
            outcomes.append([observed(function, each) for each in copy.deepcopy(given)])
    assert outcomes[0] == outcomes[1] and sot.stats().hits


def test_a_constant_that_warns_does_so_on_every_call():
    wrapped = to_static(lambda x: x * np.sqrt(-1.0))
    for _ in range(3):
        with pytest.warns(RuntimeWarning, match="invalid value"):
            assert wrapped(torch.ones(1)).isnan().item()
    assert sot.stats().hits


def test_other_kinds_of_array_stay_with_numpy():
    arrays = [np.ones(2), np.ones(2, "c8"), np.ones(2, object), np.ma.array([1, 2], mask=[0, 1])]
    wrapped = to_static(lambda x, array: (x + 1, repr((array * 2).sum())))
    for array in arrays * 2:
        assert wrapped(torch.ones(1), array)[1] == repr((array * 2).sum())
    assert sot.stats().hits


# Whole graphs and saved ones


def reads_under_a_condition(x):
    total = 0.0
    if x.sum() > 0:
        total = float((x * 2).numpy().sum())
    return total


def merges_a_readout(x):
    largest = float((x * 2).numpy().max())
    if x.sum() > 0:
        largest = 0.0
    return largest


def writes_a_new_array_in_each_turn(x):
    while x.sum() < 30:
        x = x + torch.from_numpy(np.ones(2, "f4")).add_(1)
    return x


@pytest.mark.parametrize(
    "program", [reads_under_a_condition, merges_a_readout, writes_a_new_array_in_each_turn]
)
def test_what_a_whole_graph_refuses(program):
    with pytest.raises(WholeGraphError):
        to_static(program, full_graph=True)(torch.ones(2))


def test_new_values_under_a_tensors_condition_need_no_new_trace():
    def program(x, state):
        if np.exp(x.sum().item()) > 1:
            x = x * np.tanh(state[0]) + torch.tensor(state * 2).float()
        return x

    given = [(torch.ones(2) * (n - 1), np.array([n, 1.0])) for n in range(4)]
    stats = assert_same_as_eager(program, given, final_tier=False, full_graph=True)
    assert stats.translations == 1


def test_a_whole_graphs_list_follows_the_size():
    wrapped = to_static(lambda x: (x + 1).tolist(), full_graph=True)
    assert [wrapped(torch.zeros(n)) for n in (2, 4, 3)] == [[1.0] * n for n in (2, 4, 3)]


class Scaled(nn.Module):
    table = np.linspace(1, 2, 3)

    def forward(self, x):
        y = x * torch.from_numpy(self.table * 2).float() / np.sqrt(x.size(1))
        return y.reshape(np.prod(y.shape)) * np.log(2 * np.pi)


def test_a_saved_graph_keeps_arrays_and_free_sizes(tmp_path):
    path, spec = tmp_path / "model.pt2", [InputSpec([None, 3], torch.float32)]
    dy2st.save(Scaled(), path, input_spec=spec)
    for x in (torch.randn(2, 3), torch.randn(7, 3)):
        torch.testing.assert_close(dy2st.load(path)(x), Scaled()(x))
    with pytest.raises(WholeGraphError):
        dy2st.save(lambda x: (x + 1).numpy(), path, input_spec=spec)


def test_it_works_without_numpy():
    script = """
import sys
sys.modules["numpy"] = None
import torch, dy2st, sot
step = dy2st.to_static(lambda x: float((x * torch.tensor([2.0])).sum()), backend="eager")
with sot.min_graph_size_guard(0):
    assert [step(torch.ones(2) * n) for n in range(3)] == [0, 4, 8] and sot.stats().hits == 2
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


def test_a_log_of_floats_costs_one_retrace_in_all():
    def report(x, log):
        return x * np.mean(log)

    static, log, x = to_static(report), [0.0] * 12, torch.ones(3)
    with sot.min_graph_size_guard(0), sot.tiering_guard(False):
        for index in reversed(range(len(log))):
            log[index] = index / 8 + 1
            assert torch.equal(static(x, log), report(x, log))
    assert (sot.stats().translations, sot.stats().hits) == (2, 10)
