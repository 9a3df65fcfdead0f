"""Run the worker on a plan's stretches, one job at a time, and load what it makes."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from sot import private_torch
from sot.drivers.inductor.stretches import Compiled, Stretch

_WORKER = "sot.drivers.inductor.worker"


class Job(threading.Thread):
    """When it has ended, it has either `parts` or an `error`."""

    def __init__(self, stretches: list[Stretch]) -> None:
        super().__init__(name="dy2st-inductor", daemon=True)
        self.parts: list[Compiled] = []
        self.error = "the process forked"
        self.process: subprocess.Popen[bytes] | None = None
        self._stretches = stretches
        self._payload = pickle.dumps(
            (torch.get_num_threads(), torch.get_default_dtype(), stretches)
        )
        _running.add(self)
        self.start()

    def run(self) -> None:
        try:
            with _turn, tempfile.TemporaryDirectory(prefix="dy2st-") as folder:
                functions = self._compile(Path(folder))
                self.parts = list(map(_checked, self._stretches, functions))
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
        finally:
            _running.discard(self)

    def _compile(self, folder: Path) -> list[Callable[..., Any]]:
        inductor = private_torch.inductor()
        (folder / "job").write_bytes(self._payload)
        path = [str(Path(__file__).parents[_WORKER.count(".")]), *filter(None, sys.path)]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", _WORKER, str(folder)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
        )
        lines = self.process.communicate()[1].decode(errors="replace").splitlines()
        if self.process.returncode:
            errors = [line for line in lines if "Error" in line and not line.startswith(" ")]
            raise RuntimeError(errors[-1] if errors else f"exit status {self.process.returncode}")
        paths = [str(folder / str(index)) for index in range(len(self._stretches))]
        return [inductor.CompiledArtifact.load(path=path, format="binary") for path in paths]


def _checked(stretch: Stretch, function: Callable[..., Sequence[torch.Tensor]]) -> Compiled:
    """The first call loads and tunes kernels, which a capture forbids. It runs on zeros."""
    inputs = stretch.example_inputs()
    with torch.no_grad():
        outputs = list(function(*inputs))
    found = [(t.dtype, t.numel(), t.storage_offset(), t.is_contiguous()) for t in outputs]
    wanted = [
        (b.dtype, b.length, 0, True) for b in map(stretch.buffers.__getitem__, stretch.outputs)
    ]
    storages = {tensor.untyped_storage() for tensor in (*inputs, *outputs)}
    if found != wanted or len(storages) < len(inputs) + len(outputs):
        raise RuntimeError("the results are not laid out as torch's kernels lay them out")
    return Compiled(stretch, function)


def settle() -> None:
    for job in list(_running):
        if job.is_alive():
            job.join()


@atexit.register
def _end_workers() -> None:
    for job in list(_running):
        if job.process is not None:
            job.process.kill()


def _after_fork() -> None:
    global _turn
    _turn = threading.Lock()
    _running.clear()


_turn = threading.Lock()
_running: set[Job] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
