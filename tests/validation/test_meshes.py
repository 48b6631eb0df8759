"""Models that are split over a mesh score as the plain model does in one process."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from ray_syncval import Collect, Mean, Sum, WeightedBy, reduce_metrics, validate
from ray_syncval._distributed.groups import RunLayout
from ray_syncval._ray.context import RankContext, current_context, set_context
from tests.helpers import (
    LOSS,
    as_lists,
    class_loader,
    labelled,
    logged,
    loss_of,
    network,
    train_step,
)
from tests.pool import Raised

METRICS = LOSS | {
    "accuracy": Mean(lambda output, target: output.argmax(1) == target),
    "rows": Sum(lambda output, target: len(target)),
    "targets": Collect(lambda output, target: target),
}


def reference(rows, model=None):
    model, (inputs, target) = model or network(), labelled(rows).tensors
    return {
        "loss": pytest.approx(loss_of(model, labelled(rows)), rel=1e-5),
        "accuracy": pytest.approx((model(inputs).argmax(1) == target).numpy().mean()),
        "rows": rows,
        "targets": target.tolist(),
    }


def grid(shape=(2, 2)):
    """The names say nothing of what an axis is for."""
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=tuple("abc"[: len(shape)]))


def split(mesh, seed=0):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(network(seed=seed), mesh, plan)


def shard(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel():
    return split(grid((4,))), {}


def data_and_tensor_parallel():
    return split(grid()["b"]), {}


def ddp_and_tensor_parallel():
    from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

    mesh = grid()
    _pre_dp_module_transform(model := split(mesh["b"]))
    return DDP(model, process_group=mesh["a"].get_group()), {}


def fsdp_and_tensor_parallel():
    mesh = grid()
    return shard(split(mesh["b"]), mesh["a"]), {}


def fsdp1_and_tensor_parallel():
    mesh, options = grid(), {"use_orig_params": True, "device_id": torch.device("cpu")}
    return FullyShardedDataParallel(split(mesh["b"]), device_mesh=mesh["a"], **options), {}


def declared_as_well():
    mesh = grid()
    return shard(split(mesh["b"]), mesh["a"]), {"data_parallel": mesh["a"]}


def hybrid():
    return shard(network(), grid()), {}


def fsdp_beside_tensor_parallel():
    mesh, model = grid((4,)), network()
    fully_shard(model[0], mesh=mesh)
    return parallelize_module(model, mesh, {"2": ColwiseParallel(output_layouts=Replicate())}), {}


def split_output():
    return parallelize_module(
        network(), grid()["b"], {"2": ColwiseParallel(use_local_output=False)}
    ), {}


class ByHand(nn.Module):
    """Megatron's layers: plain tensors, and an all-reduce of its own."""

    def __init__(self, mesh):
        super().__init__()
        first, _, last = network()
        part = slice(4 * mesh.get_local_rank(), 4 * mesh.get_local_rank() + 4)
        tensors = first.weight[part], first.bias[part], last.weight[:, part], last.bias
        self.parts = nn.ParameterList(tensor.detach().clone() for tensor in tensors)
        self.group = mesh.get_group()

    def forward(self, inputs):
        weight, bias, last, last_bias = self.parts
        output = (inputs @ weight.T + bias).tanh() @ last.T
        dist.all_reduce(output, group=self.group)
        return output + last_bias


def by_hand():
    mesh = grid()
    group = mesh["a"].get_group()
    return DDP(ByHand(mesh["b"]), process_group=group), {"data_parallel": group}


def pipeline(with_fsdp=False):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    mesh, size = grid(), 4
    index = mesh["b"].get_local_rank()
    part = [network()[:2], network()[2:]][index]
    part = fully_shard(part, mesh=mesh["a"]) if with_fsdp else part
    stage = PipelineStage(part, index, 2, torch.device("cpu"), group=mesh["b"].get_group())
    schedule = ScheduleGPipe(stage, n_microbatches=2)

    def step(model, batch):
        inputs, target = batch
        rows = len(inputs)
        padded = torch.cat([inputs, inputs.new_zeros(size - rows, *inputs.shape[1:])])
        output = schedule.eval(padded) if stage.is_first else schedule.eval()
        return (output[:rows], target) if stage.is_last else None

    return part, {"step": step, "data_parallel": mesh["a"]}


def pipeline_with_fsdp():
    return pipeline(with_fsdp=True)


needs_pipelines = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="This torch's pipelines cannot evaluate."
)
LAYOUTS = [
    tensor_parallel,
    data_and_tensor_parallel,
    ddp_and_tensor_parallel,
    fsdp_and_tensor_parallel,
    declared_as_well,
    hybrid,
    fsdp_beside_tensor_parallel,
    split_output,
    by_hand,
    pytest.param(pipeline, marks=needs_pipelines),
    pytest.param(pipeline_with_fsdp, marks=needs_pipelines),
]


@pytest.mark.parametrize("make", LAYOUTS)
def test_a_layout_gives_the_plain_model_s_scores(ranks, make):
    def job(rank):
        model, options = make()
        before = as_lists(model)
        with logged() as messages:
            found = [validate(model, class_loader(rows), METRICS, **options) for rows in (21, 3)]
        return found, messages, as_lists(model) == before

    assert ranks.agreed(4, job) == ([reference(21), reference(3)], [], True)


def test_the_older_fsdp_over_tensor_parallelism_needs_no_option(ranks):
    def job(rank):
        model, _ = fsdp1_and_tensor_parallel()
        with logged() as messages:
            return [validate(model, class_loader(rows), METRICS) for rows in (21, 3)], messages

    assert ranks.agreed(4, job) == ([reference(21), reference(3)], [])


@pytest.mark.parametrize("make", [ddp_and_tensor_parallel, fsdp_and_tensor_parallel])
def test_training_on_a_mesh_is_the_same_with_and_without_validate(ranks, make):
    def train(rank, validating):
        model, _ = make()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(2):
            if validating:
                validate(model, class_loader(5), LOSS)
            train_step(model, optimizer, *labelled(4, rank // 2).tensors)
        return validate(model, class_loader(21), LOSS)

    with_it, without = ranks.agreed(4, lambda rank: (train(rank, True), train(rank, False)))
    assert with_it == without != {"loss": reference(21)["loss"]}


@pytest.mark.parametrize("seed", range(12))
def test_any_mesh_rows_and_batch_size(ranks, seed):
    draw = random.Random(seed)
    shape = draw.choice([(4, 1, 1), (2, 2, 1), (2, 2, 1), (2, 1, 1), (3, 1, 1)])
    shape, axes = tuple(draw.sample(shape, 3)), draw.sample("abc", 3)
    sizes = dict(zip("abc", shape, strict=True))
    copies, shards, parts = axes if sizes[axes[2]] != 3 else axes[::-1]
    rows, batch_size, with_fsdp = draw.randint(1, 25), draw.randint(1, 7), draw.random() < 0.7

    def job(rank):
        order = ["abc".index(axis) for axis in (copies, shards, parts)]
        layout = torch.arange(dist.get_world_size()).view(shape).permute(order)
        mesh = DeviceMesh("cpu", layout, mesh_dim_names=(copies, shards, parts))
        model = split(mesh[parts])
        model = shard(model, mesh[copies, shards]) if with_fsdp else model
        return validate(model, class_loader(rows, batch_size), METRICS)

    assert ranks.agreed(shape[0] * shape[1] * shape[2], job) == reference(rows)


def test_presharded_data_is_split_by_the_place_on_the_data_axis(ranks):
    def job(by_rank):
        def run(rank):
            mesh = grid()
            place, count = (rank, 4) if by_rank else (mesh["a"].get_local_rank(), 2)
            loader = DataLoader(Subset(labelled(21), range(place, 21, count)), 4)
            return validate(split(mesh["b"]), loader, LOSS, presharded=True, expected_rows=21)

        return run

    assert "batches differ between ranks 0 and 1" in ranks.refusal(4, job(True))
    assert ranks.agreed(4, job(False)) == {"loss": reference(21)["loss"]}


def test_random_transforms_need_one_seed_on_the_ranks_of_a_copy(ranks):
    def job(seeded):
        def collate(rows):
            inputs, target = default_collate(rows)
            return inputs + torch.rand(()), target

        def run(rank):
            torch.manual_seed(0 if seeded else rank)
            return validate(split(grid((2,))), class_loader(21, collate_fn=collate), LOSS)

        return run, collate

    assert "the same seed" in ranks.refusal(2, job(False)[0])
    run, collate = job(True)
    torch.manual_seed(0)
    columns = zip(*class_loader(21, collate_fn=collate), strict=True)
    expected = loss_of(network(), TensorDataset(*map(torch.cat, columns)))
    assert ranks.agreed(2, run) == pytest.approx({"loss": expected})


class Attention(nn.Module):
    """Each rank of `group` holds a part of the sequence, and gathers the keys and values."""

    def __init__(self, group=None):
        super().__init__()
        self.head, self.group = network(), group

    def forward(self, tokens):
        context = tokens if self.group is None else gathered(tokens, self.group)
        return self.head(scaled_dot_product_attention(tokens, context, context))


def gathered(part, group):
    parts = [torch.empty_like(part) for _ in range(group.size())]
    dist.all_gather(parts, part.contiguous(), group=group)
    return torch.cat(parts, dim=1)


def sequences(rows):
    inputs, target = labelled(6 * rows).tensors
    return TensorDataset(inputs.view(rows, 6, 4), target.view(rows, 6))


def context_parallel(rows, wrap, declared=True):
    mesh = grid()
    cp = mesh["b"]

    def step(model, batch):
        inputs, target = batch
        own = inputs.chunk(cp.size(), dim=1)[cp.get_local_rank()]
        return gathered(model(own), cp.get_group()).transpose(1, 2), target

    options = {"data_parallel": mesh["a"]} if declared else {}
    loader = DataLoader(sequences(rows), 4)
    return validate(wrap(Attention(cp.get_group())), loader, METRICS, step=step, **options)


def over_all_ranks(model):
    return fully_shard(model, mesh=grid((4,)))


@pytest.mark.parametrize("wrap", [DDP, over_all_ranks])
@pytest.mark.parametrize("rows", [21, 3])
def test_context_parallelism(ranks, wrap, rows):
    inputs, target = sequences(rows).tensors
    logits = Attention()(inputs).transpose(1, 2)
    assert ranks.agreed(4, lambda rank: context_parallel(rows, wrap)) == {
        "loss": pytest.approx(nn.functional.cross_entropy(logits, target).item(), rel=1e-5),
        "accuracy": pytest.approx((logits.argmax(1) == target).numpy().mean()),
        "rows": rows,
        "targets": target.tolist(),
    }


def own_groups(rank, differ=True):
    return DDP(network(seed=rank // 2 * differ), process_group=grid()["b"].get_group())


def undeclared(make):
    model, options = make()
    options.pop("data_parallel")
    return model, options


def wrong_axis(rank):
    mesh = grid()
    return split(mesh["b"]), {"data_parallel": mesh["b"]}


def wrong_axis_by_hand(rank):
    mesh = grid()
    return ByHand(mesh["b"]), {"data_parallel": mesh["b"]}


REFUSED = {
    "so the layout is ambiguous": lambda rank: (own_groups(rank), {}),
    "is ambiguous": lambda rank: undeclared(by_hand),
    "ambiguous": lambda rank: (shard(network(seed=rank // 2), grid()["b"]), {}),
    "layout is ambiguous": lambda rank: (split(grid()["b"], seed=rank // 2), {}),
    "parts of one model": lambda rank: undeclared(pipeline),
    "a layer is split between them": wrong_axis,
    "hold the same part": wrong_axis_by_hand,
    "mesh of 2 dimensions": lambda rank: (network(), {"data_parallel": grid()}),
    "do not fit together": lambda rank: (network(), {"data_parallel": grid()["ab"[rank // 2]]}),
    "rank 0: none": lambda rank: (network(), {"data_parallel": dist.group.WORLD if rank else None}),
    "returned different results": lambda rank: (own_groups(rank), {"data_parallel": grid()["b"]}),
    "use_local_output=False": lambda rank: (
        parallelize_module(network(), grid()["b"], {"2": ColwiseParallel()}),
        {},
    ),
}


@pytest.mark.parametrize(("words", "make"), REFUSED.items(), ids=REFUSED)
def test_an_ambiguous_or_contradictory_layout_is_refused(ranks, words, make):
    def job(rank):
        model, options = make(rank)
        return validate(model, class_loader(21), LOSS, **options)

    assert words in ranks.refusal(4, job)


@pytest.mark.parametrize("wrap", [DDP, over_all_ranks])
def test_context_parallelism_that_is_not_declared_is_refused(ranks, wrap):
    message = ranks.refusal(4, lambda rank: context_parallel(21, wrap, declared=False))
    assert "all_gather" in message and "data_parallel" in message


def test_groups_with_models_of_their_own_are_scored_one_at_a_time_as_advised(ranks):
    def job(rank):
        own, copy, found = own_groups(rank), network(), []
        for source in (0, 2):
            dist.broadcast_object_list(state := [own.module.state_dict()], source)
            copy.load_state_dict(state[0])
            found.append(validate(copy, class_loader(21), METRICS))
        return found, validate(own_groups(rank, differ=False), class_loader(21), METRICS)

    assert ranks.agreed(4, job) == ([reference(21), reference(21, network(seed=1))], reference(21))


def test_a_replica_s_shard_that_has_drifted_is_lent_with_a_warning(ranks):
    def job(rank):
        model, _ = hybrid()
        model[0].weight.to_local().data += rank == 3
        with logged() as messages:
            return validate(model, class_loader(21), METRICS), messages

    (scores, [message]), *others = ranks.run(4, job)
    assert scores == reference(21) and others == [(scores, [])] * 3
    assert "on rank 3 differ from rank 1's" in message


def test_an_error_in_a_metric_leaves_a_mesh_usable(ranks):
    def job(rank):
        model, _ = fsdp_and_tensor_parallel()
        with pytest.raises(RuntimeError, match="rank 2: Metric 'bad': ZeroDivisionError"):
            validate(model, class_loader(21), {"bad": lambda o, t: o * (1 / (rank - 2))})
        return validate(model, class_loader(21), METRICS)

    assert ranks.agreed(4, job) == reference(21)


def test_an_error_in_a_step_ends_the_pass_on_all_once_its_rank_exits(doomed):
    def job(rank):
        model, _ = fsdp_and_tensor_parallel()
        try:
            step = lambda model, batch: (model(batch[0]) * (1 / (rank - 3)), batch[1])  # noqa: E731
            validate(model, class_loader(21), LOSS, step=step)
        finally:
            if rank == 3:
                os._exit(1)

    *others, _ = doomed.outcomes(4, job)
    for outcome in others:
        assert isinstance(outcome, Raised) and outcome.ours and 3 in outcome.ranks
        assert "ZeroDivisionError" in outcome.message


def test_a_reduction_counts_the_ranks_of_a_seat_once(ranks):
    def job(rank):
        seat, last_stage = divmod(rank, 2)
        values = {
            "rows": 1 + 2 * seat,
            "val": {"loss": 1.0 + 4 * seat if last_stage else None, "memory": rank},
        }
        rules = {"rows": "sum", "val/loss": WeightedBy("rows"), "val/memory": "max"}
        with logged() as messages:
            return reduce_metrics(values, rules, data_parallel=grid()["a"]), messages

    assert ranks.agreed(4, job) == ({"rows": 4, "val": {"loss": 4.0, "memory": 3}}, [])


def test_a_reduction_says_if_the_ranks_of_a_seat_disagree(ranks):
    def job(rank):
        with logged() as messages:
            return reduce_metrics({"n": rank}, {"n": "sum"}, data_parallel=grid()["a"]), messages

    scores, [message] = ranks.run(4, job)[0]
    assert scores == {"n": 2} and "copies-differ" in message


@pytest.mark.parametrize(("declared", "first", "warned"), [(False, 4, 1), (True, 2, 0)])
def test_a_run_reduces_by_its_option_or_else_its_last_pass(ranks, declared, first, warned):
    def job(rank):
        before, mesh = current_context(), grid()
        layout = RunLayout((lambda: mesh["a"]) if declared else None)
        set_context(RankContext(before.connection, layout=layout))
        try:
            with logged() as messages:
                sums = [reduce_metrics({"n": 1}, {"n": "sum"})["n"]]
                validate(split(mesh["b"]), class_loader(3), LOSS)
                sums.append(reduce_metrics({"n": 1}, {"n": "sum"})["n"])
        finally:
            set_context(before)
        return sums, ["copies-counted" in message for message in messages]

    assert ranks.run(4, job) == [([first, 2], [True] * warned)] + [([first, 2], [])] * 3
