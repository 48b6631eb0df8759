"""The rules by which reports are merged."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_syncval import SyncValError, WeightedBy, reduce_metrics
from ray_syncval._distributed.rules import Merge, flatten_rules

NAN = math.nan


def merged(reports, rules=None):
    return Merge(flatten_rules(rules))(reports)


@pytest.mark.parametrize(
    ("values", "rule", "expected"),
    [
        ([3, 3, 3], None, 3),
        ([0.1, 0.1, 0.1], None, 0.1),
        ([True, True], None, True),
        ([1, 2], None, 1.5),
        ([None, 1, 4.0], None, 2.5),
        ([1.0, NAN], None, NAN),
        ([math.inf, -math.inf], None, NAN),
        ([None, "b", "c"], None, "b"),
        ([False, True], None, False),
        ([[1, 2], [3, 4]], None, [1, 2]),
        ([1, 2], "sum", 3),
        ([1e100, 1.0, -1e100], "sum", 1.0),
        ([0.1, 0.1, 0.1], "mean", 0.1),
        ([[1, 2], [3, 6]], "mean", [2.0, 4.0]),
        ([2, 1, 3], "min", 1),
        ([2, 1, 3], "max", 3),
        ([1.0, NAN], "min", NAN),
        ([1.0, NAN], "max", NAN),
        ([0.8, 0.0], "rank0", 0.8),
    ],
)
def test_one_key(values, rule, expected):
    found = merged([{"k": value} for value in values], rule and {"k": rule})
    assert repr(found) == repr({"k": expected})


def test_a_key_that_is_none_everywhere_is_absent():
    assert merged([{"a": None, "b": 1}, {"a": None}]) == {"b": 1}


@pytest.mark.parametrize(
    "rules", [{"val/n": "sum", "val/m": "sum"}, {"val": {"n": "sum", "m": "sum"}}, {"val": "sum"}]
)
def test_nested_keys_are_matched_by_name(rules):
    reports = [{"val": {"n": 1, "m": 10}, "n": 1}, {"n": 3, "val": {"m": 20, "n": 2}}]
    assert merged(reports, rules) == {"val": {"n": 3, "m": 30}, "n": 2.0}


def test_a_weight_is_found_beside_the_value_before_further_out():
    reports = [
        {"a": {"loss": 1, "n": 3}, "b": {"loss": 1}, "n": 1},
        {"a": {"loss": 5, "n": 1}, "b": {"loss": 5}, "n": 3},
    ]
    found = merged(reports, {"a/loss": WeightedBy("n"), "b/loss": WeightedBy("n")})
    assert (found["a"]["loss"], found["b"]["loss"]) == (2.0, 4.0)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(
    st.lists(
        st.tuples(st.floats() | st.integers(-9, 9), st.integers(0, 3)), min_size=1, max_size=5
    ),
    st.sampled_from([None, WeightedBy("n")]),
)
def test_a_report_of_numbers_merges_as_it_would_beside_other_values(ranks, rule):
    reports = [{"k": value, "n": weight} for value, weight in ranks]
    rules = rule and {"k": rule}
    # A rank without values, and one kind of value more, both turn the short cuts off.
    general = merged([*({"text": "a", **report} for report in reports), {}], rules)
    assert repr(merged(reports, rules)["k"]) == repr(general["k"])


def test_no_weight_at_all_is_nan_with_a_warning(caplog):
    assert math.isnan(reduce_metrics({"loss": 0.0, "n": 0}, {"loss": WeightedBy("n")})["loss"])
    assert "weight 0 on every rank" in caplog.text


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.lists(st.floats(0, 1e6), max_size=5), min_size=1, max_size=64).filter(any))
def test_weighted_shard_means_give_the_mean_of_the_rows(shards):
    reports = [{"loss": np.mean(rows) if rows else NAN, "n": len(rows)} for rows in shards]
    found = merged(reports, {"loss": WeightedBy("n")})["loss"]
    assert found == pytest.approx(np.concatenate(shards).mean(), rel=1e-12)


@pytest.mark.parametrize(
    ("reports", "rules", "words"),
    [
        ([{"a": 1}], {"a": "median"}, "'median' is not a rule for 'a'"),
        ([{"a": 1}], "sum", "maps keys to rules"),
        ([{"a": "x"}], {"a": "sum"}, "needs numbers"),
        ([{"a": [1]}, {"a": [1, 2]}], {"a": "sum"}, "of one length"),
        ([{"a": {}}, {"a": 1}], None, "rank 0: dict; rank 1: int"),
        ([{"a": 1, "n": -1}], {"a": WeightedBy("n")}, "rank 0 reported -1"),
        ([{"a": 1, "n": NAN}], {"a": WeightedBy("n")}, "rank 0 reported nan"),
    ],
)
def test_bad_rules_and_values_are_refused(reports, rules, words):
    with pytest.raises(SyncValError, match=words):
        merged(reports, rules)


def test_one_process_gets_plain_values():
    values = {"a": torch.tensor([0.5]), "b": np.int64(3), "c": {"d": torch.arange(2)}, "e": "text"}
    assert repr(reduce_metrics(values)) == "{'a': 0.5, 'b': 3, 'c': {'d': [0, 1]}, 'e': 'text'}"


def test_a_launched_process_without_a_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SyncValError, match="init_process_group"):
        reduce_metrics({"a": 1})
