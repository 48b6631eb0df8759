"""The plot in docs/benchmarks.md."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness.findings import OURS, Findings


def draw(findings: Sequence[Findings], path: Path) -> None:
    """One panel for each benchmark that timed its peers."""
    panels = [each for each in findings if each.seconds]
    heights = [len(panel.seconds) + 1 for panel in panels]
    canvas = Figure(figsize=(8, 0.33 * sum(heights) + 0.4 * len(panels)), layout="constrained")
    grid = canvas.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, panel in zip(grid[:, 0], panels, strict=True):
        names = sorted(panel.seconds, key=panel.seconds.__getitem__, reverse=True)
        slowest, fastest = panel.seconds[names[0]], panel.seconds[names[-1]]
        scale, unit = (1, "seconds") if fastest >= 1 else (1e3, "milliseconds")
        times = [panel.seconds[name] * scale for name in names]
        colors = ["#0b6bcb" if name.startswith(OURS) else "#9aa0a6" for name in names]
        if slowest > 50 * fastest:  # A bar's length means nothing on a log scale.
            axes.scatter(times, names, c=colors, s=70, zorder=2)
            axes.set(xscale="log", ylim=(-0.6, len(names) - 0.4), xlabel=f"{unit}, log scale")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.grid(axis="y", color="#e8eaed")
        else:
            axes.barh(names, times, 0.7, color=colors)
            axes.set_xlabel(unit)
        axes.set_title(panel.title, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, dpi=110)
