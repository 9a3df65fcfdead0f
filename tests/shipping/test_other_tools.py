"""Saved files give eager's results through ONNX and AOTInductor, and decoders take any prompt."""

import os
import re
import runpy
from pathlib import Path

import pytest
import torch
from ast_mode import decoders
from torch import nn

import dy2st
from dy2st import InputSpec

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

IDS = InputSpec([None, None], torch.int64)
SIZE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
LINEAR = nn.Linear(4, 4)


def to_onnx(program):
    converted = torch.onnx.export(program, verbose=False)
    return lambda *inputs: converted(*inputs)[0]


def to_aoti(program):
    return torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))


@pytest.fixture
def converts(tmp_path):
    @torch.no_grad()
    def converts(convert, target, specs, calls):
        dy2st.save(target, tmp_path / "m.pt2", specs)
        program = torch.export.load(tmp_path / "m.pt2")
        converted = convert(program)
        for inputs in calls:
            torch.testing.assert_close(converted(*inputs), target(*inputs))
        return program

    return converts


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, *inputs):
        return self.model(*inputs).logits


def padded(rows, length, padding):
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[0, length - padding :] = 0
    return torch.randint(3, 20, (rows, length)), mask


@pytest.mark.parametrize("convert", [to_onnx, to_aoti])
def test_a_text_classifier(convert, converts):
    config = transformers.BertConfig(vocab_size=20, initializer_range=0.5, **SIZE)
    model = Logits(transformers.BertForSequenceClassification(config))
    calls = [padded(3, 9, 2), padded(1, 5, 0), padded(2, 1, 0), padded(1, 40, 7)]
    program = converts(convert, model, [IDS, IDS], calls)
    assert "cond" not in program.graph_module.code


@pytest.mark.parametrize("convert", [to_onnx, to_aoti])
def test_a_recurrent_layer_is_never_unrolled_for_a_free_length(convert, converts):
    layer, x = nn.GRU(4, 2).eval(), torch.randn(7, 2, 4)
    with pytest.raises(RuntimeError, match="data-dependent"):
        converts(convert, lambda x: layer(x)[0], [InputSpec([None, 2, 4])], [(x,)])
    if convert is to_onnx:
        converts(convert, lambda x: layer(x)[0], [InputSpec([7, None, 4])], [(x,)])


def test_a_recurrent_call_with_keywords_is_not_unrolled_either(converts):
    weights = list(nn.GRU(4, 2).parameters())

    def run(x):
        state = x.new_zeros(1, 2, 2)
        return torch.gru(x, state, weights, True, 1, 0.0, False, False, batch_first=False)[0]

    with pytest.raises(RuntimeError, match="data-dependent"):
        converts(to_onnx, run, [InputSpec([None, 2, 4])], [(torch.randn(7, 2, 4),)])


def settles(x):
    turns = 2**40
    while x.abs().max() > 1:
        x = x * 0.5 + 0.01 * LINEAR(x).tanh() if x.sum() > 0 else x * 0.25
        turns += 1
    return x * (turns % 7)


@pytest.mark.parametrize("convert", [to_onnx, to_aoti])
def test_a_branch_in_a_loop(convert, converts):
    calls = [[torch.full((n, 4), value)] for n, value in ((2, 5.0), (7, -9.0), (1, 0.5))]
    converts(convert, settles, [InputSpec([None, 4], torch.float32)], calls)


def test_the_recipe(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "exporting.md").read_text()
    script = tmp_path / "recipe.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    found = runpy.run_path(str(script))
    prompts = [torch.randint(8, (1, length)) for length in range(1, 25)]
    expected = list(map(found["greedy"], prompts))
    torch.testing.assert_close(list(map(found["loaded"], prompts)), expected)
    assert len({tokens.shape[1] for tokens in expected}) > 2


@pytest.mark.parametrize("name", "breaks returns_early fills_the_cache lists_numbers".split())
def test_stop_conditions(name, tmp_path):
    decoders.assert_saved(getattr(decoders, name), tmp_path / "m.pt2")
