"""What a benchmark found, and how it is printed."""

from collections.abc import Sequence
from dataclasses import dataclass

OURS = "ray_syncval"


@dataclass(frozen=True)
class Target:
    what: str
    reached: float
    bound: float
    unit: str = "x"
    at_least: bool = False

    def row(self) -> list[str]:
        holds = self.reached >= self.bound if self.at_least else self.reached <= self.bound
        return [
            self.what,
            f"{'at least' if self.at_least else 'at most'} {self.bound:g}{self.unit}",
            f"{figure(self.reached)}{self.unit}",
            "yes" if holds else "**no**",
        ]


@dataclass
class Findings:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    targets: Sequence[Target] = ()


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return (
        f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value % 1 else f"{value:g}"
    )


def ratio(value: float) -> str:
    return f"{figure(value)}x"


def duration(seconds: float) -> str:
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(seconds * 1e3)} ms"
