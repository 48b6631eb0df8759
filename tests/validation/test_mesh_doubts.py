"""Meshes on which something is off: each gives the plain model's score, a refusal or a warning."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import validate
from ray_syncval._distributed.groups import Layout, RunLayout
from tests.helpers import LOSS, class_loader, labelled, logged, loss_of, network
from tests.validation.test_meshes import (
    METRICS,
    Attention,
    by_hand,
    declared_as_well,
    fsdp_and_tensor_parallel,
    gathered,
    grid,
    hybrid,
    needs_pipelines,
    over_all_ranks,
    pipeline,
    pipeline_with_fsdp,
    reference,
    sequences,
    split,
)


def with_warnings(*args, **options):
    with logged() as messages:
        return validate(*args, **options), [text.split("'")[-2] for text in messages]


def over_the_sequence(cp):
    def step(model, batch):
        own = batch[0].chunk(cp.size(), dim=1)[cp.get_local_rank()]
        return gathered(model(own), cp.get_group()).transpose(1, 2), batch[1]

    return step


@pytest.mark.parametrize("wrap", [DDP, over_all_ranks])
@pytest.mark.parametrize("rows", [16, 7, 3])
def test_context_parallelism_with_the_wrong_axis_is_refused(ranks, wrap, rows):
    def job(rank):
        cp = grid()["b"]
        model, loader = wrap(Attention(cp.get_group())), DataLoader(sequences(rows), 4)
        return validate(model, loader, LOSS, step=over_the_sequence(cp), data_parallel=cp)

    message = ranks.refusal(4, job)
    assert "all_gather" in message and "data_parallel" in message


def test_a_gather_of_uneven_batches_over_all_ranks_is_refused_until_it_is_declared(ranks):
    def job(declared):
        def run(rank):
            mesh = grid((1, 2))
            model = fully_shard(Attention(mesh["b"].get_group()), mesh=mesh["b"])
            options = {"data_parallel": mesh["a"]} if declared else {}
            loader = DataLoader(sequences(7), 4)
            return validate(model, loader, LOSS, step=over_the_sequence(mesh["b"]), **options)

        return run

    assert "data_parallel" in ranks.refusal(2, job(False))
    inputs, target = sequences(7).tensors
    loss = nn.functional.cross_entropy(Attention()(inputs).transpose(1, 2), target).item()
    assert ranks.agreed(2, job(True)) == pytest.approx({"loss": loss})


@pytest.mark.parametrize("with_tp", [False, True])
def test_a_sum_over_a_sub_group_is_refused_as_it_may_be_an_unseen_axis(ranks, with_tp):
    def job(rank):
        group = grid()["a"].get_group()

        def step(model, batch):
            output = model(batch[0])
            dist.all_reduce(output.sum(0), group=group)
            return output, batch[1]

        torch.manual_seed(0)
        model = fsdp_and_tensor_parallel()[0] if with_tp else over_all_ranks(network())
        return with_warnings(model, class_loader(21), METRICS, step=step)

    message = ranks.refusal(4, job)
    assert "all_reduce" in message and "Skip that call" in message


@pytest.mark.parametrize("make", [fsdp_and_tensor_parallel, hybrid])
def test_a_step_may_gather_a_weight_as_fused_losses_do(ranks, make):
    def step(model, batch):
        model.reshard()
        bias = model[2].bias.full_tensor()
        return model(batch[0]) - bias + network()[2].bias, batch[1]

    def job(rank):
        return validate(make()[0], class_loader(21), METRICS, step=step)

    assert ranks.agreed(4, job) == reference(21)


@pytest.mark.parametrize(
    "make",
    [
        declared_as_well,
        by_hand,
        *(pytest.param(make, marks=needs_pipelines) for make in (pipeline, pipeline_with_fsdp)),
    ],
)
def test_a_step_may_skip_a_batch_in_a_declared_layout(ranks, make):
    inputs, target = labelled(21).tensors

    def job(rank):
        model, options = make()
        run = options.pop("step", lambda model, batch: (model(batch[0]), batch[1]))

        def step(model, batch):
            return None if torch.equal(batch[0], inputs[4:8]) else run(model, batch)

        return validate(model, class_loader(21), LOSS, step=step, **options)

    kept = [*range(4), *range(8, 21)]
    loss = loss_of(network(), TensorDataset(inputs[kept], target[kept]))
    assert ranks.agreed(4, job) == pytest.approx({"loss": loss})


class Shifted(nn.Module):
    """It has a buffer that training moves differently on each rank, as batch norm's."""

    def __init__(self):
        super().__init__()
        self.head = network()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, tokens):
        return self.head(tokens - self.mean)


@pytest.mark.parametrize("wrap", [DDP, over_all_ranks])
def test_buffers_that_differ_along_the_sequence_are_rank_zero_s_or_said(ranks, wrap):
    def job(rank):
        mesh, model = grid(), wrap(inner := Shifted())
        inner.mean += rank
        step, loader = over_the_sequence(mesh["b"]), DataLoader(sequences(21), 4)
        return with_warnings(model, loader, LOSS, step=step, data_parallel=mesh["a"])

    scores, warnings = ranks.run(4, job)[0]
    assert warnings == ([] if wrap is DDP else ["weights-differ"])
    if wrap is DDP:
        assert scores == pytest.approx({"loss": loss_of(network(), labelled(6 * 21))})


def test_a_plain_layer_that_differs_within_a_declared_copy_is_said(ranks):
    def job(rank):
        mesh = grid()
        model = nn.Sequential(nn.Linear(4, 4), split(mesh["b"]))
        return with_warnings(
            fully_shard(model, mesh=mesh["a"]), class_loader(9), LOSS, data_parallel=mesh["a"]
        )

    assert ranks.run(4, job)[0][1] == ["weights-differ"]


class Experts(nn.Module):
    """Each rank of `group` has one expert, which works on the rows of all. Their mean counts."""

    def __init__(self, expert, group):
        super().__init__()
        self.first, self.expert, self.group = network()[:2], expert, group

    def forward(self, inputs):
        sent = self.first(inputs).repeat(2, 1)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self.group)
        output = self.expert(received)
        dist.all_to_all_single(back := torch.empty_like(output), output, group=self.group)
        return back.unflatten(0, (2, -1)).mean(0)


@pytest.mark.parametrize("version", [1, 2])
def test_experts_that_fsdp_shards_apart_keep_their_own_weights(ranks, version):
    def wrap(module, mesh):
        if version == 2:
            return fully_shard(module, mesh=mesh)
        return FSDP(module, mesh.get_group(), device_id=torch.device("cpu"))

    def job(rank):
        mesh = grid()
        expert = wrap(network(seed=rank % 2)[2], mesh["a"])
        model = wrap(Experts(expert, mesh["b"].get_group()), grid((4,)))
        return with_warnings(model, class_loader(16), LOSS)

    inputs, target = labelled(16).tensors
    output = sum(network(seed=seed)[2](network()[:2](inputs)) for seed in (0, 1)) / 2
    loss = nn.functional.cross_entropy(output, target).item()
    assert ranks.run(4, job)[0] == (
        pytest.approx({"loss": loss}),
        ["weights-differ", "step-communicates"],
    )


@pytest.mark.parametrize(("declared", "warned"), [(False, 1), (True, 0)])
def test_a_run_says_if_its_passes_have_different_layouts(declared, warned):
    run = RunLayout(list if declared else None)
    with logged() as messages:
        for layout in (Layout(0, 2, (0, 0, 1, 1)), Layout(0, 2, (0, 0, 1, 1))):
            run.note(layout, 0)
        assert not messages
        run.note(Layout(0, 4), 0)
    assert ["copies-counted" in message for message in messages] == [True] * warned
