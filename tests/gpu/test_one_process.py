"""A model on a GPU, without a process group."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError, PearsonCorrCoef
from torchmetrics.classification import MulticlassAccuracy

from ray_syncval import Collect, Mean, Sum, validate
from tests.helpers import LOSS, class_loader, cross_entropy, labelled, loss_of, network

pytestmark = pytest.mark.gpu
GPU = "cuda:0"
WEIGHT = torch.tensor([0.5, 1.0, 4.0])


@pytest.mark.parametrize("pinned", [False, True])
def test_inputs_and_metrics_follow_the_model(pinned):
    def first_logit(output, target):
        return output[:, 0], target.float()

    metrics = {
        "loss": nn.CrossEntropyLoss(WEIGHT),
        "accuracy": MulticlassAccuracy(3, average="micro"),
        "mse": (MeanSquaredError(), first_logit),
        "pearson": (PearsonCorrCoef(), first_logit),
        "devices": Collect(lambda output, target: [output.device.type, target.device.type]),
    }
    found = validate(network().to(GPU), class_loader(21, pin_memory=pinned), metrics)
    inputs, target = labelled(21).tensors
    logits = network()(inputs).detach().double()
    assert set(found.pop("devices")) == {torch.device(GPU).type}
    expected = {
        "loss": nn.functional.cross_entropy(logits, target, WEIGHT.double()).item(),
        "accuracy": (logits.argmax(1) == target).double().mean().item(),
        "mse": (logits[:, 0] - target).square().mean().item(),
        "pearson": torch.corrcoef(torch.stack([logits[:, 0], target.double()]))[0, 1].item(),
    }
    assert found == pytest.approx(expected, abs=1e-5)
    assert metrics["loss"].weight.is_cpu and metrics["accuracy"].device.type == "cpu"


def test_our_metrics_do_not_wait_for_the_device_in_each_batch():
    metrics = {
        "loss": nn.CrossEntropyLoss(WEIGHT, ignore_index=1),
        "mean": Mean(lambda output, target: output.argmax(1) == target),
        "by rows": Mean(lambda output, _: output.mean(), weight=lambda _, target: len(target)),
        "by tokens": Mean(lambda output, _: output.mean(), weight=lambda _, t: (t > 0).sum()),
        "masked": Mean(lambda output, _: output[:, 0], weight=lambda _, target: target > 0),
        "sum": Sum(lambda _, target: target),
        "rows": Collect(lambda output, _: output),
    }
    model = network().to(GPU)

    def batches():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield from class_loader(200)
            with pytest.raises(RuntimeError, match="synchroniz"):  # The trap is really set.
                torch.ones((), device=GPU).item()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        found = validate(model, batches(), metrics)
    assert found["sum"] == labelled(200).tensors[1].sum().item() and len(found["rows"]) == 200


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_applies_to_the_model_and_not_to_the_totals(dtype):
    model, (inputs, target) = network().to(GPU), labelled(64).tensors
    metrics = {**LOSS, "big": Sum(lambda output, _: torch.full_like(output, 60_001))}
    with torch.autocast(torch.device(GPU).type, dtype):
        found = validate(model, class_loader(64, 64), metrics)
        logits = model(inputs.to(GPU))
    assert logits.dtype == dtype and logits.requires_grad
    assert found["loss"] == pytest.approx(cross_entropy(logits, target), rel=1e-6)
    assert found["big"] == 64 * 3 * 60_001


def test_the_device_s_random_state_is_restored():
    def step(model, batch):
        return model(batch[0] + 0 * torch.rand(1, device=GPU)), batch[1]

    model = network().to(GPU)
    before = torch.cuda.get_rng_state()
    found = validate(model, class_loader(9), LOSS, step=step)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert found == pytest.approx({"loss": loss_of(network(), labelled(9))}, rel=1e-5)


def test_device_memory_does_not_grow_with_the_rows():
    model = network().to(GPU)

    def peak(rows):
        torch.cuda.reset_peak_memory_stats()
        validate(model, DataLoader(labelled(rows), 1), LOSS, progress=False)
        return torch.cuda.max_memory_allocated()

    assert peak(4500) + 2**20 > peak(13_500)
