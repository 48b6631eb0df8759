"""What the code of a user's hooks names, for a framework's evaluation.

Code that joins the ranks' rows needs the framework's own equal shares, and by the time that it runs
the batches have been dealt. So it is read beforehand.
"""

import dis
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "ray", "torch", "torchmetrics")
_COLLECTIVE = re.compile(
    r"\w*all_(gather|reduce)\w*|gather_(object|all_tensors|for_metrics)|_?sync_ddp\w*"
    r"|_?nested_gather|distributed_concat|reduce_metrics|[\w.]+\.(gather|reduce|all_gather)"
)
WORLD_SIZE = re.compile(r"\w*(world_size|num_devices|num_processes|device_count|gpus)")
_CALLS_DEEP = 4
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_OPERATORS = {"INPLACE_ADD": "+=", "BINARY_MULTIPLY": "*", "BINARY_TRUE_DIVIDE": "/"}  # Python 3.10
_INNER = ("__func__", "func", "fget")
_EMPTY = CellType()


class Reading:
    """What some functions name, and what the user's own do with those names."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # Attributes, globals and keywords.
        self.numbers: set[tuple[str, float]] = set()  # Each behind its name, if it has one.
        self.adds: set[str] = set()  # Attributes that get `+=`, `append` or `extend`.
        self.stores: set[str] = set()  # Those that are set otherwise.
        self.presets: set[str] = set()  # Of these, what is set in every call.
        self.reads: set[str] = set()  # Those that are read as an earlier call has left them.
        self.values: set[str] = set()  # What is loaded for more than a comparison.
        self.factors: set[str] = set()  # What is multiplied or divided by.
        self.scaled: set[str] = set()  # What is worked out from the world size.


def is_frameworks(module: object) -> bool:
    """Whether the module of that name holds no outputs of a user's, and gathers none."""
    return str(module).partition(".")[0] in (*_FRAMEWORKS, "ray_syncval")


def is_users(module: object) -> bool:
    """Whether the module of that name is part of no library."""
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    is_standard = str(module).partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or is_frameworks(module) or "-packages" in file)


def collectives_among(names: Iterable[str]) -> list[str]:
    return sorted(filter(_COLLECTIVE.fullmatch, names))


def read(roots: Collection[Any], *hooks: str, enters: Callable[[str], bool] = bool) -> Reading:
    """Read these hooks, and the functions that they name in the modules that it `enters`."""
    waiting = deque((*each, root, 0) for root in roots for each in _attributes(root, set(hooks)))
    found = Reading()
    seen: set[int] = set()
    kinds = {kind for root in roots for kind in type(root).__mro__}
    of_roots = {kind.__module__ for kind in kinds}
    while waiting:
        name, function, owner, depth = waiting.popleft()
        if type(function) in (partial, MethodType, staticmethod, classmethod, property):
            inner = next(filter(None, (getattr(function, n, None) for n in _INNER)), None)
            waiting.appendleft((name, inner, owner, depth))
        if type(function) in (int, float):
            found.numbers.add((name, function))
        if type(function) is not FunctionType or id(function) in seen:
            continue
        seen.add(id(function))
        if wrapped := vars(function).get("__wrapped__"):
            waiting.append((name, wrapped, owner, depth))
        found.names.add(function.__name__)  # It may have been imported under another.
        if (module := str(function.__module__)).startswith(("torch.distributed", "accelerate.")):
            found.names.add(f"{module}.{function.__name__}")
        if is_frameworks(module) or depth == _CALLS_DEEP or not enters(module):
            continue
        if name == "log" and not is_users(module):  # What names it is mostly a logarithm.
            continue
        code = function.__code__
        names, constants = _read(code, classes := {kind.__name__ for kind in kinds})
        for holder in names & {"strategy", "accelerator"}:
            found.names |= {f"{holder}.{call}" for call in names & {"gather", "reduce"}}
        found.names |= names
        codes = [c for c in (code, *constants) if type(c) is CodeType and c.co_name not in classes]
        for use, name in chain(
            *map(_uses, codes if is_users(module) or module in of_roots else ())
        ):
            getattr(found, use).add(name)
        values = [(name, function.__globals__[name]) for name in names & {*function.__globals__}]
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        values += [(name, cell.cell_contents) for name, cell in cells if cell != _EMPTY]
        if is_users(module):
            values += [("", each) for each in (*constants, *(function.__defaults__ or ()))]
            # Keys of a config, and what is behind a property such as `hparams`.
            names |= {each for each in constants if type(each) is str} | {f"_{n}" for n in names}
            names.add("__call__")
        waiting.extend((*each, owner, depth + 1) for each in values)
        scopes = [owner, *roots, *(value for _, value in values)]
        for _ in range(2):  # As far as `self.evaluator.synchronize`.
            reached = [(*each, scope) for scope in scopes for each in _attributes(scope, names)]
            waiting.extend((*each, depth + 1) for each in reached)
            scopes = [value for _, value, _ in reached]
    return found


def read_frames(frames: Iterable[FrameType], roots: Collection[Any]) -> Reading:
    """Read the user's functions that run in these frames, from their code and modules alone."""
    callers: dict[str, FunctionType] = {}
    for frame in frames:
        cells = tuple(CellType() for _ in frame.f_code.co_freevars)
        callers[str(len(callers))] = FunctionType(frame.f_code, frame.f_globals, closure=cells)
    return read([callers, *roots], *callers, enters=is_users)


def _read(code: CodeType, classes: set[str]) -> tuple[set[str], list[Any]]:
    """Its names and its constants, with those of the code that is nested in it.

    To define one of the `classes` is not to call its methods.
    """
    names, constants = {*code.co_names, *code.co_freevars}, [*code.co_consts]
    for constant in constants:
        if isinstance(constant, CodeType) and constant.co_name not in classes:
            names.update(constant.co_names)
            constants += constant.co_consts
        elif isinstance(constant, tuple):  # The keywords of a call.
            names.update(item for item in constant if isinstance(item, str))
    return names, constants


@lru_cache(maxsize=4096)
def _uses(code: CodeType) -> set[tuple[str, str]]:
    """Pairs of a set of `Reading` and a name in it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    found: set[tuple[str, str]] = set()
    stored: dict[str, int] = {}  # What a read would get from this call, and from which offset on.
    jumps: dict[int, int] = {}  # For each target, the offset of the first jump there.
    is_scaled = False  # Whether the statement so far has used the world size.
    for number, step in enumerate(steps):
        name, kind, following = str(step.argval), step.opname, steps[number + 1 : number + 5]
        stored = {n: at for n, at in stored.items() if at < jumps.get(step.offset, step.offset)}
        if step.opcode in _JUMPS:
            jumps.setdefault(step.argval, step.offset)
        if kind.startswith("LOAD"):
            if all(each.opname != "COMPARE_OP" for each in following) and kind != "LOAD_CONST":
                found.add(("values", name))
            if {"*", "/"} & {*map(_operator, following)}:
                found.add(("factors", name))
            is_scaled |= bool(WORLD_SIZE.fullmatch(name)) or ("scaled", name) in found
        elif kind.startswith(("STORE", "POP")):
            target = steps[number - 1].argval if kind == "STORE_SUBSCR" else name
            found.update([("scaled", str(target))] if is_scaled else [])
            is_scaled = False
        if name in ("getattr", "setattr", "register_buffer"):
            name = next((each.argval for each in following if each.opname == "LOAD_CONST"), name)
            found.add((_fate(steps, number) if step.argval == "getattr" else "stores", str(name)))
        elif kind == "LOAD_ATTR" and "NULL|self" not in step.argrepr:
            if not {name, f"{name}[{following[0].argval}]"} & stored.keys():
                found.add((_fate(steps, number), name))
            if following[0].argval == "append":
                stored[f"{name}[-1]"] = step.offset
        elif kind == "STORE_ATTR" and not _adds(steps, number):
            stored[name] = step.offset
            found |= {("stores", name), ("stores" if jumps else "presets", name)}
    return found


def _fate(steps: Sequence[dis.Instruction], start: int) -> str:
    """What becomes of a value that is loaded there, or of an item of it."""
    is_in_call = steps[start].argval == "getattr"
    # How many values lie above it on the stack.
    above = _effect(steps[start]) - 1 if is_in_call else 0
    for number, step in enumerate(steps[start + 1 :], start + 1):
        if step.opname in _ATTRIBUTE and not above:
            if step.argval != "setdefault":
                return "adds" if step.argval in ("append", "extend") else "reads"
            is_in_call = True
        above += _effect(step)
        if step.opname == "STORE_SUBSCR" and above in (-1, -2):
            return "stores" if above == -2 else "adds" if _adds(steps, number) else "reads"
        if above == 0 and _operator(step) == "+=":
            return "adds"
        if above == 0 and is_in_call and step.opname.startswith("CALL"):
            is_in_call = False
        elif above < 0 or (above == 0 and _operator(step) not in ("BINARY_SUBSCR", "[]")):
            break
    return "reads"


def _adds(steps: Sequence[dis.Instruction], store: int) -> bool:
    """`self.hits += n` copies `self`, loads `hits`, adds in place, swaps, and stores `hits`."""
    before = (
        each for each in steps[store - 1 :: -1] if not each.opname.startswith(("SWAP", "ROT"))
    )
    return _operator(next(before)) == "+="


def _operator(step: dis.Instruction) -> str:
    return step.argrepr if step.opname == "BINARY_OP" else _OPERATORS.get(step.opname, step.opname)


def _effect(step: dis.Instruction) -> int:
    return dis.stack_effect(step.opcode, step.arg, jump=False)


def _attributes(scope: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Also those that a subclass overrides, and a dict's items. No property runs."""
    own = scope if isinstance(scope, dict) else getattr(scope, "__dict__", {})
    kind = scope if isinstance(scope, type) else type(scope)
    modules = held if isinstance(held := own.get("_modules"), dict) else {}
    for space in (own, modules, *map(vars, kind.__mro__)):
        yield from ((name, space[name]) for name in names if name in space)
