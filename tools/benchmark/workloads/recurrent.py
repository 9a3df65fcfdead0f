"""Recurrent networks, unrolled by hand."""

from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn

from .parts import BOS, EOS, PAD, POOL, masked_cross_entropy, to_device

LSTMState = namedtuple("LSTMState", ["h", "c"])


class LayerNormLSTMCell(nn.Module):
    def __init__(self, input_size, hidden_size, forget_bias=1.0):
        super().__init__()
        self.hidden_size = hidden_size
        self.forget_bias = forget_bias
        self.input_proj = nn.Linear(input_size, 4 * hidden_size, bias=False)
        self.hidden_proj = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.input_norm = nn.LayerNorm(4 * hidden_size)
        self.hidden_norm = nn.LayerNorm(4 * hidden_size)
        self.cell_norm = nn.LayerNorm(hidden_size)

    def forward(self, x, state):
        gates = self.input_norm(self.input_proj(x))
        gates = gates + self.hidden_norm(self.hidden_proj(state.h))
        i, f, g, o = gates.chunk(4, dim=-1)
        c = torch.sigmoid(f + self.forget_bias) * state.c + i.sigmoid() * g.tanh()
        return LSTMState(h=o.sigmoid() * self.cell_norm(c).tanh(), c=c)


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, inputs, state=None):
        assert inputs.dim() == 3, "expected (time, batch, features)"
        if state is None:
            zeros = inputs.new_zeros(inputs.size(1), self.cell.hidden_size)
            state = LSTMState(zeros, zeros)
        outputs = []
        for x in inputs:
            state = self.cell(x, state)
            outputs.append(state.h)
        return torch.stack(outputs), state


def load_lstm_cell(wrap, device):
    """A hand-written layer-norm LSTM is unrolled over 32 time steps."""
    rnn = wrap(Recurrent(LayerNormLSTMCell(32, 64)).to(device).eval())
    pool = [torch.randn(32, 4, 32).to(device) for _ in range(POOL)]

    @torch.no_grad()
    def step(i):
        outputs, state = rnn(pool[i % POOL])
        return outputs, state.h, state.c

    return step


@dataclass
class Seq2SeqConfig:
    vocab_size: int = 24
    embed_size: int = 32
    hidden_size: int = 64
    max_length: int = 12


class AdditiveAttention(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.query = nn.Linear(size, size, bias=False)
        self.key = nn.Linear(size, size)
        self.score = nn.Linear(size, 1, bias=False)

    def forward(self, query, values, keys, mask):
        scores = self.score(torch.tanh(keys + self.query(query)[:, None])).squeeze(-1)
        weights = scores.masked_fill(~mask, float("-inf")).softmax(dim=-1)
        return torch.einsum("bs,bsh->bh", weights, values)


class Seq2Seq(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        embed, hidden = config.embed_size, config.hidden_size
        self.source_embed = nn.Embedding(config.vocab_size, embed, padding_idx=PAD)
        self.target_embed = nn.Embedding(config.vocab_size, embed, padding_idx=PAD)
        self.encoder = nn.LSTM(embed, hidden // 2, batch_first=True, bidirectional=True)
        self.decoder = nn.LSTMCell(embed + hidden, hidden)
        self.attention = AdditiveAttention(hidden)
        self.readout = nn.Linear(2 * hidden, config.vocab_size)

    def encode(self, source):
        values, final = self.encoder(self.source_embed(source))
        state = tuple(torch.cat(s.unbind(0), dim=-1) for s in final)
        keys = self.attention.key(values)
        return {"values": values, "keys": keys, "mask": source != PAD}, state

    def decode_step(self, token, state, memory):
        context = self.attention(state[0], **memory)
        state = self.decoder(torch.cat([self.target_embed(token), context], -1), state)
        return self.readout(torch.cat([state[0], context], -1)), state

    def forward(self, source, target):
        memory, state = self.encode(source)
        logits = []
        for t in range(target.size(1) - 1):
            step_logits, state = self.decode_step(target[:, t], state, memory)
            logits.append(step_logits)
        logits, labels = torch.stack(logits, dim=1), target[:, 1:]
        mask = labels != PAD
        return {
            "loss": masked_cross_entropy(logits, labels, mask),
            "accuracy": ((logits.argmax(-1) == labels) & mask).sum() / mask.sum(),
        }

    def greedy(self, source):
        memory, state = self.encode(source)
        token = source.new_full((len(source),), BOS)
        finished = torch.zeros_like(token, dtype=torch.bool)
        tokens, score = [], 0.0
        for _ in range(2 * self.config.max_length):
            logits, state = self.decode_step(token, state, memory)
            log_prob, token = logits.log_softmax(-1).max(-1)
            token = token.masked_fill(finished, PAD)
            score = score + log_prob.masked_fill(finished, 0.0)
            tokens.append(token)
            finished |= token == EOS
            if finished.all():
                break
        return torch.stack(tokens, dim=1), score


def reversal_batch(config, lengths):
    """Padded random sentences, paired with the same sentences backwards."""
    source = torch.full((len(lengths), config.max_length), PAD)
    target = torch.full((len(lengths), config.max_length + 2), PAD)
    for row, length in enumerate(lengths):
        words = torch.randint(EOS + 1, config.vocab_size, (length,)).tolist()
        source[row, :length] = torch.tensor(words)
        target[row, : length + 2] = torch.tensor([BOS, *reversed(words), EOS])
    return {"source": source, "target": target}


def random_reversal_batch(config, size):
    lengths = torch.randint(2, config.max_length + 1, (size,))
    return reversal_batch(config, lengths.tolist())


def load_seq2seq_train(wrap, device):
    """An LSTM encoder-decoder with attention takes one SGD step."""
    config = Seq2SeqConfig()
    model = Seq2Seq(config).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    pool = [to_device(random_reversal_batch(config, 8), device) for _ in range(POOL)]
    forward = wrap(model)

    def step(i):
        out = forward(**pool[i % POOL])
        optimizer.zero_grad()
        out["loss"].backward()
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return out["loss"].detach(), out["accuracy"], grad_norm

    return step


def load_seq2seq_greedy(wrap, device):
    """A briefly trained encoder-decoder decodes until every sentence has ended."""
    config = Seq2SeqConfig()
    model = Seq2Seq(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(60):
        model(**random_reversal_batch(config, 16))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    greedy = wrap(model.to(device).eval().greedy)
    pool = [
        reversal_batch(config, [length, length - 1])["source"].to(device)
        for length in (6, 3, 10, 5, 12, 8, 4, 9)
    ]

    @torch.no_grad()
    def step(i):
        return greedy(pool[i % POOL])

    return step
