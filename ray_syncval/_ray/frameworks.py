"""Keeps Ray's own framework callbacks from reporting scores of earlier steps.

A callback is known by its frame, so nothing is patched and no framework is imported.
"""

import inspect
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from ray_syncval._errors import SyncValError
from ray_syncval._log import warn_once
from ray_syncval._ray.inputs import origin_of
from ray_syncval._ray.lightning_logs import stale_keys

Metrics = dict[str, Any]
_TRANSFORMERS = "ray.train.huggingface.transformers._transformers_utils"
# Transformers logs these on a schedule of their own, and nobody ranks checkpoints by them.
_TRAINING_LOGS = {"loss", "grad_norm", "learning_rate", "num_input_tokens_seen"}
_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")


def fresh_metrics(metrics: Metrics) -> Metrics:
    """`metrics` without the values that the calling callback carried over from earlier steps."""
    for frame in _callers(inspect.currentframe()):
        if refresh := _CALLBACKS.get((frame.f_globals.get("__name__"), frame.f_code.co_name)):
            return refresh(frame, metrics)
    return metrics


def ray_batches_in(loader: Any) -> Any:
    """The Ray Data batches that Ray's `prepare_trainer` has wrapped in `loader`, or None."""
    wrapper = getattr(sys.modules.get(_TRANSFORMERS), "RayTorchIterableDataset", ())
    dataset: Any = getattr(loader, "dataset", None)
    batches = dataset.data_iterable if isinstance(dataset, wrapper) else None
    return batches if origin_of(batches) else None


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def _without(metrics: Metrics, stale: set[str], fix: str) -> Metrics:
    if stale := stale & set(metrics):
        warn_once(
            f"{sorted(stale)} may come from other weights than the checkpoint's, and are left out "
            f"of such reports. {fix} Tune stops at a report that lacks its metric, unless "
            "TUNE_DISABLE_STRICT_METRIC_CHECKING=1 is set on the driver."
        )
    return {key: value for key, value in metrics.items() if key not in stale}


def _lightning(frame: FrameType, metrics: Metrics) -> Metrics:
    return _without(
        metrics,
        stale_keys(frame.f_locals["trainer"]) - {"epoch", "step"},
        "Log a score at the end of every reported epoch: in the validation loop, or in a callback "
        "before RayTrainReportCallback. The module's own `on_train_epoch_end` runs after it.",
    )


def _keras(frame: FrameType, metrics: Metrics) -> Metrics:
    """At the end of training, the logs are the last epoch's, but the weights may be the best's."""
    own = frame.f_locals["self"]
    if frame.f_locals["when"] != "train_end":
        return metrics
    holders: Any = (caller.f_locals.get("self") for caller in _callers(frame))
    callbacks: Any = next((h.callbacks for h in holders if type(h).__name__ == "CallbackList"), [])
    for callback in callbacks:
        if callback is own:
            break
        restored = getattr(callback, "restore_best_weights", False) and callback.best_weights
        if restored and callback.best_epoch != own.model.history.epoch[-1]:
            return _without(
                metrics, set(metrics), "Put ReportCheckpointCallback before EarlyStopping."
            )
    return metrics


def _transformers(frame: FrameType, metrics: Metrics) -> Metrics:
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
    _without(metrics, stale, "Evaluate at every step that saves.")
    # Each rank has timed itself. Rank 0's timings will do.
    return _untimed(fresh) if names["args"].process_index else fresh


def _require_own_checkpoint(args: Any, state: Any, taken: Path, copy: Path) -> None:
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
            raise SyncValError(
                f"Another run has written to {str(own)!r}, so its weights are not the ones scored. "
                "Give each trial its own `output_dir`, such as a relative path."
            )


def _untimed(log: Metrics) -> Metrics:
    return {key: value for key, value in log.items() if not key.endswith(_TIMINGS)}


def _as_text(history: list[Metrics]) -> str:
    """For comparing, since NaN is not equal to itself."""
    return json.dumps([*map(_untimed, history)], sort_keys=True)


_CALLBACKS: dict[tuple[Any, str], Callable[[FrameType, Metrics], Metrics]] = {
    ("ray.air.integrations.keras", "_handle"): _keras,
    ("ray.train.lightning._lightning_utils", "on_train_epoch_end"): _lightning,
    ("ray.train.tensorflow.keras", "_handle"): _keras,
    (_TRANSFORMERS, "on_save"): _transformers,
}
