"""Other libraries' metrics give their own one-process result, or a refusal whose advice does."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from ignite import metrics as ignite
from monai import metrics as monai
from monai.data import MetaTensor
from sklearn import metrics as sklearn
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torcheval import metrics as torcheval

from ray_syncval import ByGroup, Collect, Mean, SetupError, Sum, Whole, validate
from tests.helpers import assert_close, logged
from tests.metrics.scoring import LABELS, LOGITS, batches_of, dealt, loader, on_ranks, score

_generator = torch.Generator().manual_seed(0)
SAID, TRUE = (torch.rand(2, 23, 2, 6, 6, generator=_generator) > 0.4).float()
TRUE[5, 1] = 0  # A class that is absent from one image.
SCORES, BINARY = LOGITS[:, 0].sigmoid().float(), (LABELS > 0).long()
IMAGES, CLASSES, RANKING = (SAID, TRUE), (LOGITS.float(), LABELS), (SCORES, BINARY)

MONAI = {
    "f1": (partial(monai.ConfusionMatrixMetric, metric_name="f1 score"), IMAGES),
    "two": (partial(monai.ConfusionMatrixMetric, metric_name=["precision", "recall"]), IMAGES),
    "dice": (monai.DiceMetric, IMAGES),
    "dice by class": (partial(monai.DiceMetric, reduction="mean_batch"), IMAGES),
    "dice by image": (partial(monai.DiceMetric, reduction="mean_channel"), IMAGES),
    "iou": (monai.MeanIoU, IMAGES),
    "generalized": (monai.GeneralizedDiceScore, IMAGES),
    "rmse": (monai.RMSEMetric, IMAGES),
    "auc": (monai.ROCAUCMetric, RANKING),
}
TORCHEVAL = {
    "f1": (partial(torcheval.MulticlassF1Score, num_classes=3, average="macro"), CLASSES),
    "matrix": (partial(torcheval.MulticlassConfusionMatrix, 3), CLASSES),
    "ranks": (torcheval.ReciprocalRank, CLASSES),
    "auroc": (torcheval.BinaryAUROC, RANKING),
    "binned": (torcheval.BinaryBinnedAUPRC, RANKING),
    "top": (partial(torcheval.RetrievalPrecision, k=5), RANKING),
    "r2": (torcheval.R2Score, (SCORES, BINARY.float())),
    "mse": (
        partial(torcheval.MeanSquaredError, multioutput="raw_values"),
        (SAID[:, 0, 0], TRUE[:, 0, 0]),
    ),
}


def aggregated(metric, *rows):
    metric(*rows)
    result = metric.aggregate()
    return np.squeeze(torch.stack(result) if isinstance(result, list) else np.asarray(result))


@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize(("make", "rows"), MONAI.values(), ids=MONAI)
def test_monai(make, rows, size):
    assert_close(dealt(make(), batches_of(*rows), size), aggregated(make(), *rows), 1e-6)


@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize(("make", "rows"), TORCHEVAL.values(), ids=TORCHEVAL)
def test_torcheval(make, rows, size):
    assert_close(dealt(make(), batches_of(*rows), size), make().update(*rows).compute(), 1e-6)


def test_on_real_ranks_the_users_objects_are_neither_read_nor_changed(ranks):
    def job(rank):
        f1, dice, mse = MONAI["f1"][0](), monai.DiceMetric(), torcheval.MeanSquaredError()
        dice(TRUE[:1], TRUE[:1])
        mse.update(torch.ones(1), torch.zeros(1))
        before = repr(copy.deepcopy([vars(f1), dice._buffers, mse.state_dict()]))
        flat = mse, lambda output, target: (output.flatten(), target.flatten())
        found = validate(
            nn.Identity(),
            loader(*IMAGES),
            {"f1": f1, "dice": dice, "mse": flat},
            step=lambda _, batch: tuple(map(MetaTensor, batch)),
        )
        assert repr([vars(f1), dice._buffers, mse.state_dict()]) == before
        return found

    hits = (SAID * TRUE).sum()
    expected = {
        "f1": 2 * hits / (SAID.sum() + TRUE.sum()),
        "dice": aggregated(monai.DiceMetric(), *IMAGES),
        "mse": (SAID != TRUE).double().mean(),
    }
    assert_close(ranks.agreed(2, job), expected, 1e-6)


def test_by_group():
    def key(_, target):
        return target.flatten(1)[:, 0].long()

    dice = dealt(ByGroup(monai.DiceMetric(), key), batches_of(*IMAGES), 7)["groups"]
    error = torcheval.MeanSquaredError(), lambda *batch: tuple(x.flatten() for x in batch)
    errors = dealt(ByGroup(error, key), batches_of(*IMAGES), 7)["groups"]
    for group in (0, 1):
        said, true = (each[key(SAID, TRUE) == group] for each in IMAGES)
        assert_close(dice[str(group)], aggregated(monai.DiceMetric(), said, true), 1e-6)
        assert_close(errors[str(group)], (said != true).double().mean(), 1e-6)


@pytest.mark.parametrize("wrap", [Mean, Sum, Whole, lambda metric: metric.__call__])
@pytest.mark.parametrize("name", ["f1", "dice"])
def test_a_wrapped_monai_metric_is_not_taken_for_a_function(name, wrap):
    metric = MONAI[name][0]()
    with pytest.raises(SetupError, match=r"accumulates across calls.*Metric itself"):
        dealt(wrap(metric), batches_of(*IMAGES))
    assert metric.get_buffer() is None


def test_a_wrapped_one_whose_result_is_the_mean_of_its_rows_keeps_that_value():
    with logged() as messages:
        found = dealt(Mean(monai.MSEMetric()), batches_of(*IMAGES))
    assert_close(found, (SAID != TRUE).double().mean(), 1e-6)
    assert not messages


def test_shuffled_graphs_are_collected_in_dataset_order(ranks):
    graphs = [Data(torch.rand(1 + row % 4, 2), y=torch.tensor([row % 2])) for row in range(23)]
    data = GraphLoader(graphs, 4, sampler=[row * 7 % 23 for row in range(23)])

    def job(rank):
        def step(_, batch):
            return batch.x[batch.ptr[:-1], 0], batch.y

        return validate(nn.Identity(), data, {"x": Collect(lambda output, _: output)}, step=step)

    assert ranks.agreed(2, job)["x"] == [graph.x[0, 0].item() for graph in graphs]


def test_torchevals_update_and_its_windows_are_refused():
    with pytest.raises(SetupError, match="Pass the MulticlassAccuracy itself"):
        score(torcheval.MulticlassAccuracy().update)
    with pytest.raises(SetupError, match=r"only the last batches.*Whole"):
        score(torcheval.WindowedMeanSquaredError())


def test_ignite_is_refused_and_whole_scores_it(ranks):
    for metric in (ignite.Accuracy(), ignite.Fbeta(1.0)):
        with pytest.raises(SetupError, match=r"accumulates across calls.*Whole\(fn\)"):
            score(metric)

    def accuracy(output, target):
        metric = ignite.Accuracy()
        metric.update((output, target))
        return metric.compute()

    expected = sklearn.accuracy_score(LABELS, LOGITS.argmax(1))
    assert on_ranks(ranks, Whole(accuracy)) == (pytest.approx(expected), [])


def test_keras_is_refused_and_whole_scores_it():
    keras = pytest.importorskip("tf_keras")

    def arrays(output, target):
        return target.numpy(), output.numpy()

    def recall(output, target):
        return float(keras.metrics.Recall()(*arrays(output, target)))

    for metric in (keras.metrics.Recall(), Sum(keras.metrics.Recall())):
        with pytest.raises(SetupError, match=r"accumulates? across calls.*Whole\(fn\)"):
            dealt((metric, arrays), batches_of(*RANKING))
    expected = sklearn.recall_score(BINARY, SCORES > 0.5)
    assert dealt(Whole(recall), batches_of(*RANKING)) == pytest.approx(expected)


def test_a_macro_f1_is_advised_to_use_whole_which_gives_the_reference(ranks):
    def f1(output, target):
        return sklearn.f1_score(target, output.argmax(1), average="macro")

    assert "such as an F1 or an AUROC, pass Whole(fn)" in ranks.refusal(2, lambda rank: score(f1))
    assert on_ranks(ranks, Whole(f1)) == (f1(LOGITS.numpy(), LABELS.numpy()), [])


@pytest.mark.parametrize(("name", "size", "rows"), [("dice", 2, 23), ("auc", 3, 7)])
def test_a_monai_metric_in_lightning_counts_each_row_once(ranks, name, size, rows):
    from tests.lightning.modules import as_on_one_device, module_of, pl, trainer_of

    make, columns = MONAI[name]

    def job():
        def end(self):
            self.log_dict({"score": float(self.metric.aggregate()), "rows": len(self.metric)})
            self.metric.reset()

        def step(self, batch):
            self.metric(y_pred=batch[0], y=batch[1])

        module = module_of(pl, None, end, metric=make())
        type(module).validation_step = step
        data = DataLoader(TensorDataset(*(each[:rows] for each in columns)), 4)
        trainer = trainer_of(pl)
        return [trainer.validate(module, data, verbose=False)[0] for _ in range(2)]

    assert as_on_one_device(ranks, size, job)[1]["rows"] == rows
