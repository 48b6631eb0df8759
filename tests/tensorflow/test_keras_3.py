"""What the refusal of Keras 3 advises: its torch backend, under `SyncValTrainer`."""

import os

import numpy as np
import pytest
import ray.train
import ray.train.torch
import torch
from ray.train import ScalingConfig
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import SyncValTrainer, validate

RNG = np.random.default_rng(0)
# Sorted, so that each worker's rows give BatchNorm other statistics.
X = np.sort(RNG.normal(size=(23, 3)).astype(np.float32), axis=0)
Y = X.sum(1, keepdims=True)


def loop():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    layers = [keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input([3]), *layers, keras.layers.Dense(1)])
    wrapped = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
    rows = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    loader = ray.train.torch.prepare_data_loader(DataLoader(rows, batch_size=4))
    for inputs, targets in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(wrapped(inputs, training=True), targets).backward()
        optimizer.step()
    scores = validate(wrapped, loader, {"val_loss": torch.nn.MSELoss()})
    weights = [each.tolist() for each in model.get_weights()]
    ray.train.report({**scores, "weights": weights})


@pytest.mark.slow
def test_keras_3_on_torch_gets_the_score_of_rank_0s_weights(sweep):
    scaling = ScalingConfig(num_workers=2)
    _, (report,) = sweep(SyncValTrainer(loop, scaling_config=scaling, reduce={"weights": "rank0"}))
    scale, shift, mean, variance, kernel, bias = map(np.array, report["weights"])
    predicted = ((X - mean) / np.sqrt(variance + 1e-3) * scale + shift) @ kernel + bias
    assert report["val_loss"] == pytest.approx(np.mean((predicted - Y) ** 2), rel=1e-5)
