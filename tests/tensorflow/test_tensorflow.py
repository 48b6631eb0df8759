"""Two TensorFlow trials at the same time, each with two workers."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from ray import tune
from ray.train import ScalingConfig
from sklearn import metrics as sk

from ray_syncval import Collect, SyncValCallback, SyncValError, best_result, reduce_metrics
from ray_syncval.tensorflow import SyncValTensorflowTrainer, validate

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
# Sorted, so that each worker's half of a batch gives BatchNorm other statistics.
X = np.sort(RNG.normal(size=(69, 3)).astype(np.float32), axis=0)
Y = (X.sum(1) + RNG.normal(size=69) > 0).astype(np.float32)


def make_model():
    layers = [keras.layers.BatchNormalization(momentum=0.5, input_shape=(3,))]
    return keras.Sequential([*layers, keras.layers.Dense(1, "sigmoid")])


def batches(rows=slice(None), size=16):
    return tf.data.Dataset.from_tensor_slices((X[rows], Y[rows])).batch(size)


def make_metrics():
    return {
        "val_loss": keras.losses.BinaryCrossentropy(),
        "val_precision": keras.metrics.Precision(),
        "val_r2": keras.metrics.R2Score(),
    }


def loop(config):
    from ray.train.tensorflow.keras import ReportCheckpointCallback

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    assert tf.keras.Model is keras.Model
    rank = strategy.cluster_resolver.task_id
    meet_the_other_trial(Path(config["meeting"]), f"{config['lr']}-{rank}")
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = make_model()
        model.compile(keras.optimizers.SGD(config["lr"]), "binary_crossentropy", ["mae"])
        metrics = make_metrics()

    def score(epoch, logs):
        logs.update(validate(model, batches(), metrics), rank=rank, worsening=epoch)
        if epoch == 1:
            logs["checks"] = checks(model, strategy, rank, config["lr"])

    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=score),
        keras.callbacks.EarlyStopping("worsening", patience=1, restore_best_weights=True),
        ReportCheckpointCallback(checkpoint_on=["epoch_end", "train_end"]),
    ]
    # One trial also runs Keras's own validation, and reports a score that `validate` leaves.
    own = {"validation_data": batches(slice(64))} if config["lr"] == 0.5 else {}
    model.fit(batches(slice(64), 32), epochs=9, callbacks=callbacks, verbose=0, **own)


def meet_the_other_trial(directory, name):
    (directory / name).touch()
    deadline = time.monotonic() + 150
    while len(list(directory.iterdir())) < 4:
        assert time.monotonic() < deadline, "the trials did not run at the same time"
        time.sleep(0.1)


def checks(model, strategy, rank, lr):
    def error_of(model=model, data=None, **options):
        try:
            validate(model, batches() if data is None else data, make_metrics(), **options)
        except SyncValError as error:
            return str(error)

    def own_mean():
        return float(strategy.experimental_local_results(model.layers[0].moving_mean)[0][0])

    def gather(model, batch):
        return tf.distribute.get_replica_context().all_gather(batch[0], 0), batch[1]

    def fail(model, batch):
        return model(batch[0] if rank == 0 else 1 / 0), batch[1]

    def drifted():
        kernel = strategy.experimental_local_results(model.layers[1].kernel)[0]
        values = kernel.numpy()
        kernel.assign(values + rank)
        scores = validate(model, batches(), make_metrics())
        kernel.assign(values)
        return scores

    with ThreadPoolExecutor() as unscoped:
        unmirrored = unscoped.submit(make_model).result()
    unmirrored.layers[1].bias.assign([rank])
    before = own_mean()
    uneven = batches(slice(60) if rank else slice(60, None), 7)
    found = {
        "uneven": validate(model, uneven, make_metrics(), presharded=True, expected_rows=69),
        "idle_root": validate(
            model, batches().take(-rank), make_metrics(), presharded=True, expected_rows=69
        ),
        "drifted": drifted(),
        "one_batch": validate(model, batches(size=99), make_metrics()),
        "order": validate(model, batches(), {"y": Collect(lambda o, t: t)})["y"],
        "errors": {
            "unsaid_shards": error_of(data=uneven),
            "unmirrored": error_of(unmirrored),
            "copies": error_of(presharded=True),
            "distributed": error_of(data=strategy.experimental_distribute_dataset(batches())),
            "collective": error_of(step=gather),
            "one_rank": error_of(step=fail),
        },
        "cluster": json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"],
        "lr_sum": float(strategy.reduce("sum", strategy.run(lambda: tf.constant(lr)), None)),
    }
    means = {"low": before, "high": before, "change": abs(own_mean() - before)}
    return {**found, **reduce_metrics(means, {"low": "min", "high": "max", "change": "max"})}


def reference(directory):
    model = keras.models.load_model(Path(directory, "model.keras"), compile=False)
    p = model(X).numpy()[:, 0].astype(np.float64)
    scores = sk.log_loss(Y, p), sk.precision_score(Y, p > 0.5), sk.r2_score(Y, p)
    return dict(zip(make_metrics(), scores, strict=True))


@pytest.fixture(scope="module")
def run(sweep, tmp_path_factory):
    trainer = SyncValTensorflowTrainer(
        loop,
        scaling_config=ScalingConfig(num_workers=2),
        reduce={"rank": "sum"},
        timeout=100,
        ignore_warnings=["weights-differ"],
    )
    space = {"lr": tune.grid_search([0.01, 0.5]), "meeting": str(tmp_path_factory.mktemp("meet"))}
    return sweep(trainer, space, [SyncValCallback("val_loss", "min")])


@pytest.fixture(scope="module")
def checked(run):
    first, second = (report for report in run[1] if "checks" in report)
    return first, second


def test_each_checkpoint_reproduces_its_report(run):
    results, reports = run
    scored = [report for report in reports if "val_loss" in report]
    assert len(scored) == 4
    expected = [reference(report["saved"]) for report in scored]
    for report, scores in zip(scored, expected, strict=True):
        assert {name: report[name] for name in scores} == pytest.approx(scores, rel=1e-5)
        assert report["rank"] == 1
    lowest = min(scores["val_loss"] for scores in expected)
    assert reference(best_result(results).checkpoint.path)["val_loss"] == lowest


def test_only_keras_own_validation_is_doubted(run, warnings_given):
    best_result(run[0])
    assert warnings_given("ignore_warnings") == []  # Its metric came from `validate`.
    best_result(run[0], "val_mae", "min")
    (told,) = warnings_given("ignore_warnings")
    assert told.startswith(
        "In 1 of 2 trials: Keras's own validation may not be exact on 2 replicas"
    )
    assert "ray_syncval.tensorflow.validate(" in told


def test_restored_weights_do_not_get_the_last_epochs_scores(run):
    last = [report for report in run[1] if report["training_iteration"] == 3]
    assert [(bool(r["saved"]), "val_loss" in r) for r in last] == [(True, False)] * 2


def test_concurrent_trials_have_their_own_clusters(checked):
    assert len({address for r in checked for address in r["checks"]["cluster"]}) == 4
    for report in checked:
        assert report["checks"]["lr_sum"] == pytest.approx(2 * report["config"]["lr"])


@pytest.mark.parametrize("case", ["uneven", "idle_root", "one_batch", "drifted"])
def test_any_split_gives_the_same_scores(checked, case):
    report = checked[0]
    assert report["checks"][case] == pytest.approx(reference(report["saved"]), rel=1e-5)


def test_rows_keep_their_order_and_ranks_their_statistics(checked):
    found = checked[0]["checks"]
    assert found["order"] == Y.tolist()
    assert found["high"] - found["low"] > 0.1
    assert found["change"] == 0


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("unsaid_shards", "pass presharded=True"),
        ("unmirrored", "not training one model"),
        ("copies", "would count 2 times"),
        ("distributed", "already distributed"),
        ("collective", "communicates between replicas"),
        ("one_rank", "rank 1: ZeroDivisionError"),
    ],
)
def test_refusals(checked, case, message):
    assert message in checked[0]["checks"]["errors"][case]
