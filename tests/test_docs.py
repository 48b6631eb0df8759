"""The manual's scripts run as a user would run them, and its fragments compile.

`make test-examples` runs this against an installed wheel.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
CHECKS = {
    "tutorial": """
x, y = val_set.tensors
exact = loss_fn(load_model(best.checkpoint, {})(x), y).item()
assert abs(best.metrics["val_loss"] / exact - 1) < 0.01 and test.metrics["loss"] < 0.6
""",
    "folds": """
assert ranking.config == {"lr": 0.3} and ranking.tied is not None
""",
    "trackers": """
from mlflow import MlflowClient
client = MlflowClient(tracker.tracking_uri)
(run,) = client.search_runs([client.get_experiment_by_name("demo").experiment_id])
assert len(client.get_metric_history(run.info.run_id, "train_loss")) == 100
""",
}


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_every_block_compiles():
    blocks = [block for page in ROOT.glob("docs/*.md") for block in blocks_of(page)]
    assert len([compile(block, "page", "exec") for block in blocks]) > 15


def test_the_scripts_run(tmp_path):
    script = "\n".join(
        part
        for page in ("tutorial", "folds", "trackers", "migration")
        for part in (*blocks_of(ROOT / "docs" / f"{page}.md"), CHECKS.get(page, ""))
    )
    (tmp_path / "page.py").write_text(script)
    env = {**os.environ, "HOME": str(tmp_path), "RAY_ADDRESS": "local"}
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=env, check=True, timeout=290)
