"""Leaves every random generator as it was, so that a pass does not change training."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ray_syncval._sharding.plan import generators_of


@contextmanager
def preserved_randomness(data: Any = None, device: torch.device | None = None) -> Iterator[None]:
    """Restore Python's, NumPy's and torch's generators, and those of a loader and its samplers."""
    generators = [torch.default_generator, *generators_of(data)]
    for held in getattr(data, "__dict__", {}).values():  # Ray's prepared loader is a wrapper.
        if issubclass(type(held), DataLoader):
            generators += generators_of(held)
    if torch.cuda.is_initialized():
        indices = {torch.cuda.current_device()}
        if device is not None and device.type == "cuda" and device.index is not None:
            indices.add(device.index)
        generators += [torch.cuda.default_generators[index] for index in indices]
    states = [generator.get_state() for generator in generators]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
