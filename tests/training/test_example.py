"""The training example runs, agrees with eager and draws its plot."""

import runpy
import sys
from pathlib import Path

import pytest

import sot


def test_train_seq2seq(tmp_path, monkeypatch):
    for name in ("matplotlib", "tqdm"):
        pytest.importorskip(name)
    script, picture = Path(__file__).parents[2] / "examples/train_seq2seq.py", tmp_path / "a.png"
    monkeypatch.setattr(sys, "argv", [script.name, "--steps", "6", "--plot", str(picture)])
    picture.write_text("kept")
    assert runpy.run_path(str(script))["main"]() == 0
    assert picture.read_text() == "kept"
    assert picture.with_stem("a-2").stat().st_size and sot.stats().replays
