"""A leaderboard as text, as HTML, as an Arrow table and as JSON."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import pyarrow as pa

from ray_syncval._report import wording
from ray_syncval._results.standings import Line, Standings

_SHOWN = 20
_KEYS = 6


def as_text(found: Standings) -> str:
    padded = []
    for title, cells, numeric in wording.columns(found, _SHOWN, _KEYS):
        width = max(map(len, [title, *cells]))
        padded.append([(str.rjust if numeric else str.ljust)(c, width) for c in [title, *cells]])
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    lines += filter(None, [wording.rest(found, _SHOWN)])
    notes = [wording.printable(part) for note in found.notes for part in _labelled(note)]
    return "\n".join([*lines, "", *wording.verdict(found), *notes])


def _labelled(note: str) -> list[str]:
    return f"Warning: {note}".split("\n")


def as_html(found: Standings) -> str:
    """For a notebook."""
    after = [wording.rest(found, _SHOWN), " ".join(wording.verdict(found))]
    after += [f"Warning: {note}" for note in found.notes]
    paragraphs = "".join(f"<p>{escape(text)}</p>" for text in after if text)
    # The classes keep a notebook from reading text between dollar signs as a formula.
    table = html_table(found, _SHOWN, _KEYS)
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}{paragraphs}</div>'


def html_table(found: Standings, shown: int, most_keys: int) -> str:
    columns = wording.columns(found, shown, most_keys)

    def row(tag: str, texts: Sequence[str], kind: str = "") -> str:
        cells = "".join(
            f'<{tag} style="text-align:{"right" if column.numeric else "left"}">'
            f"{escape(text)}</{tag}>"
            for column, text in zip(columns, texts, strict=True)
        )
        return f'<tr class="{kind}">{cells}</tr>\n' if kind else f"<tr>{cells}</tr>\n"

    rows = zip(found.lines, zip(*(column.cells for column in columns), strict=True), strict=False)
    body = "".join(row("td", texts, "tied" if line.tied else "") for line, texts in rows)
    head = row("th", [column.title for column in columns])
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def as_arrow(found: Standings) -> pa.Table:
    records = [_record(line) for line in found.lines]
    types = {
        "name": pa.string(),
        **dict.fromkeys(["score", "gap", "gap_low", "gap_high"], pa.float64()),
        "tied": pa.bool_(),
        "iteration": pa.int64(),
        "checkpoint": pa.string(),
    }
    table = pa.Table.from_pylist(records, pa.schema(types))
    keys = list(dict.fromkeys(key for line in found.lines for key in line.config))
    fields = [_typed([wording.plain(line.config.get(key)) for line in found.lines]) for key in keys]
    config = pa.StructArray.from_arrays(fields, keys) if keys else pa.nulls(len(records))
    return table.append_column("config", config)


def _typed(values: list[Any]) -> pa.Array:
    """Of their own type if they share one, and else as text."""
    kinds = {type(value) for value in values if value is not None}
    fits = all(abs(value) <= 2**53 for value in values if type(value) is int)
    if fits and (len(kinds) <= 1 or kinds == {int, float}):
        return pa.array(values)
    return pa.array([None if value is None else str(value) for value in values])


def as_json(found: Standings) -> dict[str, Any]:
    table = [{**_record(line), "config": dict(line.config)} for line in found.lines]
    fields = {
        "version": 1,
        "metric": found.goal.metric,
        "mode": found.goal.mode,
        "confidence": found.confidence,
        "winner": found.lines[0].name,
        "tied": found.tied,
        "expected": found.expected,
        "reason": found.why_not,
        "warnings": found.notes,
        "table": table,
    }
    return {key: json_value(value) for key, value in fields.items()}


def json_value(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so those become null."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): json_value(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(each) for each in value]
    value = wording.plain(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _record(line: Line) -> dict[str, Any]:
    low, high = line.interval or (None, None)
    return {
        "name": str(line.name),
        "score": line.score,
        "gap": line.gap,
        "gap_low": low,
        "gap_high": high,
        "tied": line.tied,
        "iteration": line.iteration,
        "checkpoint": line.checkpoint,
    }
