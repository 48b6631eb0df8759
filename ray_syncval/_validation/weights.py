"""Makes sure that every rank scores the model that rank 0 would save."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ray_syncval._base.errors import SetupError, name_ranks
from ray_syncval._base.log import warn_once
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._tensors.values import raw_bytes
from ray_syncval._validation.model import Model, is_spread, overwrite

_STRIPE = 1024


class Weights:
    """The tensors of a model that each rank holds whole, and that a checkpoint would hold."""

    def __init__(self, model: Model) -> None:
        self._wrapped = bool(model.replicas) or model.sharded
        found = model.whole_parameters()
        self._parameters = set(found)
        self._tensors: dict[str, Tensor] = dict(found)
        for path, module in model.inner.named_modules():
            for name, buffer in module._buffers.items():
                saved = name not in module._non_persistent_buffers_set
                if saved and buffer is not None and not is_spread(buffer):
                    self._tensors[f"{path}.{name}".lstrip(".")] = buffer
        if lazy := [name for name, t in self._tensors.items() if nn.parameter.is_lazy(t)]:
            raise SetupError(f"{lazy[0]!r} has no values yet. Run the lazy model once first.")

    def checksums(self) -> list[int]:
        """One number a tensor. A device is waited for once, not for each."""
        sums = [_checksum(tensor) for tensor in self._tensors.values()]
        if not sums:
            return []
        return torch.stack([each.to(sums[0].device) for each in sums]).tolist()

    @contextmanager
    def of_rank_zero(self, checksums: Sequence[list[int]], exchange: Exchange) -> Iterator[None]:
        """Lend each rank those of rank 0's tensors that differ from its own."""
        others = [rank for rank, sums in enumerate(checksums) if sums != checksums[0]]
        if not others:
            yield
            return
        names = self._differing(checksums, others, exchange.rank)
        lent = exchange.from_root(lambda: [self._tensors[name] for name in names])
        saved: list[tuple[Tensor, Tensor]] = []

        def borrow() -> None:
            for name, values in zip(names, lent if exchange.rank else (), strict=False):
                tensor = self._tensors[name]
                if tensor.shape != values.shape:
                    raise SetupError(f"The model's {name!r} has another shape than on rank 0.")
                saved.append((tensor, tensor.detach().to("cpu", copy=True)))
                overwrite(tensor, values)
            torch.clear_autocast_cache()

        try:
            exchange.all_gather(borrow)
            yield
        finally:
            for tensor, values in saved:
                overwrite(tensor, values)

    def _differing(self, checksums: Sequence[list[int]], others: list[int], rank: int) -> list[str]:
        if len(set(map(len, checksums))) > 1:
            raise SetupError(
                f"The model on {name_ranks(others)} has other layers than rank 0's.", ranks=others
            )
        names = [
            name
            for name, sums in zip(self._tensors, zip(*checksums, strict=True), strict=True)
            if len(set(sums)) > 1
        ]
        if drifted := [name for name in names if name in self._parameters]:
            found = (
                f"The weights on {name_ranks(others)} differ from rank 0's, as in {drifted[0]!r}"
            )
            if not self._wrapped:
                raise SetupError(
                    f"{found}, so the ranks are not training one model. Wrap it with "
                    "ray.train.torch.prepare_model or DistributedDataParallel, and pass the "
                    "wrapped model.",
                    ranks=others,
                )
            if rank == 0:
                warn_once(
                    f"{found}, though the model is wrapped. Rank 0's weights are scored. "
                    "Check that every rank loads the same checkpoint and steps the same optimizer."
                )
        return names


def _checksum(tensor: Tensor) -> Tensor:
    """A wrapping integer sum of a tensor's bits: exact on any device, and as fast as reading it."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    elif tensor.is_quantized or type(tensor.data) is not Tensor:
        tensor = tensor.dequantize()
    data = raw_bytes(tensor)
    aligned = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
    words = data.view(torch.int32) if aligned and len(data) else data.int()
    if len(words) > _STRIPE:
        whole = len(words) // _STRIPE * _STRIPE
        stripes = words[:whole].view(-1, _STRIPE).sum(1, dtype=torch.int32)
        words = torch.cat([stripes, words[whole:]])
    # Each word counts by its position, so that swapped values change the sum.
    return (words * torch.arange(1, len(words) + 1, device=words.device)).sum()
