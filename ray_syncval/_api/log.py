"""`log`."""

from collections.abc import Mapping
from typing import Any

from ray_syncval._base.errors import SetupError
from ray_syncval._ray.context import current_context


def log(values: Mapping[str, Any]) -> None:
    """Record values between two reports, such as the training loss at every step.

    It is no iteration: no scheduler, stopper or table sees it, and it starts no validation. It
    waits neither for other ranks nor for the device, and any rank may call it, however often.

    A key's nth value is reduced over the ranks that logged it, by the trainer's `reduce`. It goes
    to TensorBoard and to `log-*.jsonl` in the trial's directory, by the next report at the latest.

    Args:
        values: Numbers, text or small tensors by name, in nested dicts too. At most 8 KiB a call.

    Raises:
        SetupError: Outside the loop of one of our trainers, or for a value of another kind.

    Example:
        >>> def train_loop():
        ...     for step in range(100):
        ...         log({"train_loss": 1 / (step + 1)})
        >>> result = SyncValTrainer(train_loop).fit()
        >>> len(Path(result.path, "log-000000.jsonl").read_text().splitlines())
        100
    """
    session = current_context().session
    if session is None:
        raise SetupError(
            "`log` writes to a trial's directory, so it works only in the training function of a "
            "SyncValTrainer. Elsewhere, reduce with `reduce_metrics` and use a logger of your own."
        )
    session.log(values)
