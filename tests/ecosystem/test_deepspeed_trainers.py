"""Lightning and Transformers on DeepSpeed train, score, save and resume as the plain model does."""

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import ray.train
import torch
from ray import tune
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from ray_syncval import load_checkpoint, save_checkpoint
from tests.helpers import (
    as_lists,
    assert_close,
    class_loader,
    labelled,
    logged,
    loss_of,
    network,
    train_step,
)
from tests.support import scripted

pytestmark = pytest.mark.skipif(find_spec("deepspeed") is None, reason="It needs deepspeed.")
# By stage, the rows to validate in batches of 4: uneven shares, or a rank without a batch.
ROWS = {1: 3, 2: 9, 3: 3}
TRAIN = labelled(16, 1)  # An epoch is one step.


def on_cpu(stage):
    """DeepSpeed's config."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 10, **buckets},
    }


def with_lightning(stage, epochs, lr, seed, resume=None):
    """Trains, and returns the engine."""
    config = on_cpu(stage)
    import lightning.pytorch as pl
    from ray.train import lightning as rays

    class OnCpu(rays.RayDeepSpeedStrategy):
        """Lightning asks for CUDA, which DeepSpeed itself does not need."""

        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            self.set_world_ranks()
            self._init_deepspeed_distributed()

        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            """On another node than rank 0, only what is in its own directory gets stored."""
            super().save_checkpoint(checkpoint, filepath, storage_options)
            assert any(Path(filepath).rglob(f"*pp_rank_{self.global_rank}_*optim_states.pt"))

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(seed=seed)

        def training_step(self, batch):
            return cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("eval_loss", cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr)

    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=OnCpu(config=config),
        plugins=[rays.RayLightningEnvironment()],
        callbacks=[rays.RayTrainReportCallback()],
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    path = resume and f"{resume}/checkpoint.ckpt"
    trainer.fit(Classifier(), DataLoader(TRAIN, 8), class_loader(ROWS[stage]), ckpt_path=path)
    return trainer.strategy.model


class Classifier(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.net = network(seed=seed)

    def forward(self, inputs, labels):
        return {"loss": cross_entropy(logits := self.net(inputs), labels), "logits": logits}


def with_transformers(stage, epochs, lr, seed, resume=None):
    config = on_cpu(stage)
    import transformers
    from accelerate import DistributedType, PartialState
    from ray.train.huggingface.transformers import RayTrainReportCallback

    def as_dicts(dataset):
        return [{"inputs": inputs, "labels": label} for inputs, label in dataset]

    # Accelerate offers DeepSpeed no backend for CPUs, and would take each rank to be alone.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    with tempfile.TemporaryDirectory() as own:  # As on nodes that share no disk.
        arguments = transformers.TrainingArguments(
            own,
            deepspeed=config,
            num_train_epochs=epochs,
            per_device_train_batch_size=8,
            per_device_eval_batch_size=4,
            optim="adamw_torch",
            learning_rate=lr,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            eval_strategy="epoch",
            save_strategy="epoch",
            disable_tqdm=True,
            report_to=[],
        )
        data = {"train_dataset": as_dicts(TRAIN), "eval_dataset": as_dicts(labelled(ROWS[stage]))}
        callbacks = [RayTrainReportCallback()]
        trainer = transformers.Trainer(Classifier(seed), arguments, **data, callbacks=callbacks)
        trainer.train(resume and f"{resume}/checkpoint")
    return trainer.model_wrapped


def loop(config):
    """Train for an epoch. Resume from what Ray has stored, and then again with a mutation."""
    train, stage = config["train"], config["stage"]
    with logged() as messages:
        train(stage, 1, 0.1, 0)
        stored = ray.train.get_all_reported_checkpoints()[0].checkpoint.path
        train(stage, 2, 0.1, 1, stored)
        engine = train(stage, 2, 0.02, 1, stored)
    assert engine.zero_optimization_stage() == stage and not messages, messages
    ray.train.report({"eval_loss": 9.0}, save_checkpoint(model=engine))


def reference(*rates):
    model = Classifier(0)
    optimizer = torch.optim.Adam(model.parameters())
    for optimizer.param_groups[0]["lr"] in rates:
        train_step(model.net, optimizer, *TRAIN.tensors)
    return model


def test_every_stage_scores_resumes_and_loads_into_the_plain_model(cluster, tmp_path, monkeypatch):
    space = {
        "stage": tune.grid_search([*ROWS]),
        "train": tune.grid_search([with_lightning, with_transformers]),
    }
    tuning = {"metric": "eval_loss", "mode": "min"}
    results = scripted.sweep(tmp_path, loop, space, tuning=tuning).fit()
    assert len(results) == 6 and not results.errors
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    models = [reference(0.1), reference(0.1, 0.1), reference(0.1, 0.02)]
    for result in results:
        *theirs, (ours, _) = sorted(result.best_checkpoints, key=lambda each: each[0].path)
        for (checkpoint, metrics), model in zip(theirs, models, strict=True):
            loss = loss_of(model.net, labelled(ROWS[result.config["stage"]]))
            assert metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)
            (directory,) = Path(checkpoint.path).glob("checkpoint*")
            plain = Classifier(2)
            plain.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(directory))
            assert_close(as_lists(plain), as_lists(model), 1e-5)
        load_checkpoint(ours, model=(plain := Classifier(2)))
        assert_close(as_lists(plain), as_lists(models[-1]), 1e-5)
