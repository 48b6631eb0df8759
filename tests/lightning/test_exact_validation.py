"""Exact evaluation on gloo ranks. The reference is the same trainer on one device."""

import importlib
import math
import pickle
import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cloudpickle
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

from ray_syncval import SyncValError
from ray_syncval.lightning import with_exact_validation
from tests.helpers import assert_close, labelled, loss_of, network
from tests.lightning.modules import (
    Rows,
    as_on_one_device,
    by_default,
    caveats_given,
    fsdp_1,
    fsdp_2,
    loader,
    log_loss,
    module_of,
    pl,
    shards_on_the_cpu,
    trainer_of,
)


def log_everything(self, logits, target, batch_idx):
    losses = cross_entropy(logits, target, reduction="none")
    for synced in (False, True):
        for reduction in ("mean", "sum", "max", "min"):
            self.log(f"{reduction}_{synced}", losses.mean(), reduce_fx=reduction, sync_dist=synced)
        self.log(
            f"weighted_{synced}", losses[0], batch_size=1 + int(target.sum()), sync_dist=synced
        )
    self.log("forked", losses.double().mean(), on_step=True, on_epoch=True, sync_dist=True)
    self.log("index", float(batch_idx), prog_bar=True)
    if batch_idx == 1:
        self.log("second_batch", losses.sum())
    scores = logits.float().softmax(1)
    self.accuracy(scores, target)
    self.log("accuracy", self.accuracy)
    self.several.update(scores, target)
    self.rows.update(losses)
    self.plain["auroc"].update(scores, target)
    self.pearson.update(scores[:, 0], losses.float())
    self.never_reset.update(len(target))
    self.outputs.append({"scores": scores, "target": target})
    self.by_class[int(target[0])]["losses"].extend(losses.tolist())
    self.by_batch[batch_idx] = losses.sum()
    if batch_idx == 0:
        self.example = logits


def log_results(self):
    self.log_dict(self.several.compute(), sync_dist=True)
    rows = self.rows.compute()
    self.log("ordered", (rows * torch.arange(len(rows))).mean())
    self.log("rows", float(len(rows)), reduce_fx="sum", sync_dist=True)
    self.log("auroc", self.plain["auroc"].compute().item())
    self.log("pearson", self.pearson)
    self.log("never_reset", self.never_reset.compute())
    for metric in (self.several, self.rows, self.plain["auroc"]):
        metric.reset()
    scores, target = (torch.cat([each[key] for each in self.outputs]) for key in self.outputs[0])
    self.log("listed", roc_auc_score(target == target[0], scores[:, 0]))
    self.log("listed_rows", float(len(target)), reduce_fx="sum", sync_dist=True)
    self.log("listed_in_order", (scores[:, 0] * torch.arange(len(target))).mean())
    losses = [loss for each in self.by_class.values() for loss in each["losses"]]
    for name, values in {"by_class": losses, "by_batch": [*self.by_batch.values()]}.items():
        self.log(name, sum(place * value for place, value in enumerate(values)) / len(values) ** 2)
    self.log("example", self.example.mean())
    for kept in (self.outputs, self.by_class, self.by_batch):
        kept.clear()
    made_here = tm.SumMetric()
    for metric in (made_here, self.in_hook, self.in_every_hook):
        metric.update(rows.mean())
    self.log("made_here", made_here.compute())
    self.log("in_hook", self.in_hook)
    self.log("in_every_hook", self.in_every_hook.compute())


def rich_module(package=pl, **options):
    classes = {"task": "multiclass", "num_classes": 3}
    several = [tm.F1Score(**classes, average="macro"), tm.Recall(**classes, average="macro")]
    return module_of(
        package,
        log_everything,
        log_results,
        accuracy=tm.Accuracy(**classes),
        several=tm.MetricCollection([*several, tm.AveragePrecision(**classes)]),
        rows=tm.CatMetric(),
        plain={"auroc": tm.AUROC(**classes)},
        pearson=tm.PearsonCorrCoef(),
        never_reset=tm.SumMetric(),
        in_hook=tm.SumMetric(),
        in_every_hook=tm.SumMetric(),
        outputs=[],
        by_class=defaultdict(lambda: defaultdict(list)),
        by_batch={},
        **options,
    )


def combined():
    return pl.utilities.CombinedLoader({"a": loader(), "b": loader(9, seed=1)}, "sequential")


def self_split():
    rows = labelled(23)
    sampler = DistributedSampler(rows, shuffle=False) if dist.is_initialized() else None
    return DataLoader(rows, 4, sampler=sampler)


CASES = {
    "uneven": (2, loader, {}),
    "three ranks": (3, loader, {}),
    "a rank with no batch": (3, lambda: loader(7), {}),
    "several loaders": (3, lambda: [loader(), loader(3, seed=1), loader(10, 3, seed=2)], {}),
    "a CombinedLoader": (2, combined, {}),
    "a number of batches": (2, loader, {"limit_val_batches": 3, "limit_test_batches": 1}),
    "a part of the batches": (2, loader, {"limit_val_batches": 0.5}),
    "the user's own sampler": (2, self_split, {"limit_test_batches": 0.9}),
    "mixed precision": (2, loader, {"precision": "bf16-mixed"}),
    "double precision": (2, loader, {"precision": "64-true"}),
    "a progress bar": (2, loader, {"enable_progress_bar": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_validate_and_test_log_what_one_device_does(ranks, case):
    size, data, options = CASES[case]

    def job():
        trainer, module = trainer_of(pl, **options), rich_module()
        return [run(module, data(), verbose=False) for run in (trainer.validate, trainer.test)]

    as_on_one_device(ranks, size, job)


def test_the_other_package_name(ranks):
    def job():
        package = importlib.import_module("pytorch_lightning")
        return trainer_of(package).validate(rich_module(package), loader(), verbose=False)

    (found,) = as_on_one_device(ranks, 2, job, importlib.import_module("pytorch_lightning"))
    assert found["mean_True"] == pytest.approx(loss_of(network(), labelled(23)), rel=1e-6)


def test_the_call_works_alone_and_is_harmless_beside_the_default(ranks):
    def job():
        trainer = with_exact_validation(trainer_of(pl))
        return [trainer.validate(module, loader(), verbose=False) for module in [rich_module()] * 2]

    expected = as_on_one_device(ranks, 2, job)
    assert_close(ranks.agreed(2, lambda rank: job()), expected, 1e-6)


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size", "sequential"])
def test_the_limit_on_batches_in_every_mode_of_a_combined_loader(ranks, mode):
    def step(batch, batch_idx, dataloader_idx=0):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        return sum(part[0].mean() for part in parts if part is not None) + batch_idx

    def validate(limit):
        module = module_of(pl, None)
        module.validation_step = lambda batch, batch_idx, dataloader_idx=0: module.log(
            "value", step(batch, batch_idx), batch_size=1
        )
        data = pl.utilities.CombinedLoader({"a": loader(), "b": loader(7)}, mode)
        return trainer_of(pl, limit_val_batches=limit).validate(module, data, verbose=False)

    as_on_one_device(ranks, 2, lambda: [validate(limit) for limit in (3, 0.5, 1.0)])


def test_hooks_for_modes_and_moving_batches_run_and_a_callback_keeps_rows(ranks):
    def job():
        class Keeper(pl.Callback):
            def __init__(self):
                self.held = SimpleNamespace(rows=[[], []])

            def on_validation_batch_end(self, trainer, module, out, batch, index, dataloader_idx=0):
                assert out is None and module.net.training and torch.is_grad_enabled()
                self.held.rows[dataloader_idx] += batch[0].sum(1).tolist()

        module, keeper = module_of(pl, log_loss), Keeper()
        module.on_validation_model_eval = lambda: torch.set_grad_enabled(True)
        module.on_after_batch_transfer = lambda batch, dataloader_idx: [batch[0] * 2, batch[1]]
        trainer = trainer_of(pl, callbacks=[keeper], inference_mode=False)
        return trainer.validate(module, [loader(), loader(7)], verbose=False), keeper.held.rows

    assert [*map(len, as_on_one_device(ranks, 3, job)[1])] == [23, 7]


@pytest.mark.parametrize(("size", "rows"), [(2, 19), (3, 7)])
def test_a_hook_that_gathers_its_outputs_gets_each_row_once(ranks, size, rows):
    def step(self, logits, target, batch_idx):
        self.losses.append(cross_entropy(logits, target, reduction="none"))
        self.count += len(target)

    def end(self):
        assert self.all_gather(self.count).sum() == rows
        losses = self.all_gather(torch.cat(self.losses)).reshape(-1)
        self.log("in_order", (losses * torch.arange(len(losses))).mean(), sync_dist=True)
        outputs = self.all_gather([{"losses": each, "rows": len(each)} for each in self.losses])
        if self.trainer.is_global_zero:
            assert sum(each["rows"].sum() for each in outputs) == rows

    def job():
        module = module_of(pl, step, end, losses=[], count=0)
        return trainer_of(pl).validate(module, loader(rows), verbose=False)

    as_on_one_device(ranks, size, job)


def test_hooks_on_rank_zero_alone_and_at_the_end_of_training_get_all_rows(ranks):
    def job():
        def end(self):
            if self.trainer.is_global_zero:
                self.log("first", torch.cat(self.rows).mean(), rank_zero_only=True)

        def end_training():
            seen.append(torch.cat(module.rows).tolist())
            module.rows = []

        seen, options = [], {"use_distributed_sampler": False, "max_epochs": 2}
        module = module_of(pl, lambda self, logits, *_: self.rows.append(logits), end, rows=[])
        module.on_train_epoch_end = end_training
        trainer_of(pl, **options).fit(module, loader(8), loader())
        return seen

    assert [*map(len, as_on_one_device(ranks, 2, job))] == [8 + 23, 23]


def test_fit_with_a_sanity_check_and_callbacks_in_any_order(ranks, tmp_path):
    def job():
        seen = []

        class Reader(pl.Callback):
            def on_validation_epoch_end(self, trainer, module):
                seen.append(float(trainer.callback_metrics["mean_False"]))

            def on_train_epoch_end(self, trainer, module):
                seen.append({k: float(v) for k, v in trainer.callback_metrics.items()})

        stopping = pl.callbacks.EarlyStopping("mean_False", min_delta=99, patience=2)
        saving = pl.callbacks.ModelCheckpoint(tmp_path, monitor="accuracy", mode="max")
        # Each rank trains on every batch, so that the weights are those of one device.
        options = {"use_distributed_sampler": False, "enable_checkpointing": True}
        trainer = trainer_of(pl, callbacks=[saving, stopping, Reader()], max_epochs=9, **options)
        trainer.fit(rich_module(), loader(8, seed=3), loader())
        return [seen, trainer.current_epoch, stopping.best_score, saving.best_model_score]

    assert as_on_one_device(ranks, 3, job)[1] == 3


def test_a_fit_resumes_from_a_checkpoint_saved_inside_an_epoch(ranks, tmp_path):
    def job():
        def end(self):
            logged = float(self.trainer.callback_metrics["loss"])
            losses.append((logged, loss_of(self.net, labelled(23))))

        losses, directory = [], tmp_path
        options = {"val_check_interval": 2, "use_distributed_sampler": False}
        for epochs, start in [(1, None), (2, directory / "step=2.ckpt")]:
            saving = pl.callbacks.ModelCheckpoint(str(directory), "{step}", "loss", save_top_k=-1)
            trainer = trainer_of(
                pl, callbacks=[saving], enable_checkpointing=True, max_epochs=epochs, **options
            )
            trainer.fit(module_of(pl, log_loss, end), loader(16), loader(), ckpt_path=start)
        return losses

    # After it resumes, Lightning 2.1 on one device logs other values, so it is no reference.
    _, *scored = ranks.agreed(2, lambda rank: job())
    assert len(scored) >= 5
    assert_close(*zip(*scored, strict=True), 1e-6)


def test_a_metric_that_training_shares_counts_each_row_once(ranks):
    def job():
        def step(self, logits, target, batch_idx):
            self.count.update(len(target))
            self.rows.update(target)

        def end(self):
            totals.append([float(self.count.compute()), len(self.rows.compute())])

        totals = []
        module = module_of(pl, step, end, count=tm.SumMetric(), rows=tm.CatMetric())
        module.on_train_batch_start = lambda batch, batch_idx: step(module, None, batch[1], 0)
        trainer_of(pl, max_epochs=2).fit(module, loader(8), loader())
        return totals

    assert as_on_one_device(ranks, 2, job) == [[8, 8], [39, 39], [70, 70]]


def test_batch_norm_is_scored_as_it_is_saved(ranks):
    def job(rank):
        module = module_of(pl, log_loss, middle=[nn.BatchNorm1d(8)])
        trainer = with_exact_validation(trainer_of(pl, max_epochs=2))
        trainer.fit(module, loader(16, seed=3), loader())
        return float(trainer.callback_metrics["loss"]), module.net.state_dict()

    (score, saved), (other_score, other) = ranks.run(2, job)
    assert not torch.equal(saved["1.running_mean"], other["1.running_mean"])
    model = network(nn.BatchNorm1d(8))
    model.load_state_dict(saved)
    assert score == other_score == pytest.approx(loss_of(model, labelled(23)), rel=1e-6)


@shards_on_the_cpu
@pytest.mark.parametrize("shard", [fsdp_1, fsdp_2])
def test_fsdp_with_unequal_shares_and_an_idle_rank(ranks, shard):
    def job():
        module = rich_module()
        trainer = trainer_of(pl, shard(module) if dist.is_initialized() else None)
        return trainer.validate(module, [loader(19), loader(3)], verbose=False)

    as_on_one_device(ranks, 2, job)


def test_a_metric_inside_a_plain_object_with_an_idle_rank(ranks):
    def job():
        module = module_of(
            pl,
            lambda self, logits, target, _: self.helper.count.update(len(target)),
            lambda self: self.log("rows", self.helper.count.compute()),
            helper=SimpleNamespace(count=tm.SumMetric()),
        )
        return trainer_of(pl).validate(module, loader(3), verbose=False)

    assert as_on_one_device(ranks, 2, job) == [{"rows": 3}]


def test_a_metric_that_a_step_makes_with_an_idle_rank(ranks):
    def step(self, logits, target, batch_idx):
        if not hasattr(self, "late"):
            self.late = tm.SumMetric()
        self.late.update(len(target))
        self.log("rows", self.late)

    def job():
        return trainer_of(pl).validate(module_of(pl, step), loader(7), verbose=False)

    assert as_on_one_device(ranks, 3, job) == [{"rows": 7}]


def test_what_is_no_output_stays_each_ranks_own(ranks):
    def job():
        class Monitor(pl.Callback):
            def __init__(self):
                self.pool, self.futures = ThreadPoolExecutor(1), []

            def on_validation_batch_start(self, trainer, module, batch, batch_idx):
                self.futures.append(self.pool.submit(len, batch[1]))

        monitor, waiting = Monitor(), queue.LifoQueue()
        module = module_of(pl, lambda self, _, target, n: waiting.put(len(target)), waiting=waiting)
        trainer_of(pl, callbacks=[monitor]).validate(module, loader(), verbose=False)
        monitor.pool.shutdown()
        return sum(each.result() for each in monitor.futures), sum(waiting.queue)

    found = ranks.run(2, lambda rank: by_default(job))
    assert sorted(found) == [((11, 11), []), ((12, 12), [])]


def combined_in_cycles():
    return pl.utilities.CombinedLoader([loader(), loader(7)], "max_size_cycle")


def two_loaders():
    return [loader(), loader(7, num_workers=1, persistent_workers=True)]


@pytest.mark.parametrize("data", [two_loaders, combined_in_cycles])
def test_training_gives_the_weights_that_it_gives_without_us(ranks, data):
    def fit():
        def step(batch, batch_idx, dataloader_idx=0):
            inputs, target = batch[0] if isinstance(batch[0], list) else batch
            module.log("loss", cross_entropy(module.net(inputs), target), batch_size=len(target))

        module = module_of(pl, None, middle=[nn.BatchNorm1d(8), nn.Dropout()])
        module.validation_step = step
        torch.manual_seed(0)
        trainer_of(pl, max_epochs=3).fit(module, loader(16, shuffle=True), data())
        return [each.tolist() for each in module.parameters()], module.net[1].running_mean.tolist()

    ((ours, messages), theirs), _ = ranks.run(2, lambda rank: (by_default(fit), fit()))
    assert (ours, messages) == (theirs, [])


def test_a_stream_that_says_whether_it_is_split(ranks):
    def job(rank, rows=range(23), limit=None, **options):
        trainer = trainer_of(pl, max_epochs=1, limit_val_batches=limit)
        with_exact_validation(trainer, **options)
        module = module_of(pl, log_loss)
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=0)
        trainer.fit(module, loader(8), DataLoader(Rows(rows), 4))
        return float(trainer.callback_metrics["loss"]), caveats_given()

    def own(rank, expected=23, limit=None):
        rows = range(20) if rank else range(20, 23)
        return job(rank, rows, limit, presharded=True, expected_rows=expected)

    expected = (pytest.approx(loss_of(network(), labelled(23)), rel=1e-6), [])
    assert ranks.agreed(2, lambda rank: job(rank, presharded=False)) == expected
    assert ranks.agreed(2, own) == expected
    assert "or leave limit_val_batches out" in ranks.refusal(2, lambda rank: own(rank, limit=2))
    assert "expected_rows is 24" in ranks.refusal(2, lambda rank: own(rank, 24))


def test_a_step_that_fails_on_one_rank_fails_on_all(ranks):
    def job(rank):
        module = module_of(pl, lambda *_: math.sqrt(-rank))
        with_exact_validation(trainer_of(pl)).validate(module, loader())

    assert "rank 1: ValueError" in ranks.refusal(2, job)


def test_refusals(ranks):
    def miscounts(rank):
        trainer = with_exact_validation(trainer_of(pl), expected_rows=[23, 9])
        trainer.validate(module_of(pl, log_loss), loader())

    assert "the number of loaders is 1" in ranks.refusal(2, miscounts)
    with pytest.raises(SyncValError, match="Pass a Lightning Trainer, not Linear"):
        with_exact_validation(nn.Linear(1, 1))


def test_one_device_is_left_as_it_is_and_can_be_pickled():
    trainer = pickle.loads(pickle.dumps(with_exact_validation(trainer_of(pl))))
    (found,) = trainer.validate(module_of(pl, log_loss), loader(), verbose=False)
    assert found["loss"] == pytest.approx(loss_of(network(), labelled(23)), rel=1e-6)


def test_a_workers_trainer_keeps_its_callbacks_and_can_be_pickled_for_ddp_spawn():
    def job():
        module.setup = lambda stage: copies.append(pickle.loads(cloudpickle.dumps(trainer)))
        trainer.validate(module, loader(), verbose=False)

    trainer, module, copies = trainer_of(pl), module_of(pl, log_loss), []
    by_default(job)
    assert trainer.callbacks == [] and [*map(type, copies[0].callbacks)] == [pl.Callback]


def test_a_lightning_that_is_too_old_is_named(monkeypatch):
    package = pl.__name__.partition(".")[0]
    monkeypatch.setattr(f"{package}.__version__", "2.0.9")
    with pytest.raises(SyncValError, match=rf"this is 2\.0\.9.*pip install '{package}>=2\.1'"):
        with_exact_validation(trainer_of(pl))
