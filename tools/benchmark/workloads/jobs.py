"""Whole jobs: every input is new, and sizes repeat only by chance.

Each gives a step that does all of its job, and returns the results.
"""

import random

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from . import Step, Wrap


def lengths(count: int, mean: float, longest: int) -> list[int]:
    """Lengths with a long tail, as sentences have."""
    return [min(longest, 3 + int(random.gammavariate(2, mean / 2))) for _ in range(count)]


def load_small_chat(wrap: Wrap, device: str) -> Step:
    """A narrow Llama continues 24 prompts by 96 tokens, through `generate` and its usual cache."""
    config = transformers.LlamaConfig(
        num_hidden_layers=4, hidden_size=128, intermediate_size=352, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=2048, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    model = wrap(transformers.LlamaForCausalLM(config).to(device).eval())
    prompts = [torch.randint(3, 2048, (1, n)).to(device) for n in lengths(24, 150, 900)]

    def run(_: int) -> list[Tensor]:
        options = {"max_new_tokens": 96, "output_logits": True, "return_dict_in_generate": True}
        answers = (model.generate(p, attention_mask=torch.ones_like(p), **options) for p in prompts)
        return [answer.logits[8].amax() for answer in answers]

    return run


def load_search_queries(wrap: Wrap, device: str) -> Step:
    """MiniLM embeds 600 requests of one to four queries, each padded to its longest."""
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model, requests = wrap(model.to(device).eval()), []
    for _ in range(600):
        sizes = torch.tensor(lengths(random.choice([1, 1, 1, 2, 3, 4]), 8, 64))
        mask = (torch.arange(sizes.max()) < sizes[:, None]).long()
        requests.append(
            ((torch.randint(1000, 20000, mask.shape) * mask).to(device), mask.to(device))
        )

    @torch.no_grad()
    def run(_: int) -> list[Tensor]:
        return [model(ids, attention_mask=mask).pooler_output for ids, mask in requests]

    return run


def load_molecules(wrap: Wrap, device: str) -> Step:
    """A message-passing network trains for 1,500 steps on graphs that all differ in size."""
    messages = nn.ModuleList(nn.Linear(64, 32) for _ in range(4))
    updates = nn.ModuleList(nn.GRUCell(32, 32) for _ in range(4))
    model = nn.ModuleList([messages, updates]).to(device)
    optimizer, graphs = torch.optim.Adam(model.parameters(), lr=1e-4), []
    for nodes in lengths(1500, 30, 200):
        edges = torch.randint(nodes, (2, random.randint(2 * nodes, 3 * nodes)))
        graphs.append([t.to(device) for t in (torch.randn(nodes, 32), edges, torch.randn(32))])

    @wrap
    def step(h: Tensor, edges: Tensor, target: Tensor) -> Tensor:
        source, sink = edges
        for message, update in zip(messages, updates, strict=True):
            sent = F.silu(message(torch.cat([h[source], h[sink]], -1)))
            h = update(torch.zeros_like(h).index_add(0, sink, sent), h)
        loss = F.mse_loss(h.mean(0), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return lambda _: [step(*graph) for graph in graphs]


def load_tagger(wrap: Wrap, device: str) -> Step:
    """A transformer tagger trains for 800 steps on padded batches. Only the model is wrapped."""

    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.places = nn.Embedding(500, 48), nn.Embedding(128, 48)
            layer = nn.TransformerEncoderLayer(48, 4, 96, 0.1, batch_first=True, norm_first=True)
            self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
            self.head = nn.Linear(48, 9)

        def forward(self, ids: Tensor) -> Tensor:
            h = self.words(ids) + self.places(torch.arange(ids.size(1), device=ids.device))
            return self.head(self.encoder(h, src_key_padding_mask=ids == 0))

    model, batches = wrap(Tagger().to(device)), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(800):
        rows = [torch.randint(1, 500, (n,)) for n in lengths(random.randint(1, 4), 12, 128)]
        batches.append(nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device))

    def step(ids: Tensor) -> Tensor:
        tags = (ids % 9).masked_fill(ids == 0, -100)
        loss = F.cross_entropy(model(ids).flatten(0, 1), tags.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return lambda _: [step(ids) for ids in batches]


def load_experts(wrap: Wrap, device: str) -> Step:
    """A small Mixtral scores 1,000 short texts. Each expert gets another number of tokens."""
    config = transformers.MixtralConfig(
        num_hidden_layers=2, hidden_size=64, intermediate_size=128, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=512, num_local_experts=8, use_cache=False,
    )  # fmt: skip
    model = wrap(transformers.MixtralForCausalLM(config).to(device).eval())
    texts = [torch.randint(3, 512, (1, n)).to(device) for n in lengths(1000, 20, 200)]
    return torch.no_grad()(lambda _: [model(ids, labels=ids).loss for ids in texts])
