"""Checks the package as installed in other environments than the development one.

    python tests/environments.py CHECK [COMMAND_PREFIX...]

installs                   A wheel and a git URL each run the main job with no extra installed.
examples                   Every example, and the manual's code, runs from an installed wheel.
ray==2.55.0                The contract tests and the main job run on that Ray.
python3.10[,torch==2.6.0]  The tests without Ray run on that interpreter and that torch.

Each runs outside the checkout. The prefix goes before everything that starts Ray.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PINS = ["--constraint", ROOT / "constraints.txt"]
MAIN_JOB = "tune_digits.py"
CORE = ["exchange", "metrics", "reduction", "results", "sharding", "validation"]


class Environment:
    def __init__(self, directory, prefix, python=sys.executable):
        self.directory, self.prefix = directory, prefix
        self.python = directory / "venv" / "bin" / "python"
        self.call(python, "-m", "venv", "venv")
        shutil.copytree(ROOT / "examples", directory / "examples")

    def call(self, *command, timeout=1200):
        print("+", *command, flush=True)
        subprocess.run(command, cwd=self.directory, check=True, timeout=timeout)

    def borrow_dependencies(self):
        """See the development environment's packages, though not its editable ray_syncval."""
        (site,) = self.directory.glob("venv/lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, *arguments):
        self.call(self.python, "-m", "pip", "install", "--quiet", *arguments)

    def wheel(self):
        self.call(sys.executable, "-m", "build", "--quiet", "--outdir", "dist", ROOT)
        (wheel,) = self.directory.glob("dist/*.whl")
        return wheel

    def example(self, name):
        launcher = []
        if name.startswith("torchrun"):
            launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
            launcher += ["--master-addr=127.0.0.1"]
        self.call(*self.prefix, self.python, *launcher, f"examples/{name}", timeout=400)

    def pytest(self, *paths):
        shutil.copytree(ROOT / "tests", self.directory / "tests")
        shutil.copytree(ROOT / "docs", self.directory / "docs")
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, self.directory)
        self.call(*self.prefix, self.python, "-m", "pytest", "--quiet", *paths)


def check(what, directory, prefix):
    python, *torch = what.split(",") if "python" in what else (sys.executable,)
    env = Environment(directory, prefix, python)
    if what == "installs":
        env.install(*PINS, env.wheel(), "scikit-learn")
        env.example(MAIN_JOB)
        env.call(env.python, "-m", "pip", "uninstall", "--quiet", "--yes", "ray-syncval")
        env.install(*PINS, f"git+{ROOT.as_uri()}")
        env.example(MAIN_JOB)
    elif what == "examples":
        env.borrow_dependencies()
        env.install("--no-deps", "--ignore-installed", env.wheel())
        for path in sorted((ROOT / "examples").glob("*.py")):
            env.example(path.name)
        env.pytest("tests/test_docs.py")
    elif what.startswith("ray=="):
        env.borrow_dependencies()
        env.install("--no-deps", "--ignore-installed", env.wheel())
        env.install(what.replace("ray", "ray[train,tune,air]", 1))
        env.pytest("tests/ray/test_contract.py")
        env.example(MAIN_JOB)
    elif "python" in what:
        tools = ["hypothesis", "psutil", "pycocotools", "pytest", "pytest-timeout"]
        env.install(f"{env.wheel()}[examples]", *tools, *torch)
        env.pytest(*(f"tests/{part}" for part in CORE))
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        check(sys.argv[1], Path(temporary), sys.argv[2:])
