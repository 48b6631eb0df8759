"""Messages as bytes. Tensors travel through host memory and arrive on the CPU."""

import io
import pickle
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from ray_syncval._tensors.batches import raw_bytes

# From this size on, a tensor stays in the memory in which it arrived.
_LARGE = 2**12
_ALIGN = 64


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor):
            return super().reducer_override(obj)
        host = obj.detach().cpu()
        if host.layout != torch.strided or host.is_quantized:
            return host.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        # torch's own pickling is slow, and sends the whole storage behind a view.
        data = raw_bytes(host).numpy()
        return _view if len(data) >= _LARGE else _tensor, (data, host.dtype, tuple(host.shape))


def _tensor(data: NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    raw_bytes(tensor).numpy()[:] = data
    return tensor


def _view(data: NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def dumps(message: Any, in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=pickle.HIGHEST_PROTOCOL, buffer_callback=in_band).dump(message)
    return buffer.getvalue()


loads = pickle.loads


def loads_alike(messages: Sequence[Any]) -> list[Any]:
    """Decode messages of which many are the same. Those share one object."""
    return list(map(cache(loads), map(bytes, messages)))


class Parcel:
    """A bulky message. Its large arrays are copied once, by `pack`, and never when it is opened."""

    def __init__(self, message: Any) -> None:
        self._arrays: list[memoryview] = []
        self._pickled = dumps(message, self._in_band)
        lengths = [len(self._pickled), *map(len, self._arrays)]
        self._head = struct.pack(f"<{len(lengths) + 1}Q", len(lengths), *lengths)
        self.nbytes = sum(map(_padded, [len(self._head), *lengths]))

    def open(self) -> Any:
        """The message as another rank would get it, but sharing those arrays with the original."""
        return loads(self._pickled, buffers=self._arrays)

    def pack(self) -> bytearray:
        packed, start = bytearray(self.nbytes), 0
        with memoryview(packed) as into:
            for piece in (memoryview(self._head), memoryview(self._pickled), *self._arrays):
                into[start : start + len(piece)] = piece
                start += _padded(len(piece))
        return packed

    @staticmethod
    def unpack(packed: memoryview) -> Any:
        (count,) = struct.unpack_from("<Q", packed)
        pieces, start = [], _padded(8 * (count + 1))
        for length in struct.unpack_from(f"<{count}Q", packed, 8):
            pieces.append(packed[start : start + length])
            start += _padded(length)
        return loads(pieces[0], buffers=pieces[1:])

    def _in_band(self, buffer: pickle.PickleBuffer) -> bool:
        array = buffer.raw()
        if len(array) < _LARGE:
            return True
        self._arrays.append(array)
        return False


def _padded(length: int) -> int:
    return -(-length // _ALIGN) * _ALIGN
