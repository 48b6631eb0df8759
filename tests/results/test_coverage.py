"""Seeded simulations with a known truth. `make bench ARGS=coverage` runs many more."""

import pytest

from benchmarks.comparison.coverage import CASES, simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", CASES)
def test_intervals_cover_and_keep_the_best_and_leave_out_a_bad_config(case):
    found = simulate(case, sweeps=60)
    # At a true rate of 95%, fewer than 53 of 60 has a chance of 1%.
    assert min(found.covered, found.best_tied, found.bad_left_out) >= 53 / 60
