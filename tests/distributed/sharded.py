"""What the cases use inside a rank: meshes, a Llama-style model, and comparisons with eager."""

import copy
from functools import cache

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import Replicate

import sot
from dy2st import to_static

VOCABULARY, WIDTH, HEAD = 31, 16, 4


@cache
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@cache
def grid(data, model):
    return init_device_mesh("cpu", (data, model), mesh_dim_names=("data", "model"))


def records(*kinds):
    return [str(record) for record in sot.stats().records if record.kind in kinds]


def assert_all_lowered():
    assert not records("break", "fallback", "fault"), records("break", "fallback", "fault")
    assert not [text for text in records("refusal") if "on DTensors" in text], records("refusal")


def assert_same(found, expected):
    """Equal placements and shards, so that no collective hides a difference."""
    if isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, DTensor):
        assert type(found) is DTensor
        for name in ("placements", "device_mesh", "shape", "requires_grad"):
            assert getattr(found, name) == getattr(expected, name), name
        assert found.stride() == expected.stride()
        torch.testing.assert_close(found.to_local(), expected.to_local())
    elif isinstance(expected, torch.Tensor):
        assert found.requires_grad == expected.requires_grad
        torch.testing.assert_close(found, expected)
    else:
        assert found == expected


def agree(function, make_inputs, calls=4, backend="hostgraph"):
    """Call eagerly and traced on equal inputs, and compare results and inputs."""
    static = to_static(function, backend=backend)
    with sot.min_graph_size_guard(0):
        for call in range(calls):
            outcomes = []
            for version in (function, static):
                torch.manual_seed(call)
                inputs = make_inputs(call)
                outcomes.append([version(*inputs), inputs])
            assert_same(outcomes[1], outcomes[0])
    return static


class LlamaBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(WIDTH, WIDTH // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        normed = self.attention_norm(x)
        q, k, v = (
            f(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = (t * cos + torch.cat([-t[..., 2:], t[..., :2]], -1) * sin for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Rotary positions, grouped queries, RMS norm and a gated MLP. The head splits unevenly."""

    def __init__(self, layers=1):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(LlamaBlock() for _ in range(layers))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        angles = torch.arange(tokens.size(1))[:, None] * torch.tensor([1.0, 0.01, 1.0, 0.01])
        for block in self.blocks:
            x = block(x, angles.cos(), angles.sin())
        return self.head(self.norm(x))


def tensor_parallel(model, mesh):
    """A copy of a `Llama`, split by torch's own styles."""
    plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("o", "down")}
    plan["embedding"] = RowwiseParallel(input_layouts=Replicate())
    plan["head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(copy.deepcopy(model), mesh, plan)


def next_token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batch(step, rows=4):
    tokens = torch.randint(VOCABULARY, (rows, 7), generator=torch.Generator().manual_seed(step))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
