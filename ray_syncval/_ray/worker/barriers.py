"""Ray Train's barrier and broadcast, over our exchange."""

import ray


class _Broadcast:
    def remote(
        self, *, data: object, caller_method_name: str, **_: object
    ) -> "ray.ObjectRef[object]":
        from ray_syncval._ray.context import current_context  # A controller needs no torch yet.

        return ray.put(current_context().exchange(caller_method_name).from_root(lambda: data))


class Barriers:
    """Takes the place of Ray's synchronization actor, as class and as handle.

    That actor costs a process start in every trial, and waits for ever for an absent rank.
    """

    broadcast_from_rank_zero = _Broadcast()

    def options(self, **_: object) -> "Barriers":
        return self

    def remote(self, **_: object) -> "Barriers":
        return self

    def __bool__(self) -> bool:  # So that Ray finds no actor to kill after a failed start.
        return False
