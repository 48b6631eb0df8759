"""The user's module and callbacks, and what the code of their hooks names.

A hook that gathers the ranks' rows needs equal shares, and by the time that it runs the batches
have been dealt. So its code is read beforehand.
"""

import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "ray", "torch", "torchmetrics")
_COLLECTIVE = re.compile(
    r"\w*all_(gather|reduce)\w*|gather_(object|all_tensors)|_?sync_ddp\w*|reduce_metrics"
    r"|(torch\.distributed|strategy)\.(gather|reduce)|torch\.distributed\.all_gather"
)
# Code that knows of the number of ranks may count on a gather having that many parts.
_KNOWS_RANKS = re.compile(r"\w*(world_size|devices|device_count|gpus|ranks)|torch\.distributed")
_CALLS_DEEP = 4
_EMPTY = CellType()


def is_frameworks(kind: Any) -> bool:
    """Whether a class or function is no user's, so that it holds no outputs and gathers none."""
    return _is_frameworks(kind.__module__)


def _is_frameworks(module: Any) -> bool:
    return str(module).partition(".")[0] in (*_FRAMEWORKS, "ray_syncval")


def holders(trainer: Any) -> dict[str, Any]:
    """The module and the user's own callbacks, by names that are the same on every rank."""
    found = {"self": trainer.lightning_module}
    for callback in trainer.callbacks:
        if not is_frameworks(type(callback)):
            name = type(callback).__name__
            while name in found:
                name += "'"
            found[name] = callback
    return found


def collective_among(names: Iterable[str]) -> str | None:
    return min(filter(_COLLECTIVE.fullmatch, names), default=None)


def gathers_through_lightning(names: set[str]) -> bool:
    """Whether the only collective is `self.all_gather`, which can do as it does on one rank."""
    collectives = set(filter(_COLLECTIVE.fullmatch, names))
    return collectives == {"all_gather"} and not any(map(_KNOWS_RANKS.fullmatch, names))


def names_in_caller() -> set[str]:
    """Those of the function that has called the trainer, if that function gathers."""
    frame = sys._getframe()
    while frame.f_back and _is_frameworks(frame.f_globals.get("__name__")):
        frame = frame.f_back
    names = set(frame.f_code.co_names)
    return (
        names if any("gather" in name for name in filter(_COLLECTIVE.fullmatch, names)) else set()
    )


def names_in(trainer: Any, *hooks: str) -> set[str]:
    """The attributes, globals and keywords in these hooks, and in the functions that they name."""
    roots = list(holders(trainer).values())
    waiting = deque((f, root, 0) for root in roots for f in _attributes(root, set(hooks)))
    found: set[str] = set()
    seen: set[int] = set()
    while waiting:
        function, owner, depth = waiting.popleft()
        if type(function) in (MethodType, staticmethod, classmethod):
            function = function.__func__
        if type(function) is not FunctionType or id(function) in seen:
            continue
        seen.add(id(function))
        if wrapped := vars(function).get("__wrapped__"):
            waiting.append((wrapped, owner, depth))
        found.add(function.__name__)  # It may have been imported under another.
        if str(function.__module__).startswith("torch.distributed"):
            found.add(f"torch.distributed.{function.__name__}")
        if is_frameworks(function) or depth == _CALLS_DEEP:
            continue
        names = set(_names(function.__code__))
        found |= names | ({"strategy.reduce"} if {"strategy", "reduce"} <= names else set())
        values = [function.__globals__[name] for name in names & function.__globals__.keys()]
        values += [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY]
        waiting.extend((value, owner, depth + 1) for value in values)
        scopes = [owner, *roots, *values]
        for _ in range(2):  # As far as `self.evaluator.synchronize`.
            reached = [(value, scope) for scope in scopes for value in _attributes(scope, names)]
            waiting.extend((value, scope, depth + 1) for value, scope in reached)
            scopes = [value for value, _ in reached]
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, tuple):  # The keywords of a call.
            yield from (item for item in constant if isinstance(item, str))


def _attributes(scope: Any, names: set[str]) -> Iterator[Any]:
    """Also those that a subclass overrides. No property runs."""
    own = getattr(scope, "__dict__", {})
    kind = scope if isinstance(scope, type) else type(scope)
    for space in (own, own.get("_modules") or {}, *map(vars, kind.__mro__)):
        yield from (space[name] for name in names if name in space)
