"""A few numbers from a batch, by which ranks can tell whether they hold the same one."""

import math
import zlib
from typing import Any

import numpy as np
import torch

from ray_syncval._values import leaves

_SAMPLES = 31
_ARRAYS = 8
Sketch = list[float]


def sketch(batch: Any) -> Sketch:
    """Shapes and sampled values. Text counts only if there is nothing else: paths may differ."""
    numbers: Sketch = []
    loose: Sketch = []
    text = arrays = 0
    for leaf in leaves(batch):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(leaf.astype(np.float64))
        if isinstance(leaf, torch.Tensor):
            arrays += 1
            if arrays <= _ARRAYS and _is_dense(leaf):
                flat = leaf.detach().reshape(-1)
                numbers += leaf.shape
                numbers += flat[:: len(flat) // _SAMPLES | 1].tolist()
        elif isinstance(leaf, int | float):
            loose.append(leaf)
        elif isinstance(leaf, str):
            text = zlib.crc32(leaf.encode(errors="replace"), text)
    numbers += loose[:: len(loose) // _SAMPLES | 1]
    return numbers or (list(text.to_bytes(4, "big")) if text else [])


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex())


def alike(one: Sketch, other: Sketch) -> bool:
    """Equal, but for the rounding by which two kinds of processor may differ."""
    return one == other or (
        len(one) == len(other)
        and all(
            a == b
            or (a != a and b != b)
            or (isinstance(a, float) and math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-7))
            for a, b in zip(one, other, strict=True)
        )
    )


def unlike_first(sketches: list[Sketch]) -> list[int]:
    """The ranks whose sketch is not rank 0's."""
    return [rank for rank, each in enumerate(sketches) if not alike(each, sketches[0])]
