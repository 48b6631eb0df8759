"""Clears a warm worker of its last trial."""

import gc
import sys

import torch
import torch.distributed as dist
from ray.train.v2._internal.execution.context import set_train_context
from ray.train.v2._internal.execution.train_fn_utils import set_train_fn_utils

from ray_syncval._ray.context import RankContext, set_context
from ray_syncval._ray.worker.gpu_memory import empty_gpu_caches
from ray_syncval._ray.worker.legacy_session import remove_legacy_session


def release_trial() -> None:
    set_context(RankContext())
    if dist.is_initialized():  # Ray leaves a group of one worker alive.
        dist.destroy_process_group()
    remove_legacy_session()
    set_train_fn_utils(None)
    set_train_context(None)
    if "torch._dynamo" in sys.modules:  # Its caches hold models, and count towards a limit.
        torch.compiler.reset()
    gc.collect()
    empty_gpu_caches()
