"""Which ranks get different data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The data is split into one share for each seat. With data parallelism, a seat is a rank."""

    seat: int
    seats: int
