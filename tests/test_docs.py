"""Every Python block of the manual runs. `make test-examples` runs this on an installed wheel.

A page's blocks run in order, in one namespace. Its test supplies the names that a reader would
bring, runs the loop that the page defines, and checks what the page says of the result.
"""

import math
import os
import re
from pathlib import Path

import pytest
import ray.train
import torch
import torch.distributed as dist
from ray import tune
from ray.train import ScalingConfig
from ray.train.torch import prepare_model
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import ray_syncval
from ray_syncval import SyncValTrainer
from tests.support.fork_server import preload

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
# The blocks that do not run, each by its page and a part of its text.
CANNOT_RUN = {("cluster", "s3://bucket/runs"): "It joins a cluster of 8 GPUs, and writes to S3."}

INPUTS = torch.randn(23, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS.sum(1) > 0).long()
ROWS = TensorDataset(INPUTS, LABELS)
# What the guides take as imported.
KNOWN = {name: getattr(ray_syncval, name) for name in ray_syncval.__all__}
KNOWN |= {"ray": ray, "tune": tune, "ScalingConfig": ScalingConfig, "prepare_model": prepare_model}
KNOWN |= {"torch": torch, "nn": nn, "dist": dist, "DataLoader": DataLoader}
FIRST, REST = slice(1), slice(1, None)
TWO = ScalingConfig(num_workers=2)
HUGGING_FACE = ("ray.train.huggingface.transformers", "trl.trainer.sft_trainer")


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def run_blocks(page, names, which=slice(None)):
    """Returns `names`, with what the page has defined."""
    names["__name__"] = "__main__"  # So that its functions are pickled by value, as a script's are.
    for block in blocks_of(page)[which]:
        if not any(page == where and text in block for where, text in CANNOT_RUN):
            exec(compile(block, f"{page}.md", "exec"), names)
    return names


def run_guide(page, which=slice(None), **brought):
    return run_blocks(page, KNOWN | brought, which)


def fit(loop, workers=1, **config):
    scaling = ScalingConfig(num_workers=workers, resources_per_worker={"CPU": 0.5})
    return SyncValTrainer(loop, scaling_config=scaling, train_loop_config=config).fit()


def net():
    torch.manual_seed(0)
    return nn.Linear(4, 2)


def loss_of(model):
    return pytest.approx(F.cross_entropy(model(INPUTS), LABELS).item(), rel=1e-5)


@pytest.fixture(scope="module")
def cluster(no_cluster):
    """Two CPUs, as the pages ask for. A sweep's trials then take turns on the same workers."""
    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=200 * 2**20)
    yield
    ray.shutdown()


@pytest.fixture(scope="module", autouse=True)
def _elsewhere(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr("ray.train.constants.DEFAULT_STORAGE_PATH", str(directory))
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        yield


def test_every_page_with_code_has_a_test():
    with_code = {page for page in PAGES if blocks_of(page)}
    assert len(with_code) > 10 and {f"test_{page}" for page in with_code} <= set(globals())
    for page, text in CANNOT_RUN:
        (block,) = [each for each in blocks_of(page) if text in each]
        compile(block, page, "exec")


# The tutorial, and the pages that go on from it.


@pytest.fixture(scope="module")
def tutorial(cluster):
    return run_blocks("tutorial", {})


def test_tutorial(tutorial):
    best, (inputs, labels) = tutorial["best"], tutorial["val_set"].tensors
    exact = F.cross_entropy(tutorial["load_model"](best.checkpoint, {})(inputs), labels)
    assert best.metrics["val_loss"] == pytest.approx(exact.item(), rel=0.01)
    assert tutorial["test"].metrics["loss"] < 0.6 and tutorial["ranking"].tied


def test_folds(tutorial):
    ranking = run_blocks("folds", tutorial.copy())["ranking"]
    assert ranking.config == {"lr": 0.3} and ranking.tied


def test_trackers(tutorial):
    from mlflow import MlflowClient

    client = MlflowClient(run_blocks("trackers", tutorial.copy())["tracker"].tracking_uri)
    (run,) = client.search_runs([client.get_experiment_by_name("demo").experiment_id])
    assert len(client.get_metric_history(run.info.run_id, "train_loss")) == 100
    assert run.data.params == {"lr": "0.1", "width": "16"}


# Guides whose blocks belong in a reader's script.


def test_cluster():
    assert run_guide("cluster")["run_config"].worker_runtime_env["env_vars"]


def test_data():
    loader = DataLoader(ROWS, 4)
    stream = ((torch.zeros(5000, 4), torch.zeros(5000).long()) for _ in range(10))
    sets = {"val_set": ROWS, "val_loader": loader, "ood_loader": loader, "my_stream": stream}
    page = run_guide("data", model=net(), metrics={"loss": nn.CrossEntropyLoss()}, **sets)
    assert [page["scores"]["loss"], page["by_set"]["val"]["loss"]] == [loss_of(net())] * 2


def test_metrics():
    loader, saved = DataLoader(ROWS, 4), ray_syncval.save_checkpoint(model=net())
    brought = {"val_loader": loader, "test_loader": loader, "best": saved}
    page = run_guide("metrics", model=net(), load_model=lambda *_: net(), **brought)
    assert page["scores"]["loss"] == loss_of(net())
    assert page["table"]["target"].to_pylist() == LABELS.tolist()
    own = ray_syncval.validate(
        nn.Identity(), [(INPUTS, 0 * INPUTS)], {"": page["RootMeanSquare"]()}
    )
    assert own[""] == pytest.approx(INPUTS.square().mean().sqrt().item())


def test_migration(cluster, tmp_path):
    def make_model(config):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, config["slope"])
        return model

    loader = DataLoader(TensorDataset(torch.arange(5.0)[:, None], torch.zeros(5, 1)), 2)
    page = run_guide("migration", FIRST, make_model=make_model, val_loader=loader, scaling=TWO)
    assert page["results"].get_best_result().metrics["error"] == 4.0  # 2 * (0 + ... + 4) / 5
    page |= {"storage": str(tmp_path), "model": make_model({"slope": 0.0})}
    assert run_blocks("migration", page, REST)["model"].weight.item() == 2.0


def test_reducing(cluster):
    def train_loop():
        tokens, loss = [(3, 1.0), (1, 5.0)][dist.get_rank()]
        ray.train.report({"val_loss": loss, "tokens": tokens})

    page = run_guide("reducing", train_loop=train_loop, scaling=TWO)
    assert page["trainer"].fit().metrics == {"val_loss": 2.0, "tokens": 4}


def test_resuming(tutorial):
    brought = {"Net": net, "AdamW": torch.optim.AdamW, "scores": {"val_loss": 1.0}}
    train_loop = run_guide("resuming", FIRST, results=tutorial["results"], **brought)["train_loop"]

    def loop(config):
        train_loop(config)
        last = ray_syncval.save_checkpoint(epoch="uploaded")
        run_guide("resuming", REST, checkpoint=last, **brought)

    result = fit(loop, lr=0.1)
    assert len(result.metrics_dataframe) == 11
    assert ray_syncval.load_checkpoint(result.checkpoint) == {"epoch": "uploaded"}


def test_pbt(cluster):
    page = run_guide(
        "pbt",
        Net=net,
        SGD=torch.optim.SGD,
        CosineAnnealingLR=torch.optim.lr_scheduler.CosineAnnealingLR,
        PopulationBasedTraining=tune.schedulers.PopulationBasedTraining,
        scores={"val_loss": 1.0},
    )
    (result,) = tune.Tuner(
        SyncValTrainer(page["train_loop"]),
        param_space={"lr": 0.1, "momentum": 0.9},
        tune_config=tune.TuneConfig(metric="val_loss", mode="min", scheduler=page["pbt"]),
        run_config=tune.RunConfig(stop={"training_iteration": 7}),  # It is paused at the fifth.
    ).fit()
    assert ray_syncval.load_checkpoint(result.checkpoint) == {"epoch": 7}


def test_sharded(cluster):
    def two_layers():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))

    def loop():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        from torch.distributed.tensor import parallel

        page = run_guide(
            "sharded",
            slice(2),
            device_type="cpu",
            init_device_mesh=init_device_mesh,
            fully_shard=fully_shard,
            parallelize_module=parallel.parallelize_module,
            plan={"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()},
            model=two_layers(),
            AdamW=torch.optim.AdamW,
            val_loader=DataLoader(ROWS, 4),
        )
        assert page["scores"]["val_loss"] == loss_of(two_layers())

        countdown = nn.Embedding.from_pretrained(torch.eye(6).roll(1, 0), freeze=False)
        prompts = DataLoader([(torch.tensor([first]), 0) for first in range(1, 6)], 1)
        countdown = fully_shard(countdown, mesh=init_device_mesh("cpu", (4,)))
        texts = {"texts": ray_syncval.Collect(lambda output, target: output)}
        generated = ray_syncval.validate(countdown, prompts, texts, step=page["step"])["texts"]
        assert generated == [list(range(first, 0, -1)) for first in range(1, 6)]

        stages = page["mesh"]["tp"]
        part = two_layers()[stages.get_local_rank()]
        cpu, group = torch.device("cpu"), stages.get_group()
        stage = PipelineStage(part, stages.get_local_rank(), 2, cpu, group=group)
        page |= {"stage": stage, "stage_module": part, "schedule": ScheduleGPipe(stage, 2)}
        page |= {"batch_size": 4, "metrics": {"val_loss": nn.CrossEntropyLoss()}}
        run_blocks("sharded", page, slice(2, None))

    assert fit(loop, workers=4).metrics["val_loss"] == loss_of(two_layers())


def test_keras(cluster):
    import tf_keras as keras

    def make_compiled_model(config):
        layer = keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros", input_shape=(4,))
        model = keras.Sequential([layer])
        model.compile(keras.optimizers.SGD(0.0), "binary_crossentropy")
        return model

    class Batches(keras.utils.Sequence):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return INPUTS.numpy(), LABELS[:, None].float().numpy()

    def on_torch():
        os.environ["KERAS_BACKEND"] = "torch"
        import keras

        model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(4, kernel_initializer="zeros")]
        )
        loader = DataLoader(TensorDataset(INPUTS, INPUTS), 4)
        run_guide("keras", REST, ray_syncval=ray_syncval, keras_model=model, val_loader=loader)

    brought = {"train_set": Batches(), "val_set": Batches()}
    page = run_guide("keras", FIRST, make_compiled_model=make_compiled_model, **brought)
    assert page["trainer"].fit().metrics["val_loss"] == pytest.approx(math.log(2))
    assert fit(on_torch).metrics["val_loss"] == pytest.approx(INPUTS.square().mean().item())


# These come last, as each later worker is a fork of what they preload.


def test_lightning(cluster):
    def loop(config):
        import lightning.pytorch as pl

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = net()

            def training_step(self, batch):
                return F.cross_entropy(self.net(batch[0]), batch[1])

            def validation_step(self, batch):
                self.log("val_loss", self.training_step(batch))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.0)

        brought = dict.fromkeys(["train_loader", "val_loader"], DataLoader(ROWS, 16))
        brought |= {"pl": pl, "EarlyStopping": pl.callbacks.EarlyStopping, "module": Module()}
        run_guide("lightning", **brought)["train_loop"](config)

    preload(__name__, "ray.train.lightning")
    assert fit(loop, workers=2).metrics["val_loss"] == loss_of(net())


def test_transformers(cluster):
    def loop(config):
        import transformers as hf

        sizes = hf.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
        steps = {"max_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
        rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 3
        run_guide(
            "transformers",
            Trainer=hf.Trainer,
            model=hf.GPT2LMHeadModel(sizes),
            arguments=hf.TrainingArguments("run", use_cpu=True, report_to="none", **steps),
            train_set=rows,
            val_set=rows,
        )["train_loop"](config)

    preload(__name__, *HUGGING_FACE)
    # An untrained model's guess among 8 tokens.
    assert fit(loop, workers=2).metrics["eval_loss"] == pytest.approx(math.log(8), rel=0.4)


def test_lora(cluster):
    preload(__name__, *HUGGING_FACE)
    page = run_blocks("lora", {})
    assert not page["results"].errors
    assert page["model"].peft_config["default"].r == page["best"].config["rank"]
