"""All that a model's state dict holds is rank 0's during a pass, and its own afterwards."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel

from ray_syncval import SetupError, Sum, validate
from ray_syncval._tensors.checksums import checksums
from tests.helpers import LOSS, class_loader, labelled, logged, loss_of, network

TOTAL = {"total": Sum(lambda output, _: output)}
ONES = [(torch.ones(2), None)] * 6


def with_warnings(model, *arguments, **options):
    with logged() as messages:
        return validate(model, *arguments, **options), messages


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("stride", [1, 2, 1024, 2**16])
def test_a_checksum_tells_all_orders_of_a_mask_apart(dtype, stride):
    masks = []
    for kept in itertools.combinations(range(6), 3):
        masks.append(torch.zeros(6, stride, dtype=dtype))
        masks[-1][list(kept)] = 1
    if dtype != torch.bool:
        masks += [2 * mask - 1 for mask in masks]
    found = checksums(masks)
    assert len(set(found)) == len(masks)
    assert found == checksums(mask.T.contiguous().T for mask in masks)


@pytest.mark.parametrize("size", [2, 2**15, 2**17])
def test_a_checksum_leaves_a_buffer_free_to_grow(size):
    checksums([buffer := torch.ones(size)])
    assert buffer.resize_(4 * size).shape == (4 * size,)


class Masked(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.register_buffer("mask", torch.tensor([1.0 - rank, rank] * 1024))

    def forward(self, values):
        return values * self.mask[0]


class Scaled(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.scale = 1 + rank

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]

    def forward(self, values):
        return values * self.scale


class Numbered(Scaled):
    """Its names are numbered in the order in which a set gave them."""

    def __init__(self, rank):
        super().__init__(rank)
        self.scale = {"ab"[rank]: 1, "ba"[rank]: 2}

    def forward(self, values):
        return values * self.scale["a"]


class Boxed(Scaled):
    def __init__(self, rank):
        super().__init__(rank)
        self.scale = SimpleNamespace(value=torch.tensor(1 + rank), names={"a", "b", "c"})

    def forward(self, values):
        return values * self.scale.value


@pytest.mark.parametrize("kind", [Masked, Scaled, Numbered, Boxed])
def test_swapped_values_and_extra_state_are_rank_0_s(ranks, kind):
    def job(rank):
        model = nn.Sequential(kind(rank))
        return with_warnings(model, ONES, TOTAL), model(torch.ones(())).item()

    own = [kind(rank)(torch.ones(())).item() for rank in range(2)]
    assert ranks.run(2, job) == [(({"total": 12}, []), each) for each in own]


def test_extra_state_that_cannot_be_set_gets_a_warning(ranks):
    class Stubborn(Scaled):
        def set_extra_state(self, state):
            pass

    (_, [message]), (_, none) = ranks.run(2, lambda r: with_warnings(Stubborn(r), ONES, TOTAL))
    assert "'_extra_state' on rank 1" in message and "state-differs" in message and not none
    assert ranks.agreed(2, lambda _: with_warnings(Stubborn(0), ONES, TOTAL)) == ({"total": 12}, [])


def calibrated(rank):
    model = nn.Sequential(quantization.QuantStub(), *network(), quantization.DeQuantStub()).eval()
    model.qconfig = quantization.default_qconfig
    model = quantization.prepare(model)
    model(labelled(16).tensors[0] * (1 + 9 * rank))
    return quantization.convert(model)


def packed(rank):
    return quantization.quantize_dynamic(network(seed=rank))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [calibrated, packed])
def test_a_quantized_model_is_rank_0_s(ranks, make):
    def job(rank):
        model = make(rank)
        return with_warnings(model, class_loader(8, 1), LOSS), one_by_one(model)

    def one_by_one(model):
        rows = (torch.utils.data.TensorDataset(*batch) for batch in class_loader(8, 1))
        return sum(loss_of(model, row) for row in rows) / 8

    own = [one_by_one(make(rank)) for rank in range(2)]
    assert abs(own[0] - own[1]) > 1e-3
    expected = pytest.approx({"loss": own[0]})
    assert ranks.run(2, job) == [((expected, []), pytest.approx(each)) for each in own]


class Counting(nn.Module):
    """Its output is the number of rows that it has seen."""

    def __init__(self, place):
        super().__init__()
        if place == "parameter":
            self.seen = nn.Parameter(torch.zeros(()))
        else:
            self.register_buffer("seen", torch.zeros(()), persistent=place == "buffer")

    def forward(self, values):
        return self.seen.data.add_(len(values)).clone()


@pytest.mark.parametrize("place", ["parameter", "buffer", "unsaved buffer"])
def test_state_that_moves_is_named_and_the_advice_gives_the_reference(ranks, place):
    (_, [message]), (_, none) = ranks.run(2, lambda _: with_warnings(Counting(place), ONES, TOTAL))
    assert "'seen'" in message and "state-moves" in message and not none

    def advised(rank):
        data = [] if rank else ONES
        return with_warnings(Counting(place), data, TOTAL, presharded=True)

    scores, messages = ranks.run(2, advised)[0]
    assert scores == {"total": 2 + 4 + 6 + 8 + 10 + 12} and "state-moves" not in str(messages)


def test_a_warning_can_be_turned_off(ranks):
    def job(rank):
        return with_warnings(Counting("buffer"), ONES, TOTAL, ignore_warnings=["state-moves"])[1]

    assert ranks.agreed(2, job) == []


def test_a_moving_average_on_rank_0_gets_advice_that_gives_its_score(ranks):
    def job(rank):
        model = AveragedModel(network())
        if rank == 0:
            model.update_parameters(network(seed=1))
        with pytest.raises(SetupError, match="moving average") as refusal:
            validate(model, class_loader(9), LOSS)
        advice = str(refusal.value).split("send it first: ")[1].split(". If")[0]
        exec(advice, {"model": model, "torch": torch})
        return validate(model, class_loader(9), LOSS)

    assert ranks.agreed(2, job) == pytest.approx({"loss": loss_of(network(seed=1), labelled(9))})


def test_the_advice_to_wrap_a_model_gives_rank_0_s_score(ranks):
    found = ranks.agreed(2, lambda rank: validate(DDP(network(seed=rank)), class_loader(9), LOSS))
    assert found == pytest.approx({"loss": loss_of(network(), labelled(9))})


def exported(model):
    rows = torch.export.Dim("rows")
    return torch.export.export(model, (torch.zeros(4, 4),), dynamic_shapes=({0: rows},))


FIXED = {
    "scripted": torch.jit.script,
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
    "frozen inside": lambda model: nn.Sequential(torch.jit.freeze(torch.jit.script(model))),
    "exported": lambda model: exported(model).module(),
    "exported inside": lambda model: nn.Sequential(exported(model).module()),
}


@pytest.mark.parametrize("fix", FIXED.values(), ids=FIXED)
def test_frozen_and_exported_modules_give_the_reference(ranks, fix):
    def job(rank):
        model = fix(network(nn.BatchNorm1d(8), nn.Dropout()).eval())
        before = getattr(model, "training", None)
        return with_warnings(model, class_loader(23), LOSS), getattr(
            model, "training", None
        ) == before

    expected = pytest.approx({"loss": loss_of(network(nn.BatchNorm1d(8)), labelled(23))})
    assert ranks.agreed(2, job) == ((expected, []), True)


def test_an_exported_program_is_told_to_pass_its_module():
    with pytest.raises(SetupError, match=r"Pass its \.module\(\)"):
        validate(exported(network()), class_loader(8), LOSS)


def test_a_lazy_model_is_scored_once_it_has_run_as_advised():
    model = nn.LazyLinear(3)
    with pytest.raises(SetupError, match="Run the lazy model once"):
        validate(model, class_loader(9), LOSS)
    model(labelled(1).tensors[0])
    assert validate(model, class_loader(9), LOSS) == pytest.approx(
        {"loss": loss_of(model, labelled(9))}
    )


@pytest.mark.parametrize("persistent", [False, True])
def test_saved_state_that_begins_as_none_is_named_and_a_cache_is_not(ranks, persistent):
    def job(rank):
        def step(model, batch):
            model.hidden = batch[0] + (0 if model.hidden is None else model.hidden * persistent)
            return model.hidden, None

        model = nn.Module()
        model.register_buffer("hidden", None, persistent)
        return with_warnings(model, ONES, TOTAL, step=step)[1]

    assert ["'hidden'" in message for message in ranks.run(2, job)[0]] == [True] * persistent


class Centred(nn.Module):
    """It takes its centre from the first batch that it sees, and notes that it has."""

    def __init__(self, declared):
        super().__init__()
        self.has_centre = False
        if declared:
            self.register_buffer("centre", None)

    def forward(self, values):
        if not self.has_centre:
            self.register_buffer("centre", values.mean())
            self.has_centre = True
        return values - self.centre


@pytest.mark.parametrize("declared", [True, False])
def test_a_buffer_that_the_first_forward_makes_keeps_no_validation_data(declared):
    model = Centred(declared)
    assert validate(model, ONES, TOTAL) == {"total": 0}
    assert getattr(model, "centre", None) is None
    assert model(torch.tensor([4.0, 6.0])).tolist() == [-1, 1]


def test_buffers_too_large_to_copy_on_their_device_are_put_back(monkeypatch):
    monkeypatch.setattr("ray_syncval._validation.model._SAVED_ON_DEVICE", 0)
    assert validate(model := Counting("buffer"), ONES, TOTAL) == {"total": 42}
    assert model.seen == 0


def test_one_value_that_differs_in_a_large_layer_is_refused(ranks):
    def job(rank):
        model = nn.Embedding.from_pretrained(torch.ones(1001, 301))
        model.weight[500, 7] += rank * 1e-6
        return validate(model, [(torch.tensor([0]), None)] * 2, TOTAL)

    assert "'weight'" in ranks.refusal(2, job)


@pytest.mark.parametrize(
    ("write", "is_moved"),
    [
        (lambda weight: weight[500, 7].add_(1), True),
        (lambda weight: weight.data.mul_(2), True),
        (lambda weight: weight.clamp_(max=5), False),
    ],
)
def test_a_large_parameter_that_moves_is_named(ranks, write, is_moved):
    def job(rank):
        model = nn.Embedding.from_pretrained(torch.ones(1001, 301))
        return with_warnings(model, ONES, TOTAL, step=lambda m, b: (write(m.weight), b)[1])[1]

    assert ["'weight'" in message for message in ranks.run(2, job)[0]] == [True] * is_moved
