"""A `DistModel`'s modes, state and checkpoints."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import RanksFailed, on_ranks
from sharded import assert_same, grid, line, records
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dy2st.distributed
import sot
from dy2st.distributed import CheckpointError, get_dist_attr

IR_MODES = ["TORCH", "ATEN", "PRIM"]
PLANS = {
    "columns": lambda: {
        "0": ColwiseParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    },
    "megatron": lambda: {"0": ColwiseParallel(), "2": RowwiseParallel()},
}


def make(plan=None, mesh=None, optimizer=torch.optim.Adam, hidden=8, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, hidden), nn.GELU(), nn.Linear(hidden, 3), nn.LayerNorm(3))
    if plan is not None:
        parallelize_module(model, mesh or line(), PLANS[plan]())
    return dy2st.distributed.to_static(model, nn.MSELoss(), optimizer(model.parameters(), 0.05))


def data(step):
    return torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(step)).unbind()


def run(static, steps):
    return [static(*data(step)).item() for step in steps]


def run_eagerly(model, optimizer, steps):
    losses = []
    for step in steps:
        inputs, labels = data(step)
        optimizer.zero_grad()
        loss = nn.MSELoss()(model(inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def unbroken(steps, **options):
    static = make(**options)
    return run_eagerly(static.model, static.optimizer, range(steps))


def near(losses):
    return pytest.approx(losses, rel=1e-4)


def snapshot(static):
    return [value.clone() for value in static.state_dict().values()]


# On one process


def test_modes():
    static = make()
    inputs, labels = data(0)
    assert static.mode == "train" and run(static, range(4)) == near(unbroken(4))
    before = snapshot(static)
    predicted = static.predict()(inputs)
    assert not static.model.training and not predicted.requires_grad
    assert_same(static.eval()(inputs, labels), nn.MSELoss()(predicted, labels))
    assert_same(snapshot(static), before)
    assert static.train().model.training


def test_bad_arguments():
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    to_static = dy2st.distributed.to_static
    assert (to_static(model).mode, to_static(model, nn.MSELoss()).mode) == ("predict", "eval")
    for error, message, call in [
        (TypeError, "nn.Module", lambda: to_static(len)),
        (TypeError, "callable", lambda: to_static(model, 1)),
        (TypeError, "optimizer", lambda: to_static(model, len, "adam")),
        (
            ValueError,
            "after the model",
            lambda: to_static(model, len, torch.optim.SGD(other.parameters())),
        ),
        (RuntimeError, "loss and optimizer", lambda: to_static(model).train()),
        (TypeError, "labels", lambda: make()(torch.ones(3))),
        (ValueError, "'all', 'param' or 'opt'", lambda: make().state_dict("weights")),
        (ValueError, "'predict'", lambda: make().program("test")),
        (TypeError, "DistModel.program", lambda: get_dist_attr(model)),
        (TypeError, "to_static returned", lambda: dy2st.distributed.get_program(model)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "NAdam", "Adagrad", "Rprop", "Adafactor"])
@pytest.mark.parametrize("saved_at", [0, 2])
def test_a_new_optimizer_takes_over_a_state(optimizer, saved_at):
    options = {"optimizer": getattr(torch.optim, optimizer)}
    first, second = make(**options), make(**options, seed=1)
    run_eagerly(first.model, first.optimizer, range(saved_at))
    second.set_state_dict(first.state_dict())
    for static in (second, first):
        losses = run_eagerly(static.model, static.optimizer, range(saved_at, 4))
        assert losses == near(unbroken(4, **options)[saved_at:])


def test_a_bad_state_changes_nothing():
    static, donor = make(), make(seed=1)
    run(donor, range(1))
    good, before = donor.state_dict(), snapshot(static)
    last = "state.3.bias.exp_avg"
    for error, message, state in [
        (ValueError, f"no '{last}'", {k: v for k, v in good.items() if k != last}),
        (ValueError, "'stray', which this model does not", good | {"stray": torch.ones(1)}),
        (ValueError, rf"{last} has shape \(4,\), but needs \(3,\)", good | {last: torch.ones(4)}),
        (TypeError, "must be a tensor", good | {last: 1.0}),
        (TypeError, "mapping", [good]),
    ]:
        with pytest.raises(error, match=message):
            static.set_state_dict(state)
        assert_same(snapshot(static), before)
    static.set_state_dict(good, "param")
    assert_same(list(static.state_dict("param").values()), list(donor.state_dict("param").values()))
    assert not static.optimizer.state


def test_a_bad_checkpoint_changes_nothing(tmp_path):
    static = make()
    before = snapshot(static)

    def refuses(message, directory):
        with pytest.raises(CheckpointError, match=message):
            static.load(directory)
        assert_same(snapshot(static), before)

    refuses("there is no checkpoint", tmp_path / "absent")
    refuses(r"0.weight has shape \(6, 3\) there", make(hidden=6).save(tmp_path / "narrow"))
    refuses(
        "it has no 'state.0.weight.step'", make(optimizer=torch.optim.SGD).save(tmp_path / "sgd")
    )
    folder = make(seed=1).save(tmp_path / "run")
    for shard in folder.glob("*.distcp"):
        shard.write_bytes(shard.read_bytes()[:-2000])
    refuses("damaged", folder.parent)
    (folder / ".metadata").unlink()
    refuses("unfinished", folder.parent)
    with pytest.raises(TypeError, match="JSON"):
        static.save(tmp_path / "run", {"step": object()})
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Cannot save"):
        static.save(tmp_path / "file")


# On ranks


@on_ranks
def test_names_and_attributes():
    static = make("megatron")
    names = list(static.state_dict())
    run(static, range(1))
    assert list(static.state_dict()) == names
    assert list(static.state_dict("param")) == list(static.model.state_dict())
    assert names == [*static.state_dict("param"), *static.state_dict("opt")]
    attributes = get_dist_attr(static.program())
    assert list(attributes) == names
    columns = {"process_shape": [2], "process_group": [0, 1], "dims_mapping": [-1, 0]}
    assert attributes["2.weight"] == attributes["state.2.weight.exp_avg"] == columns
    assert attributes["0.bias"]["dims_mapping"] == [0]
    assert attributes["3.bias"] == {
        "process_shape": [1],
        "process_group": [dist.get_rank()],
        "dims_mapping": [-1],
    }


@on_ranks
def test_a_state_moves_between_placements_and_whole_tensors():
    statics = [make("megatron"), make("columns", seed=1), make(seed=2), make("megatron", seed=3)]
    losses = []
    for step, static in enumerate(statics):
        if step:
            static.set_state_dict(statics[step - 1].state_dict())
        losses += run_eagerly(static.model, static.optimizer, [step])
    assert losses == near(unbroken(4))
    assert type(statics[-1].state_dict()["state.0.weight.exp_avg"]) is DTensor


def go_on(directory, ir_mode, plan, shape, steps):
    with sot.ir_mode_guard(ir_mode):
        static = make(plan, shape and grid(*shape)["model"], seed=steps[0])
        if steps[0]:
            assert static.load(directory) == {"step": steps[0]}
        losses = run(static, steps)
        static.save(directory, {"step": steps[-1] + 1})
        assert not [text for text in records("refusal") if "on DTensors" in text]
        assert plan is None or "def forward" in str(static.program())
        return losses, list(static.state_dict())


@pytest.mark.parametrize("ir_mode", IR_MODES)
def test_training_goes_on_with_another_mesh(two, four, ir_mode, tmp_path):
    first, names = two.run(go_on, tmp_path, ir_mode, "megatron", (1, 2), range(4))[0]
    second, renamed = four.run(go_on, tmp_path, ir_mode, "columns", (1, 4), range(4, 8))[3]
    third, _ = go_on(tmp_path, ir_mode, None, None, range(8, 10))
    assert first + second + third == near(unbroken(10))
    assert names == renamed == list(make().state_dict())
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-3"]


def between_static_and_eager(directory):
    static, eager = make("megatron"), make("megatron", seed=1)
    model, optimizer = eager.model, eager.optimizer
    losses = run(static, range(2))
    state = {**model.state_dict(), "state": get_optimizer_state_dict(model, optimizer)["state"]}
    dcp.load(state, checkpoint_id=static.save(directory / "static"))  # It fills them in place.
    losses += run_eagerly(model, optimizer, range(2, 4))
    dcp.save(state, checkpoint_id=directory / "eager")
    static.load(directory / "eager")
    assert losses + run(static, range(4, 6)) == near(unbroken(6))


def test_checkpoints_pass_between_static_and_eager(two, tmp_path):
    two.run(between_static_and_eager, tmp_path)


def die_while_saving(directory):
    static = make("megatron")
    run_eagerly(static.model, static.optimizer, range(2))
    static.save(directory, {"step": 2})
    run_eagerly(static.model, static.optimizer, range(2, 4))
    if dist.get_rank() == 1:
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
    static.save(directory, {"step": 4})


def test_a_rank_killed_during_a_save_leaves_the_previous_checkpoint(two, tmp_path):
    with pytest.raises(RanksFailed, match="rank 1 died|CheckpointError"):
        two.run(die_while_saving, tmp_path)
    assert list(tmp_path.glob("checkpoint-2/*.distcp"))
    static = make(seed=1)
    assert static.load(tmp_path) == {"step": 2}
    assert run(static, range(2, 5)) == near(unbroken(5)[2:])
    assert [static.save(tmp_path)] == list(tmp_path.iterdir())


def run_documented_example(directory):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    with contextlib.chdir(directory):
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert all(f"`{name}" in page for name in dy2st.distributed.__all__)


def test_the_documented_example_runs(two, tmp_path):
    two.run(run_documented_example, tmp_path)
