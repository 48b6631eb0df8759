"""The class that Tune gets for a trainer. Its class methods run on the driver."""

from typing import Any

from ray.tune import PlacementGroupFactory

from ray_syncval._base.errors import SetupError
from ray_syncval._ray.driver.monitor import attach, trial_being_added
from ray_syncval._ray.scaling import placement_of, trial_scaling
from ray_syncval._ray.trial.trainable import TrialActor, loop_config


class SyncValTrial(TrialActor):
    """Tune wraps a callable in a class with its `__mixins__` as bases. This one takes that over.

    Tune's own wrapper would run the callable in a thread, which has two seconds to end before an
    actor is reused.
    """

    def __init_subclass__(cls) -> None:
        # The wrapper's methods refer to the whole trainer, which would be pickled with each.
        for name in ("_trainable_func", "default_resource_request"):
            if name in vars(cls):
                delattr(cls, name)

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> PlacementGroupFactory:
        """Tune calls this for each new trial, so mistakes surface at once."""
        scaling = trial_scaling(cls.summary.scaling, config)
        if loop_config(None, config) and not cls.summary.takes_config:
            raise SetupError(
                "`param_space` would never reach the training function, since Ray passes a config "
                "only to a function with one required argument: write `def train_loop(config)`."
            )
        if (monitor := attach()) is not None:
            monitor.admit(trial_being_added(), scaling, cls.summary)
        return placement_of(scaling)
