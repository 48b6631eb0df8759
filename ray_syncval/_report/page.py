"""One HTML page about a sweep. It has no script and loads nothing."""

from collections.abc import Iterable
from html import escape

from ray_syncval._report import figures, tables, wording
from ray_syncval._report.page_data import Page

_MOST_KEYS = 24
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_CSS = f"""
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1f2937; background: white;
        max-width: 1160px; margin: 24px auto; padding: 0 20px; overflow-wrap: anywhere }}
h1 {{ font-size: 22px; margin: 0 0 10px }}
h2 {{ font-size: 16px; margin: 22px 0 6px }}
p {{ margin: 3px 0 }}
.verdict {{ border-left: 4px solid {figures.WINNER}; background: #fff7ed; padding: 8px 14px }}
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
tbody tr:first-child {{ background: #fff7ed; font-weight: 600 }}
"""


def draw(page: Page) -> str:
    found = page.standings
    with figures.styled():
        gaps, curves = figures.gaps(found), figures.curves(found, page.curves)
        groups = [figures.groups(each) for each in page.groups[:_MOST_KEYS]]
        parameters = [figures.parameter(found, each) for each in page.parameters[:_MOST_KEYS]]
    top = f", the best {figures.MOST_BARS}" if len(page.curves) > figures.MOST_BARS else ""
    tied = "" if found.why_not else " Those in blue are tied with it, as their intervals reach 0."
    key = f"The winner is orange.{tied} A mark on a curve is that trial's best report."
    body = [
        f"<h1>{escape(wording.printable(page.title))}</h1>",
        f'<div class="verdict">{_paragraphs(wording.verdict(found))}',
        f"{_paragraphs(_winner(page), 'small')}</div>",
        _paragraphs((f"Warning: {note}" for note in found.notes), "warning"),
        f'<div class="grid"><div><h2>Gap to the winner{top}</h2>{gaps}</div>',
        f"<div><h2>Learning curves</h2>{curves}</div></div>",
        _paragraphs([key], "small"),
        "<h2>Leaderboard</h2>",
        f'<div class="board">{tables.html_table(found, len(found.lines), _MOST_KEYS)}</div>',
        _section("The winner's scores by group", groups, len(page.groups), "grid"),
        _section("Best score by hyperparameter", parameters, len(page.parameters), "grid narrow"),
    ]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>{escape(wording.printable(page.title))}</title>",
            f"<style>{_CSS}</style></head><body>",
            *body,
            "</body></html>\n",
        ]
    )


def _winner(page: Page) -> list[str]:
    winner = page.standings.lines[0]
    config = [f"{wording.key_title(k)} = {wording.cell(v, 80)}" for k, v in winner.config.items()]
    checkpoint = wording.printable(winner.checkpoint or "none")
    return [f"Config: {', '.join(config) or 'none'}", f"Checkpoint: {checkpoint}"]


def _paragraphs(texts: Iterable[str], kind: str = "") -> str:
    return "".join(f'<p class="{kind}">{escape(text)}</p>' for text in texts)


def _section(title: str, drawn: list[str], total: int, kind: str) -> str:
    if not drawn:
        return ""
    cut = f", the first {len(drawn)} of {total}" if total > len(drawn) else ""
    return f'<h2>{title}{cut}</h2><div class="{kind}">{"".join(drawn)}</div>'
