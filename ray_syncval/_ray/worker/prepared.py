"""Learns which model the user's loop gave to `prepare_model`, without patching that function."""

from itertools import islice
from types import FrameType

from torch import nn

from ray_syncval._base.errors import SetupError
from ray_syncval._ray.contract import PREPARE_MODEL
from ray_syncval._ray.stack import callers

# `prepare_model` reaches our `get_context` through Ray's frames, and is among this many.
_DEPTH = 6


class PreparedModels:
    """`prepare_model` asks for the context, however it was imported, and so shows its frame.

    Once it has returned, the frame's `model` is the wrapped model that the user got.
    """

    def __init__(self) -> None:
        self._frames: list[FrameType] = []
        self._models: list[nn.Module] = []

    def notice(self) -> None:
        code = PREPARE_MODEL.code()
        for frame in islice(callers(), _DEPTH):
            if frame.f_code is code and frame not in self._frames:
                self._frames.append(frame)

    def only(self) -> nn.Module:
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
            raise SetupError(
                "`val_metrics` scores the model given to ray.train.torch.prepare_model, but none "
                f"went through it before this report. Call prepare_model, or {fix}"
            )
        raise SetupError(
            f"{len(self._models)} models went through ray.train.torch.prepare_model, so it is not "
            f"clear which one `val_metrics` should score. To choose, {fix}"
        )
