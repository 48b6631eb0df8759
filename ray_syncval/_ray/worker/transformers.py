"""Keeps a Transformers report to one step, and tells whether its evaluation was exact."""

import json
import shutil
from collections.abc import Sized
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance
from ray_syncval._ray.context import origin_of
from ray_syncval._ray.worker.doubts import (
    EXACT_MARK,
    Doubt,
    Metrics,
    has_running_statistics,
    without,
)

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments

_TRANSFORMERS = "ray.train.huggingface.transformers._transformers_utils"
# Transformers logs these on a schedule of their own, and nobody ranks checkpoints by them.
_TRAINING_LOGS = {"loss", "grad_norm", "learning_rate", "num_input_tokens_seen"}
TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")
# The endings of the names of models that have one loss for each row.
_BY_ROW = (
    "ForAudioClassification",
    "ForImageClassification",
    "ForMultipleChoice",
    "ForQuestionAnswering",
    "ForSequenceClassification",
    "ForVideoClassification",
)


def ray_batches_in(loader: object) -> Any:
    """The Ray Data batches that Ray's `prepare_trainer` has wrapped in `loader`, or None."""
    dataset: Any = getattr(loader, "dataset", None)
    is_rays = is_instance(dataset, _TRANSFORMERS, "RayTorchIterableDataset")
    return dataset.data_iterable if is_rays and origin_of(dataset.data_iterable) else None


def fresh_metrics(frame: FrameType, metrics: Metrics) -> Metrics:
    names = frame.f_locals
    state = names["state"]
    if names["checkpoint"] is not None:
        _require_own_checkpoint(
            names["args"], state, Path(names["source_ckpt_path"]), Path(names["target_ckpt_path"])
        )
    fresh = {"epoch": state.epoch, "step": state.global_step}
    for entry in state.log_history:
        if entry.get("step") == state.global_step:
            fresh.update(entry)
    stale = set(_untimed(metrics)) - set(fresh) - _TRAINING_LOGS
    without(metrics, stale, "Evaluate at every step that saves.")
    # Each rank has timed itself. Rank 0's timings will do.
    return _untimed(fresh) if names["args"].process_index else fresh


def _require_own_checkpoint(
    args: "TrainingArguments", state: "TrainerState", taken: Path, copy: Path
) -> None:
    """Ray copies the directory with the highest step, which an earlier run may have left."""
    own = taken.with_name(f"checkpoint-{state.global_step}")
    if taken != own:
        shutil.rmtree(copy)
        if not args.should_save and not own.is_dir():
            return
        shutil.copytree(own, copy)
    if args.should_save:
        saved = json.loads((copy / "trainer_state.json").read_text())["log_history"]
        if _as_text(saved) != _as_text(state.log_history[: len(saved)]):
            raise SetupError(
                f"Another run has written to {str(own)!r}, so its weights are not the ones scored. "
                "Give each trial its own `output_dir`, such as a relative path."
            )


def _untimed(log: Metrics) -> Metrics:
    return {key: value for key, value in log.items() if not key.endswith(TIMINGS)}


def _as_text(history: list[Metrics]) -> str:
    """For comparing, since NaN is not equal to itself."""
    return json.dumps([*map(_untimed, history)], sort_keys=True)


def doubt_of_trainer(trainer: Any) -> Doubt | None:
    """What is wrong with the trainer's last evaluation or prediction, if it has made one."""
    loader = getattr(getattr(trainer, "callback_handler", None), "eval_dataloader", None)
    if loader is None or getattr(trainer, EXACT_MARK, False):
        return None
    faults = _faults_of_split(trainer, getattr(loader, "dataset", None))
    if not type(trainer.model).__name__.endswith(_BY_ROW):
        faults.append(
            "the loss is a mean of batch means, which is not the loss per token unless all rows "
            "have equally many"
        )
    ranks = trainer.args.world_size
    if ranks > 1 and has_running_statistics(trainer.model):
        faults.append("each rank scores with its own BatchNorm statistics")
    if ranks > 1 and _scales_loss(trainer):
        faults.append(
            f"with average_tokens_across_devices the loss may be {ranks} times too large, as it is "
            "if the model ignores `num_items_in_batch`"
        )
    if not faults:
        return None
    fix = (
        "It has its own `evaluation_loop`, so report what ray_syncval.validate(model, data, "
        "metrics) returns."
        if has_own_loop(trainer)
        else "Add `trainer = ray_syncval.transformers.with_exact_evaluation(trainer)` before it is "
        "used."
    )
    logged = (key for entry in trainer.state.log_history for key in _untimed(entry))
    return Doubt(
        "Transformers",
        f"The evaluation of the Transformers trainer is not exact: {'; '.join(faults)}. {fix}",
        frozenset({"eval_loss", "test_loss", *(key for key in logged if key.startswith("eval_"))}),
    )


def has_own_loop(trainer: Any) -> bool:
    """Whether a subclass has overridden `evaluation_loop`."""
    from transformers import Trainer

    return type(trainer).evaluation_loop is not Trainer.evaluation_loop


def _scales_loss(trainer: Any) -> bool:
    """Whether it multiplies by the number of ranks, trusting the loss to have divided by that."""
    is_trusted = getattr(trainer, "model_accepts_loss_kwargs", False) or getattr(
        trainer, "compute_loss_func", None
    )
    return bool(is_trusted and getattr(trainer.args, "average_tokens_across_devices", False))


def _faults_of_split(trainer: Any, dataset: object) -> list[str]:
    ranks, batch = trainer.args.world_size, trainer.args.eval_batch_size
    if ranks == 1:
        return []
    if not isinstance(dataset, Sized) or is_instance(
        dataset, "torch.utils.data", "IterableDataset"
    ):
        return [f"nothing shows that {ranks} ranks score every row of a stream once"]
    rows, lap = len(dataset), ranks * batch
    # Whole batches of repeated rows are cut off again, but not by the trainer that generates.
    cuts = not is_instance(trainer, "transformers.trainer_seq2seq", "Seq2SeqTrainer")
    if rows % lap == 0 or (cuts and rows % batch == 0 and not trainer.args.dataloader_drop_last):
        return []
    read = (rows // lap + (not trainer.args.dataloader_drop_last)) * lap
    return [f"{ranks} ranks read {read} rows of a set of {rows}"]
