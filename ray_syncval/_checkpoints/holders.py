"""Takes the state out of an object, and puts it back, whatever wraps or shards the object."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance
from ray_syncval._checkpoints.files import KeyPath, is_shard, tensors_of

_PARALLEL = (DistributedDataParallel, DataParallel)


def is_fsdp1(model: nn.Module) -> bool:
    """Whether any of it is in the older FSDP, whose shards are flat, plain tensors."""
    kind = "FullyShardedDataParallel"
    return any(is_instance(module, "torch.distributed.fsdp", kind) for module in model.modules())


def is_sharded(model: nn.Module) -> bool:
    """Whether each rank holds only a part of the model."""
    return (
        is_fsdp1(model)
        or any(is_instance(m, "torch.distributed.fsdp", "FSDPModule") for m in model.modules())
        or any(is_instance(p, "torch.distributed.tensor", "DTensor") for p in model.parameters())
    )


def layers(model: nn.Module) -> list[nn.Module]:
    """The wrappers around a model, from the outside in, and then the model."""
    if isinstance(model, (*_PARALLEL, AveragedModel)):
        return [model, *layers(model.module)]
    compiled = _child(model, "_orig_mod")
    return [model] if compiled is None else [model, *layers(compiled)]


def _child(owner: nn.Module | None, name: str) -> nn.Module | None:
    # Not getattr, which a wrapper may pass on. TorchScript's table of modules has no `get`.
    return owner._modules[name] if owner is not None and name in owner._modules else None


def bare_key(model: nn.Module, key: str) -> str:
    """The key that the same model would have with no wrapper around any of its parts."""
    kept = []
    owner: nn.Module | None = model
    for part in key.split("."):
        if part not in ("_orig_mod", "_checkpoint_wrapped_module") and not (
            part == "module" and isinstance(owner, _PARALLEL)
        ):
            kept.append(part)
        owner = _child(owner, part)
    return ".".join(kept)


@contextmanager
def in_shards(model: nn.Module) -> Iterator[None]:
    """Have the older FSDP give and take each rank's own part, as the newer one does."""
    if not is_fsdp1(model):
        yield
        return
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about calls that the user did not make.
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            yield


Notes = dict[str, Any]


def has_state(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


class Holder:
    """Any object with a state dict. Each method may communicate, so every rank calls it."""

    kind = "object"

    def __init__(self, given: Any, *, may_be_sharded: bool = True) -> None:
        self._given = given
        self._may_be_sharded = may_be_sharded

    def parts(self) -> Any:
        """What must be alike on all ranks, for rank 0 to speak for them."""
        return None

    def state(self, rank: int) -> tuple[Any, Notes]:
        return self._given.state_dict(), {}

    def shards_for(self, saved: Any, notes: Notes) -> dict[KeyPath, Tensor]:
        """For each saved tensor that this object holds in parts, a sharded one to read it into."""
        # Asking may have effects: a stateful loader starts its workers.
        return _shards_in(self._given.state_dict()) if self._may_be_sharded else {}

    def restore(self, state: Any, notes: Notes) -> None:
        self._given.load_state_dict(state)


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
        *wrappers, self.model = layers(given)
        # After a forward, FSDP shows gathered copies in the place of the optimizer's parameters.
        for module in self.model.modules():
            if is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
                module.reshard()  # type: ignore[operator]
        self._average = next((each for each in wrappers if isinstance(each, AveragedModel)), None)

    def parts(self) -> Any:
        named = () if is_fsdp1(self.model) else self.model.named_parameters()
        return [(self.bare(n), tuple(p.shape)) for n, p in named if not nn.parameter.is_lazy(p)]

    def own_state(self) -> dict[str, Any]:
        with in_shards(self.model):
            return self.model.state_dict()

    def state(self, rank: int) -> tuple[Any, Notes]:
        notes = {} if self._average is None else {"n_averaged": int(self._average.n_averaged)}
        return _renamed(self.own_state(), self.bare), notes

    def bare(self, key: str) -> str:
        return bare_key(self.model, key)

    def shards_for(self, saved: Any, notes: Notes) -> dict[KeyPath, Tensor]:
        own = self.own_state()
        self._keys = {self.bare(key): key for key in [*getattr(own, "_metadata", ()), *own]}
        return _shards_in(_renamed(own, self.bare))

    def restore(self, state: Any, notes: Notes) -> None:
        try:
            with in_shards(self.model):
                self.model.load_state_dict(_renamed(state, lambda key: self._keys.get(key, key)))
        except RuntimeError as error:
            if "loading state_dict" not in str(error):
                raise
            raise SetupError(f"It does not fit what was saved. {error}") from error
        if self._average is not None and "n_averaged" in notes:
            self._average.n_averaged.fill_(notes["n_averaged"])


def _shards_in(state: Any) -> dict[KeyPath, Tensor]:
    return {path: tensor for path, tensor in tensors_of(state).items() if is_shard(tensor)}


def _renamed(state: Any, rename: Callable[[str], str]) -> Any:
    result: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):  # Each module's version, by its path.
        result._metadata = OrderedDict((rename(k), v) for k, v in state._metadata.items())
    return result
