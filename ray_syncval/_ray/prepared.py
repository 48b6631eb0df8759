"""Learns which model the user's loop gave to `prepare_model`, without patching that function."""

from types import FrameType
from typing import Any

from ray_syncval._errors import SyncValError

_MODULE = "ray.train.v2.torch.train_loop_utils"
# `prepare_model` reaches our `get_context` through this many frames of Ray's, at most.
_DEPTH = 4


class PreparedModels:
    """`prepare_model` asks for the context, however it was imported, and so shows its frame.

    Once it has returned, the frame's `model` is the wrapped model that the user got.
    """

    def __init__(self) -> None:
        self._frames: list[FrameType] = []
        self._models: list[Any] = []

    def notice(self, frame: FrameType | None) -> None:
        for _ in range(_DEPTH):
            if frame is None:
                return
            if frame.f_code.co_name == "prepare_model" and frame.f_globals["__name__"] == _MODULE:
                if frame not in self._frames:
                    self._frames.append(frame)
                return
            frame = frame.f_back

    def only(self) -> Any:
        for frame in self._frames:
            model = frame.f_locals["model"]
            if not any(model is known for known in self._models):
                self._models.append(model)
        self._frames.clear()
        if len(self._models) == 1:
            return self._models[0]
        fix = (
            "drop `val_data` and `val_metrics`, call ray_syncval.validate(model, data, metrics) "
            "in the loop and report its result."
        )
        if not self._models:
            raise SyncValError(
                "`val_metrics` scores the model given to ray.train.torch.prepare_model, but none "
                f"went through it before this report. Call prepare_model, or {fix}"
            )
        raise SyncValError(
            f"{len(self._models)} models went through ray.train.torch.prepare_model, so it is not "
            f"clear which one `val_metrics` should score. To choose, {fix}"
        )
