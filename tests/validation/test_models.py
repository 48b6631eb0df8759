"""Plain, DDP, FSDP and compiled models: the right score, and training left as it was."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from ray_syncval import Collect, SyncValError, validate
from tests.helpers import (
    LOSS,
    as_lists,
    class_loader,
    cross_entropy,
    labelled,
    logged,
    loss_of,
    network,
    train_step,
)


def sharded(model, root=True):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh) if root else model


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model[0] = FullyShardedDataParallel(model[0], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def fsdp1_that_stays_gathered(model):
    from torch.distributed.fsdp import ShardingStrategy

    return fsdp1(model, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, use_orig_params=True)


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "DDP": DDP,
    "DDP inside a module": lambda model: nn.Sequential(DDP(model)),
    "compile around DDP": lambda model: compiled(DDP(model)),
    "compile inside DDP": lambda model: DDP(compiled(model)),
    "FSDP": sharded,
    "FSDP1": fsdp1,
    "compile around FSDP": lambda model: compiled(sharded(model)),
    "compile inside FSDP": lambda model: sharded(nn.Sequential(model[0], compiled(model[1:]))),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_rank_without_a_batch_gets_the_score_and_can_train_on(ranks, wrap):
    def job(rank):
        model = wrap(network(nn.BatchNorm1d(8)))
        scores = validate(model, class_loader(4), LOSS)
        before = as_lists(model)
        train_step(model, torch.optim.SGD(model.parameters(), 0.1), *labelled(4, rank).tensors)
        return scores["loss"], as_lists(model) != before

    expected = loss_of(network(nn.BatchNorm1d(8)), labelled(4))
    assert ranks.agreed(2, job) == (pytest.approx(expected, rel=1e-6), True)


@pytest.mark.parametrize("wrap", [DDP, sharded, fsdp1])
def test_batch_norm_is_scored_with_rank_0_s_statistics_and_then_restored(ranks, wrap):
    def job(rank):
        model = wrap(network(nn.BatchNorm1d(8)))
        inputs, target = labelled(16).tensors
        train_step(model, torch.optim.SGD(model.parameters(), 0.1), inputs + 50 * rank, target)
        before = as_lists(model)
        return validate(model, class_loader(21), LOSS), before, as_lists(model)

    (scores, saved, after), (other_scores, other, other_after) = ranks.run(2, job)
    reloaded = network(nn.BatchNorm1d(8))
    reloaded.load_state_dict({k.removeprefix("module."): torch.tensor(v) for k, v in saved.items()})
    assert scores == other_scores == pytest.approx({"loss": loss_of(reloaded, labelled(21))})
    assert saved == after != other == other_after


def test_a_model_that_was_never_wrapped_is_refused(ranks):
    message = ranks.refusal(2, lambda rank: validate(network(seed=rank), class_loader(9), LOSS))
    assert "rank 1 differ" in message and "prepare_model" in message


def _drifted(rank):
    model = DDP(network())
    model.module[-1].bias.data[0] += rank
    return model


def _partly_sharded(rank):
    model = network()
    model[-1].bias.data[0] += rank
    return sharded(model, root=False)


@pytest.mark.parametrize("make", [_drifted, _partly_sharded])
def test_a_wrapped_model_whose_ranks_differ_is_scored_as_rank_0_s_with_a_warning(ranks, make):
    def job(rank):
        model = make(rank)
        before = as_lists(model)
        with logged() as messages:
            scores = validate(model, class_loader(9), LOSS)
        return scores, as_lists(model) == before, messages

    (scores, _, [message]), other = ranks.run(2, job)
    assert scores == pytest.approx({"loss": loss_of(network(), labelled(9))})
    assert other == (scores, True, [])
    assert "Rank 0's weights are scored" in message


def test_an_expanded_buffer_is_lent_too(ranks):
    def job(rank):
        model = nn.Identity()
        model.register_buffer("offset", torch.tensor([rank + 1.0]).expand(2))
        metrics = {"seen": Collect(lambda output, _: output)}
        scores = validate(model, [0, 1], metrics, step=lambda model, _: (model.offset, None))
        return scores["seen"], model.offset.tolist()

    assert ranks.run(2, job) == [([1.0] * 4, [1.0] * 2), ([1.0] * 4, [2.0] * 2)]


@pytest.mark.parametrize("wrap", [DDP, sharded, fsdp1, fsdp1_that_stays_gathered])
def test_training_ends_with_the_same_weights_with_and_without_validate(ranks, wrap):
    def train(rank, validating):
        model = wrap(network(nn.BatchNorm1d(8), nn.Dropout(0.5)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)
        generator = torch.Generator().manual_seed(rank)
        loader = DataLoader(labelled(8, rank), 4, shuffle=True, generator=generator)
        held_out = class_loader(9, shuffle=True, generator=generator)

        def noisy(model, batch):
            return model(batch[0] + torch.rand(()) + random.random() + np.random.rand()), batch[1]

        for _ in range(2):
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(*noisy(model, batch)).backward()
                if validating:
                    validate(model, held_out, LOSS, step=noisy)
                optimizer.step()
        return as_lists(model)

    for with_it, without in ranks.run(2, lambda rank: (train(rank, True), train(rank, False))):
        assert with_it == without


@pytest.mark.parametrize("counts", [(3, 1), (3, 0), (0, 3)])
def test_fsdp_with_uneven_shares(ranks, counts):
    def job(rank):
        start = 2 * sum(counts[:rank])
        share = Subset(labelled(2 * sum(counts)), range(start, start + 2 * counts[rank]))
        return validate(sharded(network()), DataLoader(share, 2), LOSS, presharded=True)

    expected = loss_of(network(), labelled(2 * sum(counts)))
    assert ranks.agreed(2, job) == pytest.approx({"loss": expected})


def test_fsdp_replays_a_batch_whose_labels_the_step_has_popped(ranks):
    def step(model, batch):
        target = batch.pop("labels")
        return model(batch["inputs"]), target

    def job(rank):
        batches = [{"inputs": inputs, "labels": target} for inputs, target in class_loader(12)]
        return validate(sharded(network()), batches, LOSS, step=step)

    assert ranks.agreed(2, job) == pytest.approx({"loss": loss_of(network(), labelled(12))})


def countdown():
    """A language model whose next token is the present one minus 1. Token 0 ends the text."""
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.eye(10).roll(-1, 1)), nn.Identity())
    return model.requires_grad_()


def test_fsdp_generates_different_lengths_by_the_documented_recipe(ranks):
    def step(model, batch):
        tokens, target = batch
        done = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)
        while True:
            following = model(tokens)[:, -1].argmax(-1).masked_fill(done, 0)
            tokens = torch.cat([tokens, following[:, None]], dim=1)
            done |= following == 0
            all_done = done.all().int()
            dist.all_reduce(all_done, dist.ReduceOp.MIN)
            if all_done:
                return [row[row != 0] for row in tokens], target

    def job(rank):
        prompts = torch.tensor([[2], [1], [9], [4], [6]])
        loader = DataLoader(TensorDataset(prompts, prompts), 2)
        metrics = {"texts": Collect(lambda output, _: output)}
        return validate(sharded(countdown()), loader, metrics, step=step)

    assert ranks.agreed(2, job) == {"texts": [list(range(n, 0, -1)) for n in (2, 1, 9, 4, 6)]}


def test_step_gets_the_module_inside_ddp(ranks):
    def job(rank):
        inner, seen = network(), []

        def step(model, batch):
            seen.append(model is inner)
            return model(batch[0]), batch[1]

        validate(DDP(inner), class_loader(8), LOSS, step=step)
        return seen

    assert ranks.agreed(2, job) == [True]


def test_autocast_applies_to_the_model_and_not_to_the_totals(ranks):
    data = labelled(64)

    def job(rank):
        loader = DataLoader(data, 64, sampler=DistributedSampler(data))
        with torch.autocast("cpu", torch.bfloat16):
            return validate(DDP(network()), loader, LOSS)

    with torch.autocast("cpu", torch.bfloat16):
        logits = network()(data.tensors[0])
    expected = cross_entropy(logits, data.tensors[1])
    assert ranks.agreed(2, job) == pytest.approx({"loss": expected}, rel=1e-6)


@pytest.mark.parametrize("skipped", [{0}, {1}, {0, 1}, {2}, {1, 2, 4}])
def test_fsdp_with_a_step_that_skips_batches_without_calling_the_model(ranks, skipped):
    def step(model, batch):
        number, (inputs, target) = batch
        return None if number in skipped else (model(inputs), target)

    def job(rank):
        return validate(sharded(network()), list(enumerate(class_loader(20))), LOSS, step=step)

    kept = TensorDataset(*labelled(20)[[row for row in range(20) if row // 4 not in skipped]])
    assert ranks.agreed(2, job) == pytest.approx({"loss": loss_of(network(), kept)})


def test_a_metric_s_error_beside_fsdp_leaves_the_group_usable(ranks):
    def job(rank):
        model = sharded(network())
        with pytest.raises(SyncValError, match=r"rank 1: Metric 'bad': ZeroDivisionError"):
            validate(model, class_loader(16), {"bad": lambda o, t: o * (1 / (1 - rank))})
        return validate(model, class_loader(16), LOSS)

    assert ranks.agreed(2, job) == pytest.approx({"loss": loss_of(network(), labelled(16))})


def test_fsdp1_around_a_model_that_holds_a_metric(ranks):
    from torchmetrics import MeanMetric

    def job(rank):
        model = network()
        model[1].kept = MeanMetric()
        return validate(fsdp1(model), class_loader(9), LOSS)

    assert ranks.agreed(2, job) == pytest.approx({"loss": loss_of(network(), labelled(9))})


@pytest.mark.parametrize("differ", [False, True])
def test_fsdp1_on_sub_groups_is_scored_only_if_they_hold_one_model(ranks, differ):
    def job(rank):
        group = dist.new_subgroups(2)[0]
        model = fsdp1(network(seed=rank // 2 * differ), process_group=group)
        return [validate(model, class_loader(9), LOSS) for _ in range(2)]

    if differ:
        assert "ambiguous" in ranks.refusal(4, job)
    else:
        assert (
            ranks.agreed(4, job) == [pytest.approx({"loss": loss_of(network(), labelled(9))})] * 2
        )
