"""What a sweep stored, as plain data."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyarrow.fs import FileSystem

from ray_syncval._results.record import Record
from ray_syncval._results.selection import flatten

_SCHEMES = {"s3": "s3://", "gcs": "gs://"}


class SavedReport(NamedTuple):
    """A checkpoint with its own report."""

    path: str
    fs: FileSystem
    metrics: dict[str, Any]

    def location(self) -> str:
        """The path, or on an object store its URI, which other tools and `evaluate` take."""
        return _SCHEMES.get(self.fs.type_name, "") + self.path


@dataclass
class TrialResults:
    path: str
    fs: FileSystem
    saved: list[SavedReport]
    history: Any = None  # A data frame of all reports, saved or not.
    # Tune's id and latest config for the trial. A lone run has no id.
    id: str | None = None
    config: dict[str, Any] | None = None


@dataclass
class Results:
    trials: list[TrialResults]
    # The keys that Tune adds to a report.
    added_keys: Collection[str] = ()
    metric: str | None = None
    mode: str | None = None
    records: list[Record] = field(default_factory=list)

    def names(self) -> set[str]:
        """Every key of any report."""
        names: set[str] = set()
        for trial in self.trials:
            names.update(() if trial.history is None else map(str, trial.history.columns))
            for report in trial.saved:
                names.update(flatten(report.metrics))
        return names


def reported_names(names: Collection[str], added_keys: Collection[str]) -> list[str]:
    """The names that the user's loop reported, without those that Tune adds."""
    return sorted(name for name in names if name.partition("/")[0] not in added_keys)
