"""Time a tensor-parallel training step on two gloo ranks: eager DTensor against dy2st.

The time outside collectives is the CPU time of the calling thread. gloo sends and sums on threads
of its own while that thread sleeps, so it holds the launch of each collective, and no waiting.
"""

import datetime
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dy2st
import dy2st.distributed
import sot
from examples.pangu.model import Config, Pangu, masked_loss
from examples.pangu.sharding import shard_batch, shard_model

RANKS, ROWS, STEPS_IN_A_ROUND = 2, 4, 5
CONFIG = Config(width=64, layers=2, heads=4, context=16)
_WARM_UP = 24
"""Enough steps for the local parts to be recorded, and then fused."""


def _everywhere(model: Pangu) -> DeviceMesh | None:
    mesh = init_device_mesh("cpu", (1, RANKS))
    shard_model(model, mesh)
    return mesh


def _by_styles(model: Pangu) -> DeviceMesh | None:
    styles = dict.fromkeys(("query", "key", "value", "up"), ColwiseParallel)
    styles |= dict.fromkeys(("out", "down"), RowwiseParallel)
    ends = {name: name.rpartition(".")[2] for name, _ in model.named_modules()}
    plan = {name: styles[end]() for name, end in ends.items() if end in styles}
    parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
    return None


WORKLOADS = {"DTensors throughout": _everywhere, "parallelize_module": _by_styles}


class _Contestant:
    def __init__(self, workload: str, is_static: bool) -> None:
        torch.manual_seed(0)
        model = Pangu(CONFIG)
        mesh = WORKLOADS[workload](model)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        self.step = dy2st.distributed.to_static(model, masked_loss, optimizer)
        tokens = torch.randint(CONFIG.vocabulary, (2, ROWS, CONFIG.context))
        self.batch = [shard_batch(part, mesh) for part in tokens]
        self.is_static = is_static
        self.losses: list[torch.Tensor] = []

    def run(self, steps: int) -> tuple[float, float]:
        """Seconds for each step: on the clock, and on the calling thread."""
        dy2st.enable_to_static(self.is_static)
        dist.barrier()
        clock, thread = time.perf_counter(), time.thread_time()
        self.losses += [self.step(*self.batch) for _ in range(steps)]
        return (time.perf_counter() - clock) / steps, (time.thread_time() - thread) / steps


def _measure(workload: str, rounds: int) -> dict[str, list[float]]:
    eager, static = _Contestant(workload, False), _Contestant(workload, True)
    for steps in (2, _WARM_UP, 2):
        eager.run(steps), static.run(steps)
        sot.settle()
    times = [(*eager.run(STEPS_IN_A_ROUND), *static.run(STEPS_IN_A_ROUND)) for _ in range(rounds)]
    torch.testing.assert_close(static.losses, eager.losses, rtol=1e-2, atol=1e-2)
    return {
        "eager_ms": [statistics.median(row[at] for row in times) * 1e3 for at in (0, 1)],
        "ratios": [statistics.median(row[at + 2] / row[at] for row in times) for at in (0, 1)],
    }


def _rank(rank: int, folder: Path, rounds: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store, timeout, RANKS, rank)
    figures = {workload: _measure(workload, rounds) for workload in WORKLOADS}
    if rank == 0:
        (folder / "figures.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


def table(rounds: int) -> str:
    """Run the ranks, and return their figures as Markdown."""
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.spawn(_rank, (Path(name), rounds), RANKS)
        figures = json.loads(Path(name, "figures.json").read_text())
    lines = [
        "| PanGu, sharded with | Eager step, ms | Outside collectives, ms "
        "| Step, dy2st / eager | Outside collectives, dy2st / eager |",
        "|---|---|---|---|---|",
    ]
    for workload, found in figures.items():
        cells = [f"{ms:.1f}" for ms in found["eager_ms"]] + [f"{r:.2f}" for r in found["ratios"]]
        lines.append(f"| {' | '.join([workload, *cells])} |")
    return "\n".join(lines)
