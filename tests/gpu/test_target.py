"""`make test-gpu` must not pass by skipping every test."""

import os
import subprocess
import sys
from pathlib import Path


def test_make_test_gpu_fails_and_says_so_without_a_gpu():
    done = subprocess.run(
        ["make", "--old-file=install", "test-gpu", f"BIN={Path(sys.executable).parent}"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode and "sees no CUDA device" in done.stderr
    assert "pip" not in done.stdout
