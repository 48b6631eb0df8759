"""Lets torchmetrics' real MeanAveragePrecision run without torchvision.

A torchvision wheel imports only beside the build of torch that it was made for. For boxes, the
metric takes just `box_convert` from it, so that is all we stand in for. The metric's states, its
`compute` and pycocotools are the real ones.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torchmetrics.detection import mean_ap


def box_convert(boxes, in_fmt, out_fmt):
    assert (in_fmt, out_fmt) == ("xyxy", "xywh")
    return torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dim=1)


@contextmanager
def torchvision_stand_in():
    if mean_ap._TORCHVISION_AVAILABLE:
        yield
        return
    sys.modules["torchvision.ops"] = SimpleNamespace(box_convert=box_convert)
    try:
        with mock.patch.object(mean_ap, "_TORCHVISION_AVAILABLE", True):
            yield
    finally:
        del sys.modules["torchvision.ops"]
