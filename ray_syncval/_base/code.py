"""What the code of a user's hooks names, for a framework's evaluation.

Code that joins the ranks' rows needs the framework's own equal shares, and by the time that it runs
the batches have been dealt. So it is read beforehand.
"""

import dis
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "ray", "torch", "torchmetrics")
_COLLECTIVE = re.compile(
    r"\w*all_(gather|reduce)\w*|gather_(object|all_tensors|for_metrics)|_?sync_ddp\w*"
    r"|_?nested_gather|distributed_concat|reduce_metrics|[\w.]+\.(gather|reduce|all_gather)"
)
WORLD_SIZE = re.compile(r"\w*(world_size|num_devices|num_processes|device_count|gpus)")
_CALLS_DEEP = 4
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ALIASES = {"INPLACE_ADD": "+=", "ROT_TWO": "SWAP", "ROT_THREE": "SWAP"}  # Python 3.10
_ALIASES |= {"BINARY_SUBSCR": "[]", "BINARY_SLICE": "[]", "STORE_SLICE": "STORE_SUBSCR"}
_SKIPPED = {"JUMP_FORWARD": -1, "END_FOR": 1}  # What the stack holds that a jump leaves out.
_PRODUCT = re.compile(r"(\*|//?)=?|\+=|\w+_(MULTIPLY|DIVIDE)")
# Variables whose attributes are no module's own, as in `self.logits.append(outputs.logits)`.
_PASSING = re.compile(r"\w*(batch|inputs|outputs?)|out|data|result")
_INNER = ("__func__", "func", "fget")


class _Step(NamedTuple):
    """An instruction, in the same words for all versions of Python."""

    kind: str
    name: str
    effect: int  # On the height of the stack.
    offset: int
    target: int | None = None  # Of a jump.


class Reading:
    """What some functions name, and what the user's own do with those names."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # Attributes, globals and keywords.
        self.numbers: set[tuple[str, float]] = set()  # Each behind its name, if it has one.
        self.adds: set[str] = set()  # Attributes that get `+=`, `append` or `extend`.
        self.stores: set[str] = set()  # Those that are set otherwise.
        self.presets: set[str] = set()  # Of these, what is set in every call.
        self.reads: set[str] = set()  # Those that are read as an earlier call has left them.
        self.shared: dict[str, Any] = {}  # Lists and dicts that are read from globals or closures.
        self.values: set[str] = set()  # What is loaded for more than a comparison or a text.
        self.products: set[frozenset[str]] = set()  # What goes into each `*`, `/` and `+=`.
        self.gathered: set[str] = set()  # What goes into a call of a gather or a reduction.
        self.scaled: set[str] = set()  # What is worked out from the world size.


def is_frameworks(module: object) -> bool:
    """Whether the module of that name holds no outputs of a user's, and gathers none."""
    return str(module).partition(".")[0] in (*_FRAMEWORKS, "ray_syncval")


def is_users(module: object) -> bool:
    """Whether the module of that name is part of no library."""
    if module == "__main__":  # In a worker that is Ray's, but the script's code keeps the name.
        return True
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
        if type(function) is str and _COLLECTIVE.fullmatch(function):  # For a `getattr`.
            found.names.add(function)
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
        uses = set[Any]().union(
            *map(_uses, codes if is_users(module) or module in of_roots else ())
        )
        for use, item in (each for each in uses if each[0] != "shared"):
            getattr(found, use).add(item)
        values = [(name, function.__globals__[name]) for name in names & {*function.__globals__}]
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        values += [(name, cell.cell_contents) for name, cell in cells if cell != CellType()]
        if is_users(module):
            shared = (each for each in values if ("shared", each[0]) in uses)
            found.shared.update(each for each in shared if isinstance(each[1], list | dict))
            values += [("", each) for each in (*constants, *(function.__defaults__ or ()))]
            values += [(name, sys.modules[name]) for name in sys.modules.keys() & names]  # Imports.
            made = [v for _, v in values if isinstance(v, type) and is_users(v.__module__)]
            values += [each for kind in made for each in _attributes(kind, found.names)]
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


def _steps(code: CodeType) -> Iterator[_Step]:
    for each in dis.get_instructions(code):
        kind = (
            each.argrepr if each.opname == "BINARY_OP" else _ALIASES.get(each.opname, each.opname)
        )
        if kind.count("FAST") == 2:  # Since 3.13, one may stand for two.
            for verb, name in zip(re.findall("LOAD|STORE", kind), each.argval, strict=True):
                yield _Step(f"{verb}_FAST", name, 1 if verb == "LOAD" else -1, each.offset)
        elif kind != "EXTENDED_ARG":
            kind = "LOAD_METHOD" if kind == "LOAD_ATTR" and "NULL|self" in each.argrepr else kind
            effect = dis.stack_effect(each.opcode, each.arg, jump=False) + _SKIPPED.get(kind, 0)
            target = each.argval if each.opcode in _JUMPS and "SETUP" not in kind else None
            yield _Step(kind, str(each.argval), effect, each.offset, target)


@lru_cache(maxsize=4096)
def _uses(code: CodeType) -> set[tuple[str, Any]]:
    """Pairs of a set of `Reading` and an item of it."""
    steps = [*_steps(code)]
    found = {*_flows(steps)}
    stored: dict[str, int] = {}  # What a read would get from this call, and from which offset on.
    jumps: dict[int, int] = {}  # For each target, the offset of the first jump there.
    for number, (kind, name, _, offset, target) in enumerate(steps):
        before, following = steps[number - 1], steps[number + 1 : number + 5]
        stored = {n: at for n, at in stored.items() if at < jumps.get(offset, offset)}
        if target is not None:
            jumps.setdefault(target, offset)
        if name in ("getattr", "setattr", "register_buffer"):
            key = next((each.name for each in following if each.kind == "LOAD_CONST"), name)
            found.add((_fate(steps, number) if name == "getattr" else "stores", key))
        elif kind in ("LOAD_GLOBAL", "LOAD_DEREF") and _fate(steps, number) == "reads":
            found.add(("shared", name))
        elif kind == "LOAD_ATTR" and not (
            "FAST" in before.kind and _PASSING.fullmatch(before.name)
        ):
            if not {name, f"{name}[{following[0].name}]"} & stored.keys():
                found.add((_fate(steps, number), name))
            if following[0].name == "append":
                stored[f"{name}[-1]"] = offset
        elif kind == "STORE_ATTR" and not _adds(steps, number):
            stored[name] = offset
            found |= {("stores", name), ("stores" if jumps else "presets", name)}
    return found


def _flows(steps: Sequence[_Step]) -> Iterator[tuple[str, Any]]:
    """Those pairs that say what goes into an expression."""
    origins = defaultdict[str, set[str]](set)  # The names from which each was worked out.
    loads = {n for n, step in enumerate(steps) if re.match("LOAD_(?!CONST)", step.kind)}
    values, gathers = set(loads), {n for n in loads if re.search("gather|reduce", steps[n].name)}
    for end, (kind, name, *_) in enumerate(steps):
        if not (_PRODUCT.fullmatch(kind) or re.match("STORE|CALL|COMPARE|FORMAT", kind)):
            continue
        span, names = loads.intersection(_operands(steps, end)), set()
        for step, after in (steps[n : n + 2] for n in span):
            if step.kind == "LOAD_ATTR" or not after.kind.endswith("_ATTR"):  # No mere holder.
                names |= {step.name, *origins.get(step.name, ())}
        if kind.startswith("STORE"):
            origins[steps[end - 1].name if kind == "STORE_SUBSCR" else name] |= names
        elif kind.startswith(("COMPARE", "FORMAT")):
            values -= span
        elif _PRODUCT.fullmatch(kind):
            yield "products", frozenset(names)
        elif gathers & span:  # The innermost call comes first.
            gathers -= span
            yield from (("gathered", each) for each in names)
    yield from (("scaled", n) for n in origins if any(map(WORLD_SIZE.fullmatch, origins[n])))
    yield from (("values", steps[n].name) for n in values)


def _operands(steps: Sequence[_Step], end: int) -> range:
    """Where those of that step are worked out, in all branches of a conditional expression."""
    missing = 0 if steps[end].kind.startswith("STORE") else 1
    for start in range(end, -1, -1):
        missing -= steps[start].effect
        is_first = steps[start].kind.startswith(("LOAD", "BUILD", "PUSH"))
        if missing <= 0 and is_first and steps[start - 1].kind != "JUMP_FORWARD":
            break
    return range(start, end)


def _fate(steps: Sequence[_Step], start: int) -> str:
    """What becomes of a value that is loaded there, or of an item of it."""
    is_in_call = steps[start].name == "getattr"
    above = steps[start].effect - 1 if is_in_call else 0  # How many values lie above it.
    for number, (kind, name, effect, _, target) in enumerate(steps[start + 1 :], start + 1):
        if kind in ("LOAD_ATTR", "LOAD_METHOD") and not above:
            if name != "setdefault":
                return "adds" if name in ("append", "extend") else "reads"
            is_in_call = True
        above += effect
        if kind == "STORE_SUBSCR" and above in (-1, -2):
            return "stores" if above == -2 else "adds" if _adds(steps, number) else "reads"
        if above == 0 and kind == "+=":
            return "adds"
        if above == 0 and is_in_call and kind.startswith("CALL"):
            is_in_call = False
        elif above < 0 or (above == 0 and kind not in ("[]", "POP_TOP") and target is None):
            break
    return "reads"


def _adds(steps: Sequence[_Step], store: int) -> bool:
    """`self.hits += n` copies `self`, loads `hits`, adds in place, swaps, and stores `hits`."""
    return next(each.kind for each in steps[store - 1 :: -1] if each.kind != "SWAP") == "+="


def _attributes(scope: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Also those that a subclass overrides, and a dict's items. No property runs."""
    own = scope if isinstance(scope, dict) else getattr(scope, "__dict__", {})
    kind = scope if isinstance(scope, type) else type(scope)
    modules = held if isinstance(held := own.get("_modules"), dict) else {}
    for space in (own, modules, *map(vars, kind.__mro__)):
        yield from ((name, space[name]) for name in names if name in space)
