"""`validate` in one process: what it takes, what it refuses, and what it leaves alone."""

import math
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ray_syncval import Collect, Mean, Sum, SyncValError, WeightedBy, validate
from tests.helpers import LOSS, ROWS, class_loader, labelled, loss_of, network, numbers, scores_of


def of_numbers(metric, count=5):
    return validate(nn.Identity(), DataLoader(numbers(count), 2), {"m": metric})["m"]


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (lambda output, target: output - target, 4.0),
        (Mean(lambda output, _: output.tolist()), 6.0),
        (Mean(lambda output, _: output.numpy()), 6.0),
        (Mean(lambda _, target: target > 2), 0.4),
        (Mean(lambda _, target: [torch.ones(n) * n for n in target]), 3.0),
        (Mean(lambda output, _: output.mean().item(), weight=lambda _, target: len(target)), 6.0),
        (Mean(lambda output, target: output / target, weight=lambda _, target: target > 0), 2.5),
        (Mean(lambda o, t: o[t > 2].mean(), weight=lambda _, target: (target > 2).sum()), 12.5),
        (Mean(lambda output, target: output / target), math.nan),
        (Sum(lambda _, target: target), 10),
        (Sum(lambda output, _: output.sum()), 30.0),
        (Collect(lambda _, target: [f"#{n}" for n in target]), ["#0", "#1", "#2", "#3", "#4"]),
        (Collect(lambda _, target: target[target % 2 == 1]), [1, 3]),
        (Collect(lambda output, _: output, compute=np.median), 4.0),
        ((Sum(lambda values: values), lambda output, _: output), 30.0),
        ((Sum(lambda a, b: a - b), lambda output, target: {"b": target, "a": output}), 20.0),
    ],
)
def test_our_metrics(metric, expected):
    assert repr(of_numbers(metric)) == repr(expected)


def test_collect_copies_from_a_model_that_reuses_its_output():
    out = torch.zeros(1)
    found = validate(nn.Identity(), [1, 2, 3], ROWS, step=lambda _, n: (out.fill_(n), out))
    assert found["rows"] == [1, 2, 3]


@dataclass
class Output:
    logits: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda logits: (logits, None), lambda output: output[0]),
        (lambda logits: {"logits": logits}, lambda output: output["logits"]),
        (Output, lambda output: output.logits),
    ],
)
def test_structured_outputs_need_a_pair_and_are_widened(pack, unpack):
    def step(model, batch):
        return pack(model(batch[0]).half()), batch[1]

    with pytest.raises(SyncValError, match=r"pass the pair \(metric"):
        validate(network(), class_loader(9), LOSS, step=step)
    metrics = {
        "loss": (nn.CrossEntropyLoss(), lambda output, target: (unpack(output), target)),
        "bytes": Mean(lambda output, _: [unpack(output).itemsize]),
    }
    expected = {"loss": loss_of(network(), labelled(9)), "bytes": 4}
    assert validate(network(), class_loader(9), metrics, step=step) == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": len}, "must be a torch.nn.Module"),
        ({"model": nn.LazyLinear(3)}, "lazy model"),
        ({"data": labelled(3)}, r"DataLoader\(dataset"),
        ({"data": torch.zeros(3)}, "The data is a Tensor"),
        ({"data": None}, "The data is a NoneType"),
        ({"data": []}, "no batch on any rank"),
        ({"data": class_loader(3, drop_last=True)}, "no batch on any rank"),
        ({"data": [{"x": 1}]}, "Pass step="),
        ({"data": [(1, 2, 3)]}, "tuple of 3"),
        ({"metrics": {}}, "at least one entry"),
        ({"metrics": nn.L1Loss()}, "must be a dict"),
        ({"metrics": {0: nn.L1Loss()}}, "must be a string"),
        ({"metrics": {"m": nn.L1Loss}}, r"Pass L1Loss\(...\)"),
        ({"metrics": {"m": "accuracy"}}, "Metric 'm' is accuracy"),
        ({"metrics": {"m": nn.functional.cross_entropy}}, r"Mean\(fn, weight=lambda"),
        ({"metrics": {"m": Mean(lambda o, t: t, weight=lambda o, t: 4)}}, "one weight for each"),
        ({"metrics": {"m": Mean(lambda o, t: t[:0])}}, "has no data"),
        ({"metrics": {"m": Sum(lambda o, t: "text")}}, "not numbers"),
        ({"metrics": {"m": Sum(lambda o, t: None)}}, "not numbers"),
        ({"metrics": {"m": Collect(lambda o, t: t.sum())}}, "one item for each row"),
        ({"step": "forward"}, "`step` must be a function"),
        ({"step": lambda model, batch: model(batch[0])[:2]}, r"must return \(output, target\)"),
        ({"presharded": "yes"}, "True, False or None"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"timeout": math.inf}, "positive number of seconds"),
        ({"max_exchange_bytes": "1GB"}, "positive number of bytes"),
    ],
)
def test_bad_input_is_refused_with_the_fix(changes, words):
    with pytest.raises(SyncValError, match=words):
        validate(**{"model": network(), "data": class_loader(8), "metrics": LOSS, **changes})


@pytest.mark.parametrize(
    "make",
    [lambda: Mean(1), lambda: Sum(None), lambda: Collect(len, compute=1), lambda: WeightedBy(1)],
)
def test_bad_arguments_are_refused_where_they_are_written(make):
    with pytest.raises(SyncValError, match=r"must be a function|takes the name"):
        make()


def test_a_loader_that_rewrites_its_batches_is_refused():
    class Twice(DataLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() for _ in range(2))

    with pytest.raises(SyncValError, match="Twice does not yield one batch for each"):
        validate(nn.Identity(), Twice(numbers(4)), ROWS)


def test_a_launched_process_without_a_group_scores_the_whole_but_not_a_share(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert validate(nn.Identity(), DataLoader(numbers(3)), ROWS) == scores_of(range(3))
    with pytest.raises(SyncValError, match="init_process_group"):
        validate(nn.Identity(), DataLoader(numbers(3)), ROWS, presharded=True)


@pytest.mark.parametrize("fails", [False, True])
def test_random_states_modes_and_buffers_are_restored(fails):
    model = network(nn.BatchNorm1d(8), nn.Dropout())
    model[1].eval()
    generator = torch.Generator()
    seen = []

    def state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
            generator.get_state().tolist(),
            [module.training for module in model.modules()],
            [(id(buffer), buffer.tolist()) for buffer in model.buffers()],
        )

    def step(model, batch):
        seen.append(torch.is_grad_enabled() or any(m.training for m in model.modules()))
        model[1].running_mean += random.random() + np.random.rand() + torch.rand(())
        model[1].running_var = model[1].running_var * 2
        return model(batch[0]), None if fails else batch[1]

    before = state()
    try:
        validate(model, class_loader(8, shuffle=True, generator=generator), LOSS, step=step)
    except SyncValError:
        assert fails
    assert state() == before and seen and not any(seen)


def test_a_module_that_acts_on_a_change_of_mode_is_switched_back():
    class Merging(nn.Identity):
        """As a LoRA layer, which folds its update into its weight for evaluation."""

        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = network(Merging())
    validate(model, class_loader(4), LOSS)
    assert not model[1].merged


def test_a_graph_from_before_the_pass_can_still_be_differentiated_under_autocast():
    def gradients(validating):
        model = network(nn.BatchNorm1d(8))
        with torch.autocast("cpu", torch.bfloat16):
            first = model(labelled(4).tensors[0]).sum()
            if validating:
                validate(model, class_loader(4), LOSS)
            first.backward()
            model(labelled(4).tensors[0]).square().sum().backward()
        return [parameter.grad.tolist() for parameter in model.parameters()]

    assert gradients(True) == gradients(False)


def test_it_works_in_inference_mode():
    model = network(nn.BatchNorm1d(8))
    with torch.inference_mode():
        found = validate(model, class_loader(9), LOSS)
    assert found == pytest.approx({"loss": loss_of(model, labelled(9))})


def test_a_batch_mean_that_keeps_its_dimension_gets_a_warning(caplog):
    metrics = {"mean": Mean(lambda output, target: output.mean(0, keepdim=True))}
    validate(nn.Identity(), DataLoader(numbers(5), 4), metrics)
    assert "mean of batch means" in caplog.text


def test_collect_refuses_columns_in_place_of_rows():
    metrics = {"pairs": Collect(lambda output, target: (output, target))}
    with pytest.raises(SyncValError, match=r"list\(zip"):
        validate(nn.Identity(), DataLoader(numbers(5), 4), metrics)
