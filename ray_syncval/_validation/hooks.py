"""The user's code around a framework's evaluation, and where it counts on a share for each rank."""

import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from traceback import walk_stack
from types import CellType, FunctionType
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ray_syncval._base.code import WORLD_SIZE, Reading, is_users, read
from ray_syncval._base.libraries import is_instance
from ray_syncval._data.plan import splits_itself

NEEDLESS = "Remove that call: every rank gets all rows in its lists, metrics and logged values"
# Scripts scale these by the world size for training's sake.
_SETTINGS = re.compile(r".*(batch_size|lr|rate)")
TIMING = re.compile(r"(?<!sen)time|(?<!inter)sec|dur|elapsed|latency|speed|throughput|mem|_m?s$")
_LOADER = re.compile(r"\w*(sampler|loader)s?")


class Hooks:
    """Those of one evaluation loop. Reading takes time, so each part waits until it is needed.

    `steps` names the methods of `holders` that run for a batch, in their order.
    """

    def __init__(self, holders: dict[str, Any], model: nn.Module, steps: Sequence[str]) -> None:
        self.holders, self.model, self._steps = holders, model, steps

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
        hooks = {str(n): f for each in self.model.modules() for n, f in each._forward_hooks.items()}
        names = *self._steps, "forward", *hooks
        found = read([*roots, hooks], *names, enters=lambda m: m in own or is_users(m))
        first = read(roots, self._steps[0], enters=is_users)
        found.reads -= first.presets - first.reads  # Such as the time at which a batch began.
        return found

    def shared(self) -> dict[str, Any]:
        """The globals that the steps read. They are looked up anew, as a hook may replace one."""
        roots = *self.holders.values(), self.model
        return read(roots, *self._steps, "compute_loss", "forward", enters=is_users).shared

    def callers(self) -> Reading:
        """The user's functions that are running, read from their code and modules alone."""
        found: dict[str, FunctionType] = {}
        for frame, _ in walk_stack(sys._getframe()):
            code, module = frame.f_code, frame.f_globals.get("__name__")
            if is_users(module) and "-packages" not in code.co_filename:  # Not Ray's `__main__`.
                cells = tuple(CellType() for _ in code.co_freevars)
                found[str(len(found))] = FunctionType(code, frame.f_globals, closure=cells)
        return read([found, *self.holders.values()], *found, enters=is_users)

    @cached_property
    def _scaled(self) -> set[str]:
        roots = self.holders.values()
        kinds = (kind for root in roots for kind in type(root).__mro__ if is_users(kind.__module__))
        methods = {name for kind in kinds for name in vars(kind)}
        return read(roots, *methods, enters=is_users).scaled | self.callers().scaled

    def scaling(
        self, codes: list[Reading], whole: set[str], loader: Any, rows: float, *, counts: bool
    ) -> dict[bool, str]:
        """Why `codes` or the script take what is `whole` for its `rows`, by whether that is sure.

        It is sure of a number that is both worked out from the world size, and a rank's share.
        """
        if codes and counts:
            codes = [*codes, read(self.holders.values(), *self._steps, enters=is_users)]
        ranks, batches = dist.get_world_size(), math.nan
        with suppress(TypeError, AttributeError):  # A stream has no length.
            rows, batches = len(loader.dataset) / ranks, len(loader) / ranks
        is_split = is_instance(loader, "accelerate.data_loader", "DataLoaderShard") or (
            isinstance(loader, DataLoader) and splits_itself(loader)
        )
        found = {}
        for code in (*codes, self.callers()):
            beside = {name for each in code.products if each & whole for name in each} - whole
            timed = {n for each in code.products if any(map(TIMING.search, each)) for n in each}
            # A hook may hand a value on to a helper. A script has many uses for the world size.
            used = beside | (code.values.union(*code.products) - timed if code in codes else set())
            for name, number in sorted(code.numbers):
                if name in used - self.steps.adds and number > 0 and not _SETTINGS.fullmatch(name):
                    size = max(number, 1 / number)
                    is_rows = size > 1 and abs(size - rows) < 1
                    is_share = is_rows or abs(size - batches) < 1 or math.isclose(size, ranks)
                    if is_share and name in self._scaled:
                        found[True] = name
                    elif name in beside and (is_rows or name in self._scaled):
                        found[False] = name
            lengths = filter(_LOADER.fullmatch, beside if is_split else ())
            names = *filter(WORLD_SIZE.fullmatch, used), *(() if "dataset" in beside else lengths)
            found.update((True, name) for name in sorted(names))
        reason = "the script or a hook computes with `{}`, though every rank gets all rows"
        return {is_sure: reason.format(name) for is_sure, name in found.items()}
