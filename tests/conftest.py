"""Set-up for every layer of tests. It must not import Ray: the GPU tests run without it."""

import pytest
import torch

from ray_syncval import _log

pytest.register_assert_rewrite("tests.helpers")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _warn_afresh():
    _log._given.clear()
