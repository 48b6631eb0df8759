"""Messages as bytes. Tensors travel through host memory and arrive on the CPU."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from ray_syncval._tensors.values import raw_bytes


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor):
            return super().reducer_override(obj)
        host = obj.detach().cpu()
        if host.layout != torch.strided or host.is_quantized:
            return host.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        # torch's own pickling is slow, and sends the whole storage behind a view.
        return _tensor, (raw_bytes(host).numpy(), host.dtype, tuple(host.shape))


def _tensor(data: NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    raw_bytes(tensor).numpy()[:] = data
    return tensor


def dumps(message: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()


loads = pickle.loads


def loads_alike(messages: Sequence[Any]) -> list[Any]:
    """Decode messages of which most are the same as the first. Those share one object."""
    first = bytes(messages[0])
    decoded = loads(first)
    return [decoded if bytes(data) == first else loads(data) for data in messages]
