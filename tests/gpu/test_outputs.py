"""Checkpoints, predictions and logs of tensors that are on a device."""

import pyarrow.parquet as pq
import pytest
import torch
from torchmetrics import MaxMetric

from tests.gpu.conftest import load, refusing_to_wait, save
from tests.helpers import LOSS, as_lists, class_loader, labelled, loss_of, network, train_step


class Average:
    """A user's own object, which keeps the tensor that it is given."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_a_run_resumes_on_its_device_from_files_that_need_none(devices, tmp_path):
    def job(rank, device):
        batch = [each.to(device) for each in labelled(8).tensors]

        def objects(seed):
            model = network(seed=seed).to(device)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            average = Average(torch.full((2,), float(seed)).to(device))
            (best := MaxMetric(nan_strategy="disable").to(device)).persistent(True)
            return {"model": model, "optimizer": optimizer, "average": average, "best": best}

        saved, loaded = objects(1), objects(2)
        train_step(saved["model"], saved["optimizer"], *batch)
        save(tmp_path, **saved)
        stored = torch.load(tmp_path / "model.pt", weights_only=True)
        assert all(value.is_cpu for value in stored.values())
        load(tmp_path, **loaded)
        for each in (saved, loaded):
            train_step(each["model"], each["optimizer"], *batch)
        assert as_lists(loaded["model"]) == as_lists(saved["model"])
        assert loaded["average"].value.device == loaded["best"].max_value.device == device
        return loaded["average"].value.tolist()

    assert devices.agreed(1, job) == [1, 1]


def test_predictions_have_each_row_s_output_and_loss(devices, tmp_path):
    pytest.importorskip("ray")

    def job(rank, device):
        from ray_syncval import evaluate, save_checkpoint

        def load_model(checkpoint, config):
            return network().to(device)

        checkpoint = save_checkpoint(model=network())
        evaluate(checkpoint, load_model, class_loader(9), LOSS, predictions=tmp_path)

    devices.agreed(1, job)
    table, (inputs, _) = pq.read_table(tmp_path).to_pydict(), labelled(9).tensors
    torch.testing.assert_close(torch.tensor(table["output"]), network()(inputs))
    assert sum(table["loss"]) / 9 == pytest.approx(loss_of(network(), labelled(9)), rel=1e-5)


def test_a_logged_value_is_taken_as_it_is_without_a_wait(devices):
    def job(rank, device):
        from ray_syncval._ray.worker.log import Snapshot, loggable

        loss = torch.ones(1, device=device)
        with refusing_to_wait(device):
            taken = Snapshot({"loss": loggable("loss", loss), "both": [loss[0], 2 * loss[0]]})
            loss += 1
        return taken.read("loss"), taken.read("both")

    assert devices.agreed(1, job) == (1, [1, 2])
