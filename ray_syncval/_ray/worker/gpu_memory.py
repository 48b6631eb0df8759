"""Frees a warm worker's GPU memory. It imports no Ray."""

import torch


def empty_gpu_caches() -> None:
    """`empty_cache` runs on the calling thread's device, which is device 0 outside the loop's.

    It would leave a context there for each worker, so it runs only where this one has memory.
    """
    if torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(device):
                with torch.cuda.device(device):
                    torch.cuda.empty_cache()
