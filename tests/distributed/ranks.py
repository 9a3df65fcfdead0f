"""Real gloo ranks on loopback, which stay up and run one function after another."""

import datetime
import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

import sot

SECONDS = 240
"""How long a case may take on a busy machine before its ranks are ended."""

# The ranks are forked from a server that has imported torch and has never started a thread.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.tensor.parallel", "dy2st.distributed", "pytest"]
)


class RanksFailed(AssertionError):
    pass


class Ranks:
    def __init__(self, count):
        self.count = count
        self._processes, self._pipes = [], []

    def run(self, function, *args):
        """Return what each rank's call gives. After a failure, the next run starts new ranks."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args))
        results, pending = {}, list(self._pipes)
        try:
            while pending:
                ready = wait(pending, SECONDS)
                if not ready:
                    raise RanksFailed(f"no answer within {SECONDS} s")
                for pipe in ready:
                    rank = self._pipes.index(pipe)
                    results[rank] = _receive(pipe, rank)
                    pending.remove(pipe)
        except BaseException:
            self.stop()
            raise
        return [results[rank] for rank in range(self.count)]

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        store = Path(self._folder.name, "store").as_uri()
        for rank in range(self.count):
            ours, theirs = _context.Pipe()
            process = _context.Process(
                target=_serve, args=(rank, self.count, store, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def stop(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []


def on_ranks(case):
    """Make a test of a function that each of two ranks runs."""

    @functools.wraps(case)
    def test(two, **parameters):
        two.run(_run_case, case.__module__, case.__name__, parameters)

    group = inspect.Parameter("two", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([group, *inspect.signature(case).parameters.values()])
    return test


def _run_case(module, name, parameters):
    getattr(importlib.import_module(module), name).__wrapped__(**parameters)


def _receive(pipe, rank):
    try:
        failure, result = pipe.recv()
    except EOFError:
        raise RanksFailed(f"rank {rank} died") from None
    if failure:
        raise RanksFailed(f"on rank {rank}:\n{failure}")
    return result


def _serve(rank, count, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    os.environ["STRICT_MODE"] = "1"
    torch.set_num_threads(1)
    os.environ["SOT_BACKEND"] = "hostgraph"  # It replays even before the native runtime is built.
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", store, timeout, count, rank)
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            sot.OpcodeExecutorCache().clear()
            torch.manual_seed(0)
            pipe.send((None, function(*args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
