"""A small encoder and decoder, with or without attention, and a beam search over it."""

import torch
import torch.nn.functional as F
from torch import nn

PAD, START, END = 0, 1, 2
WORDS, WIDTH = 7, 4


class Seq2Seq(nn.Module):
    def __init__(self, attends):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=PAD)
        self.encoder, self.decoder = nn.GRUCell(WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH, bias=False) if attends else None
        self.head = nn.Linear(WIDTH, WORDS)

    def encode(self, source):
        mask, embedded = source != PAD, self.embed(source)
        state, states = embedded.new_zeros(len(source), WIDTH), []
        for step in range(source.shape[1]):
            state = torch.where(mask[:, step, None], self.encoder(embedded[:, step], state), state)
            states.append(state)
        return state, torch.stack(states, 1), mask

    def decode(self, words, state, memory, mask):
        output = state = self.decoder(self.embed(words), state)
        if self.query is not None:
            scores = (memory @ self.query(state)[..., None]).squeeze(2)
            weights = scores.masked_fill(~mask, -1e9).softmax(1)
            output = (state + (weights[..., None] * memory).sum(1)).tanh()
        return self.head(output), state

    def forward(self, source, target):
        """The loss under teacher forcing."""
        state, memory, mask = self.encode(source)
        outputs = []
        for step in range(target.shape[1] - 1):
            logits, state = self.decode(target[:, step], state, memory, mask)
            outputs.append(logits)
        return F.cross_entropy(torch.stack(outputs, 2), target[:, 1:], ignore_index=PAD)

    def search(self, source, beams=2, longest=4):
        """The best sentences and their scores. It stops once every beam has ended."""
        state, memory, mask = (part.repeat_interleave(beams, 0) for part in self.encode(source))
        batch = len(source)
        words = source.new_full((batch * beams,), START)
        sentences = source.new_full((batch * beams, longest), PAD)
        scores = torch.tensor([0.0] + [-1e9] * (beams - 1)).repeat(batch, 1)
        only_end = torch.where(torch.arange(WORDS) == END, 0.0, -1e9)
        step = torch.tensor(0)
        while step < longest and not (words == END).all():
            logits, state = self.decode(words, state, memory, mask)
            gains = torch.where((words == END)[:, None], only_end, logits.log_softmax(1))
            scores, best = (scores.view(-1, 1) + gains).view(batch, -1).topk(beams)
            parents = (best // WORDS + torch.arange(batch)[:, None] * beams).flatten()
            words, state = (best % WORDS).flatten(), state[parents]
            sentences = torch.where(
                torch.arange(longest) == step, words[:, None], sentences[parents]
            )
            step = step + 1
        return sentences.view(batch, beams, longest), scores, step
