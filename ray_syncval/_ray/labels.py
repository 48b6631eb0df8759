"""What the driver notes on a trial, for the trial's actor and for later readers.

Tune hands a trial's storage context to its actor, stores it in the snapshot, and keeps it when a
restore starts the trial anew. So the label rides on that, as a dict of plain values.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from ray.train._internal.storage import StorageContext
    from ray.tune.experiment import Trial

_ATTRIBUTE = "syncval_label"


class Label(TypedDict, total=False):
    version: int
    run: str  # Names the directory of the run's records.
    metric: str | None  # The Tuner's own.
    mode: str | None
    ranked_by: tuple[str, ...]  # The metrics of the Tuner, scheduler, searcher and callbacks.


def label_of(where: StorageContext | None) -> Label:
    """Empty for a sweep that stored none."""
    return getattr(where, _ATTRIBUTE, Label())


def add_to_label(trial: Trial, fields: Label) -> None:
    known = label_of(trial.storage)
    if (label := {**known, **fields, "version": 1}) != known:
        setattr(trial.storage, _ATTRIBUTE, label)
        trial.invalidate_json_state()
