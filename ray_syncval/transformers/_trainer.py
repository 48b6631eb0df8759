"""`with_exact_evaluation`: puts `validate` in the place of a Trainer's evaluation loop."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import DataLoader
from transformers import Trainer

from ray_syncval._base.errors import SetupError
from ray_syncval._base.patching import replaced
from ray_syncval.transformers._evaluation import Evaluation

T = TypeVar("T", bound=Trainer)


def with_exact_evaluation(trainer: T) -> T:
    """Make `trainer.evaluate` score every row once, with the loss weighted by token.

    Every rank must make the call. Evaluations during training change too, and with them what
    `metric_for_best_model`, `EarlyStoppingCallback` and Ray's callback see. `predict` does not.

    Returns:
        The same trainer, changed in place.

    Raises:
        SyncValError: If the trainer is set up in a way that would give a wrong number or hang.

    Example:
        >>> trainer = with_exact_evaluation(Trainer(model, arguments, eval_dataset=rows))
        >>> "eval_loss" in trainer.evaluate()
        True
    """
    if not isinstance(trainer, Trainer):
        raise SetupError(f"Pass a transformers.Trainer, not {type(trainer).__name__}.")
    if isinstance(trainer, _Exact):
        return trainer
    kind = type(trainer)
    if kind.evaluation_loop is not Trainer.evaluation_loop:
        raise SetupError(
            f"{kind.__name__} has its own `evaluation_loop`, which exact evaluation would replace. "
            "Call ray_syncval.validate from it instead."
        )
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    shares_batches = any(getattr(layout, f"{way}_enabled", False) for way in ("tp", "cp", "sp"))
    if trainer.is_deepspeed_enabled or shares_batches:
        raise SetupError(
            "Exact evaluation gives each rank its own batches, so it takes plain, DDP and FSDP "
            "models only, not DeepSpeed or tensor, context or sequence parallelism."
        )
    trainer.__class__ = type(kind.__name__, (_Exact, kind), {})
    return trainer


class _Exact(Trainer):
    """Goes before the user's class among the bases."""

    _syncval_exact = True
    _is_evaluating = False

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, _is_evaluating=True):
            return super().evaluate(*args, **kwargs)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """During `evaluate`, the loader as it is before Accelerate splits and pads it."""
        if not self._is_evaluating:
            return super().get_eval_dataloader(*args, **kwargs)
        vars(self).setdefault("_whole_loaders", {})
        unprepared: Callable[..., Any] = lambda loader, *_, **__: loader  # noqa: E731
        with (
            replaced(self.accelerator, prepare=unprepared, prepare_data_loader=unprepared),
            # Loaders with persistent workers are cached, and the two kinds must not mix.
            replaced(self, _eval_dataloaders=vars(self)["_whole_loaders"]),
        ):
            return super().get_eval_dataloader(*args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not self._is_evaluating or description == "Prediction":
            return super().evaluation_loop(dataloader, *options)
        # Given no batches, the usual loop only readies the model and the optimizer.
        nothing: Any = []
        output = super().evaluation_loop(DataLoader(nothing), *options)
        self.callback_handler.eval_dataloader = dataloader
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        scores, rows = Evaluation(self, prediction_loss_only, ignore_keys).run(dataloader)
        prefix = f"{metric_key_prefix}_"
        named = {prefix + name.removeprefix(prefix): score for name, score in scores.items()}
        return output._replace(metrics={**named, **(output.metrics or {})}, num_samples=rows)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        # Next, Ray's callback copies the directory on every rank. Rank 0 may still be writing it.
        self.accelerator.wait_for_everyone()
