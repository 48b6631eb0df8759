"""A loop that is unwound from its report. None of these tests starts a cluster."""

import queue
from contextlib import suppress

import pytest

from ray_syncval._ray.worker.gate import ReportGate, TrialStopped


@pytest.fixture
def report():
    """The gate's part in the reports of a trial that Tune stops at the first."""
    gate = ReportGate(queue.Queue())

    def report():
        gate.await_turn()
        gate.deliver(gate.stop, to_tune=True, in_background=False)

    return report


def test_a_loop_that_catches_the_stop_is_told_once(report, warnings_given):
    for _ in range(3):
        with suppress(BaseException):
            report()
    assert len(warnings_given("write `except Exception:`")) == 1


def test_a_report_in_a_finally_block_gets_no_warning(report, warnings_given):
    with pytest.raises(TrialStopped):
        try:
            report()
        finally:
            report()
    assert warnings_given("") == []
