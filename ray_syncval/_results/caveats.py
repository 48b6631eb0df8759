"""The warnings about a run's scores, stored beside them so that whoever picks a winner hears."""

import json
import posixpath
import uuid
from collections import defaultdict
from collections.abc import Collection, Sequence

from pyarrow.fs import FileSystem

from ray_syncval._base import storage
from ray_syncval._base.warn import Caveat, logger

VERSION = 1
# It tells of a score that was put right, so only the end of the run mentions it.
REPLACED = "replaced-score"
_DIRECTORY = "syncval"
_PREFIX = "caveats-"


class CaveatFile:
    """Those of one start of a run's workers. A restart has its own: older scores still count."""

    def __init__(self, fs: FileSystem, directory: str, run: str) -> None:
        name = f"{_PREFIX}{run}-{uuid.uuid4().hex[:8]}.json"
        self._fs = fs
        self._path = posixpath.join(directory, _DIRECTORY, name)
        self._stored: Sequence[Caveat] = []

    def store(self, caveats: Sequence[Caveat]) -> None:
        """Replace the file's caveats. If that fails they are logged, and the run goes on."""
        if caveats == self._stored:
            return
        self._stored = list(caveats)
        fields = {"version": VERSION, "caveats": [each._asdict() for each in caveats]}
        try:
            storage.write(self._fs, self._path, json.dumps(fields, indent=1).encode())
        except OSError as error:
            for each in caveats:
                logger.warning("%s (This could not be stored for the driver: %s)", each, error)


def read_caveats(fs: FileSystem, directory: str, run: str = "") -> list[Caveat]:
    """Those in a trial's directory, of one run or of all."""
    root = posixpath.join(directory, _DIRECTORY)
    found = []
    for name in storage.names_in(fs, root):
        if name.startswith(_PREFIX + run):
            try:
                fields = json.loads(storage.read(fs, posixpath.join(root, name)))
            except ValueError:  # Cut short by a kill, or being written.
                continue
            found += [
                Caveat(c["name"], c["message"], tuple(c["spares"])) for c in fields["caveats"]
            ]
    return found


def summarize(
    trials: Sequence[tuple[FileSystem, str]],
    metrics: Collection[str] = (),
    run: str = "",
    skip: Collection[str] = (REPLACED,),
) -> list[str]:
    """One text for each kind of caveat that bears on `metrics`, with the first trial's figures.

    Without `metrics`, any exact score in a report is taken for the one that matters.
    """
    messages: dict[str, dict[str, list[str]]] = defaultdict(dict)  # By name, and then by trial.
    for fs, directory in trials:
        try:
            own = read_caveats(fs, directory, run)
        except OSError as error:
            own = [Caveat("unread-warnings", f"A trial's warnings could not be read: {error}")]
        for each in own:
            if each.name not in skip and not _is_spared(each, metrics):
                messages[each.name].setdefault(directory, []).append(each.message)
    texts = []
    for name, by_trial in messages.items():
        first = next(iter(by_trial.values()))
        caveat = Caveat(name, first[0] if name == REPLACED else "\n".join(dict.fromkeys(first)))
        share = f"In {len(by_trial)} of {len(trials)} trials: " if len(trials) > 1 else ""
        texts.append(f"{share}{caveat}")
    return texts


def _is_spared(caveat: Caveat, metrics: Collection[str]) -> bool:
    return set(metrics) <= set(caveat.spares) if metrics else bool(caveat.spares)


def warn_of_caveats(
    trials: Sequence[tuple[FileSystem, str]], run: str = "", metrics: Collection[str] = ()
) -> None:
    """At the end of a run."""
    for text in summarize(trials, metrics, run, skip=()):
        logger.warning(text)
