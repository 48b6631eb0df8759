"""Enters a framework's block in a worker, and holds what those blocks share."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from ray_syncval._base.errors import describe
from ray_syncval._base.libraries import while_imported
from ray_syncval._base.warn import warn

# By a framework's module: ours for it, and what its `in_worker` takes before `exact`.
_FRAMEWORKS = {
    "lightning.pytorch": ("ray_syncval.lightning._trainer", "lightning.pytorch"),
    "pytorch_lightning": ("ray_syncval.lightning._trainer", "pytorch_lightning"),
    "transformers.trainer": ("ray_syncval.transformers._trainer",),
}


@contextmanager
def frameworks_in_worker(*, exact: bool) -> Iterator[None]:
    """Enter each framework's block once the loop has imported it, so that we import none."""
    with ExitStack() as undo:
        for framework, (ours, *arguments) in _FRAMEWORKS.items():
            load = partial(_tolerantly, framework, exact, partial(_load, ours))
            enter = partial(_tolerantly, framework, exact, partial(_block, ours, *arguments, exact))
            # Our module may be the one that imports the framework, so wait until both are whole.
            undo.enter_context(while_imported(ours, partial(while_imported, framework, enter)))
            undo.enter_context(while_imported(framework, load))
        yield


def _load(ours: str) -> AbstractContextManager[object]:
    return nullcontext(import_module(ours))


def _block(ours: str, *arguments: object) -> Any:
    return import_module(ours).in_worker(*arguments)


def _tolerantly(framework: str, exact: bool, block: Callable[[], Any]) -> ExitStack:
    """A version that we do not support must run as it does under `TorchTrainer`."""
    undo = ExitStack()
    try:
        undo.enter_context(block())
    except Exception as error:
        if exact:
            warn(
                f"The validation of {framework} is left as it is, so its scores may count padded "
                f"rows, or be one rank's. {describe(error)}",
                name="inexact-validation",
            )
    return undo


def without_stale(metrics: dict[str, Any], stale: set[str], fix: str) -> dict[str, Any]:
    """A report without the values that a framework's callback has carried over."""
    if stale := stale & set(metrics):
        warn(
            f"{sorted(stale)} may come from other weights than the checkpoint's, and are left out "
            f"of such reports. {fix} Tune stops at a report that lacks its metric, unless "
            "TUNE_DISABLE_STRICT_METRIC_CHECKING=1 is set on the driver."
        )
    return {key: value for key, value in metrics.items() if key not in stale}


def random_states() -> list[Any]:
    """Those of Python, NumPy and torch, in a form that `==` compares."""
    of_torch = (each.get_state().numpy().tobytes() for each in _generators())
    return [random.getstate(), pickle.dumps(np.random.get_state()), *of_torch]


def set_random_states(states: list[Any]) -> None:
    of_python, of_numpy, *of_torch = states
    random.setstate(of_python)
    np.random.set_state(pickle.loads(of_numpy))
    for generator, state in zip(_generators(), of_torch, strict=False):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _generators() -> Iterator[torch.Generator]:
    yield torch.default_generator
    if torch.cuda.is_initialized():
        yield torch.cuda.default_generators[torch.cuda.current_device()]
