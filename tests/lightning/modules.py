"""A Lightning module that validates as its test says, and trainers for one device or a pool."""

import importlib
import logging
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ray_syncval._base.warn import process_warnings
from tests.helpers import labelled, network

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
