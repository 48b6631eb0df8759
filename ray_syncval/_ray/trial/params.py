"""From a trial's sample of `param_space` to the config of its loop."""

from collections.abc import Mapping
from typing import Any

import ray.air
import ray.data
import ray.train
from ray.train import BackendConfig, DataConfig

from ray_syncval._base.errors import SetupError

_TRAINER_OBJECTS = (ray.train.RunConfig, ray.air.RunConfig, BackendConfig, DataConfig)


def loop_config(base: Mapping[str, Any] | None, sample: Mapping[str, Any]) -> dict[str, Any]:
    nested = sample.get("train_loop_config", {})
    if not isinstance(nested, Mapping):
        raise SetupError(f"`train_loop_config` in `param_space` must be a dict, not {nested!r}.")
    flat = {k: v for k, v in sample.items() if k not in ("train_loop_config", "scaling_config")}
    if twice := sorted(flat.keys() & nested.keys()):
        raise SetupError(
            f"{twice[0]!r} is both at the top of `param_space` and in its `train_loop_config`. "
            "Keep one, and give a scheduler's mutations the same nesting."
        )
    for key, value in flat.items():
        has_datasets = (
            key == "datasets"
            and isinstance(value, Mapping)
            and any(isinstance(each, ray.data.Dataset) for each in value.values())
        )
        if has_datasets or isinstance(value, _TRAINER_OBJECTS):
            raise SetupError(
                f"{key!r} cannot be tuned: of the trainer's arguments, `param_space` takes "
                "`train_loop_config` and `scaling_config`. Set it on the trainer. To choose among "
                "datasets, pass them all and tune the name that the loop asks for."
            )
    return _merged(_merged(base or {}, nested), flat)


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both else value
    return merged
