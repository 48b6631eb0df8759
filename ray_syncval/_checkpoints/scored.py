"""Checks that a checkpoint holds the weights that a pass scored. It never raises."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ray_syncval._base.warn import logger
from ray_syncval._checkpoints.holders import is_sharded
from ray_syncval._tensors.batches import raw_bytes

_WRAPPERS = frozenset({"module", "model", "_orig_mod", "_checkpoint_wrapped_module"})
_CHUNK_BYTES = 2**26
_ZIP, _PICKLE = b"PK", b"\x80\x02"

Name = tuple[str, ...]


class _Scored(NamedTuple):
    label: str
    names: list[Name]  # Several for tied weights, of which a file may hold any one.
    shape: tuple[int, ...]
    dtype: torch.dtype
    digest: int
    is_parameter: bool
    is_trained: bool


class Fingerprint(NamedTuple):
    """A digest of each of a model's tensors."""

    tensors: list[_Scored]


def fingerprint(model: nn.Module) -> Fingerprint | None:
    """Costs one read of the weights. None for a model that is sharded, or has nothing to check."""
    try:
        if is_sharded(model):
            return None
        named: list[tuple[str, Tensor]] = [*model.named_parameters(remove_duplicate=False)]
        named += model.named_buffers(remove_duplicate=False)
        found: dict[int, _Scored] = {}
        for label, tensor in named:
            if id(tensor) in found:
                found[id(tensor)].names.append(_bare(label))
            elif _is_plain(tensor):
                found[id(tensor)] = _Scored(
                    label,
                    [_bare(label)],
                    tuple(tensor.shape),
                    tensor.dtype,
                    _digest(tensor),
                    isinstance(tensor, nn.Parameter),
                    tensor.requires_grad,
                )
        return Fingerprint(list(found.values())) if found else None
    except Exception:
        logger.debug("Could not take the model's fingerprint.", exc_info=True)
        return None


def mismatch(fingerprint: Fingerprint, directory: str | Path) -> str | None:
    """A warning, if the directory holds copies of the model and none has the scored values."""
    scored = fingerprint.tensors
    needed = {i for i, each in enumerate(scored) if each.is_parameter} or set(range(len(scored)))
    trained = {i for i in needed if scored[i].is_trained} or needed
    try:
        copies = _copies(scored, Path(directory))
    except Exception:
        logger.debug("Could not read the checkpoint.", exc_info=True)
        return None
    # The trained tensors are enough to clear a checkpoint, but only a whole model accuses it.
    if any(trained <= copy.keys() and not any(copy.values()) for copy in copies):
        return None
    for copy in copies:
        if needed <= copy.keys():
            index = min(index for index, file in copy.items() if file)
            return (
                "The checkpoint does not hold the weights that were scored, so it will not "
                f"reproduce the score: {scored[index].label!r} has other values in "
                f"{copy[index]!r}. If you save a moving average, score that too: report "
                "save_checkpoint(model=average) with `val_data`, or pass it to `validate`. "
                "Otherwise save and score with no training step between them."
            )
    return None


def _copies(scored: list[_Scored], directory: Path) -> list[dict[int, str | None]]:
    """For each prefix, the model's tensors under it: None, or the file in which one differs."""
    by_name = defaultdict(list)
    for index, each in enumerate(scored):
        for name in each.names:
            by_name[name].append(index)
    copies: dict[Name, dict[int, str | None]] = defaultdict(dict)
    for path in sorted(directory.rglob("*")):
        for name, tensor in _tensors_in(path):
            for cut in range(len(name)):
                for index in by_name.get(name[cut:], ()):
                    ours, copy = scored[index], copies[name[:cut]]
                    if tensor.shape != ours.shape or copy.get(index, "") is None:
                        continue
                    # Another dtype cannot be compared, and so may be what was scored.
                    differs = tensor.dtype == ours.dtype and _digest(tensor) != ours.digest
                    copy[index] = str(path.relative_to(directory)) if differs else None
    return list(copies.values())


def _tensors_in(path: Path) -> Iterator[tuple[Name, Tensor]]:
    """The tensors of a file that can be read safely. They are mapped, and not read at once."""
    with suppress(Exception):
        if not path.is_file():
            return
        if path.suffix == ".safetensors":
            from safetensors import safe_open

            file: Any = safe_open(path, framework="pt")
            for key in file.keys():  # noqa: SIM118
                yield _bare(key), file.get_tensor(key)
            return
        with path.open("rb") as stream:
            magic = stream.read(2)
        # Torch's older format cannot be mapped.
        if magic == _ZIP or (magic == _PICKLE and path.stat().st_size <= _CHUNK_BYTES):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                content = torch.load(path, "cpu", weights_only=True, mmap=magic == _ZIP)
            yield from _walk(content, ())


def _walk(value: Any, name: Name) -> Iterator[tuple[Name, Tensor]]:
    if isinstance(value, Tensor):
        if _is_plain(value):
            yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(item, Tensor | Mapping | list | tuple):
                yield from _walk(item, name + _bare(str(key)))


def _bare(name: str) -> Name:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_meta


def _digest(tensor: Tensor) -> int:
    digest = 0
    for chunk in raw_bytes(tensor).split(_CHUNK_BYTES):
        digest = zlib.crc32(chunk.cpu().numpy().data, digest)
    return digest
