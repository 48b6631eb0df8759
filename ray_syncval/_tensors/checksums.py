"""Whether two values are equal, without holding both.

In a checksum every bit and its place count. A glance is a checksum that reads only a sample of a
large tensor. A sketch tolerates the rounding by which two processors may differ.
"""

import ctypes
import io
import math
import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from posixpath import basename
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from ray_syncval._base.warn import warn
from ray_syncval._tensors.batches import UNREAD, children, contents, raw_bytes

_SMALL = 2**15  # Up to this many bytes are taken as they are, which needs the fewest operations.
_LARGE = 2**18
_ROW = 2**15  # Words that add up to one number.
_BLOCK = 2**25  # Bytes that a device takes at once.
_SAMPLE = 512


def checksums(values: Iterable[Any]) -> list[int]:
    """One number a value. A device is waited for once, not for each.

    A large tensor has one checksum on the CPU, and another on all other devices.
    """
    parts = [list(_parts(value)) for value in values]
    pending = [part for each in parts for part in each if isinstance(part, Tensor)]
    fetched = _fetched(pending)
    found = []
    for each in parts:
        checksum = 0
        for part in each:
            data: Any = next(fetched).numpy() if isinstance(part, Tensor) else part
            checksum = zlib.crc32(data, checksum)
        found.append(checksum)
    return found


def _fetched(parts: list[Tensor]) -> Iterator[Tensor]:
    for start in range(0, len(parts), _BLOCK // _SMALL):
        some = parts[start : start + _BLOCK // _SMALL]
        joined = torch.cat([part.to(some[0].device) for part in some]).cpu()
        yield from joined.split([len(part) for part in some])


def glances(values: Iterable[Any]) -> list[int]:
    """Checksums that notice a change to most of a large tensor, and any change to a small one."""
    return checksums(_sample(each.detach()) if is_large(each) else each for each in values)


def _sample(tensor: Tensor) -> Tensor:
    step = tensor.numel() // _SAMPLE | 1
    if tensor.is_contiguous():
        return tensor.view(-1)[::step]
    return tensor.take(torch.arange(0, tensor.numel(), step, device=tensor.device))


def is_large(value: Any) -> bool:
    return is_dense(value) and value.nbytes > _LARGE


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor with values, as bitsandbytes' packed parameters are too."""
    kind = type(value)
    return (
        (kind is Tensor or (issubclass(kind, Parameter) and not is_lazy(value)))
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def version(tensor: Tensor) -> int:
    """It rises with each write in place, but for those through `.data` or in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        # As torchao's quantized weights, which would take several times their size to unpack.
        inner = (getattr(value, name) for name in value.__tensor_flatten__()[0])
        yield from _parts([each for each in inner if isinstance(each, Tensor)])
    elif isinstance(value, Tensor):
        yield from _tensor_parts(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif (items := children(value)) is not None:
        for key, item in items:
            yield from _parts(key) if not isinstance(key, int) else [b"%d:" % key]
            yield from _parts(item)
        yield b"end"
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
    if _is_in_host_memory(tensor) and tensor.nbytes <= _SMALL:
        yield ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        return
    if tensor.is_meta:
        return
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:  # A graph's adjacency would not fit if it were dense.
        entries = tensor.detach().to_sparse_coo().coalesce()
        yield from _parts([entries.indices(), entries.values()])
        return
    elif tensor.is_quantized or type(tensor.data) is not Tensor:
        tensor = tensor.dequantize()
    if not tensor.is_cpu and tensor.nbytes > _BLOCK:  # `raw_bytes` copies a transposed one.
        for half in tensor.chunk(2) if len(tensor) > 1 else tensor:
            yield from _tensor_parts(half)
        return
    data = raw_bytes(tensor)
    if len(data) <= _SMALL:
        yield data
        return
    if data.is_cpu and len(data) > _LARGE:
        # `Tensor.numpy` would fix the storage's size for good, which FSDP and observers change.
        yield xxhash.xxh3_64_digest(np.from_dlpack(data).data)
        return
    weights = _integer_weights(data.device)[:_ROW]
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    words = data.view(torch.int64)
    if whole := len(words) // _ROW * _ROW:
        yield _weighted(words[:whole].view(-1, _ROW), weights)
    if whole < len(words):
        yield _weighted(words[None, whole:], weights[: len(words) - whole])


def _is_in_host_memory(tensor: Tensor) -> bool:
    """Whether its values lie there one after the other."""
    is_packed = is_dense(tensor) and tensor.is_cpu and tensor.is_contiguous()
    return is_packed and not (tensor.is_conj() or tensor.is_neg()) and tensor.data_ptr() != 0


def _weighted(rows: Tensor, weights: Tensor) -> Tensor:
    # A product keeps only low bits, and round floats such as a mask's differ only in high ones.
    mixed = rows >> 29
    mixed ^= rows
    mixed *= weights
    return mixed.sum(1).view(torch.uint8)


# Shapes, integers and text count exactly. Floats are put on a log scale, on which rounding is the
# same small step for all of them, and are summed with fixed random weights. Rounding then grows
# with the root of their number, and any larger change stands out.
_SUMS = 32
_CHUNK = 2**18
# The relative error by which two kinds of processor may differ.
_ROUNDING = 1e-5
# Below this part of a tensor's largest value, or of 1, the error allowed stops shrinking.
_FLOOR = 0.01
_DEVIATIONS = 4
_AS_BYTES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


class Sketch(NamedTuple):
    exact: int = 0
    sums: bytes = b""
    slack: float = 0.0  # How far rounding may move each of the sums.
    read: bool = False  # Whether there was any value.
    partial: bool = False  # Whether something could not be read.

    @property
    def telling(self) -> bool:
        """Whether it stands for all that the batches held."""
        return self.read and not self.partial


class Sketcher:
    """Takes batches in order. Sums stay on their device, so only `result` waits for one.

    With `strict`, rounding may count as a difference too, which is quicker for a small batch.
    """

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict
        self._exact = self._chunks = 0
        self._variance = 0.0
        self._floats: dict[torch.device, Tensor] = {}
        self._integers: dict[torch.device, Tensor] = {}
        self._read = self._partial = False

    def add(self, batch: Any) -> "Sketcher":
        try:
            self._add(batch)
        except Exception:  # A check must not break a pass.
            self._partial = True
        return self

    def result(self) -> Sketch:
        exact = self._exact + sum(int(total) for total in self._integers.values())
        sums = sum((total.numpy(force=True) for total in self._floats.values()), np.zeros(_SUMS))
        slack = _DEVIATIONS * math.sqrt(self._variance)
        return Sketch(exact % 2**64, sums.tobytes(), slack, self._read, self._partial)

    def _add(self, batch: Any) -> None:
        floats = []
        for value in contents(batch):
            if value is UNREAD:
                self._partial = True
                continue
            self._read = True
            if isinstance(value, Tensor):
                self._add_tensor(value)
            elif isinstance(value, float):
                floats.append(value)
            else:
                self._exact = zlib.crc32(as_bytes(value), self._exact + 1)
        if floats:
            self._add_tensor(torch.tensor(floats, dtype=torch.float64, device="cpu"))

    def _add_tensor(self, tensor: Tensor) -> None:
        self._exact = zlib.crc32(repr(tuple(tensor.shape)).encode(), self._exact)
        if self._strict and tensor.is_cpu and tensor.dtype in _AS_BYTES:
            values = np.ascontiguousarray(tensor.numpy(force=True))
            self._exact = zlib.crc32(values.data, self._exact)
            return
        flat = (tensor.detach() if tensor.requires_grad else tensor).reshape(-1)
        count = flat.shape[0]
        for start in range(0, count, _CHUNK):
            self._chunks += 1
            # Each chunk has a factor of its own, so that their order counts.
            factor = self._chunks * 2654435761 % 2**31 | 1
            chunk = flat if count <= _CHUNK else flat[start : start + _CHUNK]
            if tensor.is_floating_point():
                self._add_floats(chunk, (0.5 + factor / 2**32) * (-1) ** factor.bit_count())
            else:
                weights = _integer_weights(chunk.device)[: chunk.shape[0]]
                _accumulate(self._integers, (chunk.long() * weights).sum(), factor)

    def _add_floats(self, chunk: Tensor, factor: float) -> None:
        count = chunk.shape[0]
        values = chunk.float().nan_to_num(nan=-3e29, posinf=1e30, neginf=-1e30)
        sizes = values.abs().clamp_(max=1e30)
        top = sizes.amax().clamp_(1e-30, 1.0)
        logs = sizes.div_(top * _FLOOR).log1p_().copysign_(values).add_(top.log_())
        logs.mul_(_float_weights(chunk.device)[:count])
        if count % _SUMS:
            logs = torch.constant_pad_nd(logs, (0, -count % _SUMS))
        _accumulate(self._floats, logs.view(-1, _SUMS).sum(0, dtype=torch.float64), factor)
        rounding = max(_ROUNDING, torch.finfo(chunk.dtype).eps)
        self._variance += rounding**2 * math.ceil(count / _SUMS)


def _accumulate(totals: dict[torch.device, Tensor], part: Tensor, factor: float) -> None:
    if (total := totals.get(part.device)) is None:
        totals[part.device] = part.mul_(factor)
    else:
        total.add_(part, alpha=factor)


@cache
def _integer_weights(device: torch.device) -> Tensor:
    """Odd numbers that look random. They are made on the device, as a copy would wait for it."""
    mixed = torch.arange(1, _CHUNK + 1, device=device)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        mixed = mixed * multiplier
        mixed = mixed ^ (mixed >> 29)
    return mixed | 1


@cache
def _float_weights(device: torch.device) -> Tensor:
    """Of either sign, and between 0.5 and 1 in size."""
    centred = (_integer_weights(device) >> 8 & 0xFFFFF).float() / 2**20 - 0.5
    return centred + torch.full_like(centred, 0.5).copysign(centred)


def as_bytes(value: str | bytes | float) -> bytes:
    if isinstance(value, str):
        # Nodes may keep the same file in different directories.
        is_path = value.startswith("/") and " " not in value
        return (basename(value) if is_path else value).encode(errors="replace")
    return value if isinstance(value, bytes) else repr(value).encode()


def sketch(batch: Any) -> Sketch:
    return Sketcher().add(batch).result()


def alike(one: Sketch, other: Sketch) -> bool:
    """Equal, but for the rounding by which two kinds of processor may differ."""
    if one.exact != other.exact or len(one.sums) != len(other.sums):
        return False
    return one.sums == other.sums or bool(
        np.abs(np.frombuffer(one.sums) - np.frombuffer(other.sums)).max() <= one.slack
    )


def unlike_first(sketches: Sequence[Sketch]) -> list[int]:
    """The ranks whose sketch is not rank 0's."""
    return [rank for rank, each in enumerate(sketches) if not alike(each, sketches[0])]


def warn_if_blind(found: Sketch) -> None:
    if not found.telling:
        warn(
            "The validation batches hold objects in which no tensor, array, number or text can be "
            "read, so the ranks cannot check that they hold the same data. Have the collate "
            "function return tensors, in tuples, dicts or dataclasses.",
            name="unreadable-batches",
        )
