"""Takes the state out of an object, and puts it back, whatever wraps or shards the object."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from ray_syncval._base.errors import SetupError
from ray_syncval._base.optional import is_instance
from ray_syncval._checkpoints.shards import is_shard
from ray_syncval._checkpoints.trees import KeyPath, tensors_of
from ray_syncval._checkpoints.wrappers import bare_key, in_shards, is_fsdp1, layers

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
