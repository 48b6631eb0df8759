"""What stays unimported, because it may be absent or is slow to load."""

import subprocess
import sys

SCRIPT = """
import sys
import torch
from ray_syncval import Collect, Mean, Sum, SyncValError, WeightedBy, reduce_metrics, validate

loader = torch.utils.data.DataLoader([(1.0, 0.0), (3.0, 0.0)])
print(reduce_metrics(validate(torch.nn.Identity(), loader, {"loss": torch.nn.L1Loss()})))
print([name for name in ("ray", "torchmetrics") if name in sys.modules])
"""


def test_a_pass_imports_neither_ray_nor_torchmetrics():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=120)
    assert output.splitlines() == ["{'loss': 2.0}", "[]"]


def test_a_trial_can_start_its_workers_before_it_imports_torch():
    script = "import sys, ray_syncval._ray.driver.trainable; print('torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output.split() == ["False"]
