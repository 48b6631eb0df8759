"""Scripts whose values cannot all be one device's. They still run, and one warning says why."""

import random
import sys
import time
from functools import partial
from types import FunctionType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, Subset, default_collate

from ray_syncval._base.libraries import replaced
from ray_syncval.lightning import with_exact_validation
from tests.helpers import labelled, loss_of, network
from tests.lightning.modules import (
    Rows,
    by_default,
    fsdp_2,
    loader,
    module_of,
    pl,
    shards_on_the_cpu,
    trainer_of,
)


def module_with_state(step, end):
    state = {"losses": [], "total": 0, "count": tm.SumMetric()}
    module = module_of(pl, step, end, middle=[nn.Dropout()], config={"workers": 2}, **state)
    type(module).setup = note_a_share
    return module


def keep(self, logits, target, batch_idx):
    self.losses.append(cross_entropy(logits, target, reduction="none"))
    self.count.update(len(target))
    self.log("loss", self.losses[-1].mean(), sync_dist=True)


def log_kept(self):
    self.log("mean", torch.cat(self.losses).mean(), sync_dist=True)
    self.log("count", self.count)
    self.losses.clear()


def gather_in_the_step(self, logits, target, batch_idx):
    self.total += len(target)
    keep(self, logits, target, batch_idx)
    self.log("total", float(self.total))
    self.log("largest", self.all_gather(logits)[self.trainer.world_size - 1].max())


def reduce_in_the_step(self, logits, target, batch_idx):
    keep(self, logits, target, batch_idx)
    dist.all_reduce(total := logits.sum())
    self.log("total", total)


def gather_in_the_hook(self):
    self.log("sum", self.all_gather(torch.cat(self.losses)).sum() / self.trainer.world_size)
    self.losses.clear()


def divide_by_two(self):
    self.log("mean", self.all_gather(torch.cat(self.losses).mean()).sum() / 2)


def divide_by_a_noted_number(self):
    self.log("mean", self.all_gather(torch.cat(self.losses).mean()).sum() / self.config["workers"])


def gather_what_is_in_no_list(self):
    self.log("rows", self.all_gather(self.seen).sum().float())
    type(self).seen = 0


def count_out_of_sight(self, logits, target, batch_idx):
    type(self).seen = getattr(self, "seen", 0) + len(target)


def divide_by_a_share(self):
    self.log("mean", torch.cat(self.losses).sum() / (23 / self.trainer.world_size), sync_dist=True)


def count_for_all_ranks(self, logits, target, batch_idx):
    self.total += len(target) * self.trainer.world_size


def log_the_count(self):
    self.log("rows", float(self.total))


def gather_through_torch(self):
    rows = torch.cat(self.losses)
    dist.all_gather(parts := [rows.clone(), rows.clone()], rows)
    self.log("sum", sum(parts).sum())


def draw_late(self, logits, target, batch_idx):
    keep(self, logits + (torch.rand(()) if len(target) < 4 or batch_idx == 2 else 0), target, 0)


def draw_from_python(self, logits, target, batch_idx):
    keep(self, logits + 0 * random.random(), target, batch_idx)


class Evaluator:
    def join(self, rows):
        dist.all_gather_object(parts := [None] * dist.get_world_size(), rows)
        return torch.cat([row for part in parts for row in part])


HELPERS = SimpleNamespace(evaluator=Evaluator())


def gather_in_a_helper(self):
    self.log("sum", HELPERS.evaluator.join(self.losses).sum())


def make_an_evaluator():
    return Evaluator()


def gather_in_a_new_helper(self):
    self.log("sum", make_an_evaluator().join(self.losses).sum())


def draw_noise(self, logits, target, batch_idx):
    keep(self, logits + torch.randn_like(logits), target, batch_idx)


def with_noise(rows):
    inputs, target = default_collate(rows)
    return inputs + torch.rand_like(inputs), target


def gather_by_a_partial(self):
    TOTAL(total := torch.cat(self.losses).sum())
    self.log("sum", total)


TOTAL = partial(dist.all_reduce, op=dist.ReduceOp.SUM)


def count(self, logits, target, batch_idx):
    self.total += len(target)


def divide_by_a_noted_share(self):
    self.log("part", self.total / self.share, sync_dist=True)
    self.total = 0


def note_a_share(self, stage):
    self.share = -(-23 // self.trainer.world_size)


def own_rows():
    return DataLoader(Subset(labelled(24), range(dist.get_rank(), 24, 2)), 4)


LEFT_TO_LIGHTNING = {
    "calls torch.distributed's all_gather": (gather_in_the_step, log_kept, loader),
    "calls torch.distributed's all_reduce": (reduce_in_the_step, log_kept, loader),
    "uses `all_gather`": (keep, gather_in_the_hook, loader),
    "uses `all_gather_object`": (keep, gather_in_a_helper, loader),
    "hook uses `all_gather_object`": (keep, gather_in_a_new_helper, loader),
    "may take 2": (keep, divide_by_two, loader),
    "for the number of ranks": (keep, divide_by_a_noted_number, loader),
    "gathers what is in no list": (count_out_of_sight, gather_what_is_in_no_list, loader),
    "computes with `world_size`": (keep, divide_by_a_share, loader),
    "If no score depends on that": (count_for_all_ranks, log_the_count, loader),
    "hook uses `all_gather`": (keep, gather_through_torch, loader),
    "hook uses `all_reduce`": (keep, gather_by_a_partial, loader),
    "computes with `share`": (count, divide_by_a_noted_share, loader),
    "would change those of training": (draw_late, log_kept, loader),
    "To allow that": (draw_from_python, log_kept, loader),
    "draws random numbers": (draw_noise, log_kept, loader),
    "validation draws": (keep, log_kept, lambda: loader(collate_fn=with_noise)),
    "presharded=True": (keep, log_kept, lambda: DataLoader(Rows(range(23)), 4)),
    "different validation data": (keep, log_kept, own_rows),
}


@pytest.mark.parametrize("cause", LEFT_TO_LIGHTNING)
def test_lightnings_own_evaluation_gives_its_own_values_and_weights(ranks, cause):
    step, end, data = LEFT_TO_LIGHTNING[cause]

    def fit(sanity):
        module = module_with_state(step, end)
        torch.manual_seed(0)
        trainer = trainer_of(pl, max_epochs=2, num_sanity_val_steps=sanity)
        trainer.fit(module, loader(8), data())
        values = {key: float(value) for key, value in trainer.callback_metrics.items()}
        return values, [each.tolist() for each in module.parameters()]

    for sanity in (0, 2):
        first, second = ranks.run(2, lambda rank, n=sanity: (*by_default(fit, n), fit(n)))
        for ours, _, theirs in (first, second):
            assert ours == theirs
        (message,) = first[1]
        assert "Lightning's own evaluation runs" in message and cause in message
        assert second[1] == []


def validated(ranks, step, end=None, *, change=lambda trainer, module: None):
    """Rank 0's values and warnings."""

    def job():
        trainer, module = trainer_of(pl), module_with_state(step, end)
        change(trainer, module)
        return trainer.validate(module, loader(), verbose=False)[0]

    return ranks.run(2, lambda rank: by_default(job))[0]


def test_a_step_that_fetches_its_own_batches(ranks):
    def step(self, dataloader_iter):
        (_, target), *_ = next(dataloader_iter)
        self.log("rows", float(len(target)), reduce_fx="sum", sync_dist=True, batch_size=1)

    def change(trainer, module):
        type(module).validation_step = step

    values, (message,) = validated(ranks, None, change=change)
    assert values == {"rows": 24} and "takes `dataloader_iter`" in message


def test_a_metric_that_the_first_batch_resets(ranks):
    def step(self, logits, target, batch_idx):
        if batch_idx == 0:
            self.count.reset()
        keep(self, logits, target, batch_idx)

    def job():
        module = module_with_state(step, None)
        trainer = trainer_of(pl, max_epochs=2)
        trainer.fit(module, loader(8), loader())
        return float(module.count.compute())

    (count, (message,)), _ = ranks.run(2, lambda rank: by_default(job))
    assert count == 24 and "a step resets self.count" in message


def validate_in_a_helper(module):
    trainer_of(pl).validate(module, loader(24), verbose=False)


def test_a_list_that_the_script_gathers_afterwards_is_not_doubled(ranks):
    def job():
        validate_in_a_helper(module := module_with_state(keep, None))
        return len(HELPERS.evaluator.join(module.losses))

    (rows, (message,)), _ = ranks.run(2, lambda rank: by_default(job))
    assert rows == 24 and "the script gathers self.losses" in message


GATHER = "all_gather_object"  # The code does not show which function that is.


def count_through_an_argument(module, gather):
    gather(parts := [None, None], module.losses)
    return sum(len(each) for part in parts for each in part)


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_train_epoch_end", "on_fit_end"])
def test_a_list_that_a_hook_gathers_through_a_variable_is_not_doubled(ranks, hook):
    def job():
        def gather(self):
            counts.append(count_through_an_argument(self, getattr(dist, GATHER)))

        module, counts = module_with_state(keep, None), []
        setattr(type(module), hook, gather)
        trainer_of(pl, max_epochs=1, num_sanity_val_steps=0).fit(module, loader(8), loader(24))
        return counts

    (counts, (message,)), _ = ranks.run(2, lambda rank: by_default(job))
    assert counts == [24] and "Lightning's own evaluation runs" in message


def through_a_variable():
    validate_in_a_helper(module := module_with_state(keep, None))
    return count_through_an_argument(module, getattr(dist, GATHER))


def through_a_late_import():
    from tests.lightning.test_inexact_validation import gather_in_a_helper as log_sum

    validate_in_a_helper(module := module_with_state(keep, None))
    module.log = lambda name, value: None
    log_sum(module)
    return 2 * sum(map(len, module.losses))


def times_the_ranks():
    validate_in_a_helper(module := module_with_state(count, None))
    size = dist.get_world_size() if dist.is_initialized() else 1
    total = module.total
    return total * size


@pytest.mark.parametrize("script", [through_a_variable, through_a_late_import, times_the_ranks])
@pytest.mark.parametrize("module", [__name__, "__main__"])
def test_a_script_that_counts_on_shares_gets_them(ranks, script, module):
    def job():
        """In a worker, the module `__main__` is Ray's."""
        with replaced(sys.modules["__main__"], __file__=torch.__file__):
            return FunctionType(script.__code__, {**script.__globals__, "__name__": module})()

    (rows, (message,)), _ = ranks.run(2, lambda rank: by_default(job))
    assert rows == 24 and "the script" in message


def test_a_hook_that_divides_by_the_length_of_its_own_sampler(ranks):
    def job():
        module = module_with_state(count, lambda m: m.log("part", m.total / len(m.sampler)))
        module.sampler = DistributedSampler(labelled(24), shuffle=False)
        return trainer_of(pl).validate(module, loader(24, sampler=module.sampler), verbose=False)

    (values, (message,)), _ = ranks.run(2, lambda rank: by_default(job))
    assert values == [{"part": 1}] and "computes with `sampler`" in message


def test_other_uses_of_the_world_size_cost_no_exactness(ranks):
    def end(self):
        print(f"On {self.trainer.world_size} ranks: {self.global_step / self.last_step}")
        print(8 * self.trainer.world_size / time.time())
        self.log("rows", float(self.total))

    def job():
        module, size = module_with_state(count, end), dist.get_world_size()
        module.last_step = 100 // size
        (values,) = trainer_of(pl).validate(module, loader(23, 8 // size), verbose=False)
        return {"rows": values["rows"], "part": module.total / 23, "lr": 0.5 * size}

    found = ranks.agreed(2, lambda rank: by_default(job))
    assert found == ({"rows": 23, "part": 1, "lr": 1}, [])


@pytest.mark.parametrize(("number", "warnings"), [(12, 1), (2, 0), (3, 0)])
def test_a_number_that_only_looks_like_a_share_costs_no_exactness(ranks, number, warnings):
    def end(self):
        self.log("part", self.total / self.classes)

    def change(trainer, module):
        module.classes = number

    values, messages = validated(ranks, count, end, change=change)
    assert values == pytest.approx({"part": 23 / number})
    assert ["computes with `classes`" in each for each in messages] == [True] * warnings


def test_a_step_that_fails_raises_its_own_error(ranks):
    def job():
        with pytest.raises(ZeroDivisionError) as caught:
            trainer_of(pl).validate(module_of(pl, lambda *_: 1 / 0), loader())
        return str(caught.value)

    assert [found for found, _ in ranks.run(2, lambda rank: by_default(job))] == [
        "division by zero"
    ] * 2


def test_the_advice_for_random_steps_counts_each_row_once(ranks):
    def change(trainer, module):
        with_exact_validation(trainer)

    values, messages = validated(ranks, draw_noise, log_kept, change=change)
    assert (values["count"], messages) == (23, [])


def test_the_option_leaves_lightning_alone(ranks):
    def job():
        return trainer_of(pl).validate(module_with_state(keep, log_kept), loader(), verbose=False)

    (values,), messages = ranks.agreed(2, lambda rank: by_default(job, exact=False))
    assert (values["count"], messages) == (24, [])


@shards_on_the_cpu
def test_a_collective_of_the_users_under_fsdp(ranks):
    def job():
        module = module_with_state(gather_in_the_step, log_kept)
        return trainer_of(pl, fsdp_2(module)).validate(module, loader(19), verbose=False)

    ((values,), (message,)), _ = ranks.run(2, lambda rank: by_default(job))
    assert values["count"] == 20 and "uses `all_gather`" in message


def log_on_rank_zero(self):
    if self.global_rank == 0:
        self.log("rows", float(self.seen), rank_zero_only=True)


def write_directly(self):
    self.trainer.callback_metrics["rows"] = torch.tensor(self.seen)


def log_a_running_total(self, logits, target, batch_idx):
    self.total += len(target)
    self.log("rows", float(self.total))


def log_a_running_metric(self, logits, target, batch_idx):
    self.count.update(len(target))
    self.log("running", self.count.compute())


def log_rank_zeros_batches(self, logits, target, batch_idx):
    if self.global_rank == 0:
        self.log("first", logits.mean(), rank_zero_only=True)


def gather_what_is_out_of_sight(self):
    assert self.all_gather(self.global_rank).tolist() == [0, 1]


def gather_by_a_hidden_name(self):
    getattr(self, "_".join(["all", "gather"]))(torch.cat(self.losses))


@pytest.mark.parametrize(
    ("step", "end", "text"),
    [
        (count_out_of_sight, log_on_rank_zero, "['rows'] may be one rank's"),
        (count_out_of_sight, write_directly, "['rows'] may be one rank's"),
        (log_a_running_total, None, "steps update self.total from earlier batches"),
        (log_a_running_metric, None, "computes self.count from its own"),
        (log_rank_zeros_batches, None, "['first'] are logged from rank 0's batches"),
        (keep, gather_what_is_out_of_sight, "gathers values that are each rank's own"),
        (keep, gather_by_a_hidden_name, "an epoch-end hook calls torch.distributed's all_gather"),
    ],
)
def test_a_value_of_one_rank_is_told_and_the_others_are_exact(ranks, step, end, text):
    def both(self, logits, target, batch_idx):
        step(self, logits, target, batch_idx)
        self.log("exact", cross_entropy(logits, target))

    def job():
        """Each rank has its own rows, so none can run all batches."""
        trainer = with_exact_validation(trainer_of(pl), presharded=True, expected_rows=23)
        rows = Subset(labelled(23), range(dist.get_rank(), 23, 2))
        return trainer.validate(module_with_state(both, end), DataLoader(rows, 4), verbose=False)

    ((values,), (message,)), _ = ranks.run(2, lambda rank: by_default(job))
    assert text in message and "Lightning's own" not in message
    assert values["exact"] == pytest.approx(loss_of(network(), labelled(23)))


def test_a_warning_can_be_turned_off(ranks):
    def change(trainer, module):
        with_exact_validation(trainer, ignore_warnings=["inexact-validation"])

    assert validated(ranks, keep, gather_in_the_hook, change=change)[1] == []
