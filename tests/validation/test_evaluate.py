"""`evaluate`, in this process and on workers, against NumPy."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from moto.server import ThreadedMotoServer
from pyarrow.fs import FileSystem, copy_files
from ray import tune
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer, prepare_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import Collect, SetupError, SyncValError, SyncValTrainer, Whole, best_result
from ray_syncval._api.checkpoints import load_checkpoint, save_checkpoint
from ray_syncval._api.evaluate import evaluate
from ray_syncval._base import storage
from ray_syncval._results.row_files import read_rows
from tests.helpers import LOSS, as_lists, class_loader, labelled, loss_of, network


def load_model(checkpoint, config):
    model = network(seed=99)
    load_checkpoint(checkpoint, model=model)
    return model


@pytest.fixture(scope="module")
def checkpoint():
    return save_checkpoint(model=network())


def assert_rows(table, count, model):
    inputs, target = labelled(count).tensors
    logits = model(inputs).detach().double().numpy()
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(count), target]
    found = table.sort_by("index").to_pydict()
    assert found["index"] == list(range(count)) and found["target"] == target.tolist()
    np.testing.assert_allclose(found["output"], logits, atol=1e-6)
    np.testing.assert_allclose(found["loss"], losses, atol=1e-6)
    assert found["loss_weight"] == [1] * count


def test_in_this_process_with_a_line_for_each_row(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = evaluate(checkpoint, load_model, class_loader(23), LOSS, predictions="a é/")
    assert found.metrics == {"loss": pytest.approx(loss_of(network(), labelled(23)))}
    assert found.predictions == str(tmp_path / "a é")
    assert_rows(pq.read_table(found.predictions), 23, network())
    with pytest.raises(SetupError, match="would overwrite"):
        evaluate(checkpoint, load_model, class_loader(5), LOSS, predictions="a é")
    assert pq.read_table(found.predictions).num_rows == 23


def test_dicts_text_and_uneven_lengths_become_columns(checkpoint, tmp_path):
    batches = [(torch.ones(2, 3, 1), ["a", "b"]), (torch.zeros(1, 2, 1), ["c"])]

    def step(model, batch):
        return {"tokens": batch[0].bfloat16(), "loss": torch.tensor(1.0)}, batch[1]

    metrics = {"text": Collect(lambda output, target: target)}
    evaluate(checkpoint, load_model, batches, metrics, step=step, predictions=tmp_path.as_uri())
    found = pq.read_table(tmp_path).to_pydict()
    assert found["output"] == [{"tokens": [[1.0]] * 3}] * 2 + [{"tokens": [[0.0]] * 2}]
    assert found["target"] == ["a", "b", "c"]


def test_rows_are_streamed_and_a_failed_run_leaves_nothing(checkpoint, tmp_path):
    where, held = tmp_path / "out", []

    def step(model, batch):
        held.append(pa.total_allocated_bytes())
        if len(held) == 12:
            assert (where / "part-00000.parquet").stat().st_size > 2**20
            with pytest.raises(pa.ArrowInvalid):  # What a kill at this point would leave.
                pq.read_table(where)
            raise KeyError("the last batch")
        return torch.rand(1, 2**20), batch[1]

    data = DataLoader(TensorDataset(torch.zeros(12), torch.zeros(12)))
    metrics = {"top": lambda output, target: output.amax(1)}
    with pytest.raises(SyncValError, match="the last batch"):
        evaluate(checkpoint, load_model, data, metrics, step=step, predictions=where)
    assert max(held) - held[0] < 32 * 2**20
    assert not where.exists()


def test_the_checkpoint_and_the_predictions_may_be_on_s3(checkpoint):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        # With keys and a region in the URI, the client asks nobody else for them.
        options = f"endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http"
        options += "&region=us-east-1&allow_bucket_creation=true"
        saved, out = (f"s3://key:secret@tests/{name}?{options}" for name in ("saved", "out"))
        fs, path = FileSystem.from_uri(saved)
        fs.create_dir(path)
        copy_files(checkpoint.path, path, destination_filesystem=fs, use_threads=False)
        found = evaluate(saved, load_model, class_loader(23), LOSS, predictions=out)
        assert found.predictions == out
        assert_rows(pq.read_table("tests/out", filesystem=fs), 23, network())
    finally:
        server.stop()


def test_storage_that_cannot_delete_costs_no_score(
    checkpoint, tmp_path, monkeypatch, warnings_given
):
    def refuse(fs, path):
        raise PermissionError("Access denied")

    monkeypatch.setattr(storage, "delete", refuse)
    result = evaluate(checkpoint, load_model, class_loader(9), LOSS, predictions=tmp_path)
    assert result.metrics["loss"] == pytest.approx(loss_of(network(), labelled(9)))
    assert warnings_given("incomplete.parquet could not be deleted")


def test_bad_arguments_are_named(checkpoint, tmp_path):
    with pytest.raises(SetupError, match="not a model"):
        evaluate(checkpoint, network(), class_loader(5), LOSS)
    with pytest.raises(SetupError, match="must return the model, not NoneType"):
        evaluate(checkpoint, lambda checkpoint, config: None, class_loader(5), LOSS)
    with pytest.raises(SetupError, match="Rename that metric"):
        metrics = {"index": nn.CrossEntropyLoss()}
        evaluate(checkpoint, load_model, class_loader(5), metrics, predictions=tmp_path)
    with pytest.raises(SetupError, match="does not exist"):
        evaluate(tmp_path / "a" / "b", load_model, [], LOSS, scaling_config=ScalingConfig())
    assert os.listdir(tmp_path) == []


def test_workers_reproduce_the_winner(sweep, tmp_path, monkeypatch):
    def loop(config):
        model = prepare_model(network(seed=config["seed"]))
        assert load_checkpoint(model=model) == {}
        ray.train.report({}, save_checkpoint(model=model))

    def load(checkpoint, config):
        model = load_model(checkpoint, config)
        assert as_lists(model) == as_lists(network(seed=config["seed"]))
        return model

    two, three = ScalingConfig(num_workers=2), ScalingConfig(num_workers=3)
    scored = {**LOSS, "median": Whole(lambda output, _: output.median())}
    options = {"val_metrics": scored, "resample": True, "resample_by": lambda _, target: target}
    trainer = SyncValTrainer(loop, scaling_config=two, val_data=class_loader(23), **options)
    space = {"train_loop_config": {"seed": tune.grid_search([3])}}
    best = best_result(sweep(trainer, space, metric="loss", mode="min")[0])
    (median,) = read_rows(best.filesystem, best.path, "median").scores
    sizes = median.sums.weights[median.sums.weights > 0]
    assert sorted(sizes) == sorted(labelled(23).tensors[1].bincount().tolist())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = set(os.listdir(best.path))
    sets = {"val": class_loader(23), "a/b": lambda config: class_loader(2)}
    metrics = {**LOSS, "large": Collect(lambda output, target: output.repeat(1, 3000))}
    found = evaluate(best, load, sets, metrics, scaling_config=three, predictions="out")
    assert found.metrics["val"]["loss"] == best.metrics["loss"]
    assert found.metrics["a/b"]["loss"] == pytest.approx(loss_of(network(seed=3), labelled(2)))
    assert np.shape(found.metrics["val"]["large"]) == (23, 9000)  # Past a report's limit.
    for name, count in [("val", 23), ("a/b", 2)]:
        assert_rows(pq.read_table("out", filters=[("set", "=", name)]), count, network(seed=3))
    assert not (tmp_path / "ray_results").exists()
    assert set(os.listdir(best.path)) == before


@pytest.mark.slow
def test_a_ray_dataset_loses_no_row_and_a_failed_worker_leaves_nothing(
    cluster, checkpoint, tmp_path, monkeypatch
):
    inputs, target = labelled(11).tensors
    rows = ray.data.from_arrow(pa.table({"row": range(11)}))

    def step(model, batch):
        return model(inputs[batch["row"]]), target[batch["row"]]

    def read_only(fs, path, write=storage.write_marker):
        if path.startswith(os.path.dirname(checkpoint.path)) and not refused:
            refused.append(path)
            raise PermissionError(path)
        write(fs, path)

    two, refused = ScalingConfig(num_workers=2), []
    monkeypatch.setattr(storage, "write_marker", read_only)
    for scaling in (None, two):
        found = evaluate(checkpoint, load_model, rows, LOSS, step=step, scaling_config=scaling)
        assert found.metrics["loss"] == pytest.approx(loss_of(network(), labelled(11)))
    assert refused

    def fails(model, batch):
        assert ray.train.get_context().get_world_rank() == 0
        return model(batch[0]), batch[1]

    options = {"step": fails, "scaling_config": two, "predictions": tmp_path / "out"}
    with pytest.raises(SyncValError, match="rank 1: AssertionError"):
        evaluate(checkpoint, load_model, class_loader(23), LOSS, **options)
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_a_plain_torch_trainer_resumes_a_sharded_model(cluster, tmp_path):
    def loop():
        from torch.distributed.fsdp import fully_shard

        resumed = ray.train.get_checkpoint() is not None
        model = fully_shard(network(seed=int(resumed)))
        epoch = load_checkpoint(model=model).get("epoch", 0)
        saved = save_checkpoint(model=model, epoch=epoch + 1)
        path = saved.path
        ray.train.report({"epoch": epoch + 1}, saved)
        del saved
        assert not os.path.exists(path)
        if not resumed:
            ray.train.get_all_reported_checkpoints()
            raise RuntimeError("once")

    run = ray.train.RunConfig(
        storage_path=str(tmp_path), failure_config=ray.train.FailureConfig(max_failures=1)
    )
    result = TorchTrainer(loop, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()
    assert load_checkpoint(result.checkpoint) == {"epoch": 2}
    found = evaluate(result, load_model, class_loader(23), LOSS)
    assert found.metrics["loss"] == pytest.approx(loss_of(network(), labelled(23)))


@pytest.mark.slow
def test_a_plain_tune_function_starts_afresh_and_saves(sweep):
    def objective(config):
        assert load_checkpoint(model=network()) == {}
        tune.report({"loss": 1.0}, checkpoint=save_checkpoint(model=network(), epoch=1))

    assert load_checkpoint(sweep(objective)[0][0].checkpoint) == {"epoch": 1}
