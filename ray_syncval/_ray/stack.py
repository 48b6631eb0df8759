"""Looks at who is calling, where Ray hands us nothing else. `contract.FRAMES` lists each use."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType


def callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The frames above `frame`, innermost first. By default they begin with the present one."""
    frame = frame or inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def variables(frame: FrameType) -> list[object]:
    """The values of a running frame's variables, without keeping them alive."""
    values = list(frame.f_locals.values())
    # Before Python 3.13 that was a copy, which the frame would hold with all its tensors.
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame.f_locals.clear()
    return values
