# mypy: allow-untyped-calls
"""Where we hook into a Trainer: its `evaluation_loop`, and in a worker its checkpoints too."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import transformers.trainer
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_pt_utils import LengthGroupedSampler

from ray_syncval._base.errors import LimitError, RankError, SetupError
from ray_syncval._base.libraries import replaced
from ray_syncval._base.warn import process_warnings, warn, warning_names
from ray_syncval._checkpoints.settings import Resume, built_with
from ray_syncval._data.observer import left_alone, samplers_left_alone
from ray_syncval._ray.context import origin_of, training_config
from ray_syncval._ray.worker.transformers import fresh_reports, ray_batches_in
from ray_syncval._validation.hooks import Hooks
from ray_syncval.transformers._evaluation import Evaluation
from ray_syncval.transformers._steps import mean_of, watched, weighed
from ray_syncval.transformers._sums import keep_sums

T = TypeVar("T", bound=Trainer)
_RECORD = "syncval_settings.json"


def with_exact_evaluation(trainer: T, *, ignore_warnings: Collection[str] = ()) -> T:
    """Make `evaluate` and `predict` score every row once, as one process would.

    `SyncValTrainer` does this by itself, so the call is for other launchers, such as `torchrun`.
    Every rank must make it. Evaluations during training change too, and with them what
    `metric_for_best_model` and `EarlyStoppingCallback` see.

    Args:
        trainer: A `Trainer`, or a subclass such as `Seq2SeqTrainer` or TRL's.
        ignore_warnings: The names of warnings not to give.

    Returns:
        The same trainer, changed in place.

    Example:
        >>> trainer = with_exact_evaluation(Trainer(model, arguments, eval_dataset=rows))
        >>> "eval_loss" in trainer.evaluate()
        True
    """
    if not isinstance(trainer, Trainer):
        raise SetupError(f"Pass a transformers.Trainer, not {type(trainer).__name__}.")
    _make_exact(trainer, warning_names(ignore_warnings))
    vars(trainer)["_get_eval_sampler"] = partial(_ungrouped_sampler, trainer)
    return trainer


@contextmanager
def in_worker(exact: bool) -> Iterator[None]:
    """What changes for every Trainer while the loop of a `SyncValTrainer` runs."""
    with fresh_reports(), _keeping_mutations(), _building_exact() if exact else nullcontext():
        yield


@contextmanager
def _building_exact() -> Iterator[None]:
    build, eval_loader = Trainer.__init__, Trainer.get_eval_dataloader

    @wraps(build)
    def build_exact(trainer: Any, *args: Any, **kwargs: Any) -> None:
        build(trainer, *args, **kwargs)
        _make_exact(trainer)
        trainer.accelerator.prepare_data_loader = partial(
            _prepare_own, trainer.accelerator.prepare_data_loader
        )

    def for_any_loop(*args: Any, **kwargs: Any) -> Any:
        """Outside `evaluation_loop`, this loader serves a validation that is written by hand."""
        loader = eval_loader(*args, **kwargs)
        if (sampler := getattr(loader, "batch_sampler", None)) is not None:
            samplers_left_alone.discard(sampler)
        return loader

    with replaced(Trainer, __init__=build_exact, get_eval_dataloader=for_any_loop):
        yield


def _prepare_own(prepare: Any, *args: Any, **kwargs: Any) -> Any:
    """A trainer's other reads, such as DPO's of its reference model, are no validation."""
    loader = prepare(*args, **kwargs)
    if (sampler := getattr(loader, "batch_sampler", None)) is not None:
        samplers_left_alone.add(sampler)
    return loader


@contextmanager
def _keeping_mutations() -> Iterator[None]:
    """A resumed optimizer and scheduler keep the settings that this run gave them anew."""
    save, load = Trainer._save_optimizer_and_scheduler, Trainer._load_optimizer_and_scheduler
    train, begin = Trainer.train, CallbackHandler.on_train_begin
    module: Any = transformers.trainer
    load_engine, early = module.deepspeed_load_checkpoint, []

    def steered(holder: Any) -> dict[str, Any]:
        return {"optimizer": holder.optimizer, "scheduler": holder.lr_scheduler}

    def resume_of(holder: Any) -> Resume:
        return Resume(steered(holder), config=training_config())

    @wraps(train)
    def training(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        def loading_engine(*args: Any, **kwargs: Any) -> Any:
            """DeepSpeed loads the optimizer with the model, before the Trainer's own load."""
            early.append(resume_of(trainer))
            return load_engine(*args, **kwargs)

        try:
            with replaced(module, deepspeed_load_checkpoint=loading_engine):
                return train(trainer, *args, **kwargs)
        finally:
            early.clear()

    def noting(handler: Any, *args: Any, **kwargs: Any) -> Any:
        resume_of(handler)  # Notes what they were built with, before training changes it.
        return begin(handler, *args, **kwargs)

    def saving(trainer: Any, output_dir: str) -> None:
        save(trainer, output_dir)
        if trainer.args.should_save:
            record = built_with(steered(trainer), training_config())
            Path(output_dir, _RECORD).write_text(json.dumps(record))

    def loading(trainer: Any, checkpoint: str | None) -> None:
        resume = early.pop() if early else resume_of(trainer)
        load(trainer, checkpoint)
        if checkpoint is not None:
            record = Path(checkpoint, _RECORD)
            resume.finish(json.loads(record.read_text()) if record.exists() else None)

    with (
        replaced(CallbackHandler, on_train_begin=noting),
        replaced(Trainer, train=training),
        replaced(
            Trainer, _save_optimizer_and_scheduler=saving, _load_optimizer_and_scheduler=loading
        ),
    ):
        yield


def _ungrouped_sampler(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Rows that are grouped by length would put the predictions out of the dataset's order."""
    sampler = type(trainer)._get_eval_sampler(trainer, *args, **kwargs)
    return None if isinstance(sampler, LengthGroupedSampler) else sampler


def _make_exact(trainer: Any, ignored: Collection[str] = ()) -> None:
    vars(trainer)["evaluation_loop"] = partial(_outer_loop, trainer, ignored)
    if getattr(trainer.args, "use_legacy_prediction_loop", False):
        _doubt(trainer, "It is set to use_legacy_prediction_loop.")


def _outer_loop(trainer: Any, ignored: Collection[str], *args: Any, **kwargs: Any) -> Any:
    """A subclass's own loop runs, and is exact where it calls the Trainer's."""
    usual, calls = Trainer.evaluation_loop, []

    def loop(holder: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append(holder)
        with replaced(Trainer, evaluation_loop=usual):
            return _exact_loop(holder, *args, **kwargs)

    with process_warnings.ignoring(ignored), replaced(Trainer, evaluation_loop=loop), left_alone():
        output = type(trainer).evaluation_loop(trainer, *args, **kwargs)
        if not calls:
            _doubt(trainer, "Its `evaluation_loop` does not call the Trainer's.")
    return output


def _exact_loop(
    trainer: Any,
    dataloader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> Any:
    if prediction_loss_only is None:
        prediction_loss_only = trainer.args.prediction_loss_only
    prefix = f"{metric_key_prefix}_"

    def usual(loader: Any) -> Any:
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        return Trainer.evaluation_loop(trainer, loader, *options)

    if trainer.args.world_size == 1:
        with _noting_prediction(trainer) as given:
            output, losses = _alone(trainer, dataloader, usual, f"{prefix}loss")
        keep_sums(trainer, dataloader, output.metrics, prefix, losses, *given)
        return output
    # While it trains, what failed once would fail again.
    failed = vars(trainer).setdefault("_inexact_because", {}) if trainer.is_in_train else {}
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    if any(getattr(layout, f"{way}_enabled", False) for way in ("tp", "cp", "sp")):
        failed[prefix] = "It uses tensor, context or sequence parallelism."
    if not (reason := failed.get(prefix)):
        # Given no batches, the usual loop only readies the model and the optimizer.
        with replaced(trainer, gather_function=trainer.gather_function):
            timings = usual(DataLoader([], generator=torch.Generator())).metrics  # type: ignore[arg-type]
        trainer.callback_handler.eval_dataloader = dataloader
        hooks = _hooks_of(trainer)
        evaluation = Evaluation(trainer, hooks, dataloader, prediction_loss_only, ignore_keys)
        try:
            evaluation.run()
        except (SetupError, RankError, LimitError) as error:
            if (origin := origin_of(ray_batches_in(dataloader))) and origin.split == "exact":
                raise  # The usual loop would hang on shards of unequal length.
            reason = failed[prefix] = str(error)
        else:
            with _noting_prediction(trainer) as given:
                output, losses = evaluation.output(predicts=description == "Prediction")
            named = {prefix + name.removeprefix(prefix): v for name, v in output.metrics.items()}
            keep_sums(trainer, dataloader, named, prefix, losses, *given)
            return output._replace(metrics={**named, **timings})
    output = usual(dataloader)  # If the fault was the user's, this raises it as it is.
    _doubt(trainer, reason)
    return output


def _hooks_of(trainer: Any) -> Hooks:
    hooks: Hooks | None = vars(trainer).get("_syncval_hooks")
    if hooks is None or hooks.model is not trainer.model:
        steps = "prediction_step", "preprocess_logits_for_metrics"
        hooks = trainer._syncval_hooks = Hooks({"self": trainer}, trainer.model, steps)
    return hooks


@contextmanager
def _noting_prediction(trainer: Any) -> Iterator[list[Any]]:
    """The list's one item becomes what `compute_metrics` gets, if that is all rows at once."""
    given, compute = [None], trainer.compute_metrics

    def noting(prediction: Any) -> Any:
        given[0] = prediction
        with replaced(trainer, compute_metrics=compute):
            return compute(prediction)

    is_whole = compute is not None and not trainer.args.batch_eval_metrics
    with replaced(trainer, compute_metrics=noting) if is_whole else nullcontext():
        yield given


def _alone(trainer: Any, loader: Any, usual: Callable[[Any], Any], loss_name: str) -> Any:
    """In one process every row counts once. Only the loss may still depend on the batches."""
    step, found = trainer.prediction_step, []

    def noting(*args: Any, **kwargs: Any) -> Any:
        result, loss = watched(step, *args, **kwargs)
        found.append(loss)
        return result

    with replaced(trainer, prediction_step=noting):
        output = usual(loader)
    size = trainer.args.eval_batch_size
    rows = np.clip(output.num_samples - size * np.arange(len(found)), 0, size)
    losses, is_by_label = weighed(trainer, found, rows.tolist())
    if is_by_label and any(found):
        output.metrics[loss_name] = mean_of(losses)
    return output, losses


def _doubt(trainer: Any, reason: str) -> None:
    if trainer.args.world_size > 1 and trainer.args.process_index == 0:
        warn(
            f"{type(trainer).__name__} evaluates in its own way, so its scores may count padded "
            f"rows, and its loss may be scaled by the number of ranks. {reason} For an exact "
            "score, remove that cause, or report what ray_syncval.validate returns.",
            name="inexact-validation",
        )
