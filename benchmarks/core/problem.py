"""The small classification problem that most benchmarks score, and its true scores."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.harness.answers import Answer

BATCH = 64
CLASSES = 10


@dataclass(frozen=True)
class Problem:
    model: nn.Sequential
    data: TensorDataset

    def reference(self) -> Answer:
        """The scores of one process, in NumPy and float64."""
        w1, b1, w2, b2 = (p.detach().double().numpy() for p in self.model.parameters())
        inputs, labels = (tensor.numpy() for tensor in self.data.tensors)
        logits = np.maximum(inputs @ w1.T + b1, 0) @ w2.T + b2
        losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]
        return {
            "loss": float(losses.mean()),
            "accuracy": float(np.mean(logits.argmax(1) == labels)),
        }


def make_problem(rows: int) -> Problem:
    """A 64-32-10 MLP, with labels drawn from its own predictions. The same on every rank."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, CLASSES)).eval()
    inputs = 10 * torch.randn(rows, 64)
    with torch.no_grad():
        labels = torch.multinomial(model(inputs).softmax(1), 1)[:, 0]
    return Problem(model, TensorDataset(inputs, labels))
