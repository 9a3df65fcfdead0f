"""One training step, on one process, on a (data, model) mesh, or through pipeline stages."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import dy2st
import dy2st.distributed

from .model import Config, Pangu, counted, masked_loss, summed_loss
from .sharding import shard_batch, shard_model


def make_model(config: Config, device: torch.device) -> Pangu:
    torch.manual_seed(0)
    return Pangu(config).to(device)


class Trainer:
    """`static` holds the state, and saves and loads it."""

    def __init__(self, model: Pangu, rate: float, mesh: DeviceMesh | None = None) -> None:
        self.mesh = mesh
        if mesh is not None:
            shard_model(model, mesh)
        optimizer = torch.optim.AdamW(model.parameters(), rate)
        self.static = dy2st.distributed.to_static(model, masked_loss, optimizer)

    def step(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.static(shard_batch(tokens, self.mesh), shard_batch(labels, self.mesh))


class PipelineTrainer:
    """Each rank is one stage, and torch's 1F1B schedule calls the wrapped stages."""

    def __init__(self, model: Pangu, rate: float, microbatches: int) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B  # slow to import

        rank, stages = dist.get_rank(), dist.get_world_size()
        self.model, self.device = model, model.norm.weight.device
        model.keep_stage(rank, stages)
        self.optimizer = torch.optim.AdamW(model.parameters(), rate)
        self.static = dy2st.distributed.to_static(model, optimizer=self.optimizer)
        dy2st.to_static(model.train())
        stage = PipelineStage(model, rank, stages, self.device)
        self.schedule = Schedule1F1B(stage, microbatches, self._loss, scale_grads=False)
        self.ends = dist.new_group([0, stages - 1])

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return summed_loss(logits, labels) / self.count

    def step(self, tokens: Tensor, labels: Tensor) -> Tensor:
        model, self.count = self.model, counted(labels)
        losses: list[Tensor] = []
        self.optimizer.zero_grad()
        inputs = [tokens] if model.is_first_stage else []
        self.schedule.step(*inputs, target=labels if model.is_last_stage else None, losses=losses)
        if model.is_first_stage or model.is_last_stage:  # Both have a copy of the tied table.
            dist.all_reduce(model.word_embedding.weight.grad, group=self.ends)
        self.optimizer.step()
        loss = sum(losses, torch.zeros((), device=self.device)).detach()
        dist.broadcast(loss, dist.get_world_size() - 1)
        return loss
