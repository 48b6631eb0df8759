"""`with_exact_evaluation`: puts `validate` in the place of a Trainer's evaluation loop."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import replaced
from ray_syncval._base.warn import caveat, process_warnings, warning_names
from ray_syncval._ray.worker.doubts import INEXACT
from ray_syncval._ray.worker.transformers import TIMINGS, has_own_loop
from ray_syncval.transformers._evaluation import Evaluation

T = TypeVar("T", bound=Trainer)


def with_exact_evaluation(trainer: T, *, ignore_warnings: Collection[str] = ()) -> T:
    """Make `evaluate` and `predict` score every row once, with the loss weighted by token.

    Every rank must make the call. Evaluations during training change too, and with them what
    `metric_for_best_model`, `EarlyStoppingCallback` and Ray's callback see.

    Args:
        trainer: A `Trainer`, or a subclass such as `Seq2SeqTrainer`.
        ignore_warnings: The names of warnings not to give.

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
    vars(trainer)["_ignored_warnings"] = warning_names(ignore_warnings)
    if isinstance(trainer, _Exact):
        return trainer
    kind = type(trainer)
    if has_own_loop(trainer):
        raise SetupError(
            f"{kind.__name__} has its own `evaluation_loop`, which exact evaluation would replace. "
            "Call ray_syncval.validate from it instead."
        )
    if getattr(trainer.args, "use_legacy_prediction_loop", False):
        raise SetupError("Exact evaluation needs use_legacy_prediction_loop=False.")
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
    _ignored_warnings: frozenset[str]
    # "evaluate" or "predict", while one of them runs.
    _exact_call: str | None = None
    # The names of the last pass's scores, if its steps asked for the other ranks' values.
    _beside_gathered: set[str] | None = None

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, _exact_call="evaluate"):
            return super().evaluate(*args, **kwargs)

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """A subclass may log a mean of what its steps gathered, as TRL's trainers do."""
        exact, self._beside_gathered = self._beside_gathered, None
        super().log(logs, *args, **kwargs)
        if exact is None or not self._exact_call or self.args.process_index:
            return
        added = self.state.log_history[-1].keys() - exact
        if own := sorted(k for k in added if k.startswith("eval_") and not k.endswith(TIMINGS)):
            with process_warnings.ignoring(self._ignored_warnings):
                caveat(
                    INEXACT,
                    f"The trainer's steps gather values, and get their own rank's only, so {own} "
                    f"may not be exact. {sorted(exact)} are. Work such a value out in "
                    "`compute_metrics`.",
                )

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, _exact_call="predict"):
            return super().predict(*args, **kwargs)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._leaving_loaders_whole():
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._leaving_loaders_whole():
            return super().get_test_dataloader(*args, **kwargs)

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_eval_sampler(*args, **kwargs)
        # It would put the predictions out of the dataset's order.
        return None if self._exact_call and isinstance(sampler, LengthGroupedSampler) else sampler

    @contextmanager
    def _leaving_loaders_whole(self) -> Iterator[None]:
        """During an exact call, Accelerate does not split and pad them."""
        if not self._exact_call:
            yield
            return
        unprepared: Callable[..., Any] = lambda loader, *_, **__: loader  # noqa: E731
        with (
            replaced(self.accelerator, prepare=unprepared, prepare_data_loader=unprepared),
            # Loaders with persistent workers are cached, and the two kinds must not mix.
            replaced(self, _eval_dataloaders=vars(self).setdefault("_whole_loaders", {})),
        ):
            yield

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not self._exact_call:
            return super().evaluation_loop(dataloader, *options)
        # Given no batches, the usual loop only readies the model and the optimizer.
        nothing: Any = []
        output = super().evaluation_loop(DataLoader(nothing), *options)
        self.callback_handler.eval_dataloader = dataloader
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        # A subclass that scores the predictions itself asks for them with no `compute_metrics`.
        predicts = self._exact_call == "predict" or (
            self.compute_metrics is None and not prediction_loss_only
        )
        evaluation = Evaluation(self, prediction_loss_only, ignore_keys, predicts)
        with process_warnings.ignoring(self._ignored_warnings):
            scores, fields = evaluation.run(dataloader)
        prefix = f"{metric_key_prefix}_"
        named = {prefix + name.removeprefix(prefix): score for name, score in scores.items()}
        if evaluation.has_gathered and self.args.world_size > 1:
            self._beside_gathered = set(named)
        return output._replace(metrics={**named, **(output.metrics or {})}, **fields)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        # Next, Ray's callback copies the directory on every rank. Rank 0 may still be writing it.
        self.accelerator.wait_for_everyone()


@contextmanager
def in_worker(exact: bool) -> Iterator[None]:
    """What changes for every Trainer while the loop of a `SyncValTrainer` runs."""
    yield
