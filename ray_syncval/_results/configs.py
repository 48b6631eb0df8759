"""Ranks a sweep's configs, each by the mean of its repeats over folds or seeds."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import cloudpickle
import numpy as np

from ray_syncval._base.errors import SetupError, describe
from ray_syncval._base.warn import logger
from ray_syncval._results.intervals import Floats, RowSums, estimate_repeats
from ray_syncval._results.selection import Goal, flatten
from ray_syncval._results.standings import (
    Line,
    ScoredData,
    Standings,
    leaderboard,
    line_of,
    standings_of_sweep,
    sums_of_trials,
)
from ray_syncval._results.sweep import Results, ScoredTrial, caveats_of, ranked_trials
from ray_syncval._results.tables import LOOP_CONFIG, best_config, plain, repeated_over

# The last is the key by which Tune's `Repeater` numbers its repeats.
_USUAL_KEYS = ("fold", "seed", "__trial_index__")
# As a word of a key: "cv_fold", "kfold" or "valFold", but not "scaffold" or "folder".
_FOLD = re.compile(r"((?<![a-z])k?fold|Fold|FOLD)s?(?![a-z])")
_FIT_ROUNDS = 100
# Each takes 16 KiB, and a driver that runs out of memory at the end would lose its results.
_MOST_REPORTS_UNASKED = 50_000
_NONE_WHOLE = (
    "No config has a score for every repeat, so each score allows for how hard its repeats are. "
    "Run the missing ones, name in `over` every key that differs between repeats, or have a random "
    "search repeat its draws: search_alg=BasicVariantGenerator(constant_grid_search=True)."
)
# The values of the keys that pair repeats up, and a number for those that they leave alike.
Repeat = tuple[tuple[Hashable, ...], int]
# A config's trials, by the repeat that they are.
Repeats = dict[Repeat, list[ScoredTrial]]


def rank_sweep(
    trials: Sequence[ScoredTrial],
    goal: Goal,
    confidence: float,
    over: str | Collection[str] | None = None,
) -> Standings:
    """The standings of configs where they repeat or `over` asks for it, and else of trials."""
    board = _of_configs(trials, goal, confidence, over)
    board = board or standings_of_sweep(trials, goal, confidence)
    winner = next(trial for trial in trials if trial.name == board.lines[0].name)
    config = _without(_config_of(winner), board.over) if board.over else _config_of(winner)
    caveats = caveats_of([trial.stored for trial in trials], winner.stored, goal)
    return replace(board, config=config, caveats=caveats)


def _of_configs(
    trials: Sequence[ScoredTrial], goal: Goal, confidence: float, over: str | Collection[str] | None
) -> Standings | None:
    """None if the trials are to be ranked as they are."""
    flat = [flatten(trial.stored.config or trial.config(None)) for trial in trials]
    keys = _keys(flat, over)
    if over is not None and not keys:
        return None
    configs = _grouped(trials, flat, keys)
    repeats = list(dict.fromkeys(repeat for config in configs for repeat in config))
    # Trials on different folds cannot be ranked as they are, however few configs repeat.
    if over is None and not any(map(_FOLD.search, keys)):
        whole = sum(len(config) == len(repeats) for config in configs)
        # A random search draws some configs more often than others, and those are no repeats.
        least = len(configs) / 2 if any(label for label, _ in repeats) else len(configs)
        # Trials of a single config, with no key to tell them apart, are all there is to rank.
        if len(repeats) < 2 or whole < least or (len(configs) == 1 and not keys):
            return None
    return _standings(configs, repeats, keys, goal, confidence)


def closing_remark(results: Results, goal: Goal) -> str:
    """What follows the best report at the end of a sweep, if anything. It never raises."""
    try:
        trials = ranked_trials(results, goal)
        if sum(len(trial.reports) for trial in trials) > _MOST_REPORTS_UNASKED:
            return ""
        found = rank_sweep(trials, goal, 0.95)
    except Exception as error:
        logger.debug("The trials could not be compared: %s", describe(error))
        return ""
    said, kind = [], "trial" if found.over is None else "config"
    if found.over is not None:
        mean = f"its mean over {repeated_over(found)}, {found.lines[0].score:.6g}"
        said = [f"That is one repeat. The winner is {best_config(found)}, by {mean}."]
    if (tied := found.tied) is not None:
        ties = f"{len(tied)} of {len(found.lines)} {kind}s are tied for best"
        ties = ties if len(tied) > 1 else f"No other {kind} is tied with it"
        if said or found.lines[0].checkpoint:
            said.append(f"{ties}; expect {found.expected:.4g} on fresh data.")
        elif len(tied) > 1:  # The line is then about another report.
            said.append(f"{ties}.")
    return " ".join(said)


def _keys(flat: Sequence[Mapping[str, Any]], over: str | Collection[str] | None) -> list[str]:
    known = list(dict.fromkeys(key for config in flat for key in config))
    if over is None:
        usual = [key for key in known if key.removeprefix(LOOP_CONFIG) in _USUAL_KEYS]
        return [key for key in usual if len({_identity(each.get(key)) for each in flat}) > 1]
    names = [over] if isinstance(over, str) else over
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise SetupError(f"`over` takes a key of the config, or a list of them, not {over!r}.")
    keys = []
    for name in names:
        found = [key for key in known if name in (key, key.removeprefix(LOOP_CONFIG))]
        found = found or [key for key in known if f"/{name}/" in f"/{key}/"]  # Nested.
        if not found:
            raise SetupError(f"`over` names {name!r}, but the configs' keys are {known}.")
        keys += found
    return keys


def _identity(value: Any) -> Hashable:
    """Equal for equal values. Two functions or objects may differ in nothing that they print."""
    return cloudpickle.dumps(value) if " at 0x" in repr(value) else repr(plain(value))


def _grouped(
    trials: Sequence[ScoredTrial], flat: Sequence[Mapping[str, Any]], keys: Sequence[str]
) -> list[Repeats]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for at, config in enumerate(flat):
        groups[frozenset((k, _identity(v)) for k, v in config.items() if k not in keys)].append(at)

    def pairs_up(key: str) -> bool:
        """Whether configs share its values, as they do folds and not seeds drawn at random."""
        held = Counter(v for g in groups.values() for v in {_identity(flat[i].get(key)) for i in g})
        return len(groups) == 1 or 2 * len(held) <= held.total() or bool(_FOLD.search(key))

    paired = [key for key in keys if pairs_up(key)]
    configs = []
    for group in groups.values():
        repeats: Repeats = defaultdict(list)
        seen: Counter[Hashable] = Counter()
        for at in group:
            label = tuple(_identity(flat[at].get(key)) for key in paired)
            # Repeats that no key pairs up are matched in turn.
            repeats[label, 0 if keys and paired == keys else seen[label]].append(trials[at])
            seen[label] += 1
        configs.append(dict(repeats))
    return configs


def _standings(
    configs: Sequence[Repeats],
    repeats: Sequence[Repeat],
    keys: Sequence[str],
    goal: Goal,
    confidence: float,
) -> Standings:
    # A repeat on which every config failed tells none from another.
    scored = [r for r in repeats if any(t.best for config in configs for t in config.get(r, ()))]
    scores = np.array([[_mean_of(config.get(r, ())) for r in scored] for config in configs])
    counts, means = (~np.isnan(scores)).sum(1), _means(scores)
    order = np.lexsort((goal.sign * means, counts < len(scored))).tolist()
    lines = [_line(configs[row], keys, goal, means[row], counts[row]) for row in order]
    board = replace(leaderboard(goal, confidence, lines), over=keys, repeats=len(repeats))
    whole = int((counts == len(scored)).sum())
    if not whole:
        return replace(board, why_not=_NONE_WHOLE)
    if whole < len(configs):
        board = board.with_note(
            f"{len(configs) - whole} of {len(configs)} configs lack a repeat, and so come last. "
            "Their scores allow for how hard the repeats are that they have."
        )
    cells = [[[t for t in configs[row][r] if t.best] for r in scored] for row in order[:whole]]
    return _with_intervals(board, scores[order[:whole]], cells)


def _mean_of(trials: Sequence[ScoredTrial]) -> float:
    scores = [trial.best.score for trial in trials if trial.best]
    return float(np.mean(scores)) if scores else np.nan


def _means(scores: Floats) -> Floats:
    """Each line's mean. A gap in it is filled as if configs and repeats added their effects."""
    known = ~np.isnan(scores)
    means, hardness = np.zeros(len(scores)), np.nanmedian(scores, 0)
    rows = known.any(1)
    for _ in range(1 if known[rows].all() else _FIT_ROUNDS):
        means[rows] = np.nanmean(scores[rows] - hardness, 1)
        hardness = np.nanmedian(scores - means[:, None], 0)
    filled = np.where(known, scores, means[:, None] + hardness)
    return np.where(rows, filled.mean(1), np.nan)


def _line(config: Repeats, keys: Sequence[str], goal: Goal, mean: float, count: int) -> Line:
    """It has the name and the checkpoint of its best repeat."""
    own = [line_of(trial) for repeat in sorted(config, key=str) for trial in config[repeat]]
    _, best = goal.best((line.score, line) for line in own) or (None, own[0])
    return replace(
        best,
        score=float(mean) if count else None,
        iteration=None,
        config={key: value for key, value in best.config.items() if key not in keys},
        repeats=own,
        scored_repeats=int(count),
    )


def _config_of(trial: ScoredTrial) -> dict[str, Any]:
    """The nested config in force at a trial's best report, with its own objects."""
    if trial.best and trial.best.saved and "config" in trial.best.saved.metrics:
        return dict(trial.best.saved.metrics["config"])
    # Tune's log has numbers as they were then, before any mutation, and objects only as text.
    logged = trial.config(trial.best)

    def then(value: Any, path: str) -> Any:
        if isinstance(value, Mapping):
            return {key: then(each, f"{path}{key}/") for key, each in value.items()}
        earlier = logged.get(path[:-1], value)
        return earlier if isinstance(value, Real | str) and earlier != value else value

    return dict(then(trial.stored.config or logged, ""))


def _without(config: Mapping[Any, Any], keys: Collection[str], prefix: str = "") -> dict[Any, Any]:
    return {
        key: _without(value, keys, f"{prefix}{key}/") if isinstance(value, dict) else value
        for key, value in config.items()
        if f"{prefix}{key}" not in keys
    }


def _with_intervals(
    board: Standings, scores: Floats, cells: Sequence[Sequence[Sequence[ScoredTrial]]]
) -> Standings:
    sums = _sums(cells)
    if isinstance(sums, str):
        if scores.shape[1] == 1 or len(scores) == 1:
            why_not = f"Run two or more configs, each two or more times. Rows cannot help: {sums}."
            return replace(board, why_not=why_not)
        if not (board.over and all(map(_FOLD.search, board.over))):  # Folds share no rows.
            board = board.with_note(
                "The intervals take in the spread between repeats, but not that of rows which "
                f"they share. {board.goal.metric!r} cannot be traced to rows: {sums}."
            )
        sums = []
    found = estimate_repeats(scores, sums, board.goal.sign, board.confidence)
    return board.with_estimates(found, sums[0][0][0].rows if sums else None, len(scores))


def _sums(cells: Sequence[Sequence[Sequence[ScoredTrial]]]) -> list[list[list[RowSums]]] | str:
    """The sums behind each trial of each repeat of each config, or why they cannot be paired."""
    found = sums_of_trials([trial for config in cells for cell in config for trial in cell])
    if why_not := next((each.best for each in found if isinstance(each.best, str)), None):
        return why_not
    known = (each.best for each in found if isinstance(each.best, RowSums))
    sums = [[[next(known) for _ in cell] for cell in config] for config in cells]
    for repeat in zip(*sums, strict=True):
        data = ScoredData(repeat[0][0])
        for each in (each for cell in repeat for each in cell):
            if difference := data.difference(each):
                return f"the configs' trials of one repeat differ in {difference}"
    return sums
