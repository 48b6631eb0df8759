"""What the code of a user's hooks names, for a framework's evaluation.

Code that joins the ranks' rows needs the framework's own equal shares, and by the time that it runs
the batches have been dealt. So it is read beforehand.
"""

import dis
import re
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "ray", "torch", "torchmetrics")
_COLLECTIVE = re.compile(
    r"\w*all_(gather|reduce)\w*|gather_(object|all_tensors|for_metrics)|_?sync_ddp\w*"
    r"|_?nested_gather|distributed_concat|reduce_metrics|[\w.]+\.(gather|reduce|all_gather)"
)
_CALLS_DEEP = 4
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_EMPTY = CellType()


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


def names_in(
    roots: Collection[Any], *hooks: str, libraries: bool = True, uses: bool = False
) -> set[str]:
    """The attributes, globals and keywords in these hooks, and in the functions that they name.

    The numbers that they hold or name are there too, as the text of a float. With `uses`, so is
    what they do with a name: ".hits" if they read the attribute, "hits +=" or "hits =" if they set
    it, and "hits *" if they load it for more than a comparison.
    """
    waiting = deque((f, root, 0) for root in roots for f in _attributes(root, set(hooks)))
    found: set[str] = set()
    seen: set[int] = set()
    kinds = {kind for root in roots for kind in type(root).__mro__}
    of_roots = {kind.__module__ for kind in kinds}
    while waiting:
        function, owner, depth = waiting.popleft()
        if type(function) in (MethodType, staticmethod, classmethod):
            function = function.__func__
        if type(function) is property:
            function = function.fget
        if type(function) in (int, float):
            found.add(f"{function}.0" if type(function) is int else str(function))
        if type(function) is not FunctionType or id(function) in seen:
            continue
        seen.add(id(function))
        if wrapped := vars(function).get("__wrapped__"):
            waiting.append((wrapped, owner, depth))
        found.add(function.__name__)  # It may have been imported under another.
        if str(module := function.__module__).startswith(("torch.distributed", "accelerate.")):
            found.add(f"{module}.{function.__name__}")
        if is_frameworks(module) or depth == _CALLS_DEEP or not (libraries or is_users(module)):
            continue
        names, constants = _read(function.__code__, {kind.__name__ for kind in kinds})
        for holder in names & {"strategy", "accelerator"}:
            found |= {f"{holder}.{call}" for call in names & {"gather", "reduce"}}
        found |= names
        if uses and (is_users(module) or module in of_roots):
            codes = (each for each in (function.__code__, *constants) if type(each) is CodeType)
            found.update(*map(_uses, codes))
        values = [function.__globals__[name] for name in names & function.__globals__.keys()]
        values += [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY]
        if is_users(module):
            values += [*constants, *(function.__defaults__ or ())]
            # Keys of a config, and what is behind a property such as `hparams`.
            names |= {each for each in constants if type(each) is str} | {f"_{n}" for n in names}
        waiting.extend((value, owner, depth + 1) for value in values)
        scopes = [owner, *roots, *values]
        for _ in range(2):  # As far as `self.evaluator.synchronize`.
            reached = [(value, scope) for scope in scopes for value in _attributes(scope, names)]
            waiting.extend((value, scope, depth + 1) for value, scope in reached)
            scopes = [value for value, _ in reached]
    return found


def names_in_callers(*roots: Any) -> set[str]:
    """Those of the user's functions that are running, from their code and their modules alone."""
    frame: FrameType | None = sys._getframe()
    callers: dict[str, FunctionType] = {}
    while frame := frame and frame.f_back:
        if is_users(frame.f_globals.get("__name__")):
            cells = tuple(CellType() for _ in frame.f_code.co_freevars)
            callers[str(len(callers))] = FunctionType(frame.f_code, frame.f_globals, closure=cells)
    return names_in([callers, *roots], *callers, libraries=False)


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


def _uses(code: CodeType) -> Iterator[str]:
    """`self.hits += n` copies `self`, loads `hits`, adds in place, swaps, and stores `hits`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    updated, fresh, has_branched = None, set(), False
    for number, step in enumerate(steps):
        name, has_branched = step.argval, has_branched or step.opcode in _JUMPS
        is_compared = any(each.opname == "COMPARE_OP" for each in steps[number : number + 5])
        if step.opname in _LOADS and not is_compared:
            yield f"{name} *"
        if step.opname == "LOAD_ATTR" and steps[number - 1].opname in ("COPY", "DUP_TOP"):
            updated = name
        elif step.opname == "LOAD_ATTR" and name not in fresh:
            yield f".{name}"
        elif step.opname == "STORE_ATTR" and name == updated:
            adds = steps[number - 2].argrepr == "+=" or steps[number - 2].opname == "INPLACE_ADD"
            yield f"{name} +=" if adds else f".{name}"
        elif step.opname == "STORE_ATTR":
            yield f"{name} ="
            if not has_branched:  # From here on, a read gets this call's value.
                fresh.add(name)


def _attributes(scope: Any, names: set[str]) -> Iterator[Any]:
    """Also those that a subclass overrides, and a dict's items. No property runs."""
    own = scope if isinstance(scope, dict) else getattr(scope, "__dict__", {})
    kind = scope if isinstance(scope, type) else type(scope)
    for space in (own, own.get("_modules") or {}, *map(vars, kind.__mro__)):
        yield from (space[name] for name in names if name in space)
