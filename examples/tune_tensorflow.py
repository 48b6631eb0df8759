"""Tune a Keras model on handwritten digits with two workers a trial, and check the winner.

The validation set has 301 rows, so it does not divide evenly between the workers, and each worker's
BatchNorm statistics are its own. The script reloads the best checkpoint in this process, scores it
with scikit-learn, and fails if that is not the reported score.

Needs, in a clone: pip install '.[tensorflow,examples]'
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import ray
import ray.train
from ray import tune
from ray.train import Checkpoint, ScalingConfig
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, log_loss

from ray_syncval.tensorflow import SyncValTensorflowTrainer, validate

# isort: split
import tensorflow as tf
import tf_keras as keras

EPOCHS = 3
VALIDATION_ROWS = 301


def load_data() -> tuple[tuple, tuple]:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, y = (digits.data[order] / 16).astype(np.float32), digits.target[order]
    return (x[VALIDATION_ROWS:], y[VALIDATION_ROWS:]), (x[:VALIDATION_ROWS], y[:VALIDATION_ROWS])


def make_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.layers.Dense(32, input_shape=(64,)),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Dense(10),
        ]
    )


def train_loop(config: dict) -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    keras.utils.set_random_seed(0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    with strategy.scope():
        model = make_model()
        model.compile(keras.optimizers.SGD(config["lr"]), loss)
    train_set, val_set = (
        tf.data.Dataset.from_tensor_slices(config[name]).batch(64) for name in ("train", "val")
    )
    metrics = {"val_loss": loss, "val_accuracy": keras.metrics.SparseCategoricalAccuracy()}

    def report(epoch: int, logs: dict) -> None:
        logs.update(validate(model, val_set, metrics))  # Later callbacks see the scores too.
        with tempfile.TemporaryDirectory() as directory:
            # Saving averages BatchNorm's statistics over the workers, so all of them must save.
            model.save_weights(Path(directory, "model.h5"))
            ray.train.report(logs, checkpoint=Checkpoint.from_directory(directory))

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=report)]
    model.fit(train_set, epochs=EPOCHS, callbacks=callbacks, verbose=0)


def score_in_one_process(checkpoint: Checkpoint, val: tuple) -> tuple[float, float]:
    model = make_model()
    with checkpoint.as_directory() as directory:
        model.load_weights(Path(directory, "model.h5"))
    probabilities = tf.nn.softmax(tf.cast(model(val[0]), tf.float64)).numpy()
    return log_loss(val[1], probabilities), accuracy_score(val[1], probabilities.argmax(1))


def main() -> int:
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    train, val = load_data()
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            SyncValTensorflowTrainer(
                train_loop,
                train_loop_config={"train": train, "val": val},
                scaling_config=ScalingConfig(num_workers=2),
            ),
            param_space={"lr": tune.grid_search([0.3, 0.01])},
            tune_config=tune.TuneConfig(metric="val_loss", mode="min", reuse_actors=True),
            run_config=tune.RunConfig(storage_path=storage),
        ).fit()
        best = results.get_best_result()
        checked = score_in_one_process(best.checkpoint, val)
    ray.shutdown()

    reported = [best.metrics["val_loss"], best.metrics["val_accuracy"]]
    print(f"\nBest: lr={best.config['lr']}, epoch {best.metrics['training_iteration']}")
    print("  reported                  loss {:.6f}, accuracy {:.6f}".format(*reported))
    print("  checkpoint, scikit-learn  loss {:.6f}, accuracy {:.6f}".format(*checked))
    if results.errors or not np.allclose(reported, checked, rtol=1e-5):
        print("FAILED: a trial failed, or the checkpoint does not reproduce the reported score.")
        return 1
    print("The checkpoint reproduces the reported score.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
