"""The progress bar on real ranks."""

import io
from contextlib import redirect_stderr
from unittest import mock

from torch import nn
from torch.utils.data import DataLoader

from ray_syncval import validate
from ray_syncval._validation import loop
from ray_syncval._validation import loop as progress
from tests.helpers import ROWS, numbers


def test_rank_0_alone_shows_it(ranks):
    def job(rank):
        with (
            mock.patch.object(progress, "_QUIET_S", 0),
            mock.patch.object(loop, "_LOOK_EVERY_S", 0),
            redirect_stderr(io.StringIO()) as log,
        ):
            validate(nn.Identity(), DataLoader(numbers(9)), ROWS)
        return log.getvalue()

    shown, *others = ranks.run(3, job)
    assert "100%" in shown.splitlines()[-1] and others == ["", ""]
