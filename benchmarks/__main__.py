"""Times ray_syncval, its peers and the floor, checks every answer, and prints Markdown tables.

A wrong answer is a failure. A missed target is only printed, since it depends on the machine.
"""

import argparse
import importlib
import os
import time

from benchmarks.harness import machine
from benchmarks.harness.findings import Findings, table

# Each module has `run(quick) -> Findings`.
PARTS = {
    "step": "core.step",
    "pass": "core.small_model",
    "errors": "core.errors",
    "model": "core.real_model",
    "rows": "core.rows",
    "auroc": "core.auroc",
    "ranks": "core.real_ranks",
    "simulated": "core.simulated_ranks",
    "skew": "core.skew",
    "lightning": "core.lightning_epoch",
    "transformers": "core.transformers_epoch",
    "saving": "core.saving",
    "bytes": "core.large_models",
    "keeping": "comparison.keeping",
    "resampling": "comparison.resampling",
    "compare": "comparison.large_sweep",
    "coverage": "comparison.coverage",
    "held-out": "comparison.held_out",
    "report": "trials.report",
    "swap": "trials.swap",
    "sweep": "trials.sweep",
    "upload": "trials.upload",
    "pbt": "trials.pbt",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="a tiny run that downloads nothing, and starts Ray only for a part that is named",
    )
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in PARTS]:
        parser.error(f"no benchmark is called {unknown[0]!r}. Choose from {', '.join(PARTS)}")
    names = args.names or [n for n in PARTS if not (args.quick and PARTS[n].startswith("trials."))]

    # torch's native logs would land between the tables.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    print(machine.describe(), flush=True)
    findings = [_run(name, args.quick) for name in names]
    if args.quick:
        print("\nEvery answer was right. The times of a quick run mean nothing.")
    elif targets := [target.row() for each in findings for target in each.targets]:
        print(f"\n## Targets\n\n{table(['Measure', 'Target', 'Reached', 'Holds'], targets)}")


def _run(name: str, quick: bool) -> Findings:
    start = time.monotonic()
    found = importlib.import_module(f"benchmarks.{PARTS[name]}").run(quick)
    print(f"\n## {found.title}\n\n{table(found.header, found.rows)}")
    print(f"\n`{name}` took {time.monotonic() - start:.0f} s.", flush=True)
    return found


if __name__ == "__main__":
    main()
