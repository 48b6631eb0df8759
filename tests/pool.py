"""Long-lived processes that act as the ranks of a real process group."""

import gc
import multiprocessing
import os
import sys
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import forkserver

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from ray_syncval import SyncValError
from ray_syncval._base.libraries import replaced
from ray_syncval._base.warn import process_warnings
from ray_syncval._distributed.roster import Roster

# Imported once, by the server from which ranks are forked, so that a new rank takes milliseconds.
_PRELOAD = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torchmetrics",
    "ray_syncval._api.scoring",
]


def warm_up():
    """Have the fork server do its imports in the background."""
    multiprocessing.set_forkserver_preload(_PRELOAD)
    forkserver.ensure_running()


def until(condition):
    """For a rank to wait. If it never holds, the pool fails the test as a hang."""
    while not condition():
        time.sleep(0.01)


def despite_stalls(missing):
    """In this block, a rank names the absent or silent ones once no more than `missing` are.

    A healthy rank that the machine holds up for a short timeout, or a roll call, is named too.
    """

    def patiently(look):
        def find(*args):
            while len(found := look(*args)) > missing:
                time.sleep(0.01)
            return found

        return find

    return replaced(Roster, _absent=patiently(Roster._absent), _silent=patiently(Roster._silent))


@dataclass
class Raised:
    ours: bool
    message: str
    trace: str
    kind: type
    ranks: tuple


@dataclass
class Died:
    exit_code: int


class Pool:
    """Runs `job(rank)` on a new default group, whose store rank 0 hosts. A hang fails the test."""

    def __init__(self, start_method="forkserver", patience=40):
        self._context = multiprocessing.get_context(start_method)
        self._patience = patience
        self._ranks = []

    def run(self, size, job, **options):
        """Each rank's result. No rank may fail."""
        outcomes = self.outcomes(size, job, **options)
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, Raised | Died):
                self.close()
                raise AssertionError(f"Rank {rank}: {getattr(outcome, 'trace', outcome)}")
        return outcomes

    def agreed(self, size, job, **options):
        """The result, which must be the same on every rank, to the bit and the type."""
        results = self.run(size, job, **options)
        assert [repr(result) for result in results] == [repr(results[0])] * size
        return results[0]

    def refusal(self, size, job, **options):
        """The message of the SyncValError that every rank must raise."""
        outcomes = self.outcomes(size, job, **options)
        for outcome in outcomes:
            assert isinstance(outcome, Raised) and outcome.ours, outcomes
        assert [outcome.message for outcome in outcomes] == [outcomes[0].message] * size
        return outcomes[0].message

    def outcomes(self, size, job, *, backend="gloo"):
        """Each rank's result, or how it raised or died."""
        while len(self._ranks) < size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._ranks.append((process, ours))
        deadline = time.monotonic() + self._patience
        try:
            for rank in range(size):
                self._ranks[rank][1].send((rank, size, backend, cloudpickle.dumps(job)))
            port = self._receive(0, deadline)
            for _, pipe in self._ranks[1:size]:
                pipe.send(port)
            outcomes = [self._receive(rank, deadline) for rank in range(size)]
        except BaseException:
            self.close()
            raise
        if any(isinstance(outcome, Died) for outcome in outcomes):
            self.close()
        if torch.__version__ < "2.7" and "no attribute 'record_event'" in repr(outcomes):
            pytest.skip("This torch cannot run fully_shard on the CPU.")
        return outcomes

    def close(self):
        for process, pipe in self._ranks:
            process.kill()
            process.join()
            pipe.close()
        self._ranks = []

    def _receive(self, rank, deadline):
        process, pipe = self._ranks[rank]
        assert pipe.poll(max(0, deadline - time.monotonic())), f"Rank {rank} hangs."
        try:
            return cloudpickle.loads(pipe.recv_bytes())
        except (EOFError, ConnectionError):
            process.join()
            return Died(process.exitcode)


def _forget_meshes():
    """DTensor caches its plans by mesh, and takes an equal mesh of a later group for the same."""
    if (tensor := sys.modules.get("torch.distributed.tensor")) is not None:
        tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        tensor._redistribute._gen_transform_infos.cache_clear()
        getattr(tensor._redistribute, "clear_redistribute_planner_cache", bool)()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", bool)()


def _serve(pipe):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    multiprocessing.set_start_method("fork", force=True)  # For loader workers.
    torch.set_num_threads(1)
    gc.freeze()  # Makes the collections below quick.
    frozen_modules = len(sys.modules)
    while True:
        try:
            rank, size, backend, job = pipe.recv()
        except EOFError:
            return
        # Only now, since the other ranks may have needed this one until their own jobs ended.
        if dist.is_initialized():
            dist.destroy_process_group()
            _forget_meshes()
            gc.collect()  # A forked loader worker would hang on an old group that DDP still holds.
            if len(sys.modules) > frozen_modules + 100:  # A job has imported a large library.
                gc.freeze()
                frozen_modules = len(sys.modules)
        patience = timedelta(seconds=30)
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, size, True, patience, wait_for_workers=False)
            pipe.send(store.port)
        else:
            store = dist.TCPStore("127.0.0.1", pipe.recv(), size, False, patience)
        try:
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=size, timeout=patience
            )
            process_warnings.reset()
            torch.manual_seed(rank)
            outcome = cloudpickle.dumps(cloudpickle.loads(job)(rank))
        except Exception as error:
            ours = isinstance(error, SyncValError)
            ranks = getattr(error, "ranks", ())
            raised = Raised(ours, str(error), traceback.format_exc(), type(error), ranks)
            outcome = cloudpickle.dumps(raised)
        pipe.send_bytes(outcome)
