"""The user's code around a framework's evaluation, and where it counts on a share for each rank."""

import math
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import groupby
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch import nn

from ray_syncval._base.code import WORLD_SIZE, Reading, is_users, read, read_frames
from ray_syncval._base.libraries import is_instance, replaced
from ray_syncval._base.warn import process_warnings, warn

NEEDLESS = "Remove that call: every rank gets all rows in its lists, metrics and logged values"
# Those of a process group, under their names in all versions of torch.
_GATHERS = ("allgather", "_allgather_base", "all_gather_single", "gather", "allreduce", "reduce")
# Functions that gather what they are given. Not `self.log` or `fit`, which only lead to a gather.
_JOINS = re.compile(rf".*\.(c10d_logger\.\w*|\w*gather\w*|\w*reduce)|{__name__}.*")
# Scripts scale these by the world size for training's sake.
_SETTINGS = re.compile(r".*(batch_size|lr|rate)")
_WARNING = "inexact-validation"
_latest: "weakref.WeakSet[Hooks]" = weakref.WeakSet()  # Those of the last evaluation.


class Hooks:
    """Those of one evaluation loop. Reading takes time, so each part waits until it is needed.

    `steps` names the methods of `holders` that run for a batch, in their order.
    """

    def __init__(self, holders: dict[str, Any], model: nn.Module, steps: Sequence[str]) -> None:
        self.holders, self.model, self._steps = holders, model, steps
        self.gathered = ""  # Names a gather that showed only when it ran.
        self._frames: dict[str, Reading] = {}

    def begin(self, *, warns: bool) -> None:
        """An evaluation starts, so what an earlier one has merged says nothing any more."""
        self.whole: set[str] = set()  # The attributes that hold all ranks' rows.
        self._warns = warns and _WARNING not in process_warnings.ignored
        _latest.clear()
        _latest.add(self)

    def layers(self) -> dict[str, nn.Module]:
        """The model's modules, but for those whose state others look after."""
        return {
            f"model.{name}".rstrip("."): module
            for name, module in self.model.named_modules()
            if not is_instance(module, "torchmetrics", "Metric", "MetricCollection")
            and not is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")
            and all(module is not holder for holder in self.holders.values())
        }

    @cached_property
    def steps(self) -> Reading:
        layers = {type(module): module for module in self.layers().values()}
        roots = [*self.holders.values(), *layers.values()]
        own = {kind.__module__ for root in roots for kind in type(root).__mro__}
        found = read(roots, *self._steps, "forward", enters=lambda m: m in own or is_users(m))
        first = read(roots, self._steps[0], enters=is_users)
        found.reads -= first.presets - first.reads  # Such as the time at which a batch began.
        return found

    @cached_property
    def _own_steps(self) -> Reading:
        return read(self.holders.values(), *self._steps, enters=is_users)

    def callers(self, frames: Sequence[FrameType] = ()) -> Reading:
        """The user's functions that are running, or those in `frames`."""
        frames = frames or [frame for frame, _ in walk_stack(sys._getframe()) if _is_users(frame)]
        if (key := str([frame.f_code for frame in frames])) not in self._frames:
            self._frames[key] = read_frames(frames, self.holders.values())
        return self._frames[key]

    @cached_property
    def _scaled(self) -> set[str]:
        roots = self.holders.values()
        kinds = (kind for root in roots for kind in type(root).__mro__ if is_users(kind.__module__))
        methods = {name for kind in kinds for name in vars(kind)}
        return read(roots, *methods, enters=is_users).scaled | self.callers().scaled

    def scaling(
        self, codes: list[Reading], loader: Any, rows: float, *, has_counters: bool
    ) -> dict[bool, str]:
        """Why `codes` compute as if a rank had its own `rows` only, by whether that is sure.

        It is sure of a number that is both worked out from the world size, and a rank's share.
        """
        if codes and has_counters:
            codes = [*codes, self._own_steps]
        ranks, batches = dist.get_world_size(), math.nan
        with suppress(TypeError, AttributeError):  # A stream has no length.
            rows, batches = len(loader.dataset) / ranks, len(loader) / ranks
        found = {}
        for code in codes:
            for name, number in sorted(code.numbers):
                is_factor = name in code.factors and name not in self.steps.adds
                if is_factor and number > 0 and not _SETTINGS.fullmatch(name):
                    size = max(number, 1 / number)
                    is_rows = size > 1 and abs(size - rows) < 1
                    is_share = is_rows or abs(size - batches) < 1 or math.isclose(size, ranks)
                    if is_rows or name in self._scaled:
                        found[is_share and name in self._scaled] = name
            for name in sorted(filter(WORLD_SIZE.fullmatch, code.values)):
                found[True] = name
        reason = "a step or a hook computes with `{}`, though every rank gets all rows"
        return {is_sure: reason.format(name) for is_sure, name in found.items()}

    def note_gather(self) -> None:
        """Code may hold a gather in a variable, which shows only now that it runs."""
        stack = (frame for frame, _ in walk_stack(sys._getframe()))
        called, users, *_ = *([*frames] for _, frames in groupby(stack, _is_users)), []
        callee = f"{called[-1].f_globals.get('__name__')}.{called[-1].f_code.co_name}"
        # What the steps call too may gather for training, and keep outputs for validation.
        if not (users and _JOINS.fullmatch(callee)) or users[0].f_code.co_name in self.steps.names:
            return
        if names := self.whole & self.callers(users).reads:
            place = f"{users[0].f_code.co_filename}:{users[0].f_lineno}"
            self.gathered = f"The call at {place} may gather {sorted(names)}. {NEEDLESS}."
            if self._warns:
                warn(f"Some values may count rows once for each rank. {self.gathered}", _WARNING)


def watching_gathers() -> AbstractContextManager[None]:
    """A block in which the hooks of the last evaluation hear of gathers and reductions."""

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            for hooks in [each for each in _latest if each.whole]:
                hooks.note_gather()
            return method(*args, **kwargs)

        return call

    names = filter(vars(dist.ProcessGroup).__contains__, _GATHERS)
    return replaced(dist.ProcessGroup, **{n: noting(getattr(dist.ProcessGroup, n)) for n in names})


def _is_users(frame: FrameType) -> bool:
    return is_users(frame.f_globals.get("__name__"))
