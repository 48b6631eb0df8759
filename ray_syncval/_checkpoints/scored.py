"""Checks that a checkpoint holds the weights that a pass scored. It never raises."""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ray_syncval._base.warn import logger
from ray_syncval._tensors.batches import named_leaves
from ray_syncval._tensors.checksums import glances, is_dense
from ray_syncval._validation.model import is_flattened, is_partitioned, is_spread

# Parts of a name that say how a tensor is wrapped or pickled, and not which one it is.
_WRAPPERS = {"module", "model", "_orig_mod", "_checkpoint_wrapped_module"}
_WRAPPERS |= {"_modules", "_parameters", "_buffers"}
_ZIP, _PICKLE = b"PK", b"\x80\x02"
_LARGEST_UNMAPPED = 2**26
_REBUILDERS = {
    "collections.OrderedDict",
    "torch.storage.UntypedStorage",
    *(f"torch._utils._rebuild_{what}" for what in ("tensor_v2", "tensor_v3", "parameter")),
}

Name = tuple[str, ...]


class _Scored(NamedTuple):
    labels: list[str]  # Several for tied weights, of which a file may hold any one.
    shape: tuple[int, ...]
    dtype: torch.dtype
    glance: int
    is_parameter: bool
    is_trained: bool


Fingerprint = list[_Scored]


def fingerprint(model: nn.Module) -> Fingerprint | None:
    """A glance at each tensor. None for a model that is sharded, or has nothing to check."""
    try:
        named: list[tuple[str, Tensor]] = [*model.named_parameters(remove_duplicate=False)]
        if any(is_flattened(p) or is_spread(p) or is_partitioned(p) for _, p in named):
            return None
        labels: dict[Tensor, list[str]] = defaultdict(list)
        for label, tensor in [*named, *model.named_buffers(remove_duplicate=False)]:
            if is_dense(tensor):
                labels[tensor].append(label)
        return [
            _Scored(names, t.shape, t.dtype, glance, isinstance(t, nn.Parameter), t.requires_grad)
            for (t, names), glance in zip(labels.items(), glances(labels), strict=True)
        ] or None
    except Exception:
        logger.debug("Could not take the model's fingerprint.", exc_info=True)
        return None


def mismatch(scored: Fingerprint, directory: str | Path) -> str | None:
    """A warning, if the directory holds copies of the model and none has the scored values."""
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
                f"reproduce the score: {scored[index].labels[0]!r} has other values in "
                f"{copy[index]!r}. If you save a moving average, score that too: report "
                "save_checkpoint(model=average) with `val_data`, or pass it to `validate`. "
                "Otherwise save and score with no training step between them."
            )
    return None


def _copies(scored: list[_Scored], directory: Path) -> list[dict[int, str | None]]:
    """For each prefix, the model's tensors under it: None, or the file in which one differs."""
    by_name = defaultdict(list)
    for index, each in enumerate(scored):
        for label in each.labels:
            by_name[_bare(label)].append(index)
    copies: dict[Name, dict[int, str | None]] = defaultdict(dict)
    for path in sorted(directory.rglob("*")):
        for name, tensor in _tensors_in(path):
            for cut in range(len(name)):
                for index in by_name.get(name[cut:], ()):
                    ours, copy = scored[index], copies[name[:cut]]
                    if tensor.shape != ours.shape or copy.get(index, "") is None:
                        continue
                    # Another dtype cannot be compared, and so may be what was scored.
                    differs = tensor.dtype == ours.dtype and glances([tensor]) != [ours.glance]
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
        is_zip = magic == _ZIP
        if is_zip and torch._C.PyTorchFileReader(str(path)).has_record("constants.pkl"):  # type: ignore[attr-defined]
            return  # TorchScript, which `load` would compile.
        # Torch's older format cannot be mapped.
        if is_zip or (magic == _PICKLE and path.stat().st_size <= _LARGEST_UNMAPPED):
            content = torch.load(path, "cpu", _TENSORS_ONLY, weights_only=False, mmap=is_zip)
            for keys, leaf in named_leaves(content):
                if is_dense(leaf):
                    yield _bare(".".join(map(str, keys))), leaf


def _bare(name: str) -> Name:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)


class _Inert(dict[Any, Any]):
    """Stands in for any class or function that a file names, and only keeps its attributes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    append = extend = __call__ = __init__
    __hash__ = object.__hash__  # type: ignore[assignment]


class _Unpickler(pickle.Unpickler):
    """Runs none of a file's code. `weights_only` is slower, and gives up on a config object."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        is_safe = is_dtype or f"{module}.{name}" in _REBUILDERS
        return super().find_class(module, name) if is_safe else _Inert


_TENSORS_ONLY = SimpleNamespace(
    __name__="pickle", Unpickler=_Unpickler, load=lambda file, **kw: _Unpickler(file, **kw).load()
)
