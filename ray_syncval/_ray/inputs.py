"""Recognises Ray's loaders and dataset shards for `validate`, without importing Ray."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

_MARK = "_syncval_origin"


@dataclass(frozen=True)
class Origin:
    """How the rows of a Ray Dataset came to this rank."""

    name: str
    # "equal" is Ray's default split, which drops rows. "whole" is not split at all.
    split: Literal["exact", "equal", "whole", "unknown"]
    drop_last: bool = False


# The shards on which iteration has begun. A shard hidden in a generator still shows up here.
_reads: list[Origin] | None = None


def _is(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def unprepared(data: Any) -> Any:
    """The loader inside the wrapper with which `prepare_data_loader` moves batches."""
    while _is(data, "ray.train.torch.train_loop_utils", "_WrappedDataLoader"):
        data = data._dataloader
    return data


def is_ray_dataset(data: Any) -> bool:
    """Whether `data` has rows, and has yet to be asked for batches."""
    return _is(data, "ray.data", "DataIterator") or _is(data, "ray.data", "Dataset")


def origin_of(data: Any) -> Origin | None:
    """Where `data` comes from, or None if that is not Ray Data."""
    marked: Origin | None = getattr(data, "__dict__", {}).get(_MARK)
    if marked is not None:
        return marked
    if _is(data, "ray.data", "Dataset"):
        return Origin("given", "whole")
    if is_ray_dataset(data) or _is(data, "ray.data.iterator", "_IterableFromIterator"):
        return Origin("given", "unknown")
    return None


def mark_shard(shard: Any, origin: Origin) -> None:
    """Make a shard, and the batch iterables that it returns, tell their origin."""
    if _MARK in vars(shard):
        return
    setattr(shard, _MARK, origin)
    make_batches = shard._iter_batches

    def marked_batches(**options: Any) -> Any:
        batches = make_batches(**options)
        own = replace(origin, drop_last=bool(options.get("drop_last")))
        start = batches.iterator_gen

        def read() -> Iterator[Any]:
            _note_read(own)
            yield from start()

        batches.iterator_gen = read
        setattr(batches, _MARK, own)
        return batches

    shard._iter_batches = marked_batches


def _note_read(origin: Origin) -> None:
    if _reads is not None:
        _reads.append(origin)


def watch_reads() -> list[Origin]:
    """A list that receives each marked shard whose iteration begins from now on."""
    global _reads
    _reads = []
    return _reads
