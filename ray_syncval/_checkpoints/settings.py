"""Lets a mutation take effect when optimizers and schedulers are resumed.

Their state dicts mix settings, such as a rate, with progress, so loading a donor's would undo the
mutation. A checkpoint therefore records what they were built with. After a load, each setting that
is now built with another value gets that value back, and the schedule is run again up to the saved
step. What was built alike stays as it was loaded.

A loop that loads only when there is a checkpoint first shows us its objects at a save, and may have
changed them by then. So our trainers note each parameter group as it is made. The record also marks
the run's config: with the same one, nothing has mutated.
"""

import copy
import inspect
import math
import warnings
import weakref
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import replaced
from ray_syncval._checkpoints.wrappers import is_scheduler, layers
from ray_syncval._results.selection import flatten
from ray_syncval._tensors.checksums import checksums, is_dense

Values = dict[str, Any]
Config = Mapping[str, Any] | None  # The training function's, if we are in one.

# Where schedulers note the rates that they start from: in a group, and in themselves.
_GROUP_RATES = ("initial_lr", "max_lr", "min_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "base_values")
# The saved state is laid out for these, so they stay as they were saved.
_LAYOUT = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_PROGRESS = (
    *("last_epoch", "last_batch_iteration", "_step_count", "_last_lr", "T_cur", "T_i"),
    *("best", "num_bad_epochs", "cooldown_counter"),
)
# A setting, the buffer that it needs once it is on, and a buffer of the same form.
_BUFFERS = (
    ("amsgrad", "max_exp_avg_sq", "exp_avg_sq"),
    ("centered", "grad_avg", "square_avg"),
    ("momentum", "momentum_buffer", "square_avg"),
)


class _Start(NamedTuple):
    """A scheduler as the first load found it. The loop may have trained before a later one."""

    parts: list[Values]
    rates: list[Any]


_records: dict[int, Values] = {}  # By the id of each living optimizer and scheduler.
_starts: dict[int, _Start] = {}
_made: "weakref.WeakKeyDictionary[Optimizer, list[Values]]" = weakref.WeakKeyDictionary()


def noting_groups() -> AbstractContextManager[None]:
    """In this block, each parameter group's settings are noted as an optimizer takes it."""
    add = Optimizer.add_param_group

    @wraps(add)
    def add_param_group(self: Optimizer, param_group: Values) -> None:
        add(self, param_group)
        with suppress(Exception):  # Other people's objects. None may fail for being looked at.
            _made.setdefault(self, []).append(_described(param_group))

    return replaced(Optimizer, add_param_group=add_param_group)


def built_with(objects: Mapping[str, Any], config: Config = None) -> Values:
    """The record to store with the objects' state. It is small, and JSON can hold it."""
    return {name: _record(each, config, fresh=False) for name, each in _steered(objects).items()}


class Resume:
    """Make it once the objects are built, also at a first start. Call `finish` after a load."""

    def __init__(
        self, objects: Mapping[str, Any], keep: Collection[str] = (), config: Config = None
    ) -> None:
        steered = _steered(objects)
        self._schedulers = {n: each for n, each in steered.items() if is_scheduler(each)}
        self._optimizers = {n: each for n, each in steered.items() if n not in self._schedulers}
        self._built = {name: _record(each, config, fresh=True) for name, each in steered.items()}
        self._groups = {n: list(map(_copied, o.param_groups)) for n, o in self._optimizers.items()}
        optimizers = self._optimizers.values()
        self._starts = {n: _start_of(s, optimizers) for n, s in self._schedulers.items()}
        self._keep = [keep] if isinstance(keep, str) else list(keep)
        known = {key for groups in self._groups.values() for group in groups for key in group}
        if unknown := [name for name in self._keep if name not in known]:
            raise SetupError(
                f"`keep` names {unknown[0]!r}, which is no setting of an optimizer in this call. "
                f"Their settings are {sorted(known)}."
            )

    def finish(self, record: Mapping[str, Any] | None) -> None:
        """`record` is what `built_with` gave at the save, if the checkpoint has it."""
        record = dict(record or {})
        schedules: dict[int, list[str]] = {}
        for name, scheduler in self._schedulers.items():
            schedules.setdefault(id(layers(scheduler.optimizer)[-1]), []).append(name)
        # While the groups still have the loaded rates.
        turn_of = {name: _turn(each) for name, each in self._schedulers.items()}
        for name, optimizer in self._optimizers.items():
            names, theirs = schedules.pop(id(optimizer), []), []
            if name in record:
                seen = [part for each in names for part in record.get(each, {}).get("parts", [])]
                _forget_catching_up(self._built[name], record[name], optimizer.param_groups)
                theirs = _as_built(self._built[name], record[name], seen)
            self._reschedule(names, record, turn_of, self._merge_groups(name, theirs))
        for names in schedules.values():  # Their optimizer is loaded by another call.
            self._reschedule(names, record, turn_of, False)

    def _merge_groups(self, name: str, theirs: list[Values]) -> bool:
        """Give the groups their new settings. Returns whether one that a schedule reads is new."""
        optimizer, ours, moved = self._optimizers[name], self._built[name], False
        groups = zip(optimizer.param_groups, self._groups[name], strict=False)
        for index, (group, own) in enumerate(groups):
            now, then = ours["groups"][index], dict(theirs[index]) if theirs[index:] else {}
            if "initial_lr" in now and "initial_lr" in group:  # A scheduler has noted its start.
                then = {key: _plain(group[key]) for key in _GROUP_RATES if key in group} | then
                then.pop("lr", None)
            new = {key: own[key] for key in own if then.get(key, now.get(key)) != now.get(key)}
            # What the optimizer itself does not know, a scheduler has put there.
            moved |= any(key == "lr" or key not in ours["defaults"] for key in new)
            start = "initial_lr" if "initial_lr" in now and "initial_lr" in then else "lr"
            new.pop("lr", None)
            if "max_momentum" in own:  # The schedule moves the momentum too.
                new.pop("momentum", None)
                if "betas" in new:
                    new["betas"] = (group["betas"][0], *new["betas"][1:])
            if not theirs and start == "lr" and "lr" in self._keep:
                then["lr"] = _plain(group.get("max_lr", group.get("initial_lr", group["lr"])))
            is_caught_up = start == "lr" and now["lr"] != _plain(own["lr"]) == _plain(group["lr"])
            if start in then and then[start] != now[start] and not is_caught_up:
                # What plateaus, a schedule or the loop have made of the rate holds in proportion.
                for key in {"lr", *_GROUP_RATES} & group.keys() - new.keys():
                    new[key] = group[key] / then[start] * now[start] if then[start] else own["lr"]
            for key in own.keys() & self._keep:
                # `keep` decides where no record can, and where the loop has set a value by hand.
                by_hand = _plain(own[key]) != now.get(key) and "initial_lr" not in own
                if by_hand or (not theirs and key != "lr"):
                    new[key] = own[key]
            group.update(new)
            _add_buffers(optimizer, group, new)
        return moved

    def _reschedule(
        self, names: list[str], record: Values, turn_of: Mapping[str, int], moved: bool
    ) -> None:
        schedulers = [self._schedulers[name] for name in names]
        turns = sorted(((turn_of[n], self._schedulers[n]) for n in names), key=lambda pair: pair[0])
        cycles = {p: p.total_steps for s in schedulers for p in _parts(s) if type(p) is OneCycleLR}
        new = {key for n in names for key in self._merge_parts(n, record.get(n), moved)}
        if not (moved or new) or not schedulers:
            return
        starts = [
            pair
            for n in names
            for pair in zip(_parts(self._schedulers[n]), self._starts[n].parts, strict=True)
        ]
        is_scaled = new <= {*_SCHEDULER_RATES, "eta_min", "lr_lambdas"}
        _run_again(turns, starts, self._starts[names[-1]].rates, is_scaled)
        for cycle, steps in cycles.items():
            _outlast(cycle, steps)
        for scheduler in schedulers:
            if "_last_lr" in vars(scheduler):
                scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]

    def _merge_parts(self, name: str, theirs: Values | None, moved: bool) -> set[str]:
        """Give a scheduler its new settings. Returns the names of those that make it another."""
        scheduler, ours = self._schedulers[name], self._built[name]
        parts, changed = _parts(scheduler), set[str]()
        is_rerun = _is_rerun(ours, theirs)
        sure = theirs and theirs["fresh"] and ours["fresh"] and len(theirs["parts"]) == len(parts)
        for index, (part, own) in enumerate(zip(parts, self._starts[name].parts, strict=True)):
            now = ours["parts"][index]
            then = theirs["parts"][index] if theirs and sure else _settings_in(part, is_rerun)
            new = {key: own[key] for key in own if then.get(key, now.get(key)) != now.get(key)}
            new = {key: value for key, value in new.items() if key not in _PROGRESS}
            # The saved run's loop may have set it to this value already.
            changed |= {key for key in new if _plain(vars(part).get(key)) != now.get(key)}
            if isinstance(part, ReduceLROnPlateau) and (moved or changed):
                _cut_again(part, own)
            vars(part).update(copy.deepcopy(new))
        is_other = theirs and theirs["functions"] != ours["functions"] and (sure or not is_rerun)
        return changed | {"lr_lambdas"} if is_other else changed


def _is_rerun(ours: Values, theirs: Values | None) -> bool:
    """Whether the two records are known to be of runs with one config."""
    return bool(theirs and ours["config"] is not None and theirs.get("config") == ours["config"])


def _forget_catching_up(ours: Values, theirs: Values, loaded: list[Values]) -> None:
    """Take out of our record what the loop has set before the load to get to the saved phase.

    Training had changed such a value, and either the config is the same or the loop has made the
    very change that the saved run's training had.
    """
    made = list(zip(theirs.get("made", ()), ours["made"], strict=False))
    is_same = theirs["fresh"] and _is_made_alike(ours, theirs)
    groups = zip(ours["groups"], theirs["groups"], loaded, strict=False)
    for index, (now, then, group) in enumerate(groups):
        its, own = made[index] if made[index:] else ({}, {})
        for key in now.keys() & then.keys() & ours["defaults"].keys():
            if (saved := _plain(group.get(key))) == then[key]:
                continue
            if is_same:
                now[key] = then[key]
            elif key in own and its.get(key) == then[key]:
                with suppress(TypeError):  # It is no number.
                    if now[key] == saved or math.isclose(now[key] * then[key], saved * own[key]):
                        now[key] = own[key]


def _is_made_alike(ours: Values, theirs: Values) -> bool:
    # A later group may have been made with a rate that training had reached.
    made = zip(theirs.get("made", ()), ours["made"][: theirs.get("first_groups")], strict=False)
    pairs = [(theirs["defaults"], ours["defaults"]), *made]
    return _is_rerun(ours, theirs) and all(its == own for its, own in pairs)


def _as_built(ours: Values, theirs: Values, schedulers: list[Values]) -> list[Values]:
    """What the saved groups were built with, also if they were first seen after some training.

    A value that this run still has as it was made is taken from how theirs was made. If nobody saw
    that, the optimizer's defaults stand in, which training leaves alone. Of any other value we have
    only that first sight, which we trust unless there are signs that the rates had moved by then.
    """
    if theirs["fresh"]:
        return list(theirs["groups"])
    old, new = theirs["defaults"], ours["defaults"]
    made = list(zip(theirs.get("made", ()), ours["made"], strict=False))
    if _is_made_alike(ours, theirs):
        return [{k: v for k, v in now.items() if k not in _GROUP_RATES} for now in ours["groups"]]
    pairs = list(zip(theirs["groups"], ours["groups"], strict=False))
    has_moved = any(
        now.get("lr") == new.get("lr") and then.get("lr") != old.get("lr") for then, now in pairs
    ) or any(each.get("last_epoch", 0) > each.get("patience", math.inf) + 1 for each in schedulers)
    has_moved |= any("initial_lr" in then for then, _ in pairs)
    groups = []
    for index, (then, now) in enumerate(pairs):
        rate = then.get("max_lr", then.get("initial_lr", then.get("lr")))
        if has_moved and "initial_lr" not in then and new.get("lr"):
            rate = now["lr"] * (old["lr"] / new["lr"])
        its, own = made[index] if made[index:] else (old, new)
        untouched = {key: value for key, value in its.items() if now.get(key) == own.get(key)}
        groups.append({**then, "lr": rate, **untouched})
    return groups


def _settings_in(part: Any, is_rerun: bool) -> Values:
    """What a scheduler that has run still shows of how it was built."""
    values = _described(vars(part))
    if type(part).__module__ == LRScheduler.__module__:
        return values
    if is_rerun:  # Another's may change what it was built with, as it goes.
        return {}
    named = (*inspect.signature(type(part).__init__).parameters, *_SCHEDULER_RATES)
    return {key: value for key, value in values.items() if key in named}


def _cut_again(plateau: Any, own: Values) -> None:
    """Make as many cuts as were saved, by the new factor and down to the new floor."""
    for index, group in enumerate(plateau.optimizer.param_groups[: len(own["min_lrs"])]):
        start = own["_last_lr"][index]
        if "initial_lr" in group or not 0 < group["lr"] < start:
            continue
        cuts = math.log(group["lr"] / start, plateau.factor)
        if plateau._last_lr[index] <= plateau.min_lrs[index]:  # The floor cut the last one short.
            cuts = math.ceil(cuts - 1e-9)
        group["lr"] = max(start * own["factor"] ** cuts, min(start, own["min_lrs"][index]))


def _outlast(cycle: Any, steps: int) -> None:
    """Rest at the last rate, and do not raise, for as long as the saved cycle would have run."""
    if steps > cycle.total_steps:
        rest = {"end_step": steps, "start_lr": "min_lr", "start_momentum": "max_momentum"}
        cycle._schedule_phases.append(cycle._schedule_phases[-1] | rest)
        cycle.total_steps = steps


def _turn(scheduler: Any) -> int:
    """1 if it set the loaded rate, and -1 if it is a warm-up that has handed over."""
    with suppress(AttributeError, LookupError, TypeError):
        last, rate = scheduler._last_lr[0], scheduler.optimizer.param_groups[0]["lr"]
        return math.isclose(last, rate) - math.isclose(last, scheduler.base_lrs[0])
    return 0


def _run_again(
    turns: list[tuple[int, Any]],
    starts: list[tuple[Any, Values]],
    rates: list[Any],
    is_scaled: bool,
) -> None:
    """Step the schedulers of one optimizer from where they were built to where they were saved.

    Those that follow a metric cannot be, nor a group that came after them. They keep their rate in
    proportion. So do those with unequal steps, whose order is a guess, if only rates are new.
    """
    schedulers = [each for _, each in turns]
    begun = {id(part): own.get("last_epoch", 0) for part, own in starts}
    # A ChainedScheduler leaves the counting to those that it chains.
    clocks = [next((p for p in _parts(s) if hasattr(p, "last_epoch")), s) for s in schedulers]
    steps = [getattr(each, "last_epoch", -1) - begun[id(each)] for each in clocks]
    groups, is_uneven = schedulers[0].optimizer.param_groups, len(set(steps)) > 1
    is_scaled &= "swa_lr" not in groups[0]
    is_torchs = all(isinstance(each, LRScheduler) for each in schedulers)
    if min(steps) < 0 or not is_torchs or (is_uneven and is_scaled):
        return
    phases = [(schedulers, steps[0])]
    if is_uneven or turns[0][0] < 0:
        phases = [([each], count) for each, count in zip(schedulers, steps, strict=True)]
    late = [(group, copy.deepcopy(group["lr"])) for group in groups if "initial_lr" not in group]
    loaded = [(each, _copied(each)) for each in (*groups, *(vars(part) for part, _ in starts))]
    try:
        for part, own in starts:
            vars(part).update(copy.deepcopy(own))
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = copy.deepcopy(rate)
        for together, count in phases:
            _advance(together, count)
        for group, rate in late:
            group["lr"] = rate
    except (TypeError, ValueError):  # It wants a metric, or the new schedule has already ended.
        for target, values in loaded:
            target.update(values)


def _advance(schedulers: list[Any], count: int) -> None:
    if count and all(type(each) is LambdaLR for each in schedulers):  # It needs no history.
        for each in schedulers:
            each.last_epoch += count - 1
            each._step_count += count - 1
        count = 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the optimizer has not stepped.
        for _ in range(count):
            for each in schedulers:
                each.step()


def _add_buffers(optimizer: Optimizer, group: Values, new: Values) -> None:
    for setting, buffer, model in _BUFFERS:
        for parameter in group["params"] if new.get(setting) else ():
            if model in (state := optimizer.state.get(parameter, {})) and buffer not in state:
                state[buffer] = torch.zeros_like(state[model])


def _steered(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizers and schedulers among the objects, without their wrappers."""
    found: dict[str, Any] = {}
    for name, each in objects.items():
        bare = layers(each)[-1]
        is_new = all(bare is not other for other in found.values())
        if is_new and (isinstance(bare, Optimizer) or is_scheduler(bare)):
            found[name] = bare
    return found


def _record(given: Any, config: Config, *, fresh: bool) -> Values:
    """The object's values when we first saw it, and whether that was before any training."""
    if id(given) not in _records:
        weakref.finalize(given, _records.pop, id(given))
        # Only its small values, since a config may hold whole datasets.
        small = ascii(sorted((key, _plain(v, 1)) for key, v in flatten(config or {}).items()))
        if is_scheduler(given):
            parts = _parts(given)
            # A function may also reach the config in ways that we cannot follow.
            functions = [(_captured(f), small) for part in parts for f in _functions(part)]
            _records[id(given)] = {
                "fresh": fresh and getattr(given, "last_epoch", 0) <= 0,
                "parts": [_described(vars(part)) for part in parts],
                "functions": checksums([ascii(functions)])[0],
            }
        else:
            defaults = _described(getattr(given, "defaults", {}))
            _records[id(given)] = {"fresh": fresh, "defaults": defaults, "groups": []}
            _records[id(given)]["first_groups"] = len(given.param_groups)
        _records[id(given)]["config"] = None if config is None else checksums([small])[0]
    record = _records[id(given)]
    if "groups" in record:  # A loop may add groups as it goes, and train them before we look.
        record["fresh"] &= fresh or len(given.param_groups) <= len(record["groups"])
        record["groups"] += map(_described, given.param_groups[len(record["groups"]) :])
        record["made"] = _made.get(given, [])
    return record


def _start_of(scheduler: Any, unloaded: Collection[Any]) -> _Start:
    """An optimizer that is not among `unloaded` may already have the checkpoint's rates."""
    if id(scheduler) not in _starts:
        weakref.finalize(scheduler, _starts.pop, id(scheduler))
        parts = [_copied(vars(part)) for part in _parts(scheduler)]
        rates = parts[0].get("_last_lr", [])
        if (optimizer := layers(scheduler.optimizer)[-1]) in unloaded:
            rates = [copy.deepcopy(group.get("lr")) for group in optimizer.param_groups]
        _starts[id(scheduler)] = _Start(parts, rates)
    return _starts[id(scheduler)]


def _parts(scheduler: Any) -> list[Any]:
    """All that its state dict covers: itself, those that it chains, and objects that it calls."""
    inner = [part for each in getattr(scheduler, "_schedulers", ()) for part in _parts(each)]
    called = [
        f for f in _functions(scheduler) if not inspect.isroutine(f) and hasattr(f, "__dict__")
    ]
    return [scheduler, *inner, *called]


def _functions(part: Any) -> list[Any]:
    return [*getattr(part, "lr_lambdas", ()), *filter(None, [getattr(part, "_scale_fn_custom", 0)])]


def _captured(function: Any) -> Any:
    """The plain values that a schedule's function holds, such as its steps of warm-up."""
    held: list[Any] = []
    if isinstance(function, partial):
        held = [*function.args, *function.keywords.values()]
    elif inspect.isfunction(function) or inspect.ismethod(function):
        with suppress(ValueError):  # It names a variable that has no value yet.
            seen = inspect.getclosurevars(function)
            held = [*seen.nonlocals.values(), *(seen.globals[k] for k in sorted(seen.globals))]
        held += [function.__defaults__, getattr(function, "__self__", None)]
    held = [each for each in held if not inspect.ismodule(each) and not isinstance(each, type)]
    return [_plain(each) or _plain(getattr(each, "__dict__", None)) for each in held]


def _plain(value: Any, depth: int = 3) -> Any:
    """A setting as JSON gives it back. None for what is too large or too odd to be one."""
    if is_dense(value) or isinstance(value, np.ndarray | np.generic):
        return value.tolist() if math.prod(value.shape) == 1 else None
    if isinstance(value, bool | int | float | str):
        return value
    if not isinstance(value, dict | list | tuple) or not depth or len(value) > 10_000:
        return None
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item, depth - 1) for key, item in value.items()}
    return [_plain(item, depth - 1) for item in value]


def _described(values: Mapping[str, Any]) -> Values:
    return {key: _plain(value) for key, value in _copied(values).items()}


def _copied(values: Mapping[str, Any]) -> Values:
    """The values that can be settings. Optimizers, functions and other objects are left out."""

    def is_data(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return all(map(is_data, value.values() if isinstance(value, dict) else value))
        return value is None or _plain(value) is not None

    return {k: copy.deepcopy(v) for k, v in values.items() if k not in _LAYOUT and is_data(v)}
