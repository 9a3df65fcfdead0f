"""`.pt2` files: older ones open, a full disk loses none, and none runs code of its own."""

import io
import json
import os
import resource
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import dy2st

RELEASED = Path(__file__).with_name("released") / "gate.pt2"
BATCH = [dy2st.InputSpec([None, 4], torch.float32)]


def test_a_file_of_the_first_release_opens():
    loaded, x = dy2st.load(RELEASED), torch.ones(3, 4)
    torch.testing.assert_close([loaded(x), loaded(-x)], [x * torch.arange(4.0), x])
    assert list(loaded.state_dict()) == ["scale"]


def test_a_full_disk_is_named_and_leaves_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    dy2st.save(nn.ReLU(), "~/m.pt2", BATCH)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large: .*m.pt2"):
            dy2st.save(nn.Linear(4, 10_000), "~/m.pt2", BATCH)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert dy2st.load("~/m.pt2")(-torch.ones(2, 4)).sum() == 0 and len(os.listdir(tmp_path)) == 1


def test_free_text_is_no_code(tmp_path):
    def function(given):
        assert given["price (net)"].sum() < 99, 'it\'s "large"'
        return {"it's": torch.einsum("ij,kj->ik", layers["a-b (c)"](given["price (net)"]), eye)}

    layers, eye = nn.ModuleDict({"a-b (c)": nn.Linear(4, 4)}), torch.eye(4)
    layers.forward, given = function, {"price (net)": torch.ones(2, 4)}
    dy2st.save(layers, tmp_path / "m.pt2", [{"price (net)": BATCH[0]}])
    torch.testing.assert_close(dy2st.load(tmp_path / "m.pt2")(given), function(given))


class Maker:
    def __reduce__(self):
        return os.mkdir, ("made",)


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


CALL = "__import__('os').mkdir('made')"
PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


def swap(member, old, new):
    return lambda members: {member: members[member].replace(old.encode(), new.encode())}


@pytest.mark.parametrize(
    "change",
    [
        lambda members: {"data/sample_inputs/model.pt": pickled((Maker(),))},
        lambda members: {"data/weights/model.pt": pickled({"scale": Maker()})},
        lambda members: {
            **swap(WEIGHTS, '"use_pickle": false', '"use_pickle": true')(members),
            "data/weights/weight_0": pickled(Maker()),
        },
        lambda members: {"data/aotinductor/model/model.so": b""},
        swap(PROGRAM, "Symbol('s77', positive=True, integer=True)", CALL),
        swap(PROGRAM, '"guards_code": []', f'"guards_code": {json.dumps([CALL])}'),
        swap(PROGRAM, '"forward_arg_names": ["x"]', f'"forward_arg_names": ["x={CALL}"]'),
        swap(PROGRAM, "torch.ops.aten.neg.default", "torch.os.mkdir"),
    ],
)
def test_a_file_with_code_is_refused(change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(RELEASED) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, content in (members | change(members)).items():
            archive.writestr(f"archive/{name}", content)
    with pytest.raises(ValueError, match="could run code"):
        dy2st.load("m.pt2")
    assert os.listdir() == ["m.pt2"]
