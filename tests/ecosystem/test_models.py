"""Other libraries' models, losses and metrics that communicate or keep state."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from ray_syncval import Collect, Mean, validate
from tests.helpers import class_loader, labelled, logged, network
from tests.pool import Pool


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


def by_torchmetrics(scores, labels):
    from torchmetrics.classification import BinaryAUROC

    metric = BinaryAUROC()
    metric.update(scores, labels)
    return metric.compute()


def by_monai(scores, labels):
    from monai.metrics import ROCAUCMetric

    metric = ROCAUCMetric()
    metric(scores[:, None], labels[:, None])
    return metric.aggregate()


def by_ignite(scores, labels):
    from ignite.metrics import ROC_AUC

    metric = ROC_AUC()
    metric.update((scores, labels))
    return metric.compute()


@pytest.fixture(scope="module")
def patient():
    """Ranks that have time to import large libraries."""
    pool = Pool(patience=180)
    yield pool
    pool.close()


@pytest.mark.parametrize(
    "auroc",
    [
        by_torchmetrics,
        pytest.param(by_monai, marks=needs("monai")),
        pytest.param(by_ignite, marks=needs("ignite")),
    ],
)
def test_a_library_s_metric_inside_compute(patient, auroc):
    def compute(rows):
        scores, labels = torch.tensor(np.array(rows)).T
        return float(auroc(scores, labels.long()))

    def pairs(output, target):
        return torch.stack([output[:, 0].sigmoid(), target == 0], dim=1)

    metrics = {"auroc": Collect(pairs, compute=compute)}
    inputs, target = labelled(23).tensors
    expected = roc_auc_score(target == 0, network()(inputs)[:, 0].detach())
    found = patient.agreed(2, lambda _: validate(network(), class_loader(23), metrics))
    assert found == pytest.approx({"auroc": expected})


@needs("sentence_transformers")
def test_sentence_transformers_loss_that_gathers_across_devices(patient):
    def job(gather):
        def run(rank):
            from sentence_transformers.sentence_transformer.losses import (
                MultipleNegativesRankingLoss,
            )

            loss = MultipleNegativesRankingLoss(nn.Identity(), gather_across_devices=gather)

            def of_batch(output, target):
                return loss.compute_loss_from_embeddings([output, output.roll(1, 1)], target)

            metrics = {"loss": Mean(of_batch, weight=lambda _, target: len(target))}
            return validate(network(), class_loader(24), metrics)

        return run

    message = patient.refusal(2, job(True))
    assert "Metric 'loss': it communicates" in message and "all_gather" in message
    batches = nn.functional.normalize(network()(labelled(24).tensors[0])).split(4)
    losses = [
        nn.functional.cross_entropy(20 * b @ b.roll(1, 1).T, torch.arange(4)) for b in batches
    ]
    assert patient.agreed(2, job(False)) == pytest.approx({"loss": sum(losses).item() / 6}, 1e-5)


def memory_and_events():
    from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, TGNMemory

    torch.manual_seed(0)
    memory = TGNMemory(5, 2, 4, 4, IdentityMessage(2, 4, 4), LastAggregator())
    memory.eval()
    columns = torch.randint(5, (24,)), torch.randint(5, (24,)), torch.arange(24), torch.rand(24, 2)
    return memory, list(zip(*(column.split(4) for column in columns), strict=True))


def remember(memory, events):
    before = memory(events[0])[0]
    memory.update_state(*events)
    return before.abs(), None


@needs("torch_geometric")
def test_pyg_s_memory_is_named_and_the_advice_gives_the_reference(patient):
    def job(rank, advised):
        memory, events = memory_and_events()
        data, metrics = [] if advised and rank else events, {"size": Mean(lambda size, _: size)}
        with logged() as messages:
            return validate(memory, data, metrics, step=remember, presharded=advised), messages

    _, [message] = patient.run(2, lambda rank: job(rank, False))[0]
    assert "'memory'" in message and "state-moves" in message
    memory, events = memory_and_events()
    with torch.no_grad():
        expected = torch.cat([remember(memory, batch)[0] for batch in events]).mean().item()
    assert patient.run(2, lambda rank: job(rank, True))[0][0] == pytest.approx({"size": expected})
