"""The page's figures, as SVG from Matplotlib. It leaves pyplot and the user's settings alone."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from ray_syncval._report.page_data import Curve, Groups, Parameter
from ray_syncval._report.wording import cell, key_title
from ray_syncval._results.standings import Line, Standings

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


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        yield


def gaps(found: Standings) -> str:
    lines = [line for line in found.lines if line.gap is not None][:MOST_BARS]
    axes = _axes(6, max(3.2, 0.7 + 0.19 * len(lines)))
    for row, line in enumerate(lines):
        color = _color(line, found)
        axes.plot(line.interval or [], [row] * len(line.interval or []), color=color, linewidth=2)
        axes.plot([line.gap or 0], [row], "o", color=color, markersize=5)
    axes.axvline(0, color=WINNER, linewidth=0.7)
    axes.set_yticks(range(len(lines)), [cell(str(line.name), 24) for line in lines])
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.set_xlabel(f"gap to the winner in {cell(found.goal.metric)}")
    close = [abs(end) for line in lines if line.tied for end in line.interval or ()]
    # Far gaps would squeeze the close race, which is the part that matters, into a point.
    if max(close, default=0) and (lines[-1].gap or 0) > 10 * max(close):
        axes.set_xscale("symlog", linthresh=10 ** np.ceil(np.log10(max(close))), linscale=2)
        axes.xaxis.set_major_formatter(FuncFormatter(_tick))
    return _svg(axes)


def curves(found: Standings, trials: Sequence[Curve]) -> str:
    axes = _axes(6, max(3.2, 0.7 + 0.19 * min(len(trials), MOST_BARS)))
    faint = float(np.clip(20 / len(trials), 0.15, 0.9))
    for curve in reversed(trials):
        won = curve is trials[0]
        style: dict[str, Any] = {"color": _color(curve.line, found), "alpha": 1 if won else faint}
        axes.plot(curve.steps, curve.scores, linewidth=2 if won else 1, **style)
        marker, size = ("*", 14) if won else ("o", 3)
        axes.plot([curve.best_step], [curve.line.score or 0], marker, markersize=size, **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("iteration")
    _score_axis(axes, found, [score for curve in trials for score in curve.scores])
    return _svg(axes)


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
        axes.xaxis.set_major_formatter(FuncFormatter(_tick))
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
    sign = 1 if found.goal.mode == "min" else -1
    losses = sign * np.array(scores)
    best, typical = losses.min(), np.quantile(losses, 0.75, method="lower")
    limit = best + 10 * (typical - best)
    label = cell(found.goal.metric)
    if typical > best and (beyond := int((losses > limit).sum())):
        ends = np.array([best, losses[losses <= limit].max()])
        ends += np.array([-0.05, 0.05]) * (ends[1] - ends[0])
        axes.set_ylim(*sorted(sign * ends))
        label += f" ({beyond:,} off the scale)"
    axes.set_ylabel(label)


def _color(line: Line, found: Standings) -> str:
    return WINNER if line is found.lines[0] else TIED if line.tied else OTHER


def _tick(value: float, position: object) -> str:
    return f"{value:g}"


def _axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").add_subplot()


def _svg(axes: Axes) -> str:
    figure, text = axes.figure, io.StringIO()
    assert isinstance(figure, Figure)
    blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(text, format="svg", metadata=blank)
    return text.getvalue()[text.getvalue().index("<svg") :]
