"""Keeps chosen settings of the optimizers through a load, as PBT needs after an exploit."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ray_syncval._base.errors import SetupError

# Where schedulers note the rates that they started from: in a group, and in themselves.
_GROUP_RATES = ("initial_lr", "max_lr", "min_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs")


def setting_names(keep: Collection[str], objects: Collection[Any]) -> list[str]:
    """The value of the `keep` option, checked."""
    names = [keep] if isinstance(keep, str) else list(keep)
    known = {key for group in _groups(objects) for key in group} - {"params"}
    if unknown := [name for name in names if name not in known]:
        raise SetupError(
            f"`keep` names {unknown[0]!r}, which is no setting of an optimizer in this call. "
            f"Their settings are {sorted(known)}."
        )
    return names


@contextmanager
def keeping(names: Collection[str], objects: Collection[Any]) -> Iterator[None]:
    """A schedule goes on from where it was saved, scaled to the rate that it now starts from."""
    before = [{key: _copy(value) for key, value in group.items()} for group in _groups(objects)]
    schedulers = list(_schedulers(objects)) if "lr" in names else []
    rates = [{k: v for k, v in vars(each).items() if k in _SCHEDULER_RATES} for each in schedulers]
    yield
    for old, group in zip(before, _groups(objects), strict=True):
        kept = {name: old[name] for name in names if name in old}
        if "lr" in kept:
            kept |= _rates(old, group)
        group.update(kept)
    for scheduler, own in zip(schedulers, rates, strict=True):
        vars(scheduler).update(own)
        scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]


def _rates(own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A group's rates, at the saved point of its own schedule."""
    if "initial_lr" in own:
        rates = {key: own[key] for key in _GROUP_RATES if key in own}
        if started := saved.get("initial_lr"):
            rates["lr"] = saved["lr"] * (own["initial_lr"] / started)
        return rates
    # A scheduler that is built after the load starts from these, and not from "lr".
    if started := saved.get("max_lr", saved.get("initial_lr")):
        scale = own["lr"] / started
        return {key: saved[key] * scale for key in ("lr", *_GROUP_RATES) if key in saved}
    return {}


def _copy(value: Any) -> Any:
    return value.clone() if hasattr(value, "clone") else value


def _groups(objects: Iterable[Any]) -> list[dict[str, Any]]:
    return [g for each in objects if isinstance(each, Optimizer) for g in each.param_groups]


def _schedulers(objects: Iterable[Any]) -> Iterator[LRScheduler]:
    for each in objects:
        if isinstance(each, LRScheduler):
            yield each
            yield from _schedulers(getattr(each, "_schedulers", ()))
