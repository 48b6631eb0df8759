"""A time counts only if the answer was right."""

import math
from collections.abc import Mapping

Answer = Mapping[str, float]


class WrongAnswer(Exception):
    pass


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise WrongAnswer(problem)


def check(who: str, found: Answer, expected: Answer, tolerance: float = 1e-5) -> None:
    """The default tolerance admits the float32 sums that most peers keep."""
    for name, value in expected.items():
        require(
            name in found and math.isclose(found[name], value, rel_tol=tolerance),
            f"{who} gave {found.get(name)!r} for {name}, and the reference is {value!r}.",
        )
