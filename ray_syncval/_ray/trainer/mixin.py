"""What our trainers have in common."""

from ray_syncval._ray.trainer.lone import LoneTrainer
from ray_syncval._ray.trainer.tunable import TunableTrainer


class SyncValMixin(LoneTrainer, TunableTrainer):
    """Goes before the framework's trainer among the bases. Call `_adopt` after its `__init__`."""
