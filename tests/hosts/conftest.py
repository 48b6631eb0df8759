import contextlib

import pytest

from tests.hosts.network import PATIENCE_S, Network


def pytest_itemcollected(item):
    # Later than the tests' own limits, which show the output of what hangs.
    item.add_marker(pytest.mark.timeout(3 * PATIENCE_S))


@pytest.fixture(scope="module")
def network():
    """One for each module, since closing it is what ends the servers that were started on it."""
    with contextlib.closing(Network()) as made:
        yield made
