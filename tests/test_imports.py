"""`validate` and `reduce_metrics` need neither Ray nor torchmetrics."""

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


def test_neither_is_imported():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=120)
    assert output.splitlines() == ["{'loss': 2.0}", "[]"]
