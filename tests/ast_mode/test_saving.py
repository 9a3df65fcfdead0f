"""Saved programs give eager's results without the Python that they came from."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import dy2st
from dy2st import InputSpec, WholeGraphError

BATCH = [InputSpec([None, 4], torch.float32)]
INPUTS = [torch.full((n, 4), value) for n, value in ((2, 5.0), (7, -9.0), (1, 0.5))]
WEIGHT = torch.arange(4.0)


class Settling(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        turns = 0
        while x.abs().max() > 1:
            if x.sum() > 0:
                x = x * 0.5 + 0.01 * self.up(x).tanh()
            else:
                x = x * 0.25 + 0.01 * self.down(x).tanh()
            turns += 1
        return x, turns


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt2"


def test_a_branch_in_a_loop_runs_without_dy2st(path):
    model = Settling()
    dy2st.save(model, path, BATCH)
    torch.save([(x, model(x)) for x in INPUTS], path.with_name("cases.pt"))
    script = """if True:
        import sys, torch
        sys.modules["dy2st"] = sys.modules["sot"] = None
        model = torch.export.load("model.pt2").module()
        for x, want in torch.load("cases.pt"):
            torch.testing.assert_close(model(x), want)
            print(len(x), want[1] > 0)
    """
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True)
    assert done.stdout == "2 True\n7 True\n1 False\n", done.stderr


def test_a_loaded_loop_has_eagers_gradients(path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4))

        def forward(self, x):
            h = torch.ones(4)
            for row in x:
                h = h * self.weight + row
            return h

    model, x = Recurrent(), torch.randn(5, 4)
    dy2st.save(model, path, BATCH)
    loaded = dy2st.load(path)
    for each in (model, loaded):
        each(x).sum().backward()
    torch.testing.assert_close(loaded.weight.grad, model.weight.grad)


def test_lists_jumps_and_writes_in_place(path):
    def function(x):
        rows, total = [], x[0] * 0
        for turn in range(6):
            total += x[0] * WEIGHT + turn
            if total.sum() > 0:
                rows.append(total * 1)
            if total.sum() > 40:
                break
        with torch.no_grad():
            total = total if total[0] > 0 else -total
        assert total.abs().sum() < 1000, "too large"
        return {"rows": torch.stack(rows + [total], dim=1), "mean": total / len(x)}

    dy2st.save(function, path, BATCH)
    loaded = dy2st.load(path)
    for x in INPUTS:
        torch.testing.assert_close(loaded(x), function(x))
    with pytest.raises(RuntimeError, match="AssertionError"):
        loaded(INPUTS[1] * 100)


def test_saving_leaves_the_model_alone_and_keeps_its_names(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    before = copy.deepcopy(model.state_dict())
    dy2st.save(dy2st.to_static(model, input_spec=BATCH), path)
    torch.testing.assert_close(model.state_dict(), before)
    loaded, x = dy2st.load(path), torch.randn(5, 4)
    torch.testing.assert_close(loaded(x), model(x))
    torch.testing.assert_close(dict(loaded.state_dict()), dict(model.state_dict()))


def test_a_test_of_a_free_size_is_a_branch_or_is_checked(path):
    dy2st.save(lambda x: x + 1 if len(x) == 1 else -x, path, BATCH)
    loaded = dy2st.load(path)
    torch.testing.assert_close(list(map(loaded, INPUTS[1:])), [-INPUTS[1], INPUTS[2] + 1])
    dy2st.save(lambda x: x[0] if len(x) == 9 else -x, path, BATCH)
    loaded = dy2st.load(path)
    torch.testing.assert_close(list(map(loaded, INPUTS[:2])), [-INPUTS[0], -INPUTS[1]])
    with pytest.raises(RuntimeError, match="a test of a size"):
        loaded(torch.ones(9, 4))


def test_constants_inside_branches_and_loops(path):
    def function(x):
        while x.abs().max() > 1:
            x = x * x.new_tensor([[0.5, 0.4, 0.3, 0.2]])
            x[:, 0] = 0
        if x.sum() > 0:
            torch.tensor(3)
            x = torch.cat([x[:, [3, 2, 1, 0]], torch.tensor([]).view(0, 4)])
            x[x > 0.6] = -torch.inf
            x = x.masked_fill(torch.tensor([False, True, False, False]), 2)
        return x

    dy2st.save(function, path, BATCH)
    loaded = dy2st.load(path)
    for x in INPUTS:
        torch.testing.assert_close(loaded(x), function(x))


def test_named_and_nested_inputs(path):
    def function(pair, scale=3, *, mask):
        return (pair["a"] + pair["b"][0] * scale).masked_fill(mask, 0)

    specs = [{"a": BATCH[0], "b": BATCH}, InputSpec([4], "bool", name="mask")]
    dy2st.save(function, path, specs)
    pair, mask = {"a": torch.randn(6, 4), "b": [torch.randn(6, 4)]}, WEIGHT > 1
    torch.testing.assert_close(dy2st.load(path)(pair, mask), function(pair, mask=mask))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def prints(x):
    print(x)


def returns_an_object(x):
    return x + 1, Counting


def writes_to_either_tensor(x):
    y = x if x.sum() > 0 else x * 2
    return y.add_(1)


def writes_after_nested_branches(x):
    y = x * 2
    if x.sum() > 0:
        y = x if x.max() > 1 else x * 3
    return y.add_(1)


def writes_after_two_branches(x):
    y = x[:] if x.sum() > 0 else x * 2
    y = y if x.max() > 1 else y * 3
    return y.add_(1)


def writes_to_one_of_two_names(x):
    y, z = x * 2, x * 3
    if x.sum() > 0:
        y = z = x * 4
    return y.add_(1), z


def writes_to_what_a_list_holds(x):
    y, kept = x * 2, []
    while y.sum() < 0:
        y += 1
        kept.append(y)
    return torch.stack(kept)


def writes_to_the_input_in_a_later_turn(x):
    y = x * 2
    while y.sum() < 0:
        y += 1
        y = x
    return y


def casts_automatically(x):
    with torch.autocast("cpu"):
        return x @ x.T


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (Counting(), r"a change of .*\.calls"),
        (prints, "printed output"),
        (returns_an_object, "a returned type"),
        (writes_to_either_tensor, "a write in place"),
        (writes_after_nested_branches, "a write in place"),
        (writes_after_two_branches, "a write in place"),
        (writes_to_one_of_two_names, "a write in place"),
        (writes_to_what_a_list_holds, "a write in place"),
        (writes_to_the_input_in_a_later_turn, "a write in place"),
        (casts_automatically, "autocast"),
        (lambda x: x.tolist(), "value"),
        (lambda x: [row + 1 for row in x], "exact value of a free size"),
    ],
)
def test_a_refusal_leaves_the_old_file(target, words, path):
    path.write_bytes(b"old")
    with pytest.raises(WholeGraphError, match=words):
        dy2st.save(target, path, BATCH)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]
    assert not torch.is_autocast_enabled("cpu")


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fill_the_disk(program, file):
        file.write(b"half")
        raise OSError("no space left")

    path.write_bytes(b"old")
    monkeypatch.setattr(torch.export, "save", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        dy2st.save(torch.sin, path, BATCH)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_bad_arguments(path):
    with pytest.raises(TypeError, match="needs an input_spec"):
        dy2st.save(nn.ReLU(), path)
    with pytest.raises(TypeError, match="takes a module"):
        dy2st.save(nn.ReLU, path, BATCH)
    with pytest.raises(FileNotFoundError, match="folder"):
        dy2st.save(nn.ReLU(), path / "model.pt2", BATCH)
    with pytest.raises(ValueError, match="fit input_spec.*shapes cannot be multiplied"):
        dy2st.save(nn.Linear(9, 2), path, BATCH)


def test_bad_files(path):
    with pytest.raises(FileNotFoundError):
        dy2st.load(path)
    dy2st.save(nn.ReLU(), path, BATCH)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="truncated"):
        dy2st.load(path)
    path.write_text("weights")
    with pytest.raises(ValueError, match="not a .pt2 file"):
        dy2st.load(path)
    torch.save(WEIGHT, path)
    with pytest.raises(ValueError, match="use torch.load"):
        dy2st.load(path)
