"""A trainer on a mesh: its own pass and its reports count a shared batch once."""

from pathlib import Path

import pandas as pd
import pytest
import ray.train
import torch.distributed as dist
from ray.train import ScalingConfig
from ray.train.torch import prepare_model

from ray_syncval import SyncValTrainer, log
from tests.helpers import LOSS, class_loader, labelled, loss_of, network


def test_the_trainer_s_data_parallel_holds_for_val_data_and_for_sums(sweep):
    def loop(config):
        prepare_model(network())
        log({"rows": 3})
        ray.train.report({"rows": 5})

    def step(model, batch):
        """Each rank takes half of the features' product, which only a shared batch adds up."""
        first, half = model[0], slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
        dist.all_reduce(hidden := batch[0][:, half] @ first.weight[:, half].T)
        return model[1:](hidden + first.bias), batch[1]

    def data_axis(config):
        return dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))["dp"]

    [result], [report] = sweep(
        SyncValTrainer(
            loop,
            scaling_config=ScalingConfig(num_workers=2),
            reduce={"rows": "sum"},
            val_data=class_loader(21),
            val_metrics=LOSS,
            val_step=step,
            data_parallel=data_axis,
        )
    )
    assert report["rows"] == 5
    (logged,) = Path(result.path).glob("log-*.jsonl")
    assert pd.read_json(logged, lines=True)["value"].dropna().tolist() == [3]
    assert report["loss"] == pytest.approx(loss_of(network(), labelled(21)))
