"""Ranks a sweep's configs, each by the mean of its repeats over folds or seeds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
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
    config_of,
    line_of,
    sign_of,
    standings_of_sweep,
    sums_of_trials,
    warnings_of,
    with_ties,
)
from ray_syncval._results.sweep import Results, ScoredTrial, ranked_trials
from ray_syncval._results.tables import LOOP_CONFIG, best_config, plain, repeated_over

# The last is the key by which Tune's `Repeater` numbers its repeats.
_USUAL_KEYS = ("fold", "seed", "__trial_index__")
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
    flat = [flatten(trial.stored.config or trial.config(None)) for trial in trials]
    keys = _keys(flat, over)
    if over is not None and not keys:
        return standings_of_sweep(trials, goal, confidence)
    configs = _grouped(trials, flat, keys)
    repeats = list(dict.fromkeys(repeat for config in configs for repeat in config))
    # Trials on different folds cannot be ranked as they are, however few configs repeat.
    if over is None and not any("fold" in key for key in keys):
        whole = sum(len(config) == len(repeats) for config in configs)
        # A random search draws some configs more often than others, and those are no repeats.
        least = len(configs) / 2 if any(label for label, _ in repeats) else len(configs)
        # Trials of a single config, with no key to tell them apart, are all there is to rank.
        if len(repeats) < 2 or whole < least or (len(configs) == 1 and not keys):
            return standings_of_sweep(trials, goal, confidence)
    return _standings(configs, repeats, keys, goal, confidence)


def closing_remark(read: Callable[[], Results], goal: Goal) -> str:
    """What follows the best report at the end of a sweep, if anything. It never raises."""
    try:
        trials = ranked_trials(read(), goal)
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
        return len(groups) == 1 or 2 * len(held) <= held.total() or "fold" in key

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
    sign = sign_of(goal)
    scores = np.full((len(configs), len(repeats)), np.nan)
    for row, config in enumerate(configs):
        for column, repeat in enumerate(repeats):
            if own := [trial.best.score for trial in config.get(repeat, ()) if trial.best]:
                scores[row, column] = np.mean(own)
    # A repeat on which every config failed tells none from another.
    kept = ~np.isnan(scores).all(0)
    scores, scored = (
        scores[:, kept],
        [r for r, is_kept in zip(repeats, kept, strict=True) if is_kept],
    )
    counts, means = (~np.isnan(scores)).sum(1), _means(scores)
    order = np.lexsort((sign * means, counts < len(scored))).tolist()
    configs = [configs[row] for row in order]
    lines = [
        _line(config, keys, goal, means[row], sign * (means[row] - means[order[0]]), counts[row])
        for config, row in zip(configs, order, strict=True)
    ]
    trials = [trial for config in configs for each in config.values() for trial in each]
    winner = next(trial for trial in trials if trial.name == lines[0].name)
    board = Standings(
        goal,
        confidence,
        lines,
        notes=warnings_of(trials, goal),
        config=_without(config_of(winner), keys),
        over=keys,
        repeats=len(repeats),
    )
    whole = int((counts == len(scored)).sum())
    if not whole:
        return replace(board, why_not=_NONE_WHOLE)
    if whole < len(configs):
        note = (
            f"{len(configs) - whole} of {len(configs)} configs lack a repeat, and so come last. "
            "Their scores allow for how hard the repeats are that they have."
        )
        board = replace(board, notes=[*board.notes, note])
    cells = [[[t for t in config[r] if t.best] for r in scored] for config in configs[:whole]]
    return _with_intervals(board, scores[order[:whole]], cells)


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


def _line(
    config: Repeats, keys: Sequence[str], goal: Goal, mean: float, gap: float, count: int
) -> Line:
    """It has the name and the checkpoint of its best repeat."""
    own = [line_of(trial) for repeat in sorted(config, key=str) for trial in config[repeat]]
    _, best = goal.best((line.score, line) for line in own) or (None, own[0])
    return replace(
        best,
        score=float(mean) if count else None,
        gap=float(gap) if count else None,
        iteration=None,
        config={key: value for key, value in best.config.items() if key not in keys},
        repeats=own,
        scored_repeats=int(count),
    )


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
        if not all("fold" in key for key in board.over or ["trial"]):  # Folds share no rows.
            note = (
                "The intervals take in the spread between repeats, but not that of rows which "
                f"they share. {board.goal.metric!r} cannot be traced to rows: {sums}."
            )
            board = replace(board, notes=[*board.notes, note])
        sums = []
    sign = sign_of(board.goal)
    with np.errstate(over="ignore", invalid="ignore"):  # A diverged trial's score may be huge.
        found = estimate_repeats(scores, sums, sign, board.confidence)
    return replace(
        board,
        lines=with_ties(board.lines, found),
        expected=float(scores[0].mean()) + sign * found.optimism,
        rows=sums[0][0][0].rows if sums else None,
        candidates=len(scores),
    )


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
