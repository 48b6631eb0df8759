"""The TensorFlow `validate` in one process, against NumPy and scikit-learn."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from scipy.special import log_softmax
from sklearn import metrics as sk

from ray_syncval import Collect, Mean, Sum, SyncValError
from ray_syncval._metrics.collect import Whole
from ray_syncval._metrics.groups import ByGroup
from ray_syncval.tensorflow import validate

RNG = np.random.default_rng(0)
X = RNG.normal(size=(23, 4)).astype(np.float32)
Y = RNG.integers(0, 2, 23)
ROWS = tf.data.Dataset.from_tensor_slices((X, Y))
MSE = {"m": keras.losses.MeanSquaredError()}


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dropout(0.5, input_shape=(4,)), keras.layers.Dense(1, "sigmoid")]
    return keras.Sequential(layers)


class Distance(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return tf.abs(tf.cast(y_true, tf.float32) - y_pred)


class Batches(keras.utils.Sequence):
    def __len__(self):
        return 3

    def __getitem__(self, n):
        return X[n * 9 : n * 9 + 9], Y[n * 9 : n * 9 + 9]


@pytest.mark.parametrize(
    "data", [ROWS.batch(5), Batches(), list(ROWS.batch(22))], ids=["dataset", "sequence", "list"]
)
def test_every_kind_of_metric(model, data):
    p = model(X).numpy()[:, 0].astype(np.float64)
    recall = keras.metrics.Recall()
    recall.update_state([1, 1], [0, 0])

    def floats(output, target):
        return tf.cast(target[:, None], tf.float32), output

    cases = {
        "bce": (keras.losses.BinaryCrossentropy(), sk.log_loss(Y, p)),
        "function": (keras.losses.binary_crossentropy, sk.log_loss(Y, p)),
        "summed": (keras.losses.MeanSquaredError("sum"), np.sum((Y - p) ** 2)),
        "subclass": (Distance(), sk.mean_absolute_error(Y, p)),
        "weighted": (
            (keras.losses.MeanSquaredError(), lambda o, t: (*floats(o, t), t * 2 + 1)),
            np.mean((Y - p) ** 2 * (Y * 2 + 1)),
        ),
        "recall": (recall, sk.recall_score(Y, p > 0.5)),
        "rmse": (keras.metrics.RootMeanSquaredError(), sk.root_mean_squared_error(Y, p)),
        "r2": ((keras.metrics.R2Score(), floats), sk.r2_score(Y, p)),
        "f1": ((keras.metrics.F1Score("micro", 0.5), floats), sk.f1_score(Y, p > 0.5)),
        "mean": (Mean(lambda o, t: tf.reduce_mean(o), weight=lambda o, t: len(t)), p.mean()),
        "sum": (Sum(lambda o, t: t), Y.sum()),
        "collect": (Collect(lambda o, t: o[:, 0]), list(p)),
        "whole": (Whole(lambda o, t: sk.roc_auc_score(t, o)), sk.roc_auc_score(Y, p)),
    }
    scores = validate(model, data, {name: metric for name, (metric, _) in cases.items()})
    assert scores == {name: pytest.approx(value, rel=1e-5) for name, (_, value) in cases.items()}
    assert recall.false_negatives.numpy() == 2


def test_any_metric_by_group(model):
    p = model(X).numpy()[:, 0].astype(np.float64)
    cases = {
        "loss": (keras.losses.BinaryCrossentropy(), sk.log_loss),
        "metric": (keras.metrics.RootMeanSquaredError(), sk.root_mean_squared_error),
        "whole": (Whole(lambda o, t: sk.roc_auc_score(t, o)), sk.roc_auc_score),
    }
    middle = np.median(p) + 1e-6
    metrics = {n: ByGroup(m, lambda o, t: o[:, 0] > middle) for n, (m, _) in cases.items()}
    for name, found in validate(model, ROWS.batch(5), metrics).items():
        groups = {str(high): (p > middle) == high for high in (False, True)}
        expected = {group: cases[name][1](Y[rows], p[rows]) for group, rows in groups.items()}
        assert found["groups"] == pytest.approx(expected, rel=1e-5)


def test_a_mask_that_would_be_lost_is_refused_with_advice_that_works():
    tokens = np.array([[1, 2, 0], [3, 0, 0], [4, 4, 4]])
    model = keras.Sequential([keras.layers.Embedding(5, 1, mask_zero=True)])
    data = tf.data.Dataset.from_tensor_slices((tokens, tokens)).batch(2)
    mean = Whole(lambda output, target: tf.reduce_mean(output))
    with pytest.raises(SyncValError, match="has a Keras mask"):
        validate(model, data, {"m": mean})
    picked = (mean, lambda output, target: (output[target > 0], target[target > 0]))
    expected = model.get_weights()[0][tokens[tokens > 0]].mean()
    assert validate(model, data, {"m": picked}) == {"m": pytest.approx(expected, rel=1e-5)}


def test_several_sets_with_their_own_options(model):
    errors = (model(X).numpy()[:, 0] - Y) ** 2
    sets = {"all": ROWS.batch(5), "some": ROWS.batch(5).repeat()}
    options = {"max_batches": {"some": 2}, "expected_rows": {"all": 23, "some": 10}}
    assert validate(model, sets, MSE, **options) == {
        "all": {"m": pytest.approx(errors.mean())},
        "some": {"m": pytest.approx(errors[:10].mean())},
    }
    with pytest.raises(SyncValError, match="gave 23 rows, but expected_rows is 24"):
        validate(model, ROWS.batch(5), MSE, expected_rows=24)


@pytest.mark.parametrize("how", ["mask", "ignore_class"])
def test_padding_is_not_counted(how):
    tokens = RNG.integers(1, 5, (7, 6)) * (np.arange(6) <= np.arange(7)[:, None])
    model = keras.Sequential([keras.layers.Embedding(5, 5, mask_zero=how == "mask")])
    options = {"from_logits": True, "ignore_class": None if how == "mask" else 0}
    scores = validate(
        model,
        tf.data.Dataset.from_tensor_slices((tokens, tokens)).batch(3),
        {
            "loss": keras.losses.SparseCategoricalCrossentropy(**options),
            "metric": keras.metrics.SparseCategoricalCrossentropy(**options),
        },
    )
    real = tokens[tokens > 0]
    expected = -log_softmax(model.get_weights()[0], 1)[real, real].mean()
    assert scores == pytest.approx({"loss": expected, "metric": expected}, rel=1e-6)


class Largest(keras.metrics.Metric):
    def update_state(self, y_true, y_pred, sample_weight=None):
        raise NotImplementedError

    def result(self):
        raise NotImplementedError


def batch_mean(y_true, y_pred):
    return tf.reduce_mean(y_pred)


@pytest.mark.parametrize(
    ("data", "metric", "message"),
    [
        (ROWS.batch(5), batch_mean, "mean of batch means"),
        (ROWS.batch(5), keras.metrics.MeanMetricWrapper(batch_mean), "mean of batch means"),
        (ROWS.batch(5), lambda truth, guess: guess, "output or the target first"),
        (ROWS.batch(5), Mean(keras.losses.poisson), "output or the target first"),
        (ROWS.batch(5), Largest(), "'m'.*state of Largest"),
        (ROWS.batch(5), keras.metrics.Mean(), r"does not take \(y_true, y_pred\)"),
        (ROWS.batch(5), (keras.metrics.Mean(), lambda o, t: (o, 0.0)), "no data"),
        (ROWS.batch(5).repeat(), MSE["m"], "never ends"),
        (ROWS.batch(5).take(0), MSE["m"], "no batch"),
        (ROWS.batch(5).map(lambda x, y: (x, y, y)), MSE["m"], "tuple of 3"),
        ((X, Y), MSE["m"], "from_tensor_slices"),
    ],
)
def test_refusals(model, data, metric, message):
    with pytest.raises(SyncValError, match=message):
        validate(model, data, {"m": metric})


def test_keras_3_is_refused_by_name():
    import keras as keras_3

    with pytest.raises(SyncValError, match="KERAS_BACKEND=torch, and use SyncValTrainer"):
        validate(keras_3.Sequential(), ROWS.batch(5), MSE)


def test_a_dropped_remainder_is_told(model, warnings_given):
    validate(model, ROWS.batch(5), MSE)
    validate(model, ROWS.batch(5, drop_remainder=True), MSE, ignore_warnings=["drop-last"])
    assert not warnings_given("drop_remainder")
    validate(model, ROWS.batch(5, drop_remainder=True).prefetch(1), MSE)
    assert warnings_given("drop_remainder")
