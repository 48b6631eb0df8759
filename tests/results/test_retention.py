"""Which checkpoints are deleted, and when: on real directories, with no cluster."""

import time
from collections import defaultdict
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem as Disk
from pyarrow.fs import FSSpecHandler, LocalFileSystem, PyFileSystem

from ray_syncval._results.retention import MAX_WAITING, CheckpointRetention


class Index:
    """Tune's lists, in memory. A trial is its directory's name."""

    def __init__(self, root):
        self.root = root
        self.listed = defaultdict(list)
        self.used = set()
        self.snapshots = 0
        self.taken = None
        self.stored = True

    def directory(self, trial):
        return str(self.root / trial)

    def paths(self, trial):
        return list(self.listed[trial])

    def forget(self, trial, paths):
        self.listed[trial] = [path for path in self.listed[trial] if path not in paths]

    def in_use(self):
        return set(self.used)

    def take_snapshot(self):
        time.sleep(0.02)  # Past the coarsest clock's tick.
        self.snapshots += 1
        self.taken = time.monotonic()

    def snapshot_time(self):
        return self.taken

    def snapshot_is_stored(self):
        return self.stored


class Sweep:
    def __init__(self, root, limit, fs=None):
        self.index = Index(root)
        self.retention = CheckpointRetention(self.index, fs or LocalFileSystem(), limit)

    def upload(self, number, trial="a"):
        path = self.index.root / trial / f"checkpoint_{number:06d}_0a1b2c3d"
        path.mkdir(parents=True)
        (path / "model.pt").touch()
        return str(path)

    def save(self, *numbers, trial="a"):
        paths = [self.upload(number, trial) for number in numbers]
        self.index.listed[trial] += paths
        self.retention.track(trial)
        return paths

    def settle(self):
        self.retention.evict()
        self.index.take_snapshot()
        self.retention.delete_evicted()

    def on_disk(self, trial="a"):
        return sorted(map(str, (self.index.root / trial).glob("checkpoint_*")))


@pytest.fixture
def one(tmp_path):
    return Sweep(tmp_path, 1)


@pytest.mark.parametrize(("limit", "kept"), [(None, 4), (1, 1), (3, 3), (5, 4)])
def test_each_trial_keeps_its_best_up_to_the_limit(tmp_path, limit, kept):
    sweep = Sweep(tmp_path, limit)
    worst_first = {trial: sweep.save(2, 0, 3, 1, trial=trial) for trial in "ab"}
    sweep.settle()
    for trial, paths in worst_first.items():
        assert sweep.index.paths(trial) == paths[-kept:]
        assert sweep.on_disk(trial) == sorted(paths[-kept:])


def test_a_pin_holds_until_every_holder_has_moved_on(one):
    first, second, third = one.save(0, 1, 2)
    one.retention.pin("min", first)
    one.retention.pin("max", first)
    one.retention.pin("max", second)
    one.settle()
    assert one.on_disk() == [first, second, third]
    one.retention.pin("min", second)
    one.settle()
    assert one.on_disk() == one.index.paths("a") == [second, third]


def test_a_checkpoint_in_use_goes_once_it_is_free(one):
    first, second = one.save(0, 1)
    one.index.used = {first}
    one.settle()
    assert one.on_disk() == [first, second]
    one.index.used = set()
    one.settle()
    assert one.on_disk() == [second]


def test_deleting_waits_for_a_snapshot_that_is_newer_and_uploaded(one):
    first, second = one.save(0, 1)
    one.index.take_snapshot()
    one.retention.evict()
    assert one.index.paths("a") == [second]
    one.retention.delete_evicted()
    one.index.taken = None
    one.retention.delete_evicted()
    one.retention.delete_orphans(["a"])
    assert one.on_disk() == [first, second]
    one.index.take_snapshot()
    one.retention.delete_evicted()
    assert one.on_disk() == [second]


def test_a_snapshot_that_failed_to_store_frees_nothing(one):
    first, second = one.save(0, 1)
    one.index.stored = False
    one.settle()
    assert one.on_disk() == [first, second]
    one.index.stored = True
    one.settle()
    assert one.on_disk() == [second]


def test_a_snapshot_is_forced_when_too_many_of_one_trial_wait(one):
    for trial in "ab":
        one.save(*range(MAX_WAITING), trial=trial)
    one.retention.evict()
    assert one.index.snapshots == 0
    one.save(MAX_WAITING)
    one.retention.evict()
    assert one.index.snapshots == 1


@pytest.mark.parametrize("claim", ["pinned", "in use", "reported again"])
def test_an_evicted_checkpoint_that_is_claimed_in_time_stays(one, claim):
    first, _ = one.save(0, 1)
    one.retention.evict()
    if claim == "pinned":
        one.retention.pin("best", first)
    elif claim == "in use":
        one.index.used = {first}
    else:
        one.index.listed["a"].append(first)
    one.index.take_snapshot()
    one.retention.delete_evicted()
    assert first in one.on_disk()


def test_only_orphans_of_resting_trials_with_our_names_go(one, tmp_path):
    listed, (pinned, used, outer, orphan) = one.save(0), map(one.upload, range(1, 5))
    running = one.upload(0, "b")
    one.retention.pin("best", pinned)
    one.index.used = {used}
    one.index.listed["a"].append(f"{outer}/inner")
    (users := tmp_path / "a" / "checkpoint_000009").mkdir()
    one.retention.delete_orphans(["a", "never started"])
    assert one.on_disk() == [*listed, pinned, used, outer, str(users)]
    assert not Path(orphan).exists() and one.on_disk("b") == [running]


@pytest.mark.parametrize("error", [PermissionError, RuntimeError])
@pytest.mark.parametrize("method", ["rm", "find"])
def test_failing_storage_gives_one_warning_and_no_error(tmp_path, warnings_given, method, error):
    def refuse(*args, **options):
        raise error("denied")

    disk = type("Refusing", (Disk,), {method: refuse})()
    sweep = Sweep(tmp_path, 1, PyFileSystem(FSSpecHandler(disk)))
    *_, last = sweep.save(0, 1, 2)
    orphan = sweep.upload(3)
    sweep.settle()
    for _ in range(2):
        sweep.retention.delete_orphans(["a"])
    assert sweep.index.paths("a") == [last]
    assert sweep.on_disk()[-2:] == [last, orphan]
    assert len(warnings_given("denied")) == 1
