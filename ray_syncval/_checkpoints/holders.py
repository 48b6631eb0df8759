"""Takes the state out of an object, and puts it back, whatever wraps or shards the object."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ray_syncval._base.errors import SetupError
from ray_syncval._checkpoints import engines
from ray_syncval._checkpoints.files import is_meta, is_shard, tensors_of
from ray_syncval._checkpoints.wrappers import bare_key, is_engine, layers, wrapped_name
from ray_syncval._tensors.batches import Path as KeyPath
from ray_syncval._tensors.batches import map_tensors, placed_like, to_host
from ray_syncval._tensors.checksums import checksums, is_dense
from ray_syncval._validation.model import Model, is_flattened, is_partitioned

Notes = dict[str, Any]
# The state of a rank that has none of its own, and loads rank 0's.
AS_RANK_ZERO: Any = object()


def has_state(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


class Holder:
    """Any object with a state dict. Each method may communicate, so every rank calls it."""

    kind = "object"

    def __init__(self, given: Any, *, may_be_sharded: bool = True) -> None:
        self._given = given
        self._may_be_sharded = may_be_sharded

    def state(self, rank: int) -> tuple[Any, Notes]:
        state = self._given.state_dict()
        placed = {
            repr(path): t.device.type for path, t in tensors_of(state).items() if not t.is_cpu
        }
        return state, {"devices": placed}

    def in_step(self) -> set[int]:
        """The addresses of the tensors that DDP keeps equal, so that we need not compare them."""
        return set()

    def shards_for(self, saved: Any, notes: Notes) -> dict[KeyPath, Tensor]:
        """For each saved tensor that this object holds in parts, a sharded one to read it into."""
        # Asking may have effects: a stateful loader starts its workers.
        return _shards_in(self._given.state_dict()) if self._may_be_sharded else {}

    def restore(self, state: Any, notes: Notes) -> None:
        devices = notes.get("devices", {})
        present = {
            kind for kind in devices.values() if torch.get_device_module(kind).is_available()
        }
        # By its type alone, a device is this rank's own, whichever the saving rank had.
        moved = {
            id(tensor): tensor.to(kind)
            for path, tensor in tensors_of(state).items()
            if (kind := devices.get(repr(path))) in present and not is_shard(tensor)
        }
        self._given.load_state_dict(map_tensors(state, lambda each: moved.get(id(each), each)))


class Values(Holder):
    """The plain values of a checkpoint."""

    kind = "values"

    def state(self, rank: int) -> tuple[Any, Notes]:
        return self._given, {}

    def restore(self, state: Any, notes: Notes) -> None:
        self._given.update(state)


class ModuleHolder(Holder):
    """Its state has the keys of the bare model, so it loads into that under any wrappers."""

    kind = "module"

    def __init__(self, given: nn.Module) -> None:
        super().__init__(given)
        *self.wrappers, self.model = layers(given)
        # It reshards, since after a forward FSDP shows copies, not the optimizer's parameters.
        parts = Model(given)
        self.fsdp1, self.is_sharded, self._replicas = parts.fsdp1, parts.sharded, parts.replicas
        self.engine = next(filter(is_engine, self.wrappers), None)
        self._average = next((w for w in self.wrappers if isinstance(w, AveragedModel)), None)
        self._is_partitioned = any(map(is_partitioned, self.model.parameters()))

    def bare(self, key: str) -> str:
        return bare_key(self.model, key)

    @contextmanager
    def in_shards(self) -> Iterator[None]:
        """Have the older FSDP give and take each rank's own part, as the newer one does."""
        if not self.fsdp1:
            yield
            return
        from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp
        from torch.distributed.fsdp import StateDictType

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about calls that the user did not make.
            with Fsdp.state_dict_type(self.model, StateDictType.SHARDED_STATE_DICT):
                yield

    def own_state(self) -> Any:
        with self.in_shards():
            return self.model.state_dict()

    def state(self, rank: int) -> tuple[Any, Notes]:
        inside = {id(module) for wrapper in self.fsdp1 for module in wrapper.modules()}
        if any(_has_flattened(each) for each in self.model.modules() if id(each) not in inside):
            raise SetupError(
                "Each rank holds only a piece of its weights. Pass the FullyShardedDataParallel "
                "model, not what is inside it."
            )
        if self._is_partitioned:
            state = engines.gathered_state(self.model, keep=rank == 0)
        else:
            state = self.own_state()
        # An average that only rank 0 updates is, on the others, no state at all.
        is_idle = self._average is not None and not self._average.n_averaged
        if rank and (self._is_partitioned or (is_idle and not _shards_in(state))):
            return AS_RANK_ZERO, {}
        return _renamed(state, self.bare), {}

    def in_step(self) -> set[int]:
        kept: list[Tensor] = []
        for ddp in self._replicas:
            if ddp.process_group.size() == dist.get_world_size():
                named = [(n, p) for n, p in ddp.module.named_parameters() if p.requires_grad]
                buffers = ddp.module.named_buffers() if ddp.broadcast_buffers else ()
                kept += [
                    t for name, t in (*named, *buffers) if name not in ddp.parameters_to_ignore
                ]
        return {tensor.data_ptr() for tensor in kept if is_dense(tensor)}

    def shards_for(self, saved: Any, notes: Notes) -> dict[KeyPath, Tensor]:
        self._own = self.own_state()
        if meta := [path[0] for path, tensor in tensors_of(self._own).items() if is_meta(tensor)]:
            raise SetupError(
                f"{meta[0]!r} is a placeholder on the meta device, which takes no values. Load "
                "before you offload the model, or give it memory with `to_empty` first."
            )
        return _shards_in(_renamed(self._own, self.bare))

    def restore(self, state: Any, notes: Notes) -> None:
        own = self._own
        keys = {self.bare(key): key for key in [*getattr(own, "_metadata", ()), *own]}
        state = _renamed(state, lambda key: keys.get(key, key))
        # A 4-bit weight lists its scales under its own key, and its layer cannot load them.
        scales = [k for k in own if "weight." in k and k.partition("weight.")[0] + "weight" in own]
        if checksums(map(state.get, scales)) == checksums(to_host(own[key]) for key in scales):
            for key in scales:
                del state[key]
        # Parameters and buffers are copied into. Anything else a module may keep as it is given.
        tensors = chain(self.model.parameters(), self.model.buffers())
        filled = {tensor.data_ptr() for tensor in tensors if is_dense(tensor)}
        for key in own.keys() & state.keys():
            old = own[key]
            if not isinstance(old, Tensor) or (is_dense(old) and old.data_ptr() not in filled):
                state[key] = placed_like(state[key], old)
        try:
            with self.in_shards():
                if self._is_partitioned:
                    state = engines.scatter_state(self.model, state)
                self.model.load_state_dict(state)
        except RuntimeError as error:
            if "loading state_dict" not in str(error):
                raise
            raise SetupError(f"It does not fit what was saved. {error}") from error
        if self.engine is None or "engine" not in notes:
            engines.refresh_master_weights(self.model, self.engine)
        if self._average is not None and "n_averaged" in notes:  # As version 1 has it.
            self._average.n_averaged.fill_(notes["n_averaged"])


class WrapperHolder(Holder):
    """What a model's wrappers hold beside it, such as an average's count."""

    def __init__(self, module: ModuleHolder) -> None:
        super().__init__(None, may_be_sharded=False)
        self.stateful = {
            "average" if isinstance(each, AveragedModel) else "parallel": each
            for each in module.wrappers
            if wrapped_name(each) == "module"
            and type(each) not in (DistributedDataParallel, DataParallel)
            and each is not module.engine
        }

    def state(self, rank: int) -> tuple[Any, Notes]:
        if rank and not getattr(self.stateful.get("average"), "n_averaged", 1):
            return AS_RANK_ZERO, {}
        return {
            kind: {k: v for k, v in each.state_dict().items() if not k.startswith("module.")}
            for kind, each in self.stateful.items()
        }, {}

    def restore(self, state: Any, notes: Notes) -> None:
        for kind in self.stateful.keys() & state.keys():
            wrapper = self.stateful[kind]
            wrapper.load_state_dict({**wrapper.state_dict(), **state[kind]}, strict=False)


def _has_flattened(module: nn.Module) -> bool:
    """Whether the older FSDP holds its weights. Without `use_orig_params`, it shows none."""
    is_hidden = vars(module).get("_fsdp_use_orig_params") is False
    return is_hidden or any(map(is_flattened, module.parameters(recurse=False)))


def _shards_in(state: Any) -> dict[KeyPath, Tensor]:
    return {path: tensor for path, tensor in tensors_of(state).items() if is_shard(tensor)}


def _renamed(state: Any, rename: Callable[[str], str]) -> Any:
    result: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):  # Each module's version, by its path.
        result._metadata = OrderedDict((rename(k), v) for k, v in state._metadata.items())
    return result
