"""A restart finds general plans, and what changed between calls, in the disk cache."""

import pytest
import torch
from torch import nn

import sot
from dy2st import to_static
from sot import disk_cache

pytestmark = pytest.mark.usefixtures("own_cache", "runtime")


def model(x, scale, keep):
    for _ in range(20):
        x = (x * scale + torch.tensor([1.0, -0.0, 2.5])).tanh() / x.shape[0] ** 0.5 - x
    with torch.no_grad():
        return x[:keep].to(torch.float64), (x + 1).shape, x[-1]


def start(function=model, lengths=range(5, 25)):
    sot.OpcodeExecutorCache().clear()
    wrapped = to_static(function)
    for n in lengths:
        arguments = torch.randn(n, 3), n / 10, n // 2
        torch.testing.assert_close(wrapped(*arguments), function(*arguments))
    return sot.stats()


def notes():
    return [path for path in disk_cache.files() if path.name.startswith("note-")]


def test_a_restart_records_nothing_and_traces_once():
    first, again = start(), start(lengths=[*range(40, 59), 2])
    assert (first.translations, first.recordings) == (2, 1)
    assert (again.translations, again.recordings, again.general) == (1, 0, 1)
    assert again.replays >= 18


def test_a_whole_training_step_is_kept():
    def job(wrap):
        torch.manual_seed(0)
        sot.OpcodeExecutorCache().clear()
        layers = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
        optimizer = torch.optim.Adam(layers.parameters())

        @wrap
        def step(x):
            optimizer.zero_grad()
            layers(x).square().mean().backward()
            optimizer.step()

        for n in range(2, 20):
            step(torch.randn(n, 3))
        return list(layers.parameters()), sot.stats().recordings

    (wanted, _), (_, first), (got, again) = job(lambda f: f), job(to_static), job(to_static)
    torch.testing.assert_close(got, wanted)
    assert (first, again) == (1, 0)


def cut(paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[:-9])


def altered(paths):
    for path in paths:
        path.write_bytes(path.read_bytes().replace(b"tanh", b"sinh"))


def swapped(paths):
    one, other = paths
    texts = one.read_bytes(), other.read_bytes()
    other.write_bytes(texts[0]), one.write_bytes(texts[1])


def opened(paths):
    for path in paths:
        path.chmod(0o666)


@pytest.mark.parametrize("spoil", [cut, altered, swapped, opened])
def test_a_spoilt_entry_is_a_miss(spoil):
    start()
    spoil(notes())
    assert start().recordings == 1


def test_an_entry_of_other_code_is_a_miss(monkeypatch):
    start()
    monkeypatch.setattr(disk_cache, "_writer", lambda: b"another release")
    assert start().recordings == 1


def test_another_graph_or_mode_is_a_miss():
    def variant(number):
        return lambda x, scale, keep: model(x + number, scale, keep)

    assert [start(variant(number)).recordings for number in (1, 1.5, 1)] == [1, 1, 0]
    with torch.autocast("cpu"):
        assert start(variant(1)).recordings == 1


def test_a_cache_that_cannot_be_written_costs_only_the_recording(own_cache):
    (own_cache / "notes").touch()
    assert start().general == start().recordings == 1


def test_clearing_the_cache_removes_them():
    start()
    assert len(notes()) == 2 and disk_cache.clear() and not notes()
