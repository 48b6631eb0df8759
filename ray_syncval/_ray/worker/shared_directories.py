"""Finds out which ranks have reported one and the same directory. It imports no Ray.

Equal paths say nothing, even on one host name: containers have disks of their own, and hosts share
mounts. So each rank leaves a token in its directory, and looks for those of the others.
"""

import posixpath
import uuid
from contextlib import suppress

from pyarrow.fs import FileSystem

from ray_syncval._base import storage
from ray_syncval._exchange.exchange import Exchange

TOKEN_PREFIX = ".syncval_rank_"


def find_sharers(exchange: Exchange, place: tuple[FileSystem, str] | None) -> list[int]:
    """For each rank, the lowest rank that has its directory. Every rank must call this.

    `place` is this rank's directory, or None if no other rank could have it.
    """
    rank, prefix = exchange.rank, f"{TOKEN_PREFIX}{exchange.from_root(lambda: uuid.uuid4().hex)}_"

    def leave_token() -> None:
        # A directory that cannot be written counts as private. Nobody can delete that either.
        if place is not None:
            fs, path = place[0], posixpath.join(place[1], f"{prefix}{rank}")
            with suppress(OSError), fs.open_output_stream(path) as token:
                token.write(b"1\n")

    def lowest_seen() -> int:
        names = storage.names_in(*place) if place else []
        return min([rank, *(int(name[len(prefix) :]) for name in names if name.startswith(prefix))])

    exchange.all_gather(leave_token)
    lowest = exchange.all_gather(lowest_seen)
    for each, seen in enumerate(lowest):  # Where a listing lags, a rank may see only some tokens.
        lowest[each] = lowest[seen]
    if place is not None:
        for each in range(exchange.size):
            if lowest[each] == rank:
                storage.discard(place[0], posixpath.join(place[1], f"{prefix}{each}"))
    return lowest
