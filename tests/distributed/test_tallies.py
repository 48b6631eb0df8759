"""Reports that are merged in stages give what `Merge` gives, which test_rules.py checks."""

import math
import pickle
from dataclasses import asdict
from fractions import Fraction

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ray_syncval import SetupError, WeightedBy
from ray_syncval._distributed.reduce import NoTally, TallyMerge, tally
from ray_syncval._distributed.rules import Merge

RULES = [None, "mean", "sum", "min", "max", "rank0", WeightedBy("n")]
POOLS = [
    [0, 0.0, 0, 0.8, None],
    [0.1, 0.1, 0.1, None],
    [1, 1.0, True, 2],
    [1e100, -1e100, 1.0, 0.1, 1e-100, 3, None],
    [1.7e308, -1.7e308, 1.0, math.inf, -math.inf, math.nan, -0.0],
    [2**53 + 1, 2**53 - 1, 2, -(2**53), 0.5],
]


def in_stages(reports, rules, fan_out):
    while True:
        teams = [reports[start : start + fan_out] for start in range(0, len(reports), fan_out)]
        reports = [tally(team, rules) for team in teams]
        if len(reports) == 1:
            merge = TallyMerge(rules)
            return repr((merge(reports), asdict(merge)))


def at_once(reports, rules):
    merge = Merge(rules)
    return repr((merge(reports), asdict(merge)))


@st.composite
def cases(draw):
    rule = draw(st.sampled_from(RULES))
    others = [["a", "a", "b", 1.5, None, [1]]] if rule in (None, "rank0") else []
    values = st.sampled_from(draw(st.sampled_from(POOLS + others)))
    inner = st.none() | st.fixed_dictionaries({}, optional={"x": values})
    report = st.fixed_dictionaries(
        {"n": st.sampled_from([0, 1, 3, 0.1])}, optional={"x": values, "inner": inner}
    )
    rules = {draw(st.sampled_from(["x", "inner", "inner/x"])): rule} if rule else {}
    return draw(st.lists(report, min_size=2, max_size=10)), rules


@settings(max_examples=300, deadline=None, derandomize=True)
@given(cases(), st.integers(2, 3))
@example(([{"x": x} for x in (0.8, 0, 0, 0.0, 0)], {}), 2)
@example(([{"x": x} for x in (0.8, 0, 0.1, 0, 0)], {}), 2)
@example(([{"x": x} for x in (0.8, 0, 0, 0.1, 0)], {}), 2)
@example(([{"x": x} for x in (None, 0.8, 0, 0)], {}), 2)
@example(([{"x": x} for x in (2**53 - 1, 2, -(2**53), 0.5)], {"x": "sum"}), 2)
def test_any_grouping_gives_the_same_bits_order_and_notices(case, fan_out):
    reports, rules = case
    reports = [pickle.loads(pickle.dumps(report)) for report in reports]  # Each has its own NaN.
    assert in_stages(reports, rules, fan_out) == at_once(reports, rules)


@pytest.mark.parametrize(
    ("values", "rule"),
    [
        ([[1, 2], [3, 4]], "sum"),
        ([Fraction(1, 3), Fraction(1, 2)], None),
        ([{"a": 1}, {"a": 1}, 2], None),
        (["a", "b"], "min"),
        ([1.0, 2.0], WeightedBy("missing")),
    ],
)
def test_what_needs_each_rank_s_value_is_declined(values, rule):
    with pytest.raises((NoTally, SetupError)):
        in_stages([{"x": value} for value in values], {"x": rule} if rule else {}, 2)
