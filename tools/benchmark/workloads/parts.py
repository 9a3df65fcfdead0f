"""What several workloads share."""

from itertools import pairwise

import torch.nn.functional as F
from torch import nn

POOL = 8
PAD, BOS, EOS = 0, 1, 2


def mlp(sizes, activation=nn.Tanh):
    layers = []
    for fan_in, fan_out in pairwise(sizes):
        layers += [nn.Linear(fan_in, fan_out), activation()]
    return nn.Sequential(*layers[:-1])


def to_device(batch, device):
    return {key: value.to(device) for key, value in batch.items()}


def masked_cross_entropy(logits, labels, mask):
    assert logits.shape[:-1] == labels.shape, f"{logits.shape} vs {labels.shape}"
    losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    mask = mask.flatten().to(losses.dtype)
    return (losses * mask).sum() / mask.sum().clamp(min=1)
