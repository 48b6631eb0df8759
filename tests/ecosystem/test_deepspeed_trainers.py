"""Lightning and Transformers on DeepSpeed train and score as the plain model does."""

import os
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from tests.helpers import class_loader, labelled, logged, loss_of, network, train_step
from tests.pool import Pool, warm_up

pytestmark = pytest.mark.skipif(find_spec("deepspeed") is None, reason="It needs deepspeed.")
# The stage, and the rows to validate in batches of 4: uneven shares, or a rank without a batch.
SETUPS = [(1, 9), (2, 3), (3, 9), (3, 3)]
EPOCHS = 2


@pytest.fixture
def ranks():
    """New ones for each test, as DeepSpeed keeps the first process group that it sees."""
    warm_up()
    pool = Pool(patience=150)
    yield pool
    pool.close()


def config_for(rank, stage):
    ours = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ.update(ours, DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1")
    os.environ["MASTER_PORT"] = str(
        dist.distributed_c10d._get_default_store().underlying_store.port
    )
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 10, **buckets},
    }


def expected(rows):
    """The loss after each epoch of one step, and no warning."""
    model, losses = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(EPOCHS):
        train_step(model, optimizer, *labelled(16, 1).tensors)
        losses.append(loss_of(model, labelled(rows)))
    return pytest.approx(losses, rel=1e-5), []


def test_lightning(ranks):
    def run(rank, stage, rows):
        config, losses = config_for(rank, stage), []
        import lightning.pytorch as pl
        from lightning.pytorch.plugins.environments import TorchElasticEnvironment

        from ray_syncval.lightning import with_exact_validation

        class OnCpu(pl.strategies.DeepSpeedStrategy):
            """Lightning asks for CUDA, which DeepSpeed itself does not need."""

            root_device = torch.device("cpu", 0)

            def setup_environment(self):
                self.set_world_ranks()
                self._init_deepspeed_distributed()

        class Classifier(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = network()

            def training_step(self, batch):
                return cross_entropy(self.net(batch[0]), batch[1])

            def validation_step(self, batch):
                self.log("loss", cross_entropy(self.net(batch[0]), batch[1]))

            def on_train_epoch_end(self):
                losses.append(self.trainer.callback_metrics["loss"].item())

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.5)

        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=OnCpu(config=config, cluster_environment=TorchElasticEnvironment()),
            max_epochs=EPOCHS,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        with logged() as messages:
            train = DataLoader(labelled(16, 1), 8)
            with_exact_validation(trainer).fit(Classifier(), train, class_loader(rows))
        return losses, messages

    found = ranks.agreed(2, lambda rank: [run(rank, *setup) for setup in SETUPS])
    assert found == [expected(rows) for _, rows in SETUPS]


def test_transformers(ranks, tmp_path):
    def as_dicts(dataset):
        return [{"inputs": inputs, "labels": label} for inputs, label in dataset]

    def run(rank, stage, rows):
        config = config_for(rank, stage)
        import transformers
        from accelerate import DistributedType, PartialState

        from ray_syncval.transformers import with_exact_evaluation

        class Classifier(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = network()

            def forward(self, inputs, labels):
                return {"loss": cross_entropy(logits := self.net(inputs), labels), "logits": logits}

        # Accelerate offers DeepSpeed no backend for CPUs, and would take each rank to be alone.
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
        arguments = transformers.TrainingArguments(
            tmp_path,
            deepspeed=config,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=8,
            per_device_eval_batch_size=4,
            optim="sgd",
            learning_rate=0.5,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            eval_strategy="epoch",
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            Classifier(),
            arguments,
            train_dataset=as_dicts(labelled(16, 1)),
            eval_dataset=as_dicts(labelled(rows)),
        )
        with logged() as messages:
            with_exact_evaluation(trainer).train()
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        history = trainer.state.log_history
        return [each["eval_loss"] for each in history if "eval_loss" in each], messages

    found = ranks.agreed(2, lambda rank: [run(rank, *setup) for setup in SETUPS])
    assert found == [expected(rows) for _, rows in SETUPS]


def test_transformers_resumes_with_a_mutation(ranks, tmp_path):
    def run(rank, name, resume=None, learning_rate=0.05, weight_decay=0.0):
        config = config_for(rank, 2)
        from accelerate import DistributedType, PartialState

        from ray_syncval.transformers._trainer import in_worker
        from tests.transformers.trainers import tiny_gpt, trainer_of

        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
        settings = {"learning_rate": learning_rate, "weight_decay": weight_decay}
        schedule = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "max_grad_norm": 0}
        config["train_micro_batch_size_per_gpu"] = 2
        with in_worker(exact=True):
            trainer = trainer_of(
                tiny_gpt(), tmp_path / name, deepspeed=config, use_cpu=False, **schedule, **settings
            )
            trainer.train(resume and str(tmp_path / resume / "checkpoint-2"))
        assert trainer.is_deepspeed_enabled
        dist.barrier()
        rates = [each["learning_rate"] for each in trainer.state.log_history[2:4]]
        return [*rates, trainer.optimizer.param_groups[0]["weight_decay"]]

    def runs(rank):
        mutation = {"learning_rate": 0.008, "weight_decay": 0.1}
        plain = run(rank, "donor"), run(rank, "resumed", "donor")
        return *plain, run(rank, "fresh", **mutation), run(rank, "mutated", "donor", **mutation)

    donor, resumed, fresh, mutated = ranks.agreed(2, runs)
    assert resumed == donor and mutated == pytest.approx(fresh) and fresh != donor
