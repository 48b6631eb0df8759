"""`with_exact_validation`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance
from ray_syncval._base.warn import warning_names
from ray_syncval._ray.worker.lightning import evaluation_loops, package_of
from ray_syncval.lightning._loop import ExactLoop, Options, TrainingGuard

T = TypeVar("T")


def with_exact_validation(
    trainer: T,
    *,
    presharded: bool | Sequence[bool | None] | None = None,
    expected_rows: int | Sequence[int | None] | None = None,
    ignore_warnings: Collection[str] = (),
) -> T:
    """Make `fit`, `validate` and `test` log the epoch values that they would on one device.

    Every rank must make the call. The module and the callbacks stay as they are. Values logged from
    the steps, and torchmetrics objects, cover every row once, and are the same on every rank before
    any epoch-end hook runs. A later call replaces the options.

    Args:
        trainer: A `Trainer` from `lightning` or `pytorch_lightning`.
        presharded: As for `validate`, like `expected_rows`. Each is one value for all loaders, or a
            list with one for each.
        ignore_warnings: The names of warnings not to give.

    Returns:
        The same trainer, changed in place.

    Raises:
        SyncValError: If the trainer is set up in a way that would give a wrong number or hang.

    Example:
        >>> trainer = with_exact_validation(Trainer(max_epochs=10, logger=False))
    """
    package = package_of(trainer)
    if package is None:
        raise SetupError(f"Pass a Lightning Trainer, not {type(trainer).__name__}.")
    strategies = f"{package}.pytorch" if package == "lightning" else package
    strategy = cast(Any, trainer).strategy
    if is_instance(strategy, f"{strategies}.strategies", "DeepSpeedStrategy", "XLAStrategy"):
        raise SetupError(
            "Exact validation gives each rank its own batches, so it takes DDP and FSDP only, not "
            f"{type(strategy).__name__}."
        )
    options = Options(presharded, expected_rows, warning_names(ignore_warnings))
    loops = [ExactLoop(loop, options) for loop in evaluation_loops(trainer)]
    TrainingGuard(trainer, loops)
    return trainer


@contextmanager
def in_worker(package: str, exact: bool) -> Iterator[None]:
    """While the loop of one of our trainers runs, in a process that has imported `package`."""
    yield
