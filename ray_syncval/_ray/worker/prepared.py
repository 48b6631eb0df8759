"""Learns which model the user's loop gave to `prepare_model`, without patching that function."""

from itertools import islice
from types import FrameType
from weakref import WeakSet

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

    def __init__(self, *, keeps: bool) -> None:
        """Unless it `keeps` them, a model that the loop lets go of is freed."""
        self._frames: list[FrameType] = []
        self._models: WeakSet[nn.Module] = WeakSet()
        self._kept: set[nn.Module] | None = set() if keeps else None

    def notice(self) -> None:
        code = PREPARE_MODEL.code()
        for frame in islice(callers(), _DEPTH):
            if frame.f_code is code and frame not in self._frames:
                self.all()  # The earlier call has returned, and its frame holds its model.
                self._frames.append(frame)

    def all(self) -> list[nn.Module]:
        for frame in self._frames:
            if isinstance(model := frame.f_locals["model"], nn.Module):
                self._models.add(model)
        if self._kept is not None:
            self._kept.update(self._models)
        self._frames.clear()
        return list(self._models)

    def only(self) -> nn.Module:
        if len(models := self.all()) == 1:
            return models[0]
        fix = (
            "report the checkpoint from ray_syncval.save_checkpoint(model=...). Or drop `val_data` "
            "and `val_metrics`, call ray_syncval.validate(model, data, metrics) in the loop and "
            "report its result."
        )
        if not models:
            raise SetupError(
                "`val_metrics` scores the model given to ray.train.torch.prepare_model, but none "
                f"went through it before this report. Call prepare_model, or {fix}"
            )
        raise SetupError(
            f"{len(models)} models went through ray.train.torch.prepare_model, so it is not "
            f"clear which one `val_metrics` should score. To choose, {fix}"
        )
