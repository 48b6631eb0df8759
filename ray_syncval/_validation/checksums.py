"""Checksums of a model's state, in which every bit and its place count."""

import ctypes
import io
import pickle
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_syncval._tensors.values import raw_bytes

_SMALL = 2**15  # Up to this many bytes are taken as they are, which needs the fewest operations.
_ROW = 2**15  # Words that add up to one number.
_ROWS_ON_DEVICE = 256  # A CPU takes one row at a time, which stays in its cache.


def checksums(values: Iterable[Any]) -> list[int]:
    """One number a value, the same on any device. A device is waited for once, not for each."""
    parts = [list(_parts(value)) for value in values]
    pending = [part for each in parts for part in each if isinstance(part, Tensor)]
    if pending:
        joined = torch.cat([part.to(pending[0].device) for part in pending]).cpu()
        fetched = iter(joined.split([len(part) for part in pending]))
    found = []
    for each in parts:
        checksum = 0
        for part in each:
            data = next(fetched).numpy() if isinstance(part, Tensor) else part
            checksum = zlib.crc32(data, checksum)
        found.append(checksum)
    return found


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield from _tensor_parts(value)
    elif isinstance(value, list | tuple | Mapping):
        yield b"%d items" % len(value)
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(item)
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value))).encode()
    elif isinstance(value, io.BytesIO):
        yield value.getvalue()
    else:
        with suppress(Exception):  # No checkpoint holds what cannot be pickled.
            if isinstance(value, torch.ScriptObject):
                yield from _parts(value.__getstate__())
                return
            pickler = _Pickler(file := io.BytesIO())
            pickler.dump(value)
            yield file.getvalue()
            yield from _parts(pickler.left_out)


class _Pickler(pickle.Pickler):
    """Leaves out what pickles differently in each process, as a tensor does by its address."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.left_out: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor | set | frozenset | torch.ScriptObject):
            return None
        self.left_out.append(value)
        return 0


def _tensor_parts(tensor: Tensor) -> Iterator[Any]:
    """Bytes that stand for the tensor, on the host or still on its device."""
    if _is_plain(tensor) and tensor.nbytes <= _SMALL:
        yield ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        return
    if tensor.is_meta:
        return
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    elif tensor.is_quantized or type(tensor.data) is not Tensor:
        tensor = tensor.dequantize()
    data = raw_bytes(tensor)
    if len(data) <= _SMALL:
        yield data
        return
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    # NumPy takes no threads from training, and starts an operation sooner.
    # `Tensor.numpy` would fix the storage's size for good, which FSDP and observers change.
    words: Any = np.from_dlpack(data).view(np.int64) if data.is_cpu else data.view(torch.int64)
    weights = _weights(None if data.is_cpu else data.device)
    whole, block = len(words) // _ROW * _ROW, _ROW * (1 if data.is_cpu else _ROWS_ON_DEVICE)
    for start in range(0, whole, block):
        yield _weighted(words[start : min(start + block, whole)].reshape(-1, _ROW), weights)
    if whole < len(words):
        yield _weighted(words[None, whole:], weights[: len(words) - whole])


def _is_plain(tensor: Tensor) -> bool:
    """Whether its values lie one after the other in host memory."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and tensor.data_ptr() != 0
    )


def _weighted(rows: Any, weights: Any) -> Any:
    # A product keeps only low bits, and round floats such as a mask's differ only in high ones.
    mixed = rows >> 29
    mixed ^= rows
    mixed *= weights
    return mixed.sum(1).view(torch.uint8 if isinstance(mixed, Tensor) else np.uint8)


@cache
def _weights(device: torch.device | None) -> Any:
    odd = np.random.PCG64(0).random_raw(_ROW).view(np.int64) | 1
    return odd if device is None else torch.from_numpy(odd).to(device)
