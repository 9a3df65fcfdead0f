"""Programs that branch on tensors or read their values."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from .parts import POOL, mlp, to_device


class ActorCritic(nn.Module):
    """A policy with a continuous and a discrete head, and a value function."""

    def __init__(self, obs_dim, num_joints, num_modes, hidden=64):
        super().__init__()
        self.register_buffer("obs_mean", 0.1 * torch.randn(obs_dim))
        self.register_buffer("obs_var", 0.5 + torch.rand(obs_dim))
        self.head_sizes = [num_joints, num_modes]
        self.actor = mlp([obs_dim, hidden, hidden, sum(self.head_sizes)])
        self.critic = mlp([obs_dim, hidden, hidden, 1])
        self.log_std = nn.Parameter(torch.full((num_joints,), -0.5))

    def normalize(self, obs):
        return ((obs - self.obs_mean) / (self.obs_var + 1e-8).sqrt()).clamp(-5, 5)

    def distributions(self, obs):
        mean, logits = self.actor(obs).split(self.head_sizes, dim=-1)
        return {
            "torque": Independent(Normal(mean, self.log_std.exp()), 1),
            "mode": Categorical(logits=logits),
        }

    def forward(self, obs, actions):
        obs = self.normalize(obs)
        dists = self.distributions(obs)
        assert actions.keys() == dists.keys()
        return {
            "log_prob": sum(d.log_prob(actions[name]) for name, d in dists.items()),
            "entropy": sum(d.entropy() for d in dists.values()),
            "value": self.critic(obs).squeeze(-1),
        }


def load_policy_mlp(wrap, device):
    """An actor-critic scores the actions taken in one observation."""
    policy = wrap(ActorCritic(17, num_joints=6, num_modes=4).to(device).eval())
    observations = [torch.randn(1, 17).to(device) for _ in range(POOL)]
    actions = [
        to_device({"torque": torch.randn(1, 6), "mode": torch.randint(4, (1,))}, device)
        for _ in range(POOL)
    ]

    @torch.no_grad()
    def step(i):
        out = policy(observations[i % POOL], actions[i % POOL])
        return out["log_prob"], out["entropy"], out["value"]

    return step


@dataclass
class RoutedOutput:
    hidden: torch.Tensor
    balance_loss: torch.Tensor
    tokens_per_expert: list


class MixtureOfExperts(nn.Module):
    def __init__(self, size, num_experts=8, top_k=2):
        super().__init__()
        self.top_k = top_k
        self.norm = nn.LayerNorm(size)
        self.router = nn.Linear(size, num_experts, bias=False)
        self.experts = nn.ModuleList(
            mlp([size, 2 * size, size], nn.SiLU) for _ in range(num_experts)
        )

    def forward(self, x):
        tokens = self.norm(x).reshape(-1, x.size(-1))
        probs = self.router(tokens).softmax(dim=-1)
        top = probs.topk(self.top_k, dim=-1)
        weights = top.values / top.values.sum(dim=-1, keepdim=True)
        mixed = torch.zeros_like(tokens)
        counts = []
        for index, expert in enumerate(self.experts):
            rows, ranks = torch.where(top.indices == index)
            counts.append(len(rows))
            if rows.numel() == 0:
                continue
            mixed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, ranks, None])
        load = probs.new_tensor(counts) / sum(counts)
        balance_loss = len(self.experts) * (load * probs.mean(dim=0)).sum()
        return RoutedOutput(x + mixed.view_as(x), balance_loss, counts)


def load_moe_routing(wrap, device):
    """Twelve tokens each go to two of eight experts, some of which get none."""
    layer = wrap(MixtureOfExperts(64).to(device).eval())
    pool = [torch.randn(2, 6, 64).to(device) for _ in range(POOL)]

    @torch.no_grad()
    def step(i):
        out = layer(pool[i % POOL])
        return out.hidden, out.balance_loss, out.tokens_per_expert

    return step


class Monitor:
    def __init__(self):
        self.scopes = []
        self.records = []

    def record(self, name, activation):
        stats = {"rms": activation.square().mean().sqrt(), "max": activation.max()}
        self.scopes.append(name)
        try:
            for stat, value in stats.items():
                self.records.append(("/".join([*self.scopes, stat]), value.item()))
        finally:
            self.scopes.pop()


class MonitoredBlock(nn.Module):
    def __init__(self, size, monitor):
        super().__init__()
        self.monitor = monitor
        self.norm = nn.LayerNorm(size)
        self.up = nn.Linear(size, 2 * size)
        self.down = nn.Linear(2 * size, size)

    def feed_forward(self, x):
        hidden = F.gelu(self.up(x))
        self.monitor.record("hidden", hidden)
        return self.down(hidden)

    def forward(self, x):
        return x + 0.5 * self.feed_forward(self.norm(x))


class MonitoredStack(nn.Module):
    def __init__(self, size, depth, monitor):
        super().__init__()
        self.monitor = monitor
        self.blocks = nn.ModuleList(MonitoredBlock(size, monitor) for _ in range(depth))
        self.norm = nn.LayerNorm(size)

    def run_block(self, index, block, x):
        self.monitor.scopes.append(f"block{index:02d}")
        try:
            return block(x)
        finally:
            self.monitor.scopes.pop()

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = self.run_block(index, block, x)
        return self.norm(x)


def load_logged_block(wrap, device):
    """Sixteen residual blocks log their activation statistics as Python numbers."""
    monitor = Monitor()
    model = wrap(MonitoredStack(64, 16, monitor).to(device).eval())
    pool = [torch.randn(8, 64).to(device) for _ in range(POOL)]

    @torch.no_grad()
    def step(i):
        monitor.records.clear()
        out = model(pool[i % POOL])
        assert not monitor.scopes
        assert monitor.records[-1][0] == "block15/hidden/max"
        return out, [value for _, value in monitor.records]

    return step
