"""Models that spend their time in large kernels, where there is nothing to win and much to lose."""

import torch
from torch import nn

from .attention import EncoderLayer
from .parts import POOL
from .vision import conv_bn


def _inference(model, pool):
    @torch.no_grad()
    def step(i):
        return model(pool[i % POOL])

    return step


def load_wide_encoder(wrap, device):
    """Two transformer layers of width 512 read 256 tokens."""
    model = nn.Sequential(EncoderLayer(512, 8), EncoderLayer(512, 8)).to(device).eval()
    return _inference(wrap(model), [torch.randn(2, 128, 512).to(device) for _ in range(POOL)])


def load_wide_convnet(wrap, device):
    """Four convolutions of 64 channels read four images of 56 by 56."""
    model = nn.Sequential(conv_bn(3, 64), *[conv_bn(64, 64) for _ in range(3)]).to(device).eval()
    return _inference(wrap(model), [torch.randn(4, 3, 56, 56).to(device) for _ in range(POOL)])
