"""A run's life in a worker: the user's loop inside a `Session`, and the clean-up after it."""

import gc
import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from ray.train.v2._internal.execution.train_fn_utils import set_train_fn_utils

from ray_syncval._base.errors import describe
from ray_syncval._distributed.channel import Connection, FixedConnection
from ray_syncval._distributed.groups import RunLayout
from ray_syncval._ray.context import RankContext, set_context
from ray_syncval._ray.messages import WorkerSettings
from ray_syncval._ray.worker.gate import ReportGate, TrialStopped
from ray_syncval._ray.worker.session import Session
from ray_syncval._ray.worker.together import ADVICE, RETURNED


def empty_gpu_caches() -> None:
    """`empty_cache` runs on the calling thread's device, which is device 0 outside the loop's.

    It would leave a context there for each worker, so it runs only where this one has memory.
    """
    if torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(device):
                with torch.cuda.device(device):
                    torch.cuda.empty_cache()


def release_trial() -> None:
    set_context(RankContext())
    if dist.is_initialized():  # Ray leaves a group of one worker alive.
        dist.destroy_process_group()
    set_train_fn_utils(None)
    if "torch._dynamo" in sys.modules:  # Its caches hold models, and count towards a limit.
        torch.compiler.reset()
    if groups := sys.modules.get("deepspeed.utils.groups"):  # It keeps the destroyed ones.
        importlib.reload(groups)
    gc.collect()
    empty_gpu_caches()


@dataclass(frozen=True)
class WrappedLoop:
    loop: Callable[[], object]
    settings: WorkerSettings
    config: dict[str, Any]
    gate: ReportGate | None = None  # The worker's actor adds its own.

    def __call__(self) -> object:
        assert self.gate is not None
        self.gate.begin()
        channel = Connection().channel()
        make_group = self.settings.data_parallel
        layout = RunLayout(make_group and partial(make_group, self.config))
        context = RankContext(FixedConnection(channel), self.settings.limits, layout=layout)
        set_context(context)
        farewell, failed, session = f"{RETURNED}. {ADVICE}", False, None
        try:
            session = Session(context, self.settings, self.config, self.gate)
            set_context(session.context)
            with suppress(TrialStopped), session.watching():
                return self.loop()
            return None
        except BaseException as error:
            farewell, failed = f"has failed with {describe(error)}", True
            self.gate.end(has_raised=True)  # Before the others hear of it, and raise too.
            raise
        finally:
            if channel is not None:
                channel.leave(farewell)
            try:
                if session is not None:
                    session.close(failed=failed)
            finally:
                self.gate.end(has_raised=failed)
