"""How many rows a trainer's Ray Datasets have."""

from collections.abc import Mapping
from contextlib import suppress

from ray.data import Dataset


def known_rows(datasets: Mapping[str, object]) -> dict[str, int]:
    """Only for those whose count Ray knows without reading them."""
    found = {}
    for name, dataset in datasets.items():
        with suppress(Exception):  # The figure only sharpens a warning.
            if isinstance(dataset, Dataset) and (rows := dataset._meta_count()) is not None:
                found[name] = rows
    return found
