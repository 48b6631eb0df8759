"""A pass with the model on a device, in one process."""

import math
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError, PearsonCorrCoef
from torchmetrics.classification import MulticlassAccuracy

from ray_syncval import ByGroup, Collect, Mean, SetupError, Sum, Whole, validate
from ray_syncval._tensors.checksums import checksums, is_large
from tests.gpu.conftest import peak_bytes, refusing_to_wait
from tests.helpers import LOSS, class_loader, cross_entropy, labelled, loss_of, network

WEIGHT = torch.tensor([0.5, 1.0, 4.0])


def test_inputs_and_metrics_follow_the_model(devices):
    def first_logit(output, target):
        return output[:, 0], target.float()

    def job(rank, device):
        metrics = {
            "loss": nn.CrossEntropyLoss(WEIGHT),
            "accuracy": MulticlassAccuracy(3, average="micro"),
            "mse": (MeanSquaredError(), first_logit),
            "pearson": (PearsonCorrCoef(), first_logit),
            "largest": Whole(lambda output, _: float(output.max())),
            "by class": ByGroup(Mean(lambda output, _: output[:, 0]), lambda _, target: target),
            "devices": Collect(lambda output, target: [output.device.type, target.device.type]),
        }
        loader = class_loader(21, pin_memory=device.type == "cuda")
        found = validate(network().to(device), loader, metrics)
        assert set(found.pop("devices")) == {device.type}
        assert metrics["loss"].weight.is_cpu and metrics["accuracy"].device.type == "cpu"
        return found

    found = devices.agreed(1, job)
    inputs, target = labelled(21).tensors
    logits = network()(inputs).detach().double()
    by_class = found.pop("by class")["groups"]
    for label in range(3):
        mean = logits[target == label, 0].mean()
        assert by_class[str(label)] == pytest.approx(float(mean), abs=1e-5)
    expected = {
        "loss": nn.functional.cross_entropy(logits, target, WEIGHT.double()).item(),
        "accuracy": (logits.argmax(1) == target).double().mean().item(),
        "mse": (logits[:, 0] - target).square().mean().item(),
        "pearson": torch.corrcoef(torch.stack([logits[:, 0], target.double()]))[0, 1].item(),
        "largest": logits.max().item(),
    }
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_model_that_lies_on_two_devices(devices):
    def job(rank, device):
        model = network()
        model[0].to(device)
        model[2].register_forward_pre_hook(lambda _, inputs: inputs[0].cpu())
        return validate(model, class_loader(9), {"loss": nn.CrossEntropyLoss(torch.ones(3))})

    assert devices.agreed(1, job) == pytest.approx({"loss": loss_of(network(), labelled(9))}, 1e-5)


@pytest.mark.parametrize("placed", [False, True], ids=["from the host", "already there"])
@pytest.mark.parametrize(("size", "share"), [(1, False), (2, False), (2, True)])
def test_a_pass_over_means_does_not_wait_for_the_device_in_each_batch(devices, size, share, placed):
    def job(rank, device):
        metrics = {
            "loss": nn.CrossEntropyLoss(WEIGHT, ignore_index=1),
            "mean": Mean(lambda output, target: output.argmax(1) == target),
            "by rows": Mean(lambda output, _: output.mean(), weight=lambda _, target: len(target)),
            "by tokens": Mean(lambda output, _: output.mean(), weight=lambda _, t: (t > 0).sum()),
            "masked": Mean(lambda output, _: output[:, 0], weight=lambda _, target: target > 0),
            "sum": Sum(lambda _, target: target),
            "rows": Collect(lambda output, _: output),
        }
        with pytest.raises(RuntimeError, match="synchroniz"), refusing_to_wait(device):
            torch.ones((), device=device).item()  # The trap is really set.
        batches = [[t.to(device) if placed else t for t in batch] for batch in class_loader(48)]

        def watched():
            yield from batches[:4]  # A first batch may set things up.
            with refusing_to_wait(device):
                yield from batches[4:]

        options = {
            "presharded": False,
            "data_parallel": dist.new_subgroups(1)[0] if share else None,
        }
        found = validate(network().to(device), watched(), metrics, **options)
        return found["sum"], len(found["rows"])

    assert devices.agreed(size, job) == (labelled(48).tensors[1].sum().item(), 48)


@pytest.mark.parametrize("odd", ["batches differ", "different results"])
def test_ranks_that_share_batches_are_refused_for_one_late_difference(devices, odd):
    def job(rank, device):
        batches = [[each.to(device) for each in batch] for batch in class_loader(48)]
        last = batches[-1][1]
        batches[-1][0] += rank * (odd == "batches differ")

        def step(model, batch):
            return model(batch[0]) + rank * (batch[1] is last), batch[1]

        options = {"presharded": True, "data_parallel": dist.new_subgroups(1)[0], "step": step}
        with pytest.raises(SetupError) as refusal:
            validate(network().to(device), batches, LOSS, **options)
        return odd in str(refusal.value)

    assert devices.agreed(2, job)


def test_ranks_with_other_batches_on_the_device_never_enter_the_model(devices):
    def job(rank, device):
        batches = [[x.to(device) + rank, y.to(device)] for x, y in class_loader(48)]
        options = {"presharded": True, "data_parallel": dist.new_subgroups(1)[0]}
        steps = []
        with pytest.raises(SetupError, match="batches differ"):
            validate(
                network().to(device), batches, LOSS, step=lambda *_: steps.append(1), **options
            )
        return steps

    assert devices.agreed(2, job) == []


@pytest.mark.gpu
def test_a_loader_that_refills_one_pinned_buffer(cuda):
    def job(rank, device):
        def batches():
            buffer = torch.empty(8, pin_memory=True)
            for number in range(20):
                torch.cuda._sleep(10**7)  # The host gets ahead of the device.
                yield buffer.fill_(number), None

        model = nn.PReLU().to(device)
        return validate(model, batches(), {"sum": Sum(lambda output, _: output)}, presharded=False)

    assert cuda.agreed(1, job) == {"sum": 8 * sum(range(20))}


def test_a_trial_does_not_wait_in_each_batch_whose_target_the_step_copies(devices):
    def job(rank, device):
        from ray_syncval._ray.context import current_context
        from ray_syncval._validation.row_sums import RowSumsObserver
        from ray_syncval._validation.run import PassOptions, run_validation

        class Watched(RowSumsObserver):
            def batch(self, position, *args):
                if position.rows[0] == 40:
                    later.enter_context(refusing_to_wait(device))
                elif position.rows[0] == 76:
                    later.close()
                    closed.append(True)
                super().batch(position, *args)

        context, closed = current_context(), []
        options = PassOptions(step=lambda model, batch: (model(batch[0]), batch[1].clone()))
        arguments = network().to(device), class_loader(80), LOSS, options, [Watched((), id)]
        with ExitStack() as later:
            return run_validation(context.exchange("validate"), context.sources, *arguments), closed

    scores, closed = devices.agreed(1, job)
    assert closed and scores["loss"] == pytest.approx(loss_of(network(), labelled(80)), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_applies_to_the_model_and_not_to_the_totals(devices, dtype):
    def job(rank, device):
        model, (inputs, target) = network().to(device), labelled(64).tensors
        metrics = {**LOSS, "big": Sum(lambda output, _: torch.full_like(output, 60_001))}

        def step(model, batch):
            assert torch.is_autocast_enabled(device.type)
            return model(batch[0]).to(dtype), batch[1]

        if device.type != "cuda":  # The stand-in has no kernels that cast.
            keys = torch._C.DispatchKey.AutocastPrivateUse1
            library = torch.library.Library("_", "IMPL")
            library.fallback(torch.library.fallthrough_kernel, keys.name)
        with torch.autocast(device.type, dtype):
            found = validate(model, class_loader(64, 64), metrics, step=step)
            logits = model(inputs.to(device)).to(dtype)
        assert logits.requires_grad
        return found, cross_entropy(logits, target)

    found, loss = devices.agreed(1, job)
    assert found == {"loss": pytest.approx(loss, rel=1e-6), "big": 64 * 3 * 60_001}


def test_a_small_tensor_s_checksum_is_the_same_on_the_device(devices):
    def job(rank, device):
        values = [torch.randn(7), torch.randn(201, 301).T, torch.randn(70_001).bfloat16()[1:]]
        return checksums(values), checksums([value.to(device) for value in values])

    on_host, on_device = devices.agreed(1, job)
    assert on_host == on_device and len(set(on_host)) == 3


def test_packed_weights_are_read_as_they_are_stored():
    """In the forms of bitsandbytes and of torchao."""

    class Packed(nn.Parameter):
        pass

    values = torch.zeros(2**19, dtype=torch.uint8)
    assert is_large(Packed(values, requires_grad=False))
    marks = checksums(TwoTensor(values, other) for other in (values, values.clone(), values + 1))
    assert marks[0] == marks[1] != marks[2]


def test_weights_that_accelerate_has_offloaded(devices_or_cpu):
    def job(rank, device):
        from accelerate import cpu_offload

        model = cpu_offload(network(), device)
        assert model[0].weight.is_meta
        return validate(model, class_loader(9), LOSS)["loss"]

    expected = loss_of(network(), labelled(9))
    assert devices_or_cpu.agreed(2, job) == pytest.approx(expected, rel=1e-5)


@pytest.mark.gpu
def test_the_device_s_random_state_is_restored(cuda):
    def job(rank, device):
        def step(model, batch):
            return model(batch[0] + 0 * torch.rand(1, device=device)), batch[1]

        model = network().to(device)
        before = torch.cuda.get_rng_state()
        validate(model, class_loader(9), LOSS, step=step)
        return torch.equal(torch.cuda.get_rng_state(), before)

    assert cuda.agreed(1, job)


def added(model, device, rows):
    loader = DataLoader(labelled(rows), 1)
    return peak_bytes(device, lambda: validate(model, loader, LOSS, progress=False))


@pytest.mark.gpu
def test_device_memory_does_not_grow_with_the_rows(cuda):
    def job(rank, device):
        model = network().to(device)
        added(model, device, 4)  # cuBLAS takes its workspace.
        return added(model, device, 9000) + 2**20 > added(model, device, 27_000)

    assert cuda.agreed(2, job)


def test_a_pass_adds_at_most_256_mib_on_the_device(devices):
    def job(rank, device):
        model = network().to(device)
        model.register_buffer("fits", torch.ones(2**25 - 8, device=device))
        model.register_buffer("transposed", torch.ones(2**13, 2**12, device=device).T)
        return 2**26 < added(model, device, 4) <= 2**28

    assert devices.agreed(2, job)


@pytest.mark.parametrize("is_one_sequence", [False, True])
def test_a_cross_entropy_does_not_copy_all_of_its_logits(devices, is_one_sequence):
    def job(rank, device):
        logits, scores = torch.zeros(3 * 2**8, 2**16, dtype=torch.bfloat16), {}
        target = torch.arange(len(logits))
        logits[target[:100], target[:100]] = 50  # These tokens are sure and right.
        logits, target = logits.to(device), target.to(device)
        batches = [(logits.T[None], target[None]) if is_one_sequence else (logits, target)]
        peak = peak_bytes(device, lambda: scores.update(validate(nn.Identity(), batches, LOSS)))
        expected = math.log(2**16) * (1 - 100 / len(logits))
        return peak < 4 * logits.numel() and scores["loss"] == pytest.approx(expected)

    assert devices.agreed(1, job)
