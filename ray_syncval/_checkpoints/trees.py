"""Walks over a state dict, in which each value has a path."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

KeyPath = tuple[Any, ...]


def map_leaves(tree: Any, fn: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """A copy in which `fn(path, leaf)` stands for each leaf, and Python's keys for NumPy's."""
    if isinstance(tree, dict):
        result = copy.copy(tree)  # A module's state dict has its version in an attribute.
        result.clear()
        for key, item in tree.items():
            own = key.item() if isinstance(key, np.generic) else key
            result[own] = map_leaves(item, fn, (*path, own))
        return result
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(item, fn, (*path, index)) for index, item in enumerate(tree))
    return fn(path, tree)


def tensors_of(tree: Any) -> dict[KeyPath, Tensor]:
    found: dict[KeyPath, Any] = {}
    map_leaves(tree, found.setdefault)
    return {path: leaf for path, leaf in found.items() if isinstance(leaf, Tensor)}
