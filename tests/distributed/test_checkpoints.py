"""A checkpoint gives back all that was saved, or is refused, and it harms no other file."""

import copy
import enum
import os
import pickle
import resource
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharded import assert_same, line
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

import dy2st.distributed
from dy2st.distributed import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
RELEASED = Path(__file__).with_name("released")


def make(optimizer=Adam, layers=2, width=3, model=None):
    model = model or nn.Sequential(*[nn.Linear(width, width) for _ in range(layers)])
    return dy2st.distributed.to_static(model, nn.MSELoss(), optimizer(model.parameters(), lr=0.1))


def train(static, steps):
    def closure():
        static.optimizer.zero_grad()
        loss = (static.model(torch.eye(3)) - 1).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        closure()
        static.optimizer.step(closure)
    return copy.deepcopy(list(static.model.state_dict().values()))


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_a_checkpoint_of_the_first_release_opens_and_is_kept(tmp_path):
    shutil.copytree(RELEASED, run := tmp_path / "run")
    static, eager = (make(model=nn.Linear(2, 1, bias=False)) for _ in range(2))
    assert static.load(run) == {"step": 2, "seen": [1, "a"]}
    nn.init.ones_(eager.model.weight)
    for _ in range(2):
        eager(torch.eye(2), torch.zeros(2, 1))
    torch.testing.assert_close(static.state_dict(), eager.state_dict())
    static.save(run, {"step": 3})
    assert static.load(run) == {"step": 3} and set(names(RELEASED)) < set(names(run))


def test_only_our_own_files_are_removed(tmp_path):
    static, run = make(), tmp_path / "run"
    for name in ("checkpoint-2", "checkpoint-500"):
        (run / name).mkdir(parents=True)
        (run / name / "model.safetensors").write_text("theirs")
    first = static.save(run)
    (first / "tokenizer.json").write_text("theirs")
    shutil.copytree(first, run / "checkpoint-7")
    (run / "checkpoint-4").symlink_to(elsewhere := static.save(tmp_path / "other"))
    kept = [name for name in names(run) if not name.startswith("checkpoint-1/")], names(elsewhere)
    assert static.save(run, {"step": 8}).name == "checkpoint-8" and static.load(run) == {"step": 8}
    assert set(kept[0]) < set(names(run)) and kept[1] == names(elsewhere)
    assert names(first) == ["tokenizer.json"]


class Clipped(AdamW):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.limits, self.lock = [0.5], threading.Lock()

    def step(self, closure):
        with self.lock:
            self.limits.append(self.limits[-1] / 2)
        nn.utils.clip_grad_value_(self.param_groups[0]["params"], self.limits[-1])
        return super().step()

    def state_dict(self):
        return super().state_dict() | {"limits": self.limits}

    def load_state_dict(self, state):
        self.limits = state["limits"]
        super().load_state_dict(state)


class Delayed(Optimizer):
    """It has slots of several kinds, one of which comes late."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.counts = []

    @torch.no_grad()
    def step(self, closure=None):
        self.counts.append(torch.rand(()))
        self.state["turn"] = turn = self.state.get("turn", 0) + 1
        for group in self.param_groups:
            for p in group["params"]:
                own = self.state[p]
                own.setdefault("history", {})[turn] = p.grad.clone()
                if turn > 1:
                    own["late"] = own.get("late", 0) + own["history"][turn - 1]
                p -= group["lr"] * own.get("late", p.grad) / turn


class Wrapping(Optimizer):
    def __init__(self, parameters, lr):
        self.inner = Adam(parameters, lr)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


def dampened(parameters, lr):
    return SGD(parameters, lr, momentum=0.9, dampening=0.5)


def quasi_newton(parameters, lr):
    return torch.optim.LBFGS(parameters, lr, max_iter=2)


@pytest.mark.parametrize("optimizer", [Clipped, Delayed, dampened, quasi_newton, torch.optim.Rprop])
@pytest.mark.parametrize("saved_at", [0, 2])
def test_any_optimizer_resumes(optimizer, saved_at, tmp_path):
    first, second, used = make(optimizer), make(optimizer), make(optimizer)
    train(first, saved_at), train(used, 3)
    unsaved, random = copy.deepcopy(first.optimizer.state_dict()), torch.get_rng_state()
    first.save(tmp_path), second.load(tmp_path), used.load(tmp_path)
    assert repr(first.optimizer.state_dict()) == repr(unsaved)
    assert torch.equal(random, torch.get_rng_state())
    expected = train(first, 2)
    assert_same(train(second, 2), expected)
    assert_same(train(used, 2), expected)


def test_an_optimizer_inside_another_resumes(tmp_path):
    first, second = make(Wrapping), make(Wrapping)
    train(first, 2)
    second.load(first.save(tmp_path))
    assert_same(train(second, 2), train(first, 2))


def test_a_state_from_before_the_first_step_leaves_momentum_unstarted():
    first, second = make(dampened), make(dampened)
    second.set_state_dict(first.state_dict())
    assert_same(train(second, 2), train(first, 2))


def test_settings_follow_their_parameters(tmp_path):
    def grouped(*groups):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        groups = [{"params": model[at].parameters(), **options} for at, options in groups]
        return make(lambda _, lr: Adam(groups, lr), model=model)

    first = grouped((0, {"lr": 0.5, "amsgrad": True}), (1, {"lr": 0.25, "betas": (0.5, 0.6)}))
    train(first, 1)
    first.save(tmp_path)
    second = grouped((1, {"lr": (rate := torch.tensor(1.0))}), (0, {}))
    second.load(tmp_path, "param")
    assert [group["lr"] for group in second.optimizer.param_groups] == [1.0, 0.1]
    second.load(tmp_path)
    assert rate == 0.25 and second.optimizer.param_groups[0]["lr"] is rate
    assert_same(train(second, 2), train(first, 2))
    with pytest.raises(CheckpointError, match="the settings of .*strict=False"):
        make().load(tmp_path)


def test_extra_comes_back_as_it_was_given(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    extra = {1: (2, 3.5), "1": Counter({4: 1}), "set": {5}, "text": "é", "none": None, "big": 2**70}
    static, random = make(), torch.get_rng_state()
    level = enum.IntEnum("Level", "low high").high
    assert (
        static.save("~/run", extra | {"random": random, "level": level}).parent.parent == tmp_path
    )
    found = static.load("~/run")
    assert torch.equal(found.pop("random"), random) and found.pop("level") == 2
    assert repr(found) == repr(extra)
    with pytest.raises(TypeError, match="it holds PosixPath"):
        static.save("~/run", {"data": [tmp_path]})


class Remembering(nn.Linear):
    seen: dict = {}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_a_modules_extra_state_comes_back_whole(tmp_path):
    first, second = (make(model=Remembering(3, 3)) for _ in range(2))
    first.model.seen = {1: "a", 2: [torch.ones(2)], 3: {}}
    second.load(first.save(tmp_path))
    assert repr(second.model.seen) == repr(first.model.seen)


def test_entries_without_a_place_are_refused(tmp_path):
    donor, static = make(layers=3), make()
    before = train(static, 0)
    donor.save(tmp_path)
    for mode, name in ("all", "2.weight"), ("param", "2.weight"), ("opt", "state.2.weight.step"):
        with pytest.raises(CheckpointError, match=f"no place for '{name}'.*strict=False"):
            static.load(tmp_path, mode)
    with pytest.raises(CheckpointError, match="no place for 'state.0.weight.step'"):
        make(SGD, layers=3).load(tmp_path)
    assert_same(train(static, 0), before)
    static.load(tmp_path, strict=False)
    assert_same(train(static, 0), train(donor, 0)[:4])
    make(SGD, layers=3).load(tmp_path, "param")
    dy2st.distributed.to_static(make(layers=3).model).load(tmp_path)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "dy2st.zip"])
def test_a_changed_bit_is_refused_or_harmless(name, tmp_path):
    donor = make(SGD, layers=1, width=24)
    path = donor.save(tmp_path, {"step": 7}) / name
    whole, refusals = path.read_bytes(), 0
    for at in range(0, len(whole), len(whole) // 40):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        static = make(SGD, layers=1, width=24)
        try:
            assert static.load(tmp_path) == {"step": 7}
            torch.testing.assert_close(static.state_dict(), donor.state_dict(), rtol=0, atol=0)
        except CheckpointError:
            refusals += 1
    assert refusals > 20


def test_loading_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    static = make(SGD, model=Remembering(3, 3))
    static.model.seen = None
    state = static.state_dict() | {"_extra_state": Maker()}
    dcp.save(state, checkpoint_id=tmp_path / "entry")
    (static.save(tmp_path / "index") / ".metadata").write_bytes(pickle.dumps(Maker()))
    for name in ("entry", "index"):
        with pytest.raises(CheckpointError, match="mkdir"):
            static.load(tmp_path / name)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("room", [10, 1000, 20_000])
def test_a_full_disk_is_named_and_leaves_the_old_checkpoint(room, tmp_path):
    static, limits = make(width=128), resource.getrlimit(resource.RLIMIT_FSIZE)
    old = static.save(tmp_path, {"step": 1})
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="File too large"):
            static.save(tmp_path, {"step": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [old] and static.load(tmp_path) == {"step": 1}


def in_stages(directory):
    def stage():
        return make(model=nn.ModuleDict({str(rank): nn.Linear(3, 3)}))

    rank = dist.get_rank()
    first, second = stage(), stage()
    first.optimizer.param_groups[0]["lr"] = rank + 1.0
    sharded = distribute_tensor(torch.arange(4.0), line(), [Shard(0)])
    first.save(directory, {"rank": rank, "sharded": sharded})
    torch.testing.assert_close(second.load(directory), {"rank": rank, "sharded": torch.arange(4.0)})
    assert second.optimizer.param_groups[0]["lr"] == rank + 1.0
    with pytest.raises(TypeError, match="object"):
        first.save(directory, {"bad": object() if rank else 0})


def test_each_stage_takes_its_own_part(two, tmp_path):
    two.run(in_stages, tmp_path)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    static = make(lambda _, lr: Adam([{"params": m.parameters()} for m in model]), model=model)
    assert static.load(tmp_path)["rank"] == 0
    assert [group["lr"] for group in static.optimizer.param_groups] == [1.0, 2.0]
