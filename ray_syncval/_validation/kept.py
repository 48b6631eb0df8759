"""What a framework's steps keep in attributes, such as a list of outputs, joined over ranks."""

import copy
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from itertools import chain, islice
from numbers import Number
from operator import is_, itemgetter
from threading import Thread
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ray_syncval._base.code import is_users
from ray_syncval._base.warn import process_warnings
from ray_syncval._data.share import DataOptions, Sources
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._metrics.objects import is_monai_metric
from ray_syncval._tensors.batches import leaves, map_tensors
from ray_syncval._validation.hooks import Hooks
from ray_syncval._validation.run import run_steps

_LIGHTNINGS = {"_current_fx_name", "_fabric", "_metric_attributes", "_trainer"}
_NOT_THE_USERS = _LIGHTNINGS | set(vars(nn.Module())) - {"_buffers"}
_SUMMABLE = (Tensor, np.ndarray, Number)
_DATA = (*_SUMMABLE, str, type(None))
# What is longer, larger or deeper is a vocabulary or a model, and no place for outputs or counts.
_MOST_ITEMS, _MOST_ELEMENTS, _DEPTH = 256, 2**20, 4
_ABSENT = object()
_SHARED = "globals()"  # Stands for a holder.

# A holder's name, and the attributes and keys that lead to a value.
Path = tuple[Any, ...]
Order = tuple[float, ...]


class _Box(NamedTuple):
    live: Any  # A list, a dict, or the attributes of an object.
    before: Any


class Kept:
    """Follows one loader's steps. What they add to lists and dicts has one order: the batches'."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._boxes: dict[Path, _Box] = {}
        self._lengths: dict[Path, int] = {}  # Of lists and dicts, after the last batch.
        self._counters: dict[Path, _Box] = {}  # Small arrays, which steps may change in place.
        self._appended: list[tuple[Order, Path, list[Any]]] = []
        self._nested: list[tuple[Path, Any, int]] = []  # Appended lists, and their lengths then.
        self._new_keys: dict[Path, Order] = {}
        self._seen: set[int] = set()
        # After `compare`: what all ranks get whole, and what each has of its own rows only.
        self.merged: set[Path] = set()
        self.apart: set[Path] = set()
        self.sums: set[Path] = set()  # Of the former, the counters.
        self.carried: set[Path] = set()  # What a step may have read from an earlier one.
        self._layers = hooks.layers()
        for name, holder in (hooks.holders | self._layers).items():
            self._watch_object(holder, (name,))
        self._watch(hooks.shared(), (_SHARED,), is_object=True)

    def _watch(self, value: Any, path: Path, *, is_object: bool = False) -> None:
        if id(value) in self._seen or len(path) > _DEPTH:
            return
        # A library's object, such as a logger or a queue, keeps what is not ours to join or undo.
        is_own = type(value) is SimpleNamespace or is_users(type(value).__module__)
        if isinstance(value, list | dict):
            self._seen.add(id(value))
            self._boxes[path] = _Box(value, list(value) if isinstance(value, list) else {**value})
            if not is_object:
                self._lengths[path] = len(value)
            if is_object or len(value) <= _MOST_ITEMS:
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if not (is_object and key in _NOT_THE_USERS):
                        self._watch(item, (*path, key), is_object=is_object and key == "_buffers")
        elif _is_counter(value):
            own = value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)
            self._counters[path] = _Box(value, own)
        elif is_monai_metric(value):
            self._watch(value._buffers, path)
        elif is_own and not isinstance(value, nn.Module | Dataset | type):
            self._watch_object(value, path)

    def _watch_object(self, value: Any, path: Path) -> None:
        """One that has threads is left alone, as what they add is no step's."""
        attributes = getattr(value, "__dict__", {})
        if not any(isinstance(each, Thread | Executor) for each in attributes.values()):
            self._watch(attributes, path, is_object=True)

    def note_batch(self, order: Order) -> None:
        for path in [p for p, n in self._lengths.items() if len(self._boxes[p].live) != n]:
            self._note(path, order)

    def _note(self, path: Path, order: Order) -> None:
        live, start = self._boxes[path].live, self._lengths[path]
        self._lengths[path] = len(live)
        if isinstance(live, list):
            self._appended.append((order, path, live[start:]))
            self._nested += [(path, i, len(i)) for i in live[start:] if isinstance(i, list)]
            return
        for key in reversed([*islice(reversed(live), max(len(live) - start, 0))]):
            self._new_keys[inner := (*path, key)] = order
            if isinstance(item := live[key], list | dict):
                self._boxes[inner], self._lengths[inner] = _Box(item, _emptied(item)), 0
                self._note(inner, order)

    def restore(self, *, attributes: bool = True) -> None:
        """Put back all as it was, or only the lists and dicts."""
        for path, (live, before) in self._boxes.items():
            if isinstance(live, list):
                live[:] = before
            elif attributes or path in self._lengths:
                for key in self._assigned(path, live.keys() | before.keys()):
                    if key in before:
                        live[key] = before[key]
                    else:
                        del live[key]
        for live, before in self._counters.values() if attributes else ():
            if not _same(live, before):
                _overwrite(live, before)

    def compare(self, exchange: Exchange, *, is_idle: bool) -> None:
        """Find what can be joined. An idle rank has run only a replay."""
        values: dict[Path, Any] = {}
        gains: dict[Path, Any] = {}

        def changes() -> tuple[Any, ...]:
            values.update(() if is_idle else self._assignments())
            for path in [path for path in values if self._is_sum(path, values[path])]:
                gains[path] = values.pop(path) - self._before(path)
            own = {p for p, v in values.items() if p[0] in self._layers or not _is_data(v)}
            own |= self._rewritten()
            grown = {path for _, path, _ in self._appended}
            read = {p for p in {*values, *own, *grown} if self._is_read(p, p in grown)}
            sent = {p: self._versions(p, v) if p in read else [None] for p, v in values.items()}
            return grown, own, read, set(gains), sent, set(self._hooks.holders)

        *columns, assigned, holders = zip(*exchange.all_gather(changes), strict=True)
        grown, own, read, self.sums = (set[Path]().union(*each) for each in columns)
        ranks = defaultdict[Path, list[Any]](list)
        for path, versions in (item for each in assigned for item in each.items()):
            ranks[path].append(versions)
        self.apart = own | {path for path in ranks if len(ranks[path]) > 1 or path in read}
        # A callback that only some ranks have has seen only their batches.
        lone = set.union(*holders) - set.intersection(*holders)
        self.apart |= {path for path in {*grown, *self.sums, *ranks} if path[0] in lone}
        self.sums -= self.apart
        # Some steps add to a list that others start anew.
        self.apart |= ranks.keys() & {p[:end] for p in grown for end in range(2, len(p) + 1)}
        self._lists = {path for path in grown if not _under(path, self.apart)}
        self.merged = self._lists | self.sums | ranks.keys() - self.apart
        self.carried = read - _caches({path: [*chain(*ranks[path])] for path in read & {*ranks}})
        made = [(o, p, _emptied(self._boxes[p].live)) for p, o in self._made(values)]
        put = [(self._new_keys.get(p, (math.inf,)), p, values[p]) for p in self.merged & {*values}]
        self._journal = made + put, [e for e in self._appended if e[1] in self._lists], gains

    def merge(self, exchange: Exchange, device: torch.device, *, is_last: bool = False) -> None:
        """After `compare`, give every rank what one device would have kept.

        Of what is apart, all get the values of the rank that `is_last`, if there is one.
        """
        journal = self._journal
        for path in self.apart if is_last else ():
            holder = self._boxes.get(path[:-1], _Box({}, {})).live
            if path[0] not in self._layers and path[-1] in holder and _is_data(holder[path[-1]]):
                journal[0].append(((-math.inf,), path, holder[path[-1]]))
        sent = exchange.all_gather(lambda: _packed(journal, device), _as_one_part)
        journals = [_unpacked(*each, device) for each in sent]
        journals[exchange.rank] = journal
        self._rebuild(journals, self._lists)
        for path in (path for path in self.sums if path[:-1] in self._boxes):
            holder, gains = self._boxes[path[:-1]].live, (each[2].get(path, 0) for each in journals)
            total = sum(gains, self._before(path))
            if path in self._counters and holder[path[-1]] is self._counters[path].live:
                _overwrite(holder[path[-1]], total)
            else:
                holder[path[-1]] = total

    def _before(self, path: Path) -> Any:
        if path in self._counters:
            return self._counters[path].before
        return self._boxes[path[:-1]].before.get(path[-1])

    def _versions(self, path: Path, value: Any) -> list[Any]:
        """What `_caches` needs: a number, or a tensor and the one that it has replaced."""
        if type(value) is not Tensor:
            return [value if type(value) is int else None]
        before = self._before(path)
        return [value, before] if type(before) is Tensor and before.numel() else [value]

    def _spellings(self, path: Path) -> set[str]:
        """The last attribute in `path`, and its parts, as in `getattr(self, f"{stage}_rows")`."""
        is_object = (n for n in range(len(path) - 1, 0, -1) if path[:n] not in self._lengths)
        name = str(path[next(is_object)])
        cuts = [place for place, letter in enumerate(name) if letter == "_"]
        return {name, *(name[cut:] for cut in cuts), *(name[: cut + 1] for cut in cuts)}

    def _is_read(self, path: Path, has_grown: bool) -> bool:
        """A list that the steps reach in a way that we cannot follow may be read too."""
        steps, spellings = self._hooks.steps, self._spellings(path)
        is_unnamed = has_grown and not spellings & (steps.names | steps.adds)
        # As torch's observers for quantization do, whose code we do not read.
        counter = self._counters.get(path) if path[0] in self._layers else None
        is_in_place = counter is not None and not _same(*counter)
        return is_unnamed or is_in_place or path[0] == _SHARED or bool(spellings & steps.reads)

    def _is_sum(self, path: Path, value: Any) -> bool:
        """Whether the steps do nothing but add to it, so that the ranks' gains add up."""
        steps, spellings = self._hooks.steps, self._spellings(path)
        return (
            bool(spellings & steps.adds and not spellings & (steps.reads | steps.stores))
            and isinstance(self._boxes[path[:-1]].live, dict)
            and isinstance(value, _SUMMABLE)
            and isinstance(self._before(path), _SUMMABLE)
        )

    def _assigned(self, path: Path, keys: Any) -> list[Any]:
        """Those of `keys` that have been set. In a layer, what FSDP or a hook sets is left out."""
        live, before = self._boxes[path]
        found = [
            key
            for key in keys - _NOT_THE_USERS
            if live.get(key, _ABSENT) is not before.get(key, _ABSENT)
        ]
        if found and path[0] in self._layers and path not in self._lengths:
            return [*{*found} & (self._hooks.steps.stores | self._hooks.steps.adds)]
        return found

    def _assignments(self) -> Iterator[tuple[Path, Any]]:
        """What the steps have set or changed, other than by adding to a list or a dict."""
        for path, (live, _) in self._boxes.items():
            for key in self._assigned(path, live.keys()) if isinstance(live, dict) else ():
                box = self._boxes.get(inner := (*path, key))
                if (box is None or box.live is not live[key]) and not callable(live[key]):
                    yield inner, live[key]
        yield from ((p, box.live) for p, box in self._counters.items() if not _same(*box))

    def _rewritten(self) -> set[Path]:
        """The lists that are not what they were with the noted items added, or whose items grew."""
        expected = {p: [*box.before] for p, box in self._boxes.items() if type(box.before) is list}
        for _, path, items in self._appended:
            expected.setdefault(path, []).extend(items)
        lives = {path: self._boxes[path].live for path in expected}
        return {path for path, item, length in self._nested if len(item) != length} | {
            path
            for path, items in expected.items()
            if len(items) != len(lives[path]) or not all(map(is_, items, lives[path]))
        }

    def _made(self, assigned: dict[Path, Any]) -> Iterator[tuple[Path, Order]]:
        """The lists and dicts that the steps have put under new keys."""
        for path, order in self._new_keys.items():
            if path in self._boxes and not _under(path, assigned.keys()):
                yield path, order

    def _rebuild(self, journals: Sequence[Any], lists: set[Path]) -> None:
        """Take back this rank's additions, and make those of all ranks in the batches' order."""
        lives = {path: box.live for path, box in self._boxes.items()}
        for path in lists & lives.keys():
            del lives[path][len(self._boxes[path].before) :]
        done = set()
        puts, appends = ([e for each in journals for e in each[n]] for n in (0, 1))
        for order, path, value in sorted(puts, key=itemgetter(0)):
            if path not in done and isinstance(parent := lives.get(path[:-1]), dict):
                done.add(path)
                if math.isfinite(order[0]):
                    parent.pop(path[-1], None)
                parent[path[-1]] = lives[path] = value
        for _, path, items in sorted(appends, key=itemgetter(0)):
            if path in lives:  # A callback may be on some ranks only.
                lives[path].extend(items)


def _caches(versions: dict[Path, list[Any]]) -> set[Path]:
    """The tables that depend on no batch's values, such as rotary ones, and their lengths.

    Wherever two versions of such a table overlap, they agree.
    """
    lengths = defaultdict[str, set[int]](set)  # By holder.
    tables = set()
    for path, found in versions.items():
        if len(found) > 1 and all(type(each) is Tensor and each.ndim for each in found):
            whole = max(found, key=Tensor.numel)
            if all(_is_corner(each, whole) for each in found):
                tables.add(path)
                lengths[path[0]].update(length for each in found for length in each.shape)
    numbers = {p for p, found in versions.items() if all(type(each) is int for each in found)}
    return tables | {path for path in numbers if lengths[path[0]].issuperset(versions[path])}


def _is_corner(part: Tensor, whole: Tensor) -> bool:
    return part.ndim == whole.ndim and torch.equal(part, whole[(*map(slice, part.shape),)])


def run_all(
    exchange: Exchange, sources: Sources, model: Any, data: Any, options: DataOptions, step: Any
) -> str | None:
    """A pass in which each rank's only step is the whole pass of a process that is alone."""

    def whole(*_: Any) -> None:
        with process_warnings.muted():  # The data has had its warnings.
            run_steps(alone, sources, model, data, options, step)

    alone = Exchange("evaluation", None, exchange.limits)
    one_each = DataOptions(presharded=True, expected_rows=exchange.size)
    return run_steps(exchange, sources, model, [torch.tensor([[exchange.rank]])], one_each, whole)


def named(paths: set[Path], names: set[str]) -> set[str]:
    return {name_of(path) for path in paths if attribute_of(path) in names}


def name_of(path: Path) -> str:
    return f"{path[0]}.{attribute_of(path)}"


def attribute_of(path: Path) -> str:
    return str(path[2] if path[1] == "_buffers" and path[2:] else path[1])


def _under(path: Path, others: Any) -> bool:
    return any(path[:length] in others for length in range(2, len(path) + 1))


def _emptied(container: Any) -> Any:
    empty = copy.copy(container)  # A defaultdict keeps its factory.
    empty.clear()
    return empty


def _is_data(value: Any) -> bool:
    return all(isinstance(leaf, _DATA) for leaf in leaves(value))


def _overwrite(live: Any, values: Any) -> None:
    if isinstance(live, set | deque):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(values)
    else:
        (live.data if isinstance(live, Tensor) else live)[...] = values


def _is_counter(value: Any) -> bool:
    """Whether it is small and can be read. FSDP leaves views of storage that it has freed."""
    if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
        return value.numel() <= min(_MOST_ELEMENTS, value.untyped_storage().nbytes())
    if type(value) is np.ndarray:
        return value.size <= _MOST_ELEMENTS
    return isinstance(value, set | deque) and len(value) <= _MOST_ELEMENTS


def _same(live: Any, before: Any) -> bool:
    if isinstance(live, Tensor):  # FSDP may have freed it since.
        if not _is_counter(live) or live.equal(before):
            return True
        return live.shape == before.shape and bool(((live == before) | (live != live)).all())
    if isinstance(live, np.ndarray):
        return bool(live.tobytes() == before.tobytes())
    return len(live) == len(before) and (isinstance(live, set) or all(map(is_, live, before)))


def _packed(journal: Any, device: torch.device) -> tuple[Any, list[bool]]:
    """Tensors arrive on the CPU, so each comes with whether it was on its rank's device."""
    tensors = () if device.type == "cpu" else leaves(journal)
    return journal, [not leaf.is_cpu for leaf in tensors if isinstance(leaf, Tensor)]


def _unpacked(journal: Any, moved: list[bool], device: torch.device) -> Any:
    flags = iter(moved)
    return map_tensors(journal, lambda t: t.to(device) if next(flags) else t) if moved else journal


def _as_one_part(sent: Any) -> dict[str, Any]:
    return {"the outputs that the steps keep": sent}
