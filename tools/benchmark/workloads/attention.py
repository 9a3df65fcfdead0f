"""Small transformers: a cached decoder, its training, and inputs of many lengths."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from .parts import EOS, POOL, masked_cross_entropy, mlp


@dataclass
class PanguConfig:
    vocab_size: int = 512
    hidden_size: int = 128
    num_layers: int = 4
    num_heads: int = 4
    seq_length: int = 32
    batch_size: int = 1
    dropout: float = 0.0
    use_past: bool = False
    post_layernorm_residual: bool = False
    eod_token: int = EOS

    @property
    def head_size(self):
        return self.hidden_size // self.num_heads


def fast_gelu(x):
    return x * torch.sigmoid(1.702 * x)


class PanguAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.is_first_iteration = True
        size = config.hidden_size
        self.query, self.key, self.value, self.out = (nn.Linear(size, size) for _ in range(4))
        self.dropout = nn.Dropout(config.dropout)
        if config.use_past:
            heads = (config.batch_size, config.num_heads)
            shape = (*heads, config.seq_length, config.head_size)
            self.register_buffer("key_past", torch.zeros(shape), persistent=False)
            self.register_buffer("value_past", torch.zeros(shape), persistent=False)

    def split_heads(self, x):
        return x.view(*x.shape[:-1], self.config.num_heads, -1).transpose(1, 2)

    def update_cache(self, key, value, positions):
        for past, new in ((self.key_past, key), (self.value_past, value)):
            if self.is_first_iteration:
                past.zero_()
                past[:, :, : new.size(2)] = new
            else:
                past.scatter_(2, positions[:, None, :, None].expand_as(new), new)
        if self.is_first_iteration:
            return key, value
        return self.key_past, self.value_past

    def forward(self, query, x, mask, positions):
        q, k, v = map(self.split_heads, (self.query(query), self.key(x), self.value(x)))
        if self.config.use_past:
            k, v = self.update_cache(k, v, positions)
        scores = q @ k.transpose(-1, -2) / math.sqrt(self.config.head_size)
        scores = scores.masked_fill(~mask[:, None], torch.finfo(scores.dtype).min)
        weights = self.dropout(scores.float().softmax(dim=-1).type_as(v))
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class PanguBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.post_layernorm_residual = config.post_layernorm_residual
        self.attention_norm = nn.LayerNorm(size)
        self.attention = PanguAttention(config)
        self.mlp_norm = nn.LayerNorm(size)
        self.up = nn.Linear(size, 4 * size)
        self.down = nn.Linear(4 * size, size)

    def forward(self, x, mask, positions, query=None):
        normed = self.attention_norm(x)
        query = normed if query is None else query
        residual = normed if self.post_layernorm_residual else x
        x = residual + self.attention(query, normed, mask, positions)
        normed = self.mlp_norm(x)
        residual = normed if self.post_layernorm_residual else x
        return residual + self.down(fast_gelu(self.up(normed)))


class PanguQueryLayer(PanguBlock):
    """The top block, whose queries are learned per position."""

    def __init__(self, config):
        super().__init__(config)
        self.query_embedding = nn.Embedding(config.seq_length, config.hidden_size)

    def forward(self, x, mask, positions):
        query = self.query_embedding(positions)
        return super().forward(x, mask, positions, query=query)


class Pangu(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.is_first_iteration = True
        self.word_embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embedding = nn.Embedding(config.seq_length, config.hidden_size)
        self.blocks = nn.ModuleList(PanguBlock(config) for _ in range(config.num_layers - 1))
        self.norm = nn.LayerNorm(config.hidden_size)
        self.top_query_layer = PanguQueryLayer(config)
        nn.init.normal_(self.word_embedding.weight, std=0.05)
        nn.init.normal_(self.position_embedding.weight, std=0.3)

    def set_first_iteration(self, flag):
        for module in self.modules():
            if hasattr(module, "is_first_iteration"):
                module.is_first_iteration = flag

    def forward(self, input_ids, valid_length=None):
        batch, length = input_ids.shape
        if length > self.config.seq_length:
            raise ValueError(f"{length} tokens exceed {self.config.seq_length}")
        slots = torch.arange(self.config.seq_length, device=input_ids.device)
        if self.config.use_past and not self.is_first_iteration:
            assert length == 1 and valid_length is not None
            positions = valid_length.view(batch, 1)
        else:
            slots = slots[:length]
            positions = slots.expand(batch, -1)
        mask = slots <= positions.unsqueeze(-1)
        x = self.word_embedding(input_ids) + self.position_embedding(positions)
        for block in self.blocks:
            x = block(x, mask, positions)
        x = self.top_query_layer(self.norm(x), mask, positions)
        return F.linear(x, self.word_embedding.weight)


class PanguWithLoss(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, input_ids):
        tokens, labels = input_ids[:, :-1], input_ids[:, 1:]
        mask = tokens != self.network.config.eod_token
        return masked_cross_entropy(self.network(tokens), labels, mask)


def load_pangu_decode(wrap, device):
    """A PanGu-style decoder reads a prompt, then writes 16 tokens from its KV cache."""
    config = PanguConfig(use_past=True)
    model = Pangu(config).to(device).eval()
    forward = wrap(model)
    prompts = [
        torch.randint(EOS + 1, config.vocab_size, (1, length)).to(device)
        for length in (8, 12, 5, 8, 15, 10, 12, 7)
    ]

    @torch.no_grad()
    def step(i):
        prompt = prompts[i % POOL]
        model.set_first_iteration(True)
        logits = forward(prompt)[:, -1]
        model.set_first_iteration(False)
        valid_length = torch.tensor([prompt.size(1)], device=device)
        tokens = []
        for _ in range(16):
            tokens.append(logits.argmax(-1, keepdim=True))
            logits = forward(tokens[-1], valid_length)[:, -1]
            valid_length += 1
        return torch.cat(tokens, dim=1), logits

    return step


def load_pangu_train(wrap, device):
    """A PanGu-style decoder takes one AdamW step on documents of unequal length."""
    config = PanguConfig(batch_size=2)
    model = PanguWithLoss(Pangu(config)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, weight_decay=0.1)
    shape = (config.batch_size, config.seq_length + 1)
    pool = []
    for _ in range(POOL):
        documents = torch.randint(EOS + 1, config.vocab_size, shape)
        for document in documents:
            document[int(torch.randint(16, shape[1], ())) :] = config.eod_token
        pool.append(documents.to(device))
    forward = wrap(model)

    def step(i):
        loss = forward(pool[i % POOL])
        optimizer.zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach(), grad_norm

    return step


def sinusoids(length, size, device):
    rates = torch.exp(-math.log(1e4) * torch.arange(0, size, 2, device=device) / size)
    angles = torch.outer(torch.arange(length, device=device), rates)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class EncoderLayer(nn.Module):
    def __init__(self, size, num_heads):
        super().__init__()
        self.num_heads = num_heads
        self.qkv = nn.Linear(size, 3 * size)
        self.out = nn.Linear(size, size)
        self.mlp = mlp([size, 4 * size, size], nn.GELU)
        self.norms = nn.ModuleList([nn.LayerNorm(size), nn.LayerNorm(size)])

    def forward(self, x):
        batch, length, size = x.shape
        qkv = self.qkv(self.norms[0](x))
        qkv = qkv.view(batch, length, 3, self.num_heads, size // self.num_heads)
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + self.out(attended.transpose(1, 2).reshape(batch, length, size))
        return x + self.mlp(self.norms[1](x))


class SentenceEncoder(nn.Module):
    def __init__(self, vocab_size, size=64, depth=3, num_classes=5, max_length=128):
        super().__init__()
        self.size, self.max_length = size, max_length
        self.embed = nn.Embedding(vocab_size, size)
        self.layers = nn.Sequential(*[EncoderLayer(size, 4) for _ in range(depth)])
        self.head = nn.Linear(size, num_classes)

    def forward(self, tokens):
        length = tokens.size(1)
        assert 0 < length <= self.max_length, f"bad length {length}"
        x = self.embed(tokens) + sinusoids(length, self.size, tokens.device)
        pooled = self.layers(x).sum(dim=1) / math.sqrt(length)
        return {"embedding": F.normalize(pooled, dim=-1), "logits": self.head(pooled)}


def load_ragged_encoder(wrap, device):
    """A small transformer classifies sentences of 40 different lengths."""
    encoder = wrap(SentenceEncoder(1000).to(device).eval())
    lengths = (1 + 2 * torch.randperm(40)).tolist()
    pool = [torch.randint(1000, (1, length)).to(device) for length in lengths]

    @torch.no_grad()
    def step(i):
        out = encoder(pool[i % len(pool)])
        return out["embedding"], out["logits"]

    return step
