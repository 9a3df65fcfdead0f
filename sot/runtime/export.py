"""Writes a graph as a script that needs only torch, with its inputs in a file beside it."""

import hashlib
import inspect
import io
import itertools
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule

from sot.ir import checks
from sot.writing import replacing

_MAIN = """

if __name__ == "__main__":
    inputs = torch.load(pathlib.Path(__file__).with_suffix(".pt"))
    for position in {generators}:
        inputs[position] = torch.Generator(inputs[position])
    with torch.set_grad_enabled({grad}):
        print(*forward(None, *inputs), sep="\\n")
"""


def write_script(folder: Path, number: int, module: GraphModule, inputs: list[Any]) -> None:
    code = module.graph.python_code("self")
    used = {name: value for name, value in code.globals.items() if name in code.src}
    places = dict.fromkeys(
        node.meta["place"] for node in module.graph.nodes if node.meta.get("place")
    )
    lines = [f"# Graph {number}, traced from:", *[f"#   {ascii(str(place))}" for place in places]]
    lines += ["import pathlib", "import torch", *[_definition(*item) for item in used.items()]]
    generators = [at for at, value in enumerate(inputs) if isinstance(value, torch.Generator)]
    main = _MAIN.format(generators=generators, grad=torch.is_grad_enabled())
    folder.mkdir(parents=True, exist_ok=True)
    script, data = "\n".join([*lines, code.src.rstrip(), main]).encode(), io.BytesIO()
    torch.save(list(map(_saved, inputs)), data)
    endings = (f"_{again}" if again > 1 else "" for again in itertools.count(1))
    path = next(filter(_is_free, (folder / f"graph_{number}{ending}.py" for ending in endings)))
    with replacing(path) as script_file:
        script_file.write(script + _seal(script, data.getvalue()))
        script_file.flush()
        with replacing(path.with_suffix(".pt")) as data_file:
            data_file.write(data.getvalue())


def _seal(script: bytes, data: bytes) -> bytes:
    """The script's last line, which shows later that nobody has edited it or its inputs."""
    return f"# sha256 {hashlib.sha256(script + data).hexdigest()}\n".encode()


def _is_free(path: Path) -> bool:
    files = path, path.with_suffix(".pt")
    if not all(file.is_file() for file in files):
        return not any(file.exists() or file.is_symlink() for file in files)
    text, data = (file.read_bytes() for file in files)
    return text.endswith(_seal(text[: -len(_seal(b"", b""))], data))


def _saved(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_saved, value))
    if isinstance(value, torch.Tensor):
        return value.detach().requires_grad_(value.requires_grad)
    return value.device if isinstance(value, torch.Generator) else value


def _definition(name: str, value: Any) -> str:
    """Source that binds one of the graph's globals."""
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}"
    if isinstance(value, float):
        return f"{name} = float({str(value)!r})"
    if value is type(None):
        return f"{name} = type(None)"
    home, own = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    if home.startswith("sot.") and inspect.isfunction(value):
        needs = inspect.getsource(checks.CheckFailed) if value is checks.check else "Any = object"
        return f"{needs}\n{inspect.getsource(value)}\n{name} = {own}"
    if getattr(sys.modules.get(home), own, None) is value and not home.startswith("sot."):
        return f"from {home} import {own} as {name}"
    raise ValueError(f"it calls {value!r}, which a script cannot name")
