"""Puts exact evaluation into a trainer: one that the user passes, or all those of a worker."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import replaced, require_version
from ray_syncval._base.warn import warning_names
from ray_syncval._data.observer import left_alone
from ray_syncval.lightning._callback import TrialHooks
from ray_syncval.lightning._loop import ExactLoop, Options
from ray_syncval.lightning._metrics import LiveMetrics

T = TypeVar("T")
_PACKAGES = ("lightning", "pytorch_lightning")


def with_exact_validation(
    trainer: T,
    *,
    presharded: bool | Sequence[bool | None] | None = None,
    expected_rows: int | Sequence[int | None] | None = None,
    ignore_warnings: Collection[str] = (),
) -> T:
    """Make `fit`, `validate` and `test` log the epoch values that they would on one device.

    `SyncValTrainer` does this itself, so call it without Ray, or to give options. Every rank must
    make the call. Values logged from the steps, torchmetrics objects and lists of outputs cover
    every row once, and are the same on every rank before any epoch-end hook runs. Where that cannot
    be, Lightning's own evaluation runs, with a warning. A later call replaces the options.

    Args:
        trainer: A `Trainer` from `lightning` or `pytorch_lightning`.
        presharded: As for `validate`, like `expected_rows`. Each is one value for all loaders, or a
            list with one for each.
        ignore_warnings: The names of warnings not to give.

    Returns:
        The same trainer, changed in place.

    Raises:
        SyncValError: If a step fails on any rank, or the data does not fit the options.

    Example:
        >>> trainer = with_exact_validation(Trainer(max_epochs=10, logger=False))
    """
    kinds = [kind for kind in type(trainer).__mro__ if kind.__name__ == "Trainer"]
    packages = {kind.__module__.partition(".")[0] for kind in kinds}.intersection(_PACKAGES)
    if not packages:
        raise SetupError(f"Pass a Lightning Trainer, not {type(trainer).__name__}.")
    require_version(packages.pop())
    ignored = warning_names(ignore_warnings)
    _Exact(trainer, Options(presharded, expected_rows, ignored, is_asked_for=True))
    return trainer


class _Exact:
    """Takes over a trainer's evaluation loops, and splits merged metrics before it trains on."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._training = trainer.fit_loop.epoch_loop
        earlier = getattr(self._training.advance, "__self__", None)
        self._metrics: LiveMetrics = getattr(earlier, "_metrics", None) or LiveMetrics(trainer)
        for loop in (self._training.val_loop, trainer.validate_loop, trainer.test_loop):
            ExactLoop(loop, options, self._metrics)
        self._training.advance = self.advance

    def advance(self, *args: Any, **kwargs: Any) -> Any:
        if self._metrics.are_whole:
            self._metrics.split(self._training.trainer.global_rank)
        return type(self._training).advance(self._training, *args, **kwargs)


@contextmanager
def in_worker(package: str, exact: bool) -> Iterator[None]:
    """While the loop of one of our trainers runs, in a process that has imported `package`."""
    require_version(package.partition(".")[0])
    pl = import_module(package)
    # Each package takes only callbacks of its own class.
    hooks = type("SyncValHooks", (TrialHooks, pl.Callback), {})

    def extended(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            if exact and "advance" not in vars(trainer.fit_loop.epoch_loop):
                _Exact(trainer, Options())
            is_nested = any(isinstance(each, TrialHooks) for each in trainer.callbacks)
            with nullcontext() if is_nested else hooks().attached(trainer):
                return method(trainer, *args, **kwargs)

        return call

    @wraps(predict := pl.Trainer.predict)
    def predict_as_it_is(*args: Any, **kwargs: Any) -> Any:
        with left_alone():
            return predict(*args, **kwargs)

    names = "fit", "validate", "test", "save_checkpoint"
    methods = {name: extended(getattr(pl.Trainer, name)) for name in names}
    with replaced(pl.Trainer, **methods, predict=predict_as_it_is):
        yield
