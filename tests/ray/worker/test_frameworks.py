"""A framework that cannot be made exact. None of these tests starts a cluster."""

import pytest

from ray_syncval._base.libraries import OLDEST
from ray_syncval._ray.worker.frameworks import frameworks_in_worker


@pytest.mark.parametrize("exact", [True, False])
def test_a_version_that_is_too_old_is_left_as_it_is(monkeypatch, warnings_given, exact):
    trainer = pytest.importorskip("lightning.pytorch").Trainer
    monkeypatch.setitem(OLDEST, "lightning", "99")
    before = dict(vars(trainer))
    with frameworks_in_worker(exact=exact):
        assert vars(trainer) == before
    assert len(warnings_given("needs lightning 99 or later")) == exact
