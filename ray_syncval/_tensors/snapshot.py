"""Values as they are now, to be read later, without waiting for their device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.optional import is_instance
from ray_syncval._tensors.values import map_tensors, plain


class Snapshot:
    def __init__(self, values: dict[str, Any]) -> None:
        self._copies: list[torch.cuda.Event] = []
        self._values = {key: self._copy(value) for key, value in values.items()}

    def plain(self) -> dict[str, Any]:
        """Python numbers and lists. This waits for the copies."""
        for copy in self._copies:
            copy.synchronize()
        return {key: plain(value) for key, value in self._values.items()}

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray) and all(length == 1 for length in value.shape):
            value = value.reshape(())
        copied = map_tensors(value, self._copy_tensor)
        return plain(value) if copied is value else copied

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
            raise SetupError("A DTensor has no value on one rank. Pass its `full_tensor()`.")
        if not tensor.is_cuda:
            return tensor.detach().clone()
        host = tensor.detach().to("cpu", non_blocking=True)
        self._copies.append(torch.cuda.current_stream(tensor.device).record_event())
        return host
