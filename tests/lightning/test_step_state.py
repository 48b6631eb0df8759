"""Steps that keep more than lists and metrics. The reference is the same trainer on one device."""

import time
import weakref
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from sklearn.metrics import precision_score
from torch import nn
from torch.nn.functional import cross_entropy

from tests.helpers import labelled, network
from tests.layers import Attending, Recurrent, Rotary, Smoothing
from tests.lightning.modules import (
    as_on_one_device,
    by_default,
    fsdp_2,
    loader,
    module_of,
    pl,
    shards_on_the_cpu,
    trainer_of,
)


class Meter:
    total = rows = mean = 0

    def update(self, losses):
        self.total += float(losses.sum())
        self.rows += len(losses)
        self.mean = self.total / self.rows


def module_with(step, end):
    """It also logs a mean, a metric and a list."""

    def full_step(self, logits, target, batch_idx):
        step(self, logits, target, batch_idx)
        self.log("loss", cross_entropy(logits, target))
        self.every_row.update(len(target))
        self.outputs.append(logits)

    def full_end(self):
        if end:
            end(self)
        self.log("every_row", self.every_row.compute(), sync_dist=self.trainer.world_size > 1)
        self.log("listed", torch.cat(self.outputs)[:, 0].cumsum(0).mean())
        self.outputs.clear()

    numbers = {"hits": 0, "chosen": 0, "worst": 0.0, "hidden": 0, "table": None}
    others = {"by_class": np.zeros(3), "meter": Meter(), "counts": Counter(), "made": []}
    others |= {"recent": deque(maxlen=99), "val_rows": [], "by_name": {}, "totals": {"rows": 0}}
    others |= {"recurrent": nn.Sequential(Recurrent()), "smoothing": Smoothing()}
    others |= {"attending": Attending(), "rotary": Rotary()}
    metrics = {"every_row": tm.SumMetric(), "window": tm.RunningMean(2)}
    module = module_of(pl, full_step, full_end, outputs=[], **numbers, **others, **metrics)
    module.packed = torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)
    module.register_buffer("rows", torch.zeros(()))
    return module


def count(self, logits, target, batch_idx):
    self.chosen += int((logits.argmax(1) == 0).sum())
    self.hits += ((logits.argmax(1) == 0) & (target == 0)).sum()
    self.by_class += np.bincount(target, minlength=3)
    self.rows += len(target)


def log_counts(self):
    self.log("precision", self.hits / max(self.chosen, 1))
    self.log("of_a_class", self.by_class[1], sync_dist=True)
    self.log("rows", self.rows.clone(), reduce_fx="sum", sync_dist=True)
    self.hits = self.chosen = self.by_class[:] = 0
    self.rows.zero_()


def measure(self, logits, target, batch_idx):
    self.meter.update(cross_entropy(logits, target, reduction="none"))
    self.counts.update(target.tolist())
    self.recent.append(len(target))
    self.worst = max(self.worst, float(logits.max()))


def log_measures(self):
    self.log_dict({"mean": self.meter.mean, "ones": float(self.counts[1]), "worst": self.worst})
    self.log("recent", float(sum(self.recent)))


def carry(self, logits, target, batch_idx):
    self.hidden = self.hidden / 2 + logits.mean()
    self.log("hidden", self.hidden)


def start_anew(self, logits, target, batch_idx):
    if batch_idx == 0:
        self.made, self.absent = [], []
    self.made.append(logits)


def start_late(self, logits, target, batch_idx):
    start_anew(self, logits, target, batch_idx)
    self.absent.append(logits)


def log_made(self):
    self.log("made", torch.cat(self.made).mean())


def log_running(self, logits, target, batch_idx):
    self.window.update(logits.mean())
    self.log("window", self.window)
    self.log("so_far", self.window.compute())
    if self.global_rank == 0:
        self.log("on_rank_0", logits.mean(), rank_zero_only=True)


def keep_out_of_sight(self, logits, target, batch_idx):
    type(self).unseen = [*getattr(self, "unseen", []), logits]


def log_unseen(self):
    self.log("unseen", torch.cat(self.unseen).std())
    type(self).unseen = []


def use_a_temporary_and_a_cache(self, logits, target, batch_idx):
    self.hidden = logits * 2
    if self.table is None:
        self.table = torch.ones(3)
    self.log("scaled", (self.hidden * self.table).mean())


def read_the_list(self, logits, target, batch_idx):
    self.log("so_far", torch.cat([*self.outputs, logits]).std())


def read_the_last_batch(self, logits, target, batch_idx):
    self.log("change", logits.mean() - (self.outputs[-1].max() if batch_idx else 0))


EARLIER = []


def read_a_global(self, logits, target, batch_idx):
    EARLIER.append(logits)
    self.log("so_far", torch.cat(EARLIER).std())


def replace_the_global(self):
    global EARLIER
    EARLIER = []


def add_what_has_the_same_name(self, logits, target, batch_idx):
    outputs = SimpleNamespace(made=logits)
    self.made.append(outputs.made)
    self.hits += 1 if batch_idx else 0


def only_add(self, logits, target, batch_idx):
    stage = "val"
    getattr(self, f"{stage}_rows").append(logits)
    self.by_name.setdefault(str(int(target[0])), []).append(logits)
    self.totals["rows"] += len(target)
    self.made.append(logits)
    self.log("newest", self.made[-1].mean())


def log_added(self):
    rows = [*self.val_rows, *(each for rows in self.by_name.values() for each in rows)]
    self.log_dict({"added": torch.cat(rows).cumsum(0).mean(), "n": float(self.totals["rows"])})


def through(layer):
    def step(self, logits, target, batch_idx):
        self.log("through", getattr(self, layer)(logits[: 4 - batch_idx % 3]).mean())

    return step


def fit(step, end):
    """What is logged after three epochs, and how many rows this rank has validated in the last."""
    module, sizes = module_with(step, end), []
    module.net.register_forward_pre_hook(lambda net, given: sizes.append(len(given[0])))
    module.on_validation_start = sizes.clear
    trainer = trainer_of(pl, max_epochs=3, use_distributed_sampler=False)
    trainer.fit(module, loader(8), loader())
    return {key: float(value) for key, value in trainer.callback_metrics.items()}, sum(sizes)


@pytest.mark.parametrize(
    ("step", "end", "runs"),
    [
        (count, log_counts, 1),
        (use_a_temporary_and_a_cache, None, 1),
        (only_add, log_added, 1),
        (through("attending"), None, 1),
        (through("rotary"), None, 1),
        (through("recurrent"), None, 2),
        (through("smoothing"), None, 2),
        (add_what_has_the_same_name, log_made, 1),
        (read_a_global, replace_the_global, 2),
        (read_the_list, None, 2),
        (read_the_last_batch, None, 2),
        (measure, log_measures, 2),
        (carry, None, 2),
        (start_anew, log_made, 2),
        (start_late, log_made, 2),
        (log_running, None, 2),
        (keep_out_of_sight, log_unseen, 2),
    ],
)
def test_a_row_runs_on_every_rank_only_if_steps_build_on_each_other(ranks, step, end, runs):
    found = ranks.run(2, lambda rank: by_default(fit, step, end))
    expected, _ = fit(step, end)
    for (values, _), messages in found:
        assert (values, messages) == (pytest.approx(expected, rel=1e-6), [])
    assert sum(rows for (_, rows), _ in found) == 23 * runs


@pytest.mark.parametrize(("size", "rows"), [(2, 19), (3, 7)])
def test_counters_are_added_up(ranks, size, rows):
    def job():
        return trainer_of(pl).validate(module_with(count, log_counts), loader(rows), verbose=False)

    (found,) = as_on_one_device(ranks, size, job)
    inputs, target = labelled(rows).tensors
    precision = precision_score(target == 0, network()(inputs).argmax(1) == 0, zero_division=0)
    assert (found["precision"], found["rows"]) == pytest.approx((precision, rows))


def test_timings_cost_neither_a_warning_nor_time(ranks):
    began = time.perf_counter()

    class Clock(pl.Callback):
        def on_validation_batch_start(self, *_):
            self.start = time.perf_counter()

        def on_validation_batch_end(self, trainer, module, *_):
            self.batches.append(time.perf_counter() - self.start)

        def on_validation_epoch_end(self, trainer, module):
            module.log("val_seconds", time.perf_counter() - began)

    def job():
        clock, module, sizes = Clock(), module_with(count, log_counts), []
        clock.batches = []
        module.net.register_forward_pre_hook(lambda net, given: sizes.append(len(given[0])))
        trainer_of(pl, callbacks=[clock]).validate(module, loader(24), verbose=False)
        return len(clock.batches), sum(sizes)

    assert ranks.agreed(2, lambda rank: by_default(job)) == ((6, 12), [])


def test_what_a_forward_hook_appends_is_joined(ranks):
    class Activations(pl.Callback):
        def on_validation_start(self, trainer, module):
            self.seen = []
            module.net.register_forward_hook(self.note)

        def note(self, layer, given, output):
            self.seen.append(output)

    def job():
        callback, module, sizes = Activations(), module_with(count, log_counts), []
        module.net.register_forward_pre_hook(lambda net, given: sizes.append(len(given[0])))
        trainer_of(pl, callbacks=[callback]).validate(module, loader(24), verbose=False)
        return len(torch.cat(callback.seen)), sum(sizes)

    assert ranks.agreed(2, lambda rank: by_default(job)) == ((24, 12), [])


def test_outputs_that_a_hook_has_cleared_are_freed(ranks):
    def job():
        def step(self, logits, target, batch_idx):
            type(self).newest = weakref.ref(logits)

        (trainer := trainer_of(pl)).validate(module := module_with(step, None), loader())
        return module.newest() is None and trainer is module.trainer

    assert ranks.agreed(2, lambda rank: by_default(job)) == (True, [])


def test_a_callback_that_only_rank_0_has_reads_the_last_batch(ranks):
    class Last(pl.Callback):
        def on_validation_epoch_end(self, trainer, module):
            module.log("last", module.hidden.sum(), rank_zero_only=True)

    def job(rank):
        trainer = trainer_of(pl, callbacks=[] if rank else [Last()])
        module = module_with(use_a_temporary_and_a_cache, None)
        return trainer.validate(module, loader(), verbose=False)[0]

    (values, messages), _ = ranks.run(2, lambda rank: by_default(job, rank))
    assert (values, messages) == (pytest.approx(job(0)), [])


def test_a_callback_that_only_rank_0_has_scores_all_rows(ranks):
    class Rows(pl.Callback):
        def __init__(self):
            self.targets, self.count = [], 0

        def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
            self.targets.append(batch[1])
            self.count += len(batch[1])

        def on_validation_epoch_end(self, trainer, module):
            found = {"kept": float(len(torch.cat(self.targets))), "counted": float(self.count)}
            module.log_dict(found, rank_zero_only=True)

    def job(rank):
        trainer = trainer_of(pl, callbacks=[] if rank else [Rows()])
        return trainer.validate(module_with(count, None), loader(), verbose=False)[0]

    (values, _), _ = ranks.run(2, lambda rank: by_default(job, rank))
    assert (values["kept"], values["counted"]) == (23, 23)


def test_training_that_gathers_beside_the_metrics_stays_exact(ranks):
    def job():
        def train(self, batch):
            self.rows["fit"].update(len(batch[0]))
            return 0 * self.all_gather(self.net(batch[0]), sync_grads=True).sum()

        def step(self, logits, target, batch_idx):
            self.rows["val"].update(len(logits))
            self.log("n", self.rows["val"])

        rows = nn.ModuleDict({"fit": tm.SumMetric(), "val": tm.SumMetric()})
        type(module := module_of(pl, step, rows=rows)).training_step = train
        (trainer := trainer_of(pl, max_epochs=2)).fit(module, loader(8), loader())
        return float(trainer.callback_metrics["n"])

    assert as_on_one_device(ranks, 2, job) == 23


def test_a_step_that_gathers_only_for_training_stays_exact(ranks):
    def job():
        def step(self, batch):
            logits = self.net(batch[0])
            if self.training:
                return 0 * self.all_gather(logits, sync_grads=True).sum()
            self.rows.update(len(logits))

        module = module_of(pl, None, lambda self: self.log("n", self.rows), rows=tm.SumMetric())
        type(module).training_step = type(module).validation_step = step
        (trainer := trainer_of(pl, max_epochs=2)).fit(module, loader(8), loader())
        return float(trainer.callback_metrics["n"])

    assert as_on_one_device(ranks, 2, job) == 23


def test_a_script_that_defines_a_module_does_not_gather_where_its_training_does(ranks):
    def job():
        class Contrastive(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.rows = network(), 0

            def training_step(self, batch):
                return self.all_gather(self.net(batch[0]), sync_grads=True).std()

            def validation_step(self, batch):
                self.rows += len(batch[0])

        trainer_of(pl).validate(module := Contrastive(), loader(), verbose=False)
        return module.rows

    assert as_on_one_device(ranks, 2, job) == 23


@shards_on_the_cpu
@pytest.mark.parametrize("steps", [(measure, log_measures), (through("recurrent"), None)])
def test_every_rank_runs_every_batch_of_several_loaders_under_fsdp(ranks, steps):
    def job():
        module = module_with(*steps)
        trainer = trainer_of(pl, fsdp_2(module) if dist.is_initialized() else None)
        return trainer.validate(module, [loader(19), loader(3)], verbose=False)

    as_on_one_device(ranks, 2, job)
