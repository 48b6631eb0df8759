"""A few numbers from a batch, by which ranks can tell whether they hold the same one."""

import math
import zlib
from collections.abc import Iterator
from itertools import islice
from posixpath import basename
from typing import Any

import numpy as np
import torch

from ray_syncval._base.log import warn_once
from ray_syncval._tensors.values import leaves

_SAMPLES = 31
_ARRAYS = 8
_LEAVES = 100_000
_DEPTH = 2
Sketch = list[float]


def sketch(batch: Any) -> Sketch:
    """Shapes, sampled values and a checksum of the text. Empty if nothing can be read."""
    numbers: Sketch = []
    loose: Sketch = []
    text = arrays = 0
    for leaf in islice(_contents(batch, _DEPTH), _LEAVES):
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
        elif isinstance(leaf, bytes):
            text = zlib.crc32(leaf, text)
        elif isinstance(leaf, str):
            # Nodes may keep the same file in different directories.
            is_path = leaf.startswith("/") and " " not in leaf
            text = zlib.crc32((basename(leaf) if is_path else leaf).encode(errors="replace"), text)
    numbers += loose[:: len(loose) // _SAMPLES | 1]
    return [*numbers, text] if text else numbers


def _contents(value: Any, depth: int) -> Iterator[Any]:
    """The leaves of a batch, with those inside arrays of objects and the user's own classes."""
    for leaf in leaves(value):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU":
            yield from _contents(leaf.ravel().tolist(), depth)
        elif isinstance(leaf, np.generic):
            yield leaf.item()
        elif (
            isinstance(leaf, torch.Tensor | str) or callable(leaf) or not hasattr(leaf, "__dict__")
        ):
            yield leaf
        elif depth:
            yield from _contents(vars(leaf), depth - 1)


def warn_if_blind(first: Sketch, count: int) -> None:
    if count and not first:
        warn_once(
            "The validation batches hold no tensor, array, number or text that can be read, so the "
            "ranks cannot check that they hold the same data, or different shares of it."
        )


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
