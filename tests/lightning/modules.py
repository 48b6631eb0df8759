"""A Lightning module that validates as its test says, and trainers for one device or a pool."""

import importlib
import logging
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from ray_syncval._base.warn import process_warnings
from ray_syncval.lightning._trainer import in_worker
from tests.helpers import assert_close, labelled, network

# The floor check names the other package.
pl = importlib.import_module(os.environ.get("SYNCVAL_TEST_LIGHTNING", "lightning.pytorch"))
QUIET = {
    "accelerator": "cpu",
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "logger": False,
}


def caveats_given():
    """A job that named `process_warnings` itself would be sent with a copy of it."""
    return process_warnings.take_caveats()


def by_default(job, *args, package=pl, exact=True):
    """`job(*args)` as the loop of one of our trainers, and the warnings that it gave."""
    process_warnings.reset()
    with in_worker(package.__name__, exact):
        found = job(*args)
    caveats = caveats_given()
    assert {each.name for each in caveats} <= {"inexact-validation"}
    return found, [each.message for each in caveats]


def as_on_one_device(ranks, size, job, package=pl):
    """Check that `job()` gives every rank the result of one device, and no warning."""
    name = package.__name__
    found = ranks.run(size, lambda rank: by_default(job, package=importlib.import_module(name)))
    expected = job()
    assert expected
    for result, messages in found:
        assert messages == []
        assert_close(result, expected, 1e-6)
    return expected


def loader(rows=23, batch=4, seed=0, **options):
    return DataLoader(labelled(rows, seed), batch, **options)


def log_loss(self, logits, target, batch_idx):
    self.log("loss", nn.functional.cross_entropy(logits, target))


def module_of(package, step, end=None, middle=(), **attributes):
    """Has no `forward`. `step(self, logits, target, batch_idx)` and `end(self)` do the logging."""

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(*middle)
            for name, value in attributes.items():
                setattr(self, name, value)

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            step(self, self.net(batch[0]), batch[1], batch_idx)

        def on_validation_epoch_end(self):
            if end:
                end(self)

        test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    return Module()


def trainer_of(package, strategy=None, **options):
    """On the ranks of the present process group, if there is one."""
    for name in ("lightning", "lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if not dist.is_initialized():
        return package.Trainer(**{**QUIET, **options}, devices=1)

    rank, size = dist.get_rank(), dist.get_world_size()
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")

    class Launched(environments.LightningEnvironment):
        creates_processes_externally = True
        world_size = staticmethod(lambda: size)
        global_rank = local_rank = staticmethod(lambda: rank)

        def teardown(self):
            pass

    return package.Trainer(
        **{**QUIET, **options},
        devices=size,
        strategy=strategy or package.strategies.DDPStrategy(),
        plugins=[Launched()],
    )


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


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(Subset(labelled(23), self.rows))
