"""A small transformer that decodes greedily from a key-value cache. Its weights are random."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int, length: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.project_in = nn.Linear(width, 3 * width)
        self.project_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.keys = nn.Buffer(torch.zeros(1, heads, length, width // heads), persistent=False)
        self.values = nn.Buffer(torch.zeros_like(self.keys), persistent=False)

    def forward(self, x: Tensor, position: Tensor, visible: Tensor) -> Tensor:
        projected = self.project_in(self.attention_norm(x))
        query, key, value = projected.view(3, 1, self.heads, 1, -1).unbind()
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        attended = F.scaled_dot_product_attention(query, self.keys, self.values, visible)
        x = x + self.project_out(attended.reshape(1, -1))
        return x + self.feed_forward(x)


class TinyDecoder(nn.Module):
    """Takes one byte and its position, and gives the logits of the next byte."""

    def __init__(self, layers: int = 4, width: int = 64, heads: int = 4, length: int = 32) -> None:
        super().__init__()
        self.length = length
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads, length) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        visible = torch.arange(self.length, device=token.device)[None] <= position
        x = self.tokens(token) + self.positions(position)
        for block in self.blocks:
            x = block(x, position, visible)
        return self.head(x)


def greedy_steps(model: TinyDecoder, prompt: str) -> list[tuple[Tensor, Tensor]]:
    """Continue the prompt to the model's length, and return the arguments of every step."""
    device = model.tokens.weight.device
    tokens = list(prompt.encode()[: model.length // 2]) or [0]
    steps = []
    for index in range(model.length):
        step = torch.tensor([tokens[index]], device=device), torch.tensor([index], device=device)
        logits = model(*step)
        steps.append(step)
        if index + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
    return steps
