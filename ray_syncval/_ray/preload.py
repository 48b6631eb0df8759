"""Imports torch and what builds on it, in a process of our own that has just started."""

import gc
from collections.abc import Iterable
from importlib import import_module


def preload(modules: Iterable[str]) -> None:
    """The collector would spend a quarter of the time on objects that live as long as we do."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        for module in modules:
            import_module(module)
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
