"""The ways to run a workload. Each gets a process of its own, so it may change global settings."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from .workloads import Wrap

_CAPTURE_FLAGS = """allow_rnn capture_scalar_outputs capture_dynamic_output_shape_ops
    trace_autograd_ops allow_unspec_int_on_nn_module"""


class Contestant(NamedTuple):
    prepare: Callable[[], Wrap]
    devices: tuple[str, ...] = ("cpu", "cuda")
    ours: bool = False


def _ours(backend: str, fusion: bool = True) -> Wrap:
    from dy2st import to_static  # a peer's process never loads it

    os.environ["SOT_FUSION"] = str(fusion)
    return partial(to_static, backend=backend)


def _compiled(flags: str = "", **options: Any) -> Wrap:
    from torch._dynamo import config  # slow to import

    for flag in flags.split():
        setattr(config, flag, True)
    return partial(torch.compile, **options)


def _graphed(target: Any) -> Any:
    """`torch.cuda.graph` as one writes it by hand: a graph for each shape, and copies in and out.

    It suits only inference without branches or state. Anything else fails or gives wrong results.
    """
    graphs: dict[str, tuple[torch.cuda.CUDAGraph, list[Any], Any]] = {}

    def capture(given: list[Any], structure: Any) -> tuple[torch.cuda.CUDAGraph, list[Any], Any]:
        fixed = tree_map_only(torch.Tensor, torch.clone, given)
        args, kwargs = tree_unflatten(fixed, structure)
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            target(*args, **kwargs)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            outputs = target(*args, **kwargs)
        return graph, fixed, outputs

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("the hand-written graph does not train")
        given, structure = tree_flatten((args, kwargs))
        key = repr([getattr(leaf, "shape", leaf) for leaf in given])
        if key not in graphs:
            graphs[key] = capture(given, structure)
        graph, fixed, outputs = graphs[key]
        for mine, theirs in zip(fixed, given, strict=True):
            if isinstance(mine, torch.Tensor):
                mine.copy_(theirs)
        graph.replay()
        return tree_map_only(torch.Tensor, torch.clone, outputs)

    return call


CONTESTANTS = {
    "eager": Contestant(lambda: lambda target: target),
    "traced": Contestant(partial(_ours, "eager"), ours=True),
    "unfused": Contestant(partial(_ours, "auto", fusion=False), ("cpu",), ours=True),
    "auto": Contestant(partial(_ours, "auto"), ours=True),
    "hostgraph": Contestant(partial(_ours, "hostgraph"), ("cpu",), ours=True),
    "cudagraph": Contestant(partial(_ours, "cudagraph"), ("cuda",), ours=True),
    "tiered": Contestant(partial(_ours, "inductor"), ours=True),
    "dynamo": Contestant(partial(_compiled, backend="eager")),
    "inductor": Contestant(_compiled),
    "inductor-dynamic": Contestant(partial(_compiled, dynamic=True)),
    "inductor-tuned": Contestant(partial(_compiled, _CAPTURE_FLAGS)),
    "reduce-overhead": Contestant(partial(_compiled, mode="reduce-overhead"), ("cuda",)),
    "by-hand": Contestant(lambda: _graphed, ("cuda",)),
}
