"""Looks at who is calling, where Ray hands us nothing else. `contract.FRAMES` lists each use."""

import inspect
from collections.abc import Iterator
from types import FrameType


def callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The frames above `frame`, innermost first. By default they begin with the present one."""
    frame = frame or inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame
