"""The code in the README and on the migration page runs, as a user would run it.

`make test-examples` runs this against an installed wheel.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CHECK_README = """
with best.checkpoint.as_directory() as directory:
    state = torch.load(f"{directory}/model.pt")
logits = inputs[200:].double() @ state["weight"].double().T + state["bias"]
assert abs(nn.functional.cross_entropy(logits, labels[200:]) - best.metrics["val_loss"]) < 1e-6
"""


@pytest.mark.parametrize(
    ("page", "check"),
    [("README.md", CHECK_README), ("docs/migration.md", "")],
    ids=["readme", "migration"],
)
def test_the_code_on_a_page_runs(tmp_path, page, check):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    script = "\n".join([*blocks, check])
    assert "assert " in script
    (tmp_path / "page.py").write_text(script)
    env = {**os.environ, "HOME": str(tmp_path), "RAY_ADDRESS": "local"}
    env["RAY_USAGE_STATS_ENABLED"] = "0"
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=env, check=True, timeout=240)
