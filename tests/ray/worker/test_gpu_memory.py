"""Freeing a warm worker's GPU memory. It needs no Ray."""

import subprocess
import sys

import pytest
import torch

# As in a worker, the loop's thread chooses the device, and another thread frees the memory.
WORKER = """
import threading, torch
from ray_syncval._ray.worker.loop import empty_gpu_caches

def loop():
    torch.cuda.set_device(1)
    torch.ones(2**20, device="cuda")

thread = threading.Thread(target=loop)
thread.start()
thread.join()
held = torch.cuda.memory_reserved(1)
empty_gpu_caches()
print(held > 0, torch.cuda.memory_reserved(1), torch._C._cuda_hasPrimaryContext(0))
"""


@pytest.mark.gpu
def test_it_leaves_no_context_on_another_workers_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    printed = subprocess.check_output([sys.executable, "-c", WORKER], text=True)
    assert printed.split() == ["True", "0", "False"]
