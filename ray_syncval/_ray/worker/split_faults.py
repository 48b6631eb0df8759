"""From what the ranks read in a loop's own validation to what is wrong with it, in words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ray_syncval._base.log import Caveat

_METRICS = '{"val_loss": nn.CrossEntropyLoss()}'
_WRONG = (
    "Its scores are not exact, whatever it does with all_reduce or WeightedBy, and may rank "
    "trials and epochs wrongly."
)
_UNLESS_TRIMMED = (
    "A score is not exact unless it is worked out from one value for each row, passed through "
    "Accelerate's gather_for_metrics."
)
_LOADER_FIX = (
    "For exact scores, leave the loop as it is and give the trainer the data and your metrics:\n"
    f"    SyncValTrainer(..., val_data=val_loader, val_metrics={_METRICS})\n"
    "or report what this returns in the loop:\n"
    f"    ray_syncval.validate(model, val_loader, {_METRICS})\n"
)
_ACCELERATE_FIX = (
    "For exact scores, report what this returns, on a loader that Accelerate has not prepared:\n"
    f"    ray_syncval.validate(model, val_loader, {_METRICS})\n"
)


class LoaderRead(NamedTuple):
    """One rank's part of a distributed loader."""

    whole: int  # The rows in the dataset.
    batch_size: int
    seat: int  # The sampler's rank.
    named: int  # The rows that the sampler names, and those that reach the loop.
    rows: int
    by_accelerate: bool = False


class ShardRead(NamedTuple):
    """A shard of a Ray Dataset."""

    name: str
    split: str
    drop_last: bool


Read = LoaderRead | ShardRead


def split_faults(reads: Sequence[Sequence[Read]], dataset_rows: Mapping[str, int]) -> list[Caveat]:
    """`reads` has one entry for each rank."""
    loaders: dict[tuple[int, int], dict[int, LoaderRead]] = defaultdict(dict)
    shards: dict[ShardRead, None] = {}
    for read in (read for own in reads for read in own):
        if isinstance(read, LoaderRead):
            loaders[read.whole, read.batch_size][read.seat] = read
        else:
            shards[read] = None
    faults = [fault for seats in loaders.values() for fault in _of_loader([*seats.values()])]
    for shard in shards if len(reads) > 1 else ():
        faults += _of_shard(shard, dataset_rows.get(shard.name), len(reads))
    return faults


def _of_loader(parts: Sequence[LoaderRead]) -> Iterator[Caveat]:
    whole, size = parts[0].whole, parts[0].batch_size
    fix = _ACCELERATE_FIX if parts[0].by_accelerate else _LOADER_FIX
    rows, named = sum(part.rows for part in parts), sum(part.named for part in parts)
    last = min(part.rows % size or size for part in parts)
    # Batches of one size have one weight, even if that is not the size asked for.
    is_short = last < size and any(part.rows != last for part in parts)
    found = f"{rows} rows read, {whole} in the set"
    found += f", and a last batch of {last} where the others have up to {size}" if is_short else ""
    if rows != whole or named != whole:
        causes = ["counts some rows twice"] * (named > whole) + ["leaves rows out"] * (
            rows < max(named, whole)
        )
        drop = "Set drop_last=False on that loader. " if rows < named else ""
        verdict = _UNLESS_TRIMMED if parts[0].by_accelerate and rows > whole else _WRONG
        yield Caveat(
            "inexact-validation",
            f"The loop validates on a distributed loader that {' and '.join(causes)}: {found}. "
            f"{verdict} {drop}{fix}",
        )
    elif is_short:
        yield Caveat(
            "short-batch",
            f"The loop validates on a distributed loader that ends in a short batch: {found}. "
            "If it takes a mean of batch means, which ray_syncval cannot see, those rows "
            f"count too much and its scores are not exact. {fix}",
        )


def _of_shard(shard: ShardRead, whole: int | None, ranks: int) -> Iterator[Caveat]:
    if shard.split == "equal" and whole is None:
        found = f"Ray splits into equal shards by dropping up to {ranks - 1} of its rows"
        verdict = f"Unless its rows divide by {ranks}, the loop's scores are not exact."
    elif shard.split == "equal" and whole and whole % ranks:
        found = (
            f"Ray splits into equal shards: {whole - whole % ranks} rows read, {whole} in the set"
        )
        verdict = _WRONG
    elif shard.drop_last and shard.split != "whole":
        found, verdict = "it reads with drop_last=True", "That leaves out each rank's last rows."
    else:
        return
    yield Caveat(
        "inexact-validation",
        f"The loop validates on the dataset {shard.name!r}, which {found}. {verdict} For exact "
        "scores, leave the loop as it is and give the trainer that name and your metrics:\n"
        f"    SyncValTrainer(..., val_data={shard.name!r}, val_metrics={_METRICS},\n"
        '                   val_step=lambda model, batch: (model(batch["x"]), batch["y"]))\n',
    )
