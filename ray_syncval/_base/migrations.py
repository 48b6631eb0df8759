"""Opens the pickles of earlier releases, which name our classes by modules that are gone.

Ray's own code does the unpickling, in `Tuner.restore` and `ExperimentAnalysis`, perhaps before any
of our names has been used. But Python imports a package before it looks for a module inside it, so
the package can put a finder in place first.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# The modules that are gone, and their classes. Each class is now an attribute of the package.
MOVED = {
    "ray_syncval._base.optional": ("MissingExtra",),
    "ray_syncval._callback": ("SyncValCallback",),
    "ray_syncval._errors": ("SyncValError",),
    "ray_syncval._extras": ("MissingExtra",),
    "ray_syncval._metrics.sums": ("Mean", "Sum"),
    "ray_syncval._metrics.whole": ("Whole",),
    "ray_syncval._ray.uploads": ("CheckpointNotStored",),
    "ray_syncval._reduction": (),
    "ray_syncval._reduction.rules": ("WeightedBy",),
    "ray_syncval._rules": ("WeightedBy",),
}


class MovedModules(MetaPathFinder, Loader):
    """Goes last in `sys.meta_path`, where it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for name in MOVED[module.__name__]:
            setattr(module, name, getattr(sys.modules["ray_syncval"], name))
