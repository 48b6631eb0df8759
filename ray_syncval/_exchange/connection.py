"""Which channel a rank's calls use."""

import os

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ray_syncval._exchange.channel import Channel, DirectChannel
from ray_syncval._exchange.tree import TreeChannel

# The size of a team in a large world's tree.
FAN_OUT = 32
# A rank writes twice to each of its team, so up to here a tree would save no message.
MOST_DIRECT = 2 * FAN_OUT


class Connection:
    """Opens a channel beside the default process group, and another if that group is replaced."""

    def __init__(self) -> None:
        self._group: object = None
        self._channel: Channel | None = None

    def channel(self) -> Channel | None:
        """None for a process that is alone."""
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            self.close()
        elif self._group is not dist.group.WORLD:
            self._group, self._channel = dist.group.WORLD, open_channel()
        return self._channel

    def close(self) -> None:
        self._group = self._channel = None


class FixedConnection(Connection):
    """Keeps to one channel, even if the default process group is destroyed."""

    def __init__(self, channel: Channel | None) -> None:
        self._channel = channel

    def channel(self) -> Channel | None:
        return self._channel


def open_channel() -> Channel:
    rank = dist.get_rank()
    # torchrun's store outlives both a restart and a process group, so each gets its own keys.
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"ray_syncval/{restart}", c10d._get_default_store())
    store = dist.PrefixStore(str(store.add(f"channels/{rank}", 1)), store)
    return make_channel(store, rank, dist.get_world_size())


def make_channel(store: dist.Store, rank: int, size: int) -> Channel:
    if size <= MOST_DIRECT:
        return DirectChannel(store, rank, size)
    return TreeChannel(store, rank, size, FAN_OUT)
