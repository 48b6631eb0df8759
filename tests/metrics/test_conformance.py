"""One tester for every torchmetrics metric, on 1 to 3 real ranks with uneven and empty shards.

Detection mAP runs with a stand-in for one torchvision function: see tests/torchvision_stand_in.py.
"""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC

from ray_syncval import SyncValError, validate
from tests.helpers import assert_close
from tests.metrics.conformance_cases import CASES, ROWS
from tests.torchvision_stand_in import torchvision_stand_in

BATCH = 12  # Four batches, of which the last is short.
# A number deals the batches over that many ranks. A tuple is each rank's own count of batches.
LAYOUTS = [1, 2, 3, (3, 1), (0, 3, 1), (0, 4)]


def arguments(case, start=0, stop=ROWS):
    parts = [column[start:stop] for column in case.columns]
    return tuple(torch.tensor(p.copy()) if isinstance(p, np.ndarray) else p for p in parts)


def job_for(layout):
    work = {
        name: (case.metric, [arguments(case, at, at + BATCH) for at in range(0, ROWS, BATCH)])
        for name, case in CASES.items()
    }

    def job(rank):
        results = {}
        for name, (metric, batches) in work.items():
            if presharded := isinstance(layout, tuple):
                batches = batches[sum(layout[:rank]) : sum(layout[: rank + 1])]
            try:
                with torchvision_stand_in():
                    results |= validate(
                        nn.Identity(),
                        batches,
                        {name: (metric, lambda output, _: output)},
                        step=lambda model, batch: (batch, None),
                        presharded=presharded,
                    )
            except SyncValError as error:
                results[name] = str(error)
        return results

    return job


@pytest.fixture(scope="module")
def results(ranks):
    return {
        layout: ranks.agreed(layout if isinstance(layout, int) else len(layout), job_for(layout))
        for layout in LAYOUTS
    }


def in_one_process(case):
    metric = case.metric.clone()
    with torchvision_stand_in():
        metric.update(*arguments(case))
        return metric.compute()


@pytest.mark.parametrize("name", CASES)
def test_a_metric_matches_its_reference_in_every_layout(results, name):
    case = CASES[name]
    expected = case.reference() if case.reference else in_one_process(case)
    for layout in LAYOUTS:
        found = results[layout][name]
        assert not isinstance(found, str), found
        assert_close(found, expected, case.tolerance)
        assert_close(found, results[1][name], 1e-12)


def test_map_on_3_and_1_images_with_different_box_counts(ranks):
    metric, (found, true), *_ = CASES["detection mAP"]
    images = [([found[i]], [true[i]]) for i in (2, 3, 4, 7)]

    def job(rank):
        with torchvision_stand_in():
            share = images[3:] if rank else images[:3]
            return validate(nn.Identity(), share, {"map": metric}, presharded=True)["map"]

    columns = tuple([image[side][0] for image in images] for side in (0, 1))
    expected = in_one_process(CASES["detection mAP"]._replace(columns=columns))
    assert 0 < expected["map"] < 1
    assert_close(ranks.agreed(2, job), expected, 1e-12)


def test_auroc_on_the_cpu_beside_a_default_group_that_takes_only_gpu_tensors(ranks):
    scores, flags = torch.rand(41, generator=torch.Generator().manual_seed(0)), torch.arange(41) % 2

    def job(rank):
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(1))
        loader = DataLoader(TensorDataset(scores, flags), 4)
        return validate(nn.Identity(), loader, {"auroc": BinaryAUROC()})["auroc"]

    assert ranks.agreed(2, job, backend="cuda:gloo") == pytest.approx(roc_auc_score(flags, scores))
