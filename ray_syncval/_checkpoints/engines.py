"""DeepSpeed. The weights are saved whole, as any model's. The engine saves the rest itself."""

import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ray_syncval._base import storage
from ray_syncval._base.errors import SetupError
from ray_syncval._checkpoints.files import Stored
from ray_syncval._validation.model import is_partitioned


def has_partitioned() -> bool:
    """Whether ZeRO-3 has taken over any parameter in this process."""
    zero = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    return zero is not None and zero.Init.param_id > 0


def trains(engine: Any) -> bool:
    """One without an optimizer, as a teacher's, has only its weights, and may refuse to save."""
    return engine is not None and engine.basic_optimizer is not None


def stage_of(engine: Any) -> int:
    return int(engine.zero_optimization_stage())


def require_stage(engine: Any, name: str, saved: int | None) -> None:
    """Stages 1 and 2 alone store an optimizer alike."""
    if saved is not None and saved != (own := stage_of(engine)) and {saved, own} != {1, 2}:
        raise SetupError(
            f"{name!r} was saved at ZeRO stage {saved}, and DeepSpeed cannot load its optimizer at "
            f"stage {own}. For the weights alone, load into the plain model, before you call "
            "`deepspeed.initialize`."
        )


def save(engine: Any, directory: Path, name: str) -> None:
    (directory / f"{name}.deepspeed").mkdir()  # The engine takes the directory to be shared.
    engine.save_checkpoint(str(directory), f"{name}.deepspeed", save_latest=False)


def load(engine: Any, stored: Stored, name: str) -> None:
    folder = f"{name}.deepspeed"
    if stored.is_local:
        engine.load_checkpoint(stored.path, folder)
        return
    # Unless it may split them anew, it only checks that the other ranks' partitions are there.
    reads_own = (
        engine.dp_world_size == dist.get_world_size() and not engine.zero_elastic_checkpoint()
    )
    with tempfile.TemporaryDirectory(prefix="syncval-checkpoint-") as local:
        Path(local, folder).mkdir()
        for file in storage.names_in(stored.fs, f"{stored.path}/{folder}"):
            owner = re.search(r"zero_pp_rank_(\d+)_", file)
            with Path(local, folder, file).open("wb") as copy:
                if not (reads_own and owner) or int(owner[1]) == dist.get_rank():
                    with stored.open(f"{folder}/{file}") as source:
                        shutil.copyfileobj(source, copy, 2**24)
        engine.load_checkpoint(local, folder)


def gathered_state(model: nn.Module, *, keep: bool) -> Any:
    """The state dict of a model in ZeRO-3. A device holds one whole weight at a time."""
    state, whole = model.state_dict(keep_vars=True), {}
    for key, value in state.items():
        if is_partitioned(value):
            if id(value) not in whole:  # Tied weights stay tied.
                with _gathered(value):
                    whole[id(value)] = value.detach().to("cpu", copy=True) if keep else None
            state[key] = whole[id(value)]
    return state


@torch.no_grad()
def scatter_state(model: nn.Module, state: Any) -> Any:
    """Load the partitioned weights. Returns the state with what the model shows in their place."""
    for key, value in model.state_dict(keep_vars=True).items():
        if is_partitioned(value) and key in state:
            if state[key].shape != value.ds_shape:
                raise SetupError(
                    f"It does not fit what was saved: {key!r} has the shape "
                    f"{tuple(value.ds_shape)}, and had {tuple(state[key].shape)}."
                )
            with _gathered(value, modifier_rank=0):
                value.copy_(state[key])
            state[key] = value
    return state


def refresh_master_weights(model: nn.Module, engine: Any) -> None:
    """After a load of the weights alone. Otherwise the next step brings the old ones back."""
    found = {getattr(engine, "optimizer", None)}
    for parameter in model.parameters() if engine is None else ():
        found.add(getattr(parameter, "_z3_optimizer", None))
        if (own := getattr(parameter, "_hp_mapping", None)) is not None:  # At stages 1 and 2.
            own.hp_fragment.data.copy_(own.lp_fragment.data)
    for optimizer in found:
        getattr(optimizer, "refresh_fp32_params", lambda: None)()


def _gathered(parameter: Any, **options: Any) -> Any:
    return sys.modules["deepspeed"].zero.GatheredParameters([parameter], **options)
