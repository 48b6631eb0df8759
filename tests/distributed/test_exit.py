"""A script may end straight after a collective."""

import subprocess
import sys

import pytest

# Without a pause at the exit, about one in twelve of these ranks aborts on a busy machine.
SCRIPT = """
import gc, os, sys
import torch.distributed as dist
from ray_syncval import reduce_metrics

gc.freeze()
sys.setswitchinterval(1)  # So that gloo's threads wait long for the interpreter.
for run in range(25):
    ranks = []
    for rank in range(2):
        if not (pid := os.fork()):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}/{run}", rank=rank, world_size=2)
            reduce_metrics({"rank": rank})
            dist.all_gather_object([None, None], rank)
            dist.destroy_process_group()
            sys.exit()
        ranks.append(pid)
    print(*(os.waitpid(pid, 0)[1] for pid in ranks), flush=True)
"""


@pytest.mark.slow
def test_no_rank_aborts_at_its_exit(tmp_path):
    command = [sys.executable, "-c", SCRIPT, str(tmp_path)]
    assert subprocess.check_output(command, text=True, timeout=200).split() == ["0"] * 50
