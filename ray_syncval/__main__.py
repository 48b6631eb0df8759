"""The `ray-syncval` command. It reads a sweep from storage, and starts no cluster."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ray_syncval._api.compare import read_sweep
from ray_syncval._base.errors import SyncValError
from ray_syncval._base.libraries import require_extra
from ray_syncval._base.warn import printable
from ray_syncval._results import tables
from ray_syncval._results.configs import rank_sweep
from ray_syncval._results.page_data import page_of
from ray_syncval._results.selection import Goal, flatten
from ray_syncval._results.standings import checked_confidence
from ray_syncval._results.sweep import Results, best_report, caveats_of, goal_of, ranked_trials

_COMMANDS = {
    "best": "print the best saved report, its config and its checkpoint",
    "compare": "print the leaderboard, the ties and the score to expect",
    "report": "write one HTML page about the sweep",
}


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    # Tune pickles configs, which may name the user's modules. `python -m` looks here too.
    sys.path.append(os.curdir)
    # Ray would advise on resuming the run, and warn of each trial that has yet to report.
    logging.disable(logging.INFO)
    reader = logging.getLogger("ray.tune.analysis.experiment_analysis")
    reader.addFilter(hush := logging.Filter("none of its records"))
    try:
        print(_run(args))
    except (SyncValError, OSError, ValueError) as error:
        print(f"ray-syncval: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return 1
    finally:
        logging.disable(logging.NOTSET)
        reader.removeFilter(hush)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ray-syncval", description="Look at a stored sweep.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _COMMANDS.items():
        one = commands.add_parser(name, help=purpose, description=purpose)
        one.add_argument("path", help="the sweep's directory or URI: <storage_path>/<name>")
        one.add_argument("--metric", help="the key to rank by (default: the tuned one)")
        one.add_argument("--mode", choices=["min", "max"], help="whether lower or higher is better")
        if name != "best":
            one.add_argument("--confidence", type=float, default=0.95, help="(default: 0.95)")
            one.add_argument(
                "--over",
                nargs="*",
                metavar="KEY",
                help="rank configs by their mean over these keys, or with none rank trials "
                "(default: fold and seed, if configs repeat)",
            )
        if name == "report":
            one.add_argument("-o", "--output", default="report.html", help="(default: report.html)")
        else:
            one.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _run(args: argparse.Namespace) -> str:
    if args.command == "report":
        require_extra("report", "matplotlib")
    found = read_sweep(args.path)
    try:
        goal = goal_of(found, args.metric, args.mode)
    except SyncValError as error:
        raise SyncValError(f"{error} The options are --metric and --mode.") from error
    if args.command == "best":
        return _best(found, goal, args.json)
    trials = ranked_trials(found, goal)
    standings = rank_sweep(trials, goal, checked_confidence(args.confidence), args.over)
    if args.command == "compare":
        return _dumps(tables.as_json(standings)) if args.json else tables.as_text(standings)

    from ray_syncval._results.page import draw

    where = args.path.partition("?")[0] if "://" in args.path else args.path
    title = os.path.basename(os.path.abspath(where))
    text = draw(page_of(title, standings, trials))
    output = Path(args.output).expanduser().absolute()
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(text, encoding="utf-8", errors="backslashreplace")
    return str(output)


def _best(found: Results, goal: Goal, as_json: bool) -> str:
    score, trial, report = best_report(found, goal)
    warnings = caveats_of(found.trials, trial, goal)
    metrics = dict(report.metrics)
    config = metrics.pop("config", None) or {}
    facts = {
        "trial": trial.id or metrics.get("trial_id"),
        "iteration": metrics.get("training_iteration"),
        "checkpoint": report.location(),
    }
    if as_json:
        head = {"version": 1, "metric": goal.metric, "mode": goal.mode, "score": score}
        return _dumps({**head, **facts, "config": config, "metrics": metrics, "warnings": warnings})
    pairs = [(goal.metric, f"{score:.6g}"), *facts.items(), *flatten(config, "config/").items()]
    width = max(len(key) for key, _ in pairs)
    lines = [f"{key:{width}}  {tables.plain(value)}" for key, value in pairs if value is not None]
    return "\n".join([*map(printable, lines), *tables.as_warnings(warnings)])


def _dumps(value: object) -> str:
    return json.dumps(tables.json_value(value), indent=1)


if __name__ == "__main__":
    sys.exit(main())
