"""Runs one job on Ray workers of its own, brings back its result, and leaves nothing behind."""

import os
import pickle
import posixpath
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import ray
import ray.train
import ray.train.torch
import torch
from pyarrow.fs import FileSystem, LocalFileSystem
from ray.data import Dataset
from ray.train import Checkpoint

from ray_syncval._api.trainer import SyncValTrainer
from ray_syncval._base import storage
from ray_syncval._base.errors import SetupError, SyncValError

Sets = dict[str | None, Any]
T = TypeVar("T")


def on_workers(
    job: Callable[[Sets, torch.device], T], sets: Sets, beside: Checkpoint, **options: Any
) -> T:
    """Rank 0's `job(sets, device)`. A Ray Dataset arrives as a shard. `options` are a trainer's."""
    shards = {n: f"set{i}" for i, (n, each) in enumerate(sets.items()) if isinstance(each, Dataset)}
    others = {name: None if name in shards else each for name, each in sets.items()}
    with _scratch(beside) as (fs, directory):
        # The result does not travel as a report, which is limited in size and goes into logs.
        outbox = posixpath.join(directory, "result.pickle")

        def loop() -> None:
            own = others | {n: ray.train.get_dataset_shard(key) for n, key in shards.items()}
            result = job(own, ray.train.torch.get_device())
            if ray.train.get_context().get_world_rank() == 0:
                storage.write(fs, outbox, pickle.dumps(result))

        parent, name = posixpath.split(directory)
        run_config: Any = ray.train.RunConfig
        trainer = SyncValTrainer(
            loop,
            run_config=run_config(name=name, storage_path=parent, storage_filesystem=fs),
            datasets={key: sets[name] for name, key in shards.items()},
            exact_datasets=list(shards.values()),
            keep_rows=False,
            **options,
        )
        try:
            trainer.fit()
        except ray.train.WorkerGroupError as error:
            for failure in error.worker_failures.values():
                if isinstance(failure, SyncValError):
                    raise failure from error
            raise
        result: T = pickle.loads(storage.read(fs, outbox))
        return result


@contextmanager
def _scratch(checkpoint: Checkpoint) -> Iterator[tuple[FileSystem, str]]:
    """A directory for the run, beside the checkpoint, since every worker must reach that.

    Counting nodes would not do: a cluster that has scaled down starts new ones for the run.
    """
    name = f"syncval-evaluate-{uuid.uuid4().hex[:8]}"
    fs, parent = checkpoint.filesystem, posixpath.dirname(checkpoint.path.rstrip("/"))
    if not storage.exists(fs, checkpoint.path):
        raise SetupError(f"The checkpoint {checkpoint.path!r} does not exist.")
    if isinstance(fs, LocalFileSystem):
        parent = os.path.abspath(parent)
    try:
        storage.write_marker(fs, posixpath.join(parent, name, storage.new_marker_name()))
    except OSError as error:
        if ray.is_initialized() and sum(node["Alive"] for node in ray.nodes()) > 1:
            raise SetupError(
                f"On several nodes, `evaluate` needs to write beside the checkpoint: {error}. Copy "
                "it to shared storage that you may write to, or leave out `scaling_config`."
            ) from error
        fs, parent = LocalFileSystem(), tempfile.gettempdir()
    try:
        yield fs, posixpath.join(parent, name)
    finally:
        storage.discard(fs, posixpath.join(parent, name))
