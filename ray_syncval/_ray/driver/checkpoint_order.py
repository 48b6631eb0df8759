"""The order of a trial's checkpoints in Tune's list.

Tune keeps them worst first, and the retention relies on that. But `Result.get_best_checkpoint` is a
bare min or max over the list, in which a leading NaN wins. So whatever a user may read, the
snapshot and the final results, has the NaNs last.
"""

from collections.abc import Collection

from ray.train._internal.session import _TrainingResult

from ray_syncval._results.selection import count_nans

# An entry's place in Tune's order. It is stored with the entry, so a restore finds it.
_PLACE = "syncval_place"
_NANS = "syncval_nans"


def put_nans_last(entries: list[_TrainingResult], tuned: Collection[str]) -> bool:
    """Returns whether any entry has moved. A NaN in a tuned metric counts before all others."""
    put_back(entries)
    ordered = sorted(entries, key=lambda entry: _nans(entry, tuned))
    if ordered == entries:
        return False
    for place, entry in enumerate(entries):
        setattr(entry, _PLACE, place)
    entries[:] = ordered
    return True


def _nans(entry: _TrainingResult, tuned: Collection[str]) -> tuple[int, int]:
    if not hasattr(entry, _NANS):  # Counted once, since every snapshot asks.
        setattr(entry, _NANS, (count_nans(entry.metrics, tuned), count_nans(entry.metrics)))
    counts: tuple[int, int] = getattr(entry, _NANS)
    return counts


def put_back(entries: list[_TrainingResult]) -> None:
    """Undo `put_nans_last`."""
    if entries and hasattr(entries[0], _PLACE):
        last = len(entries)
        entries.sort(key=lambda entry: vars(entry).pop(_PLACE, last))
