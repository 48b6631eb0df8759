"""Our advice about Ray Data gives the right rows."""

from ast import literal_eval

import pytest
import ray.data
import ray.train
from ray.train import RunConfig, ScalingConfig

from ray_syncval import SetupError, Sum, SyncValTrainer
from tests.data.wrappers import scored

pytestmark = pytest.mark.usefixtures("cluster")
TOTALS = {"count": Sum(lambda ids, _: len(ids)), "sum": Sum(lambda ids, _: ids)}


def totals(data, **options):
    return scored(data, TOTALS, step=lambda _, batch: (batch["id"], batch["id"]), **options)


def test_a_dataset_is_shortened_in_the_place_of_max_batches():
    rows = ray.data.range(23, override_num_blocks=1)
    with pytest.raises(SetupError, match=r"limit\(rows\).materialize\(\)"):
        totals(rows, max_batches=2)
    assert totals(rows.limit(8).materialize()) == ({"count": 8, "sum": 28}, [])


def test_a_split_of_ones_own_is_told_until_it_is_exact_and_expected(tmp_path):
    rows = ray.data.range(23, override_num_blocks=3).materialize()
    equal, exact = rows.streaming_split(2, equal=True), rows.streaming_split(2, equal=False)

    def loop():
        rank = ray.train.get_context().get_world_rank()
        lossy, warnings = totals(equal[rank], presharded=True)
        scores, none = totals(exact[rank], presharded=True, expected_rows=23)
        found = {"lossy": lossy["count"], "warnings": "\n".join(warnings + none), **scores}
        if rank == 0:
            (tmp_path / "found").write_text(repr(found))
        ray.train.report(scores)

    SyncValTrainer(
        loop,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(tmp_path)),
    ).fit()
    found = literal_eval((tmp_path / "found").read_text())
    [warning] = found.pop("warnings").splitlines()
    assert "gave 22 rows" in warning and "streaming_split(n, equal=False)" in warning
    assert found == {"lossy": 22, "count": 23, "sum": sum(range(23))}
