"""A long list of tensors that are made only when they are read, as each takes 300 bytes."""

from collections import UserList
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BLOCK = 1024


class LazyItems(UserList[Any]):
    """Counting, iterating, indexing and stacking keep no items. Anything else makes them all.

    What would build another of its kind, as `+` does, raises a TypeError.
    """

    def __init__(
        self, count: int, read: Callable[[slice], Iterable[Any]], stacked: Tensor | None
    ) -> None:
        self._count = count
        self._read = read
        self._stacked = stacked

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        self._stacked = None  # The list may be changed from now on.
        return list(self)

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else self._count

    def __iter__(self) -> Iterator[Any]:
        if "data" in vars(self):
            return iter(self.data)
        blocks = (slice(start, start + _BLOCK) for start in range(0, self._count, _BLOCK))
        return (item for block in blocks for item in self._read(block))

    def __getitem__(self, place: Any) -> Any:
        if "data" in vars(self) or isinstance(place, slice):
            return self.data[place]
        start = range(self._count)[place]
        [item] = self._read(slice(start, start + 1))
        return item

    def __copy__(self) -> Any:
        return list(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        return np.array(list(self) if self._stacked is None else self._stacked.numpy(), dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        def listed(value: Any) -> Any:
            return list(value) if isinstance(value, cls) else value

        plain_stack = (
            function is torch.stack and len(args) == 1 and kwargs in (None, {}, {"dim": 0})
        )
        if plain_stack and args[0]._stacked is not None:
            return args[0]._stacked.clone()
        return function(*map(listed, args), **{k: listed(v) for k, v in (kwargs or {}).items()})
