"""A leaderboard as text, as HTML, as an Arrow table and as JSON."""

import math
import re
from collections.abc import Iterable, Sequence
from html import escape
from itertools import zip_longest
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_syncval._base.warn import printable
from ray_syncval._results.standings import Line, Standings

LOOP_CONFIG = "train_loop_config/"
_SHOWN, _KEYS = 20, 6  # The most lines, and keys of the config, that are printed.
_LONGEST_CELL = 40
_NONE = "-"
_NAMED = re.compile(r"<class '(?:[^']*\.)?([^'.]+)'>|<function (\S+) at 0x[0-9a-f]+>")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+>")


class Column(NamedTuple):
    title: str
    cells: list[str]
    numeric: bool = False


def plain(value: Any) -> bool | int | float | str | None:
    """A config's value as a number or as text. A config may hold any object.

    A saved report has the object itself, and any other only what Tune's JSON made of it. Both must
    read the same, or one value would count as two.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(str(plain(each)) for each in value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {plain(each)}" for key, each in value.items()) + "}"
    text = _NAMED.sub(lambda match: match[1] or match[2], str(value))
    return _ADDRESS.sub(">", text).encode(errors="backslashreplace").decode()


def key_title(key: str) -> str:
    """A config's key, as the loop knew it."""
    return cell(key.removeprefix(LOOP_CONFIG))


def cell(value: Any, longest: int = _LONGEST_CELL) -> str:
    value = plain(value)
    text = printable(f"{value:.4g}" if isinstance(value, float) else str(value))
    half = (longest - 3) // 2
    return text if len(text) <= longest else f"{text[:half]}...{text[-half:]}"


def varying_keys(lines: Sequence[Line]) -> list[str]:
    """The config keys in which the trials differ."""
    keys = dict.fromkeys(key for line in lines for key in line.config)
    known = [line for line in lines if line.config]
    return [key for key in keys if len({repr(plain(line.config.get(key))) for line in known}) > 1]


def settings(line: Line, keys: Iterable[str]) -> str:
    return ", ".join(f"{key_title(key)}={cell(line.config.get(key))}" for key in keys)


def best_config(found: Standings) -> str:
    return settings(found.lines[0], varying_keys(found.lines)[:_KEYS]) or "the only config"


def repeated_over(found: Standings) -> str:
    return " and ".join(map(key_title, found.over or ())) or "identical trials"


def verdict(found: Standings) -> list[str]:
    """The winner, the ties and what to expect, as sentences."""
    winner, metric = found.lines[0], printable(found.goal.metric)
    if found.over is None:
        when = "" if winner.iteration is None else f" at iteration {winner.iteration}"
        lead = [f"Best {metric}: {winner.score:.6g}, from {cell(str(winner.name))}{when}."]
    else:
        over = repeated_over(found)
        lead = [
            f"Best {metric}: {winner.score:.6g}, from {best_config(found)}.",
            f"Configs are ranked by their mean over {over}. For trials, pass over=() or --over.",
        ]
    if (tied := found.tied) is None:
        return [*lead, f"No intervals. {printable(found.why_not or '')}"]
    sizes = {"repeats": winner.scored_repeats, "rows": found.rows}
    basis = " of ".join(f"{count:,} {unit}" for unit, count in sizes.items() if (count or 0) > 1)
    basis += f" at {100 * found.confidence:g}% confidence"
    if not any(line.interval for line in found.lines[1:]):
        lacking = "every repeat" if found.repeats and found.lines[1:] else "a score"
        ties = f"No other has {lacking} to compare it with."
    elif len(tied) == 1:
        are_whole = all(line.scored_repeats == winner.scored_repeats for line in found.lines)
        others = "all others" if are_whole else "those that have every repeat"
        ties = f"It is a clear winner: {basis} tell it from {others}."
    else:
        ties = (
            f"{len(tied)} of {len(found.lines)} are tied: {basis} cannot tell them from the best."
        )
    picked = f", allowing for its being the best of {found.candidates:,} scores"
    return [
        *lead,
        ties,
        f"Expect {found.expected:.4g} on fresh data{picked if found.candidates != 1 else ''}.",
    ]


def columns(found: Standings, shown: int, most_keys: int) -> list[Column]:
    """The first `shown` lines of the leaderboard."""
    lines = found.lines[:shown]

    def numbers(title: str, values: list[Any], form: str) -> Column:
        return Column(title, [_NONE if v is None else format(v, form) for v in values], True)

    made = [
        numbers("#", [None if e.score is None else n for n, e in enumerate(lines, 1)], "d"),
        Column("name", [cell(str(line.name)) for line in lines])
        if found.over is None
        else Column("repeats", [f"{e.scored_repeats} of {found.repeats}" for e in lines], True),
        numbers(cell(found.goal.metric), [line.score for line in lines], "#.5g"),
        numbers("gap", [None, *(line.gap for line in lines[1:])], "#.3g"),
    ]
    if found.why_not is None:
        ends = [None, *(line.interval for line in lines[1:])]
        texts = [f"{each[0]:#.3g} to {each[1]:#.3g}" if each else _NONE for each in ends]
        ties = ["best", *("tied" if line.tied else "" for line in lines[1:])]
        made += [Column(f"{100 * found.confidence:g}% interval", texts, True), Column("", ties)]
    if any(line.iteration is not None for line in lines):
        made.append(numbers("iteration", [line.iteration for line in lines], "d"))
    for key in varying_keys(found.lines)[:most_keys]:
        values = [cell(line.config[key]) if key in line.config else _NONE for line in lines]
        made.append(Column(key_title(key), values))
    return made


def rest(found: Standings) -> list[str]:
    """A line on what the printed leaderboard leaves out, if anything."""
    hidden = found.lines[_SHOWN:]
    ties = "" if found.why_not else f", of which {sum(bool(line.tied) for line in hidden)} tied"
    return [f"... and {len(hidden)} more{ties}."] if hidden else []


def as_warnings(texts: Iterable[str]) -> list[str]:
    return [printable(f"Warning: {text}", lines=True) for text in texts]


def as_text(found: Standings) -> str:
    padded = []
    for title, cells, numeric in columns(found, _SHOWN, _KEYS):
        width = max(map(len, [title, *cells]))
        padded.append([(str.rjust if numeric else str.ljust)(c, width) for c in [title, *cells]])
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    return "\n".join([*lines, *rest(found), "", *verdict(found), *as_warnings(found.warnings)])


def as_html(found: Standings) -> str:
    """For a notebook."""
    after = [*rest(found), " ".join(verdict(found)), *as_warnings(found.warnings)]
    table = html_table(columns(found, _SHOWN, _KEYS))
    # The classes keep a notebook from reading text between dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}{paragraphs(after)}</div>'


def html_table(table: Sequence[Column], kinds: Iterable[str] = ()) -> str:
    """`kinds` has the CSS class of each row."""

    def row(tag: str, texts: Iterable[str], kind: str = "") -> str:
        cells = "".join(
            f'<{tag} style="text-align:{"right" if column.numeric else "left"}">'
            f"{escape(text)}</{tag}>"
            for column, text in zip(table, texts, strict=True)
        )
        return f'<tr class="{kind}">{cells}</tr>\n'

    rows = zip_longest(zip(*(column.cells for column in table), strict=True), kinds, fillvalue="")
    head, body = row("th", [each.title for each in table]), "".join(row("td", *r) for r in rows)
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def paragraphs(texts: Iterable[str], kind: str = "") -> str:
    return "".join(f'<p class="{kind}">{escape(text)}</p>' for text in texts)


def as_arrow(found: Standings) -> pa.Table:
    records = [_record(line) for line in found.lines]
    types = {
        "name": pa.string(),
        **dict.fromkeys(["score", "gap", "gap_low", "gap_high"], pa.float64()),
        "tied": pa.bool_(),
        "iteration": pa.int64(),
        "checkpoint": pa.string(),
    }
    if found.over is not None:
        types |= {"repeats": pa.int64(), "trials": pa.list_(pa.string())}
    table = pa.Table.from_pylist(records, pa.schema(types))
    keys = list(dict.fromkeys(key for line in found.lines for key in line.config))
    fields = [_typed([plain(line.config.get(key)) for line in found.lines]) for key in keys]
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
    return {
        "version": 1,
        "metric": found.goal.metric,
        "mode": found.goal.mode,
        "confidence": found.confidence,
        "winner": found.lines[0].name,
        "config": found.config,
        "over": found.over,
        "tied": found.tied,
        "expected": found.expected,
        "reason": found.why_not,
        "warnings": found.warnings,
        "table": table,
    }


def json_value(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so those become null."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): json_value(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(each) for each in value]
    value = plain(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _record(line: Line) -> dict[str, Any]:
    low, high = line.interval or (None, None)
    repeats = {"repeats": line.scored_repeats, "trials": [each.name for each in line.repeats]}
    return {
        "name": str(line.name),
        "score": line.score,
        "gap": line.gap,
        "gap_low": low,
        "gap_high": high,
        "tied": line.tied,
        "iteration": line.iteration,
        "checkpoint": line.checkpoint,
        **(repeats if line.repeats else {}),
    }
