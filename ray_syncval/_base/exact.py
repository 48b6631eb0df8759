"""Sums whose result does not depend on the order or the grouping of their terms."""

import math
from collections.abc import Sequence
from fractions import Fraction


def exact_sum(terms: Sequence[float]) -> float:
    """The true sum, rounded once. It is an int if every term is."""
    if not (terms and type(terms[0]) is float) and isinstance(rough := sum(terms), int):
        return rough
    try:
        return math.fsum(terms)
    except ValueError:  # Infinities of both signs.
        return math.nan
    except OverflowError:  # A partial sum left the float range. The whole may be inside it.
        special = [term for term in terms if not math.isfinite(term)]
        if special:
            return sum(special)
        total = sum(map(Fraction, terms), Fraction())
        try:
            return float(total)
        except OverflowError:
            return math.inf if total > 0 else -math.inf


def compress(terms: Sequence[float]) -> list[float]:
    """A few terms, usually one or two, whose true sum is exactly that of `terms`."""
    if len(terms) < 2:
        return list(terms)
    head = exact_sum(terms)
    if isinstance(head, int):
        return [head]
    if not math.isfinite(head):
        overflowed = all(map(math.isfinite, terms))
        return list(terms) if overflowed else [head]
    short, rest = [head], [*terms, -head]
    while remainder := exact_sum(rest):
        short.append(remainder)
        rest.append(-remainder)
    return short
