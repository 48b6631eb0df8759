"""One HTML page about a sweep. It has no script and loads nothing.

Its figures are SVG from Matplotlib. It leaves pyplot and the user's settings alone.
"""

import io
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from itertools import compress
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from ray_syncval._base.warn import printable
from ray_syncval._results import tables
from ray_syncval._results.page_data import Curve, Groups, Page, Parameter, Stage
from ray_syncval._results.standings import Line, Standings
from ray_syncval._results.tables import Column, cell, key_title, paragraphs

WINNER, TIED, OTHER = "#c2410c", "#2563eb", "#9ca3af"
MOST_BARS = 25
_MOST_CATEGORIES = 12
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ray_syncval",
    "text.parse_math": False,  # A name may hold dollar signs.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": OTHER,
}


def gaps(found: Standings) -> str:
    lines = [line for line in found.lines if line.gap is not None][:MOST_BARS]
    # Far gaps would squeeze the close race, which is the part that matters, into a point.
    close = max((abs(end) for line in lines if line.tied for end in line.interval or ()), default=0)
    lines = [line for line in lines if not close or (line.gap or 0) <= 20 * close]
    axes = _axes(6, max(3.2, 0.7 + 0.19 * len(lines)))
    for row, line in enumerate(lines):
        color = _color(line, found)
        axes.plot(line.interval or [], [row] * len(line.interval or []), color=color, linewidth=2)
        axes.plot([line.gap or 0], [row], "o", color=color, markersize=5)
    axes.axvline(0, color=WINNER, linewidth=0.7)
    keys = [] if found.over is None else tables.varying_keys(found.lines)
    axes.set_yticks(
        range(len(lines)), [cell(tables.settings(e, keys) or e.name, 32) for e in lines]
    )
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.set_xlabel(f"gap to the winner in {cell(found.goal.metric)}")
    top = f", the best {len(lines)}" if len(lines) < len(found.lines) else ""
    return f"<h2>Gap to the winner{top}</h2>{_svg(axes)}"


def curves(found: Standings, trials: Sequence[Curve], lineage: Sequence[Stage]) -> str:
    axes = _axes(6, max(3.2, 0.7 + 0.19 * min(len(found.lines), MOST_BARS)))
    _plot(axes, found, trials, leads=not lineage)
    if lineage:
        axes.plot(*zip(*(p for stage in lineage for p in stage.points), strict=True), WINNER, lw=2)
    for number, stage in enumerate(lineage, 1):
        box = {"boxstyle": "circle", "fc": "white", "ec": WINNER}
        axes.text(*stage.points[0], str(number), ha="center", va="center", size=7, bbox=box)
    axes.set_xlabel("iteration")
    scores = [score for curve in trials for each in curve.stretches for _, score in each]
    _score_axis(axes, found, scores)
    return _svg(axes)


def logged(found: Standings, key: str, trials: Sequence[Curve]) -> str:
    axes = _axes(4, 2.8)
    _plot(axes, found, trials, leads=True)
    axes.set(xlabel="step", ylabel=cell(key))
    return _svg(axes)


def _plot(axes: Axes, found: Standings, trials: Sequence[Curve], *, leads: bool) -> None:
    """Unless the winner's own curve `leads`, it is drawn as any other."""
    faint = float(np.clip(20 / len(trials), 0.15, 0.9))
    for curve in reversed(trials):
        color = _color(curve.line, found)
        won = color == WINNER
        style: dict[str, Any] = {"color": color, "alpha": 1 if won else faint}
        if curve.best:
            axes.plot(*curve.best, "*" if won else "o", markersize=14 if won else 3, **style)
        if won and not leads:
            won, style = False, {"color": OTHER, "alpha": faint}
        for stretch in curve.stretches:
            axes.plot(*zip(*stretch, strict=True), linewidth=2 if won else 1, **style)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def groups(found: Groups) -> str:
    scores, half = found.scores, MOST_BARS // 2
    shown = scores if len(scores) <= MOST_BARS else [*scores[:half], *scores[-half:]]
    axes = _axes(6, 0.8 + 0.22 * len(shown))
    axes.barh(range(len(shown)), [score for _, score, _ in shown], color=WINNER, alpha=0.8)
    names = [cell(name, 28) + (f" ({rows:,} rows)" if rows else "") for name, _, rows in shown]
    axes.set_yticks(range(len(shown)), names)
    axes.set_ylim(len(shown) - 0.5, -0.5)
    cut = "" if shown is scores else f": the {half} lowest and highest of {len(scores):,} groups"
    axes.set_xlabel(cell(found.metric) + cut)
    return _svg(axes)


def parameter(found: Standings, one: Parameter) -> str:
    axes = _axes(4, 2.8)
    places = one.values
    if isinstance(places[0], str):
        names = list(Counter(places))[:_MOST_CATEGORIES]  # Those of the best trials.
        places = [names.index(value) if value in names else len(names) for value in places]
        labels = [cell(name, 16) for name in names] + ["(others)"] * (len(names) in places)
        axes.set_xticks(range(len(labels)), labels, rotation=30, ha="right")
        axes.set_xlim(-0.5, len(labels) - 0.5)
    elif min(places) > 0 and max(places) >= 20 * min(places):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    elif all(isinstance(place, int) for place in places):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    scores = [line.score or 0.0 for line in one.lines]
    colors = [_color(line, found) for line in one.lines]
    sizes = [60 if color == WINNER else 16 for color in colors]
    axes.scatter(places[::-1], scores[::-1], sizes[::-1], colors[::-1], alpha=0.8, linewidths=0)
    axes.set_xlabel(key_title(one.key))
    _score_axis(axes, found, scores)
    return _svg(axes)


def _score_axis(axes: Axes, found: Standings, scores: Sequence[float]) -> None:
    """Keeps a diverged trial from flattening all the others."""
    losses = found.goal.sign * np.array(scores)
    best, typical = losses.min(), np.quantile(losses, 0.75, method="lower")
    limit = best + 10 * (typical - best)
    label = cell(found.goal.metric)
    if len(losses) > 5 and typical > best and (beyond := int((losses > limit).sum())):
        ends = np.array([best, losses[losses <= limit].max()])
        ends += np.array([-0.05, 0.05]) * (ends[1] - ends[0])
        axes.set_ylim(*sorted(found.goal.sign * ends))
        label += f" ({beyond:,} off the scale)"
    axes.set_ylabel(label)


def _color(line: Line, found: Standings) -> str:
    return WINNER if line is found.lines[0] else TIED if line.tied else OTHER


def _axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").add_subplot()


def _svg(axes: Axes) -> str:
    figure, text = axes.figure, io.StringIO()
    assert isinstance(figure, Figure)
    blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(text, format="svg", metadata=blank)
    return text.getvalue()[text.getvalue().index("<svg") :]


_MOST_KEYS = 24
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_CSS = f"""
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1f2937; background: white;
        max-width: 1160px; margin: 24px auto; padding: 0 20px; overflow-wrap: anywhere }}
h1 {{ font-size: 22px; margin: 0 0 10px }}
h2 {{ font-size: 16px; margin: 22px 0 6px }}
p {{ margin: 3px 0 }}
.verdict {{ border-left: 4px solid {WINNER}; background: #fff7ed; padding: 8px 14px }}
.verdict p:first-child {{ font-size: 18px; font-weight: 600 }}
.warning {{ background: #fef9c3; padding: 8px 14px; margin-top: 8px; white-space: pre-line }}
.small {{ color: #6b7280; font-size: 13px }}
.grid {{ display: grid; gap: 0 20px; grid-template-columns: repeat(auto-fill, minmax(420px, 1fr)) }}
.grid.narrow {{ grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)) }}
svg {{ width: 100%; height: auto }}
.board {{ max-height: 420px; overflow: auto }}
table {{ border-collapse: collapse; width: 100%; font-size: 13px; white-space: nowrap;
         font-variant-numeric: tabular-nums }}
th, td {{ padding: 3px 10px; border-bottom: 1px solid #e5e7eb }}
th {{ position: sticky; top: 0; background: #f3f4f6 }}
tr.tied {{ background: #eff6ff }}
tr.repeat {{ color: #6b7280; font-size: 12px }}
.board tbody tr:first-child {{ background: #fff7ed; font-weight: 600 }}
"""


def draw(page: Page) -> str:
    found = page.standings
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        bars, lines = gaps(found), curves(found, page.curves, page.lineage)
        logs = [logged(found, key, each) for key, each in page.logged.items()]
        by_group = [groups(each) for each in page.groups[:_MOST_KEYS]]
        parameters = [parameter(found, each) for each in page.parameters[:_MOST_KEYS]]
    tied = "" if found.why_not else " Those in blue are tied with it, as their intervals reach 0."
    key = f"The winner is orange.{tied} A mark on a curve is that trial's best report."
    body = [
        f"<h1>{escape(printable(page.title))}</h1>",
        f'<div class="verdict">{paragraphs(tables.verdict(found))}',
        f"{paragraphs(_winner(found), 'small')}</div>",
        paragraphs(tables.as_warnings(found.warnings), "warning"),
        f'<div class="grid"><div>{bars}</div>',
        f"<div><h2>Learning curves</h2>{lines}</div></div>",
        paragraphs([key], "small"),
        _table("The winner's lineage, numbered as on its curve", _lineage(page.lineage)),
        f'<h2>Leaderboard</h2><div class="board">{_leaderboard(found)}</div>',
        _table("Values in the tied set", _tied_values(page)),
        _section("Logged values of the best trials", logs, len(logs), "grid narrow"),
        _section("The winner's scores by group", by_group, len(page.groups), "grid"),
        _section("Best score by hyperparameter", parameters, len(page.parameters), "grid narrow"),
    ]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>{escape(printable(page.title))}</title>",
            f"<style>{_CSS}</style></head><body>",
            *body,
            "</body></html>\n",
        ]
    )


def _winner(found: Standings) -> list[str]:
    winner = found.lines[0]
    config = ", ".join(f"{key_title(k)} = {cell(v, 80)}" for k, v in winner.config.items())
    whose = "Its best repeat's checkpoint" if winner.repeats else "Checkpoint"
    return [f"Config: {config or 'none'}", f"{whose}: {printable(winner.checkpoint or 'none')}"]


def _leaderboard(found: Standings) -> str:
    """A config's trials stand beneath it, each with its name, its repeat and its score."""
    table = tables.columns(found, len(found.lines), _MOST_KEYS)
    kinds: list[str] = []
    for line in found.lines:
        kinds.append("tied" if line.tied else "")
        for each in line.repeats:
            score = "-" if each.score is None else f"{each.score:#.5g}"
            texts = [cell(each.name), tables.settings(each, found.over or ()), score]
            for column, text in zip(table, texts + [""] * len(table), strict=False):
                column.cells.insert(len(kinds), text)
            kinds.append("repeat")
    return tables.html_table(table, kinds)


def _lineage(stages: Sequence[Stage]) -> list[Column]:
    keys = tables.varying_keys([Line(each.trial, None, config=each.config) for each in stages])
    ends = [dict.fromkeys(str(each.points[end][0]) for end in (0, -1)) for each in stages]
    return [
        Column("#", [str(number + 1) for number in range(len(stages))]),
        Column("trial", [cell(each.trial) for each in stages]),
        Column("iterations", [" to ".join(each) for each in ends]),
        *(Column(key_title(key), [cell(each.config.get(key)) for each in stages]) for key in keys),
    ]


def _tied_values(page: Page) -> list[Column]:
    def listed(values: Iterable[Any]) -> str:
        found = sorted(set(values))
        if len(found) > _MOST_CATEGORIES and not isinstance(found[0], str):
            return f"{len(found):,} values from {cell(found[0])} to {cell(found[-1])}"
        more = len(found) - _MOST_CATEGORIES
        return ", ".join(map(cell, found[:_MOST_CATEGORIES])) + f" and {more} more" * (more > 0)

    shown = [] if page.standings.why_not else page.parameters[:_MOST_KEYS]
    tied = [compress(each.values, (line.tied for line in each.lines)) for each in shown]
    return [
        Column("parameter", [key_title(each.key) for each in shown]),
        Column("tied", [listed(values) for values in tied]),
        Column("tried", [listed(each.values) for each in shown]),
    ]


def _table(title: str, table: Sequence[Column]) -> str:
    return f"<h2>{title}</h2>{tables.html_table(table)}" if table[0].cells else ""


def _section(title: str, drawn: list[str], total: int, kind: str) -> str:
    if not drawn:
        return ""
    cut = f", the first {len(drawn)} of {total}" if total > len(drawn) else ""
    return f'<h2>{title}{cut}</h2><div class="{kind}">{"".join(drawn)}</div>'
