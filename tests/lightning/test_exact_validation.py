"""`with_exact_validation` on gloo ranks. The reference is the same trainer on one device."""

import importlib
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from ray_syncval import SyncValError
from ray_syncval.lightning import with_exact_validation
from tests.helpers import assert_close, labelled, loss_of, network
from tests.lightning.modules import caveats_given, loader, log_loss, module_of, pl, trainer_of


def exact(trainer, **options):
    return with_exact_validation(trainer, **options) if dist.is_initialized() else trainer


def as_on_one_device(ranks, size, job, tolerance=1e-6):
    """Check that `job()` gives every rank the result of one device, and no warning."""
    found = ranks.run(size, lambda rank: (job(), caveats_given()))
    expected = job()
    assert expected
    for result, caveats in found:
        assert_close(result, expected, tolerance)
        assert caveats == []
    return expected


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
    self.log("gathered", self.all_gather(losses).max())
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
        trainer, module = exact(trainer_of(pl, **options)), rich_module()
        return [run(module, data(), verbose=False) for run in (trainer.validate, trainer.test)]

    as_on_one_device(ranks, size, job)


def test_the_other_package_name(ranks):
    def job():
        package = importlib.import_module("pytorch_lightning")
        return exact(trainer_of(package)).validate(rich_module(package), loader(), verbose=False)

    (found,) = as_on_one_device(ranks, 2, job)
    assert found["mean_True"] == pytest.approx(loss_of(network(), labelled(23)), rel=1e-6)


def test_loaders_that_are_read_side_by_side(ranks):
    def job():
        module = module_of(pl, None)
        module.validation_step = lambda batch, batch_idx: module.log(
            "gap", batch["a"][0].mean() - batch["b"][0].max(), batch_size=len(batch["b"][0])
        )
        data = pl.utilities.CombinedLoader({"a": loader(), "b": loader(9)}, "max_size_cycle")
        return exact(trainer_of(pl)).validate(module, data, verbose=False)

    as_on_one_device(ranks, 2, job)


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
        exact(trainer).fit(rich_module(), loader(8, seed=3), loader())
        return [seen, trainer.current_epoch, stopping.best_score, saving.best_model_score]

    assert as_on_one_device(ranks, 4, job)[1] == 3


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
            exact(trainer).fit(module_of(pl, log_loss, end), loader(16), loader(), ckpt_path=start)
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
        exact(trainer_of(pl, max_epochs=2)).fit(module, loader(8), loader())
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


def fsdp_1(module):
    from torch.distributed.fsdp import FullyShardedDataParallel

    class OnTheCpu(pl.strategies.FSDPStrategy):
        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    return OnTheCpu()


def fsdp_2(module):
    from torch.distributed.fsdp import fully_shard

    type(module).configure_model = lambda self: fully_shard(
        self.net, mesh=self.device_mesh["data_parallel"]
    )
    return pl.strategies.ModelParallelStrategy(dist.get_world_size(), tensor_parallel_size=1)


shards_on_the_cpu = pytest.mark.skipif(
    not hasattr(pl.strategies, "ModelParallelStrategy"),
    reason="Lightning before 2.3 cannot shard a model on the CPU.",
)


@shards_on_the_cpu
def test_a_collective_of_the_users_under_fsdp_is_told(ranks):
    def job(rank):
        module = module_of(pl, lambda self, logits, *_: dist.all_reduce(logits.sum()))
        with_exact_validation(trainer_of(pl, fsdp_2(module))).validate(module, loader(19))
        return [each.message for each in caveats_given()]

    (message,), others = ranks.run(2, job)
    assert "a step calls torch.distributed's allreduce" in message and not others


@shards_on_the_cpu
@pytest.mark.parametrize("shard", [fsdp_1, fsdp_2])
def test_fsdp_with_unequal_shares_and_an_idle_rank(ranks, shard):
    def job():
        module = rich_module()
        trainer = trainer_of(pl, shard(module) if dist.is_initialized() else None)
        return exact(trainer).validate(module, [loader(19), loader(3)], verbose=False)

    as_on_one_device(ranks, 2, job)


def keep_losses(self, logits, target, batch_idx):
    self.losses.append(cross_entropy(logits, target, reduction="none"))
    self.kept.update(self.losses[-1])
    self.count.update(len(target))


def warned(ranks, size, step, end=None, data=loader, **options):
    """Rank 0's values, and the messages of its caveats."""

    def job(rank):
        metrics = {"kept": tm.CatMetric(), "count": tm.SumMetric()}
        module = module_of(pl, step, end, losses=[], array=np.zeros(3), total=0, **metrics)
        trainer = with_exact_validation(trainer_of(pl), **options)
        (values,) = trainer.validate(module, data(), verbose=False)
        return values, caveats_given()

    (values, caveats), *others = ranks.run(size, job)
    assert [caveats for _, caveats in others] == [[]] * (size - 1)
    assert {each.name for each in caveats} <= {"inexact-validation"}
    return values, [each.message for each in caveats]


@pytest.mark.parametrize(("size", "rows"), [(2, 23), (2, 16), (3, 7)])
def test_a_hook_that_uses_its_own_rows_is_told(ranks, size, rows):
    def end(self):
        self.log("mean", torch.cat(self.losses).mean(), sync_dist=True)
        self.log("batches", float(len(self.losses)))
        self.log("count", self.count.compute())

    values, (message,) = warned(ranks, size, keep_losses, end, lambda: loader(rows))
    assert "['batches', 'mean'] from its own rank's rows" in message and "self.losses" in message
    assert values["count"] == rows


def test_the_advice_for_such_a_hook_gives_the_true_value(ranks):
    def step(self, logits, target, batch_idx):
        self.kept.update(cross_entropy(logits, target, reduction="none"))

    values, messages = warned(
        ranks, 2, step, lambda self: self.log("m", self.kept.compute().mean())
    )
    assert (values["m"], messages) == (pytest.approx(loss_of(network(), labelled(23))), [])


def test_a_hook_can_gather_unequal_shares(ranks):
    def end(self):
        self.log("mean", self.all_gather(torch.cat(self.losses)).mean())

    options = {"ignore_warnings": ["inexact-validation"]}
    values, messages = warned(ranks, 2, keep_losses, end, **options)
    assert (values["mean"], messages) == (pytest.approx(loss_of(network(), labelled(23))), [])


def test_a_hook_can_gather_a_list_with_an_item_for_each_batch(ranks):
    def end(self):
        outputs = self.all_gather([{"losses": each, "rows": len(each)} for each in self.losses])
        total = sum(each["losses"].sum() for each in outputs)
        self.log("mean", total / sum(each["rows"].sum() for each in outputs))

    for rows in (19, 23):
        values, _ = warned(ranks, 2, keep_losses, end, lambda rows=rows: loader(rows))
        assert values["mean"] == pytest.approx(loss_of(network(), labelled(rows)))


def count_in_an_array(self, logits, target, batch_idx):
    np.add.at(self.array, target.numpy(), 1)


def count_out_of_sight(self, logits, target, batch_idx):
    type(self).seen = getattr(self, "seen", 0) + len(target)


def log_on_rank_zero(self):
    if self.global_rank == 0:
        self.log("rows", float(self.seen), rank_zero_only=True)


def log_a_running_total(self, logits, target, batch_idx):
    self.total += len(target)
    self.log("rows", float(self.total))


def make_a_metric(self, logits, target, batch_idx):
    self.late = tm.SumMetric()


def write_directly(self):
    self.trainer.callback_metrics["mean"] = torch.cat(self.losses).mean()


@pytest.mark.parametrize(
    ("step", "end", "text"),
    [
        (count_in_an_array, lambda self: self.log("n", float(self.array.sum())), "in self.array"),
        (count_out_of_sight, log_on_rank_zero, "works out ['rows'] from its own rank's"),
        (log_a_running_total, None, "the steps update self.total from their own rank's"),
        (make_a_metric, None, "a step makes self.late"),
        (keep_losses, write_directly, "works out ['mean'] from its own rank's"),
    ],
)
def test_other_ways_to_keep_a_ranks_own_rows_are_told(ranks, step, end, text):
    _, (message,) = warned(ranks, 2, step, end, lambda: loader(16))
    assert text in message


def test_the_end_of_a_training_epoch_is_told_only_if_validation_kept_rows(ranks):
    def job(rank, step):
        module = module_of(pl, step, losses=[], kept=tm.CatMetric(), count=tm.SumMetric())
        module.on_train_epoch_end = lambda: module.log("batches", float(len(module.losses)))
        with_exact_validation(trainer_of(pl, max_epochs=2)).fit(module, loader(8), loader())
        return [each.message for each in caveats_given()]

    (message,), others = ranks.run(2, lambda rank: job(rank, keep_losses))
    assert "`on_train_epoch_end` may work out ['batches']" in message and not others
    assert ranks.agreed(2, lambda rank: job(rank, log_loss)) == []


def test_a_metric_inside_a_plain_object_with_an_idle_rank(ranks):
    def job():
        module = module_of(
            pl,
            lambda self, logits, target, _: self.helper.count.update(len(target)),
            lambda self: self.log("rows", self.helper.count.compute()),
            helper=SimpleNamespace(count=tm.SumMetric()),
        )
        return exact(trainer_of(pl)).validate(module, loader(3), verbose=False)

    assert as_on_one_device(ranks, 2, job) == [{"rows": 3}]


def test_steps_that_see_only_their_own_rank_are_told(ranks):
    def step(self, logits, target, batch_idx):
        self.count.update(len(target))
        self.log("running", self.count.compute())
        if self.global_rank == 0:
            self.log("first", logits.mean(), rank_zero_only=True)

    _, (message,) = warned(ranks, 2, step)
    assert "computes self.count from its own" in message and "['first'] are logged" in message


def test_a_collective_in_a_step_does_not_hang_and_is_told(ranks):
    def step(self, logits, target, batch_idx):
        loss = cross_entropy(logits, target)
        dist.all_reduce(loss)
        self.log("loss", loss / dist.get_world_size())

    values, (message,) = warned(ranks, 2, step, data=lambda: loader(19))
    assert values["loss"] == pytest.approx(loss_of(network(), labelled(19)))
    assert "a step calls torch.distributed's all_reduce" in message


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(Subset(labelled(23), self.rows))


def test_a_stream_must_say_whether_it_is_split(ranks):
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

    assert "presharded=True" in ranks.refusal(2, job)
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
    def fetches_itself(rank):
        module = module_of(pl, None)
        type(module).validation_step = lambda self, dataloader_iter: None
        with_exact_validation(trainer_of(pl)).validate(module, loader())

    def miscounts(rank):
        trainer = with_exact_validation(trainer_of(pl), expected_rows=[23, 9])
        trainer.validate(module_of(pl, log_loss), loader())

    assert "takes `dataloader_iter`" in ranks.refusal(2, fetches_itself)
    assert "the number of loaders is 1" in ranks.refusal(2, miscounts)
    with pytest.raises(SyncValError, match="Pass a Lightning Trainer, not Linear"):
        with_exact_validation(nn.Linear(1, 1))


def test_one_device_is_left_as_it_is_and_can_be_pickled():
    trainer = pickle.loads(pickle.dumps(with_exact_validation(trainer_of(pl))))
    (found,) = trainer.validate(module_of(pl, log_loss), loader(), verbose=False)
    assert found["loss"] == pytest.approx(loss_of(network(), labelled(23)), rel=1e-6)
