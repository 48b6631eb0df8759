"""Checks the package as installed in other environments than the development one.

    python tests/environments.py CHECK [COMMAND_PREFIX...]

installs                   A wheel and a git URL each run the main job with no extra installed.
examples                   Every example, and the manual's code, runs from an installed wheel.
floors                     The frameworks run on a cluster at the floors of pyproject.toml.
ray==2.55.0                The contract tests and the main job run on that Ray.
python3.10[,torch==2.6.0]  The tests without Ray run on that interpreter and that torch.

Each runs outside the checkout. The prefix goes before everything that starts Ray.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PINS = ["--constraint", ROOT / "constraints.txt"]
MAIN_JOB = "tune_digits.py"
CORE = ["data", "distributed", "metrics", "results", "validation"]
FRAMEWORKS = ["lightning", "pytorch-lightning", "tensorflow", "torchmetrics", "transformers"]
FOR_OLD_PROTOBUF = [
    "google-api-core==2.24.0",
    "googleapis-common-protos==1.66.0",
    "proto-plus==1.25.0",
]
FLOOR_TESTS = [
    "tests/lightning/test_exact_validation.py",
    "tests/lightning/test_inexact_validation.py",
    "tests/lightning/test_quick_start.py",
    "tests/lightning/test_resume.py",
    "tests/metrics/test_custom_metrics.py",
    "tests/tensorflow",
    "tests/transformers",
]


def floors():
    """What the frameworks' extras name, pinned to the lowest version that they allow."""
    import tomllib  # Not in Python 3.10, on which the other checks run.

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    return [
        f"{requirement.name}=={bound.version}"
        for extra in FRAMEWORKS
        for requirement in map(Requirement, extras[extra])
        for bound in requirement.specifier
        if bound.operator == ">="
    ]


class Environment:
    def __init__(self, directory, prefix, python=sys.executable):
        self.directory, self.prefix = directory, prefix
        self.python = directory / "venv" / "bin" / "python"
        self.call(python, "-m", "venv", "venv")
        for name in ("docs", "examples", "tests"):
            shutil.copytree(ROOT / name, directory / name)
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, directory)

    def call(self, *command, timeout=1200):
        print("+", *command, flush=True)
        start = time.monotonic()
        subprocess.run(command, cwd=self.directory, check=True, timeout=timeout)
        print(f"+ took {time.monotonic() - start:.0f} s", flush=True)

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
        """The main job runs on fresh workers, as a user's would, and the others on forks."""
        variables, launcher = [], []
        if name.startswith("torchrun"):
            launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
            launcher += ["--master-addr=127.0.0.1"]
        elif name != MAIN_JOB:
            variables = [f"PYTHONPATH={self.directory / 'examples'}"]
            launcher = ["-m", "tests.support.fork_server", Path(name).stem, self.python]
        command = ["env", *variables, self.python, *launcher, f"examples/{name}"]
        self.call(*self.prefix, *command, timeout=400)

    def pytest(self, *paths):
        self.call(*self.prefix, self.python, "-m", "pytest", "--quiet", *paths)


def check(what, directory, prefix):
    python, *torch = what.split(",") if "python" in what else (sys.executable,)
    env = Environment(directory, prefix, python)
    if what == "installs":
        env.install(*PINS, env.wheel(), "matplotlib", "scikit-learn")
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
    elif what == "floors":
        env.borrow_dependencies()
        env.install("--no-deps", "--ignore-installed", env.wheel())
        # Lightning before 2.3 imports pkg_resources, which setuptools has dropped.
        env.install("--no-compile", *PINS, *floors(), "setuptools<81")
        # Ray imports these, and the borrowed ones need a newer protobuf than that TensorFlow takes.
        env.install("--no-deps", *FOR_OLD_PROTOBUF)
        # The borrowed datasets needs a newer huggingface_hub, and that one names a pytest plugin.
        env.install("--no-deps", "datasets==4.1.1")
        os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_PLUGINS="pytest_timeout")
        env.pytest(*FLOOR_TESTS)
        # Ray takes pytorch_lightning only where it finds no lightning.
        (package,) = directory.glob("venv/lib/*/site-packages/lightning/__init__.py")
        package.write_text("raise ModuleNotFoundError")
        os.environ["SYNCVAL_TEST_LIGHTNING"] = "pytorch_lightning"
        env.pytest("tests/lightning/test_quick_start.py", "-k", "swap or fix")
    elif what.startswith("ray=="):
        env.borrow_dependencies()
        env.install("--no-deps", "--ignore-installed", env.wheel())
        env.install(what.replace("ray", "ray[train,tune,air]", 1))
        env.pytest("tests/ray/test_contract.py", "tests/ray/worker/test_loops.py")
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
