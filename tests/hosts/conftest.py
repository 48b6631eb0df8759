import contextlib

import pytest

from tests.hosts.network import Network


@pytest.fixture(scope="module")
def network():
    """One for each module, since closing it is what ends the servers that were started on it."""
    with contextlib.closing(Network()) as made:
        yield made
