"""The hardware and the versions behind a run."""

import platform
from importlib import metadata
from pathlib import Path

import psutil

_PACKAGES = ("ray", "torch", "torchmetrics", "torcheval", "lightning", "accelerate", "transformers")


def describe() -> str:
    memory = psutil.virtual_memory().total / 2**30
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return (
        f"{_processor()}, {psutil.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}, "
        f"load {psutil.getloadavg()[0]:.2f}.\nPython {platform.python_version()}, {versions}."
    )


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
