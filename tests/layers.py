"""Layers that keep something between batches."""

import torch
from torch import nn


class Recurrent(nn.Module):
    state = None

    def forward(self, rows):
        last = torch.zeros(rows.shape[-1]) if self.state is None else self.state
        output = rows + last
        self.state = output.flatten(0, -2).mean(0).detach() / 2
        return output


class Smoothing(nn.Module):
    """Changes a buffer in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, rows):
        return rows - self.level.lerp_(rows.mean().detach(), 0.5)


class Attending(nn.Module):
    """Keeps its last attention map, to be looked at."""

    def forward(self, rows, mask=None):
        scores = rows @ rows.mT
        if mask is not None:
            scores = scores + mask
        self.attention = scores.softmax(-1)
        return self.attention @ rows


class Rotary(nn.Module):
    """Keeps a table for the last length."""

    length = table = None

    def forward(self, rows):
        if rows.shape[-2] != self.length:
            self.length = rows.shape[-2]
            self.table = torch.arange(self.length)[:, None].cos()
        return rows * self.table
