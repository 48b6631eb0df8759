"""What a user's script prints. This file is run as one."""

import re
import subprocess
import sys
import tempfile
import time

import pytest
import ray
import ray.train
from ray import tune

from ray_syncval import SyncValTrainer, reduce_metrics

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
NEXT = "The next run."


def plain(config):
    for step in range(config["reports"]):
        with tempfile.TemporaryDirectory() as directory:
            tune.report({"loss": step}, checkpoint=tune.Checkpoint.from_directory(directory))


def loop(config):
    rank = ray.train.get_context().get_world_rank()
    for step in range(config["reports"]):
        with tempfile.TemporaryDirectory() as directory:
            checkpoint = ray.train.Checkpoint.from_directory(directory)
            ray.train.report({"loss": step + rank}, checkpoint)
    if config.get("fails"):
        reduce_metrics({"loss": 1}, reduce={"loss": "no such rule"})


def main(address, storage):
    ray.init(address)
    scaling = ray.train.ScalingConfig(num_workers=2)
    trainer, failing = SyncValTrainer(loop, scaling_config=scaling), {"reports": 2, "fails": True}
    # Ours comes first, so that lines that a process prints only once count against it.
    for trainable, config in (
        (trainer, {"reports": 30}),
        (plain, {"reports": 30}),
        (trainer, failing),
    ):
        print(NEXT)
        tune.Tuner(trainable, param_space=config, run_config=tune.RunConfig(None, storage)).fit()
        time.sleep(0.5)  # For what the cluster's processes have printed to arrive.
    print(NEXT)
    options = {
        "train_loop_config": failing,
        "run_config": ray.train.RunConfig(storage_path=storage),
    }
    SyncValTrainer(loop, scaling_config=scaling, **options).fit()


@pytest.fixture(scope="module")
def printed(cluster, tmp_path_factory):
    address = ray.get_runtime_context().gcs_address
    done = subprocess.run(
        [sys.executable, "-u", __file__, address, tmp_path_factory.mktemp("output")],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=200,
    )
    print(done.stdout)
    assert done.returncode == 1
    # Any actor of Tune's may print this, if the signal that ends it comes during a finalizer.
    text = re.sub(r".*Exception ignored in(?s:.*?)SystemExit: 1", "", done.stdout)
    parts = ([line for line in part.splitlines() if line.strip()] for part in text.split(NEXT)[1:])
    return dict(zip(("ours", "plain", "sweep", "lone"), parts, strict=True))


def without_status(lines):
    """Tune's table and its notes on slow steps go by the clock, and torch's note by the DNS."""
    timed = ("Trial status", "Current time", "Logical resource", "╭", "│", "├", "╰", "+-", "| ")
    notes = re.compile("bottleneck|Wrote the latest version|hostname of the client socket")
    return [line for line in lines if not line.startswith(timed) and not notes.search(line)]


def test_a_trial_adds_at_most_five_lines_and_none_for_a_report(printed):
    plains, ours = without_status(printed["plain"]), without_status(printed["ours"])
    # Tune's function has a line for each checkpoint, which must not make room for one of ours.
    plains = [line for line in plains if "Checkpoint successfully created" not in line]
    assert any("completed after 30 iterations" in line for line in ours)
    assert len(ours) <= len(plains) + 5


@pytest.mark.parametrize("kind", ["lone", "sweep"])
def test_our_error_from_a_worker_is_printed_last(printed, kind):
    lines = printed[kind]
    assert "SetupError: `reduce_metrics` failed on ranks 0 and 1" in lines[-1]
    assert "'no such rule'" in lines[-1]
    assert sum("Reporting training result" in line for line in lines) == 2 * (kind == "lone")


if __name__ == "__main__":
    main(*sys.argv[1:])
