import subprocess

import pytest

from tests.support.cluster import ROOT

# The commit of every release. Add each new one.
RELEASES = ["c3f0ead", "86dcdda"]


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    """A directory with that release's package."""
    git = ["git", "-C", ROOT]
    if not (ROOT / ".git").exists():
        pytest.skip("Exporting a release needs the git history.")
    export = subprocess.run([*git, "archive", request.param, "ray_syncval"], capture_output=True)
    if export.returncode and b"true" in subprocess.check_output(
        [*git, "rev-parse", "--is-shallow-repository"]
    ):
        pytest.skip(f"This shallow clone lacks {request.param}: run git fetch --unshallow.")
    assert export.returncode == 0, export.stderr
    (directory := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x"], input=export.stdout, cwd=directory, check=True)
    return directory
