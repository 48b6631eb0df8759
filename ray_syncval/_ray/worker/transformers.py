"""Ray's own helpers for Transformers: its loader of Ray Data, and the callback that reports."""

import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance, replaced
from ray_syncval._ray.context import origin_of
from ray_syncval._ray.worker.frameworks import without_stale

_RAYS = "ray.train.huggingface.transformers"
# Transformers logs these on a schedule of their own, and nobody ranks checkpoints by them.
_TRAINING_LOGS = {"loss", "grad_norm", "learning_rate", "num_input_tokens_seen"}
_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")


def ray_batches_in(loader: object) -> Any:
    """The Ray Data batches that Ray's `prepare_trainer` has wrapped in `loader`, or None."""
    dataset: Any = getattr(loader, "dataset", None)
    is_rays = is_instance(dataset, f"{_RAYS}._transformers_utils", "RayTorchIterableDataset")
    return dataset.data_iterable if is_rays and origin_of(dataset.data_iterable) else None


def fresh_reports() -> AbstractContextManager[None]:
    """Ray's callback reports the scores and the checkpoint of the step that has just saved."""
    from transformers.trainer_callback import CallbackHandler

    on_save: Any = CallbackHandler.on_save

    # Ray's module may be half imported now, so its callback is looked for when it is needed.
    def with_fresh_report(handler: Any, *args: Any, **kwargs: Any) -> Any:
        rays = getattr(sys.modules.get(_RAYS), "RayTrainReportCallback", None)
        if rays is None:
            return on_save(handler, *args, **kwargs)
        with replaced(rays, on_save=_of_this_step(rays.on_save)):
            return on_save(handler, *args, **kwargs)

    return replaced(CallbackHandler, on_save=with_fresh_report)


def _of_this_step(on_save: Callable[..., Any]) -> Callable[..., Any]:
    import ray.train
    import transformers.trainer

    def save(callback: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
        args.distributed_state.wait_for_everyone()  # Rank 0 may still be writing.
        # Ray takes the directory with the highest step, which an earlier run may have left.
        own = Path(args.output_dir, f"checkpoint-{state.global_step}")
        report = partial(_report, ray.train.report, args, state, callback.CHECKPOINT_NAME)
        with (
            replaced(
                transformers.trainer, get_last_checkpoint=lambda _: own if own.is_dir() else None
            ),
            replaced(ray.train, report=report),
        ):
            return on_save(callback, args, state, *rest, **kwargs)

    return save


def _report(
    report: Any, args: Any, state: Any, folder: str, metrics: dict[str, Any], checkpoint: Any
) -> None:
    if checkpoint is not None and args.should_save:
        saved = json.loads(Path(checkpoint.path, folder, "trainer_state.json").read_text())
        history = saved["log_history"]
        if _as_text(history) != _as_text(state.log_history[: len(history)]):
            raise SetupError(
                f"Another run has written to {args.output_dir!r}, so its weights are not the ones "
                "scored. Give each trial its own `output_dir`, such as a relative path."
            )
    fresh = {"epoch": state.epoch, "step": state.global_step}
    for entry in state.log_history:
        if entry.get("step") == state.global_step:
            fresh.update(entry)
    stale = set(_untimed(metrics)) - set(fresh) - _TRAINING_LOGS
    without_stale(metrics, stale, "Evaluate at every step that saves.")
    # Each rank has timed itself. Rank 0's timings will do.
    report(_untimed(fresh) if args.process_index else fresh, checkpoint)


def _untimed(log: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in log.items() if not key.endswith(_TIMINGS)}


def _as_text(history: list[dict[str, Any]]) -> str:
    """For comparing, since NaN is not equal to itself."""
    return json.dumps([*map(_untimed, history)], sort_keys=True)
