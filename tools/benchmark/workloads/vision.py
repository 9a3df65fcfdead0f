"""A training step of a small convolutional network."""

import torch
import torch.nn.functional as F
from torch import nn

from .parts import POOL


def conv_bn(channels_in, channels_out, stride=1):
    conv = nn.Conv2d(channels_in, channels_out, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out), nn.ReLU(inplace=True))


class SmallConvNet(nn.Module):
    def __init__(self, width=16, num_classes=10):
        super().__init__()
        self.stem = conv_bn(3, width)
        self.residual = conv_bn(width, width)
        self.down = conv_bn(width, 2 * width, stride=2)
        self.head = nn.Linear(2 * width, num_classes)

    def forward(self, images):
        x = F.max_pool2d(self.stem(images), 2)
        x = self.down(x + self.residual(x))
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


def load_small_convnet_train(wrap, device):
    """A batch-norm convnet runs forward, backward and SGD in one function."""
    model = SmallConvNet().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=100)
    pool = [
        (torch.randn(8, 3, 16, 16).to(device), torch.randint(10, (8,)).to(device))
        for _ in range(POOL)
    ]

    @wrap
    def train_step(images, labels):
        logits = model(images)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), (logits.argmax(-1) == labels).float().mean()

    def step(i):
        loss, accuracy = train_step(*pool[i % POOL])
        schedule.step()
        return loss, accuracy, model.stem[1].running_var.clone()

    return step
