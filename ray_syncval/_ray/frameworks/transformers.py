"""Keeps the scores and the checkpoint that Ray's Transformers callback reports to one step."""

import json
import shutil
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from ray_syncval._base.errors import SetupError
from ray_syncval._base.optional import is_instance
from ray_syncval._ray.frameworks.stale import Metrics, without
from ray_syncval._ray.inputs import origin_of

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments

_TRANSFORMERS = "ray.train.huggingface.transformers._transformers_utils"
# Transformers logs these on a schedule of their own, and nobody ranks checkpoints by them.
_TRAINING_LOGS = {"loss", "grad_norm", "learning_rate", "num_input_tokens_seen"}
_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")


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
    return {key: value for key, value in log.items() if not key.endswith(_TIMINGS)}


def _as_text(history: list[Metrics]) -> str:
    """For comparing, since NaN is not equal to itself."""
    return json.dumps([*map(_untimed, history)], sort_keys=True)
