"""A translation model trains to eager's losses and predicts eager's sentences."""

import copy

import torch

from dy2st import to_static

from .seq2seq import END, PAD, START, WORDS, Seq2Seq
from .suite import Conversion


def batches(count):
    """Pairs of sentences, in which the target repeats the source's first word."""
    found = []
    for _ in range(count):
        source = torch.randint(END + 1, WORDS, (2, 2))
        source[1, 1] = PAD
        ends = torch.ones(2, 1, dtype=torch.long)
        found.append((source, torch.cat([ends * START, source[:, :1], ends * END], 1)))
    return found


def train(model, data):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5), []
    for source, target in data:
        optimizer.zero_grad()
        loss = model(source, target)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


class TestWithoutAttention(Conversion):
    attends = False

    def test_training_losses(self):
        eager, data = Seq2Seq(self.attends), batches(2) * 3
        static = to_static(copy.deepcopy(eager))
        losses = train(eager, data)
        torch.testing.assert_close(train(static, data), losses)
        torch.testing.assert_close(static.state_dict(), eager.state_dict())
        assert losses[-2] < losses[0]

    @torch.no_grad()
    def test_beam_search(self):
        model = Seq2Seq(self.attends).eval()
        sources, lengths = [source for source, _ in batches(2)], set()
        for bias in (-9.0, 9.0):
            model.head.bias[END] = bias
            self.assert_converts(lambda source: model.search(source), sources)
            lengths.add(int(model.search(sources[0])[2]))
        assert len(lengths) == 2, "one search must end early"


class TestWithAttention(TestWithoutAttention):
    attends = True
