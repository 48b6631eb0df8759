"""Gathers the doubts about a run's scores from all ranks, and stores them for the driver."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pyarrow.fs import LocalFileSystem
from ray.train import Checkpoint

from ray_syncval._base.log import Caveat, process_warnings
from ray_syncval._checkpoints.scored import Fingerprint, fingerprint, mismatch
from ray_syncval._ray.worker.split_faults import Read, split_faults
from ray_syncval._results.caveats import CaveatFile
from ray_syncval._results.selection import flatten

# A loop may validate many times between two reports. Only the last ones are remembered.
_PASSES = 64


class Doubts(NamedTuple):
    """What one rank brings to a report."""

    given: list[Caveat]  # Those that it has logged since the last report.
    frameworks: list[Caveat]
    reads: list[Read]


class _Pass(NamedTuple):
    scores: set[str]
    weights: Fingerprint | None


class ScoreChecks:
    """Rank 0's."""

    def __init__(self, file: CaveatFile, dataset_rows: Mapping[str, int]) -> None:
        self._file = file
        self._dataset_rows = dataset_rows
        self._lasting: dict[Caveat, None] = {}
        # Doubts about the loop's own validation. A loader may yet turn out to be for training.
        self._own: list[Caveat] = []
        # For each reported number, whether it has always come from `validate`.
        self._exact: dict[str, bool] = {}
        self._passes: list[_Pass] = []
        self._has_checked_weights = False

    def note_pass(self, model: Any, scores: Mapping[str, Any]) -> None:
        weights = None if self._has_checked_weights else fingerprint(model)
        self._passes.append(_Pass(set(_numbers(scores).values()), weights))
        del self._passes[:-_PASSES]

    def report(
        self, metrics: Mapping[str, Any], doubts: Sequence[Doubts], checkpoint: Checkpoint | None
    ) -> None:
        numbers, passes, self._passes = _numbers(metrics), self._passes, []
        for key, value in numbers.items():
            is_exact = any(value in each.scores for each in passes)
            self._exact[key] = is_exact and self._exact.get(key, True)
        reported = [each for each in passes if not each.scores.isdisjoint(numbers.values())]
        if checkpoint and reported and not self._has_checked_weights:
            self._check_weights(reported, checkpoint)
        self._lasting.update((caveat, None) for each in doubts for caveat in each.given)
        self._own = [*dict.fromkeys(caveat for each in doubts for caveat in each.frameworks)]
        self._own += split_faults([each.reads for each in doubts], self._dataset_rows)
        self.store()

    def add_once(self, caveat: Caveat) -> None:
        if all(each.name != caveat.name for each in self._lasting):
            self._lasting[caveat] = None

    def store(self) -> None:
        self._lasting.update(dict.fromkeys(process_warnings.take_caveats()))
        exact = tuple(key for key, is_exact in self._exact.items() if is_exact)
        caveats = [*(each._replace(spares=exact) for each in self._own), *self._lasting]
        self._file.store([each for each in caveats if each.name not in process_warnings.ignored])

    def _check_weights(self, passes: Sequence[_Pass], checkpoint: Checkpoint) -> None:
        """If several models were scored for this report, one of them in the checkpoint will do."""
        self._has_checked_weights = True
        if isinstance(checkpoint.filesystem, LocalFileSystem):
            found = [each.weights and mismatch(each.weights, checkpoint.path) for each in passes]
            if all(found):
                self.add_once(Caveat("unscored-checkpoint", str(found[-1])))


def _numbers(metrics: Mapping[str, Any]) -> dict[str, str]:
    """The floats, as text so that NaN equals NaN. A count may equal a score by chance."""
    return {key: value.hex() for key, value in flatten(metrics).items() if isinstance(value, float)}
