"""The metrics of the conformance suite, each with its arguments and its reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torchmetrics as tm
from scipy import stats
from sklearn import metrics as sk
from torchmetrics import classification as c
from torchmetrics import (
    clustering,
    detection,
    image,
    regression,
    retrieval,
    segmentation,
    text,
    wrappers,
)
from torchmetrics.detection.mean_ap import MeanAveragePrecision

from tests.torchvision_stand_in import torchvision_stand_in

ROWS = 43
_random = np.random.default_rng(0)
LABEL = _random.integers(4, size=ROWS)
PROBS = _random.dirichlet(np.ones(4), ROWS)
GUESS = PROBS.argmax(1)
FLAG = _random.integers(2, size=ROWS)
SCORE = (_random.random(ROWS) + 0.3 * FLAG) / 1.3
FLAGS = _random.integers(2, size=(ROWS, 3))
SCORES = _random.random((ROWS, 3))
TRUE = np.sort(_random.random(ROWS)) * 9 + 1  # Sorted, so that no two shards are alike.
PRED = TRUE + _random.random(ROWS) * 2 - 0.8
PAIRS = np.stack([PRED, SCORE], 1), np.stack([TRUE, PROBS[:, 0]], 1)
QUERY = np.arange(ROWS) % 4  # Each query's rows lie on several ranks.
SAID = [" ".join(_random.choice(list("abcd"), _random.integers(3, 9))) for _ in range(ROWS)]
HEARD = [line.replace("a b", "c").replace("d d", "d a d") for line in SAID]
PICTURES = _random.random((2, ROWS, 1, 12, 12))
SEGMENTS = _random.integers(2, size=(ROWS, 4, 4, 2))
SEGMENTED = np.where(_random.random(SEGMENTS.shape) < 0.1, 1 - SEGMENTS, SEGMENTS)
TOKENS = _random.integers(4, size=(ROWS, 1))


def _boxes():
    found, true = [], []
    for row in range(ROWS):
        count = row % 4  # Some images have no box.
        corners = _random.random((count, 2)) * 100
        boxes = torch.tensor(np.hstack([corners, corners + 40]), dtype=torch.float32)
        labels = torch.tensor(_random.integers(2, size=count))
        true.append({"boxes": boxes, "labels": labels})
        kept = slice(row % 2, None)
        moved = boxes + torch.tensor(_random.random((count, 4)) * 9, dtype=torch.float32)
        scores = torch.tensor(_random.random(count).round(1))  # Ties make the order matter.
        found.append({"boxes": moved[kept], "labels": labels[kept], "scores": scores[kept]})
    return found, true


def _by_query(score):
    return np.mean([score(FLAG[q == QUERY], SCORE[q == QUERY]) for q in range(4)])


class Case(NamedTuple):
    metric: Any
    columns: tuple  # The arguments of `update`, each with one item a row.
    reference: Callable[[], Any] | None = None  # None: torchmetrics itself, in one process.
    # For metrics that torchmetrics computes in float32 whatever their states are.
    tolerance: float = 1e-12


FLOAT32 = 1e-6
MULTI, BINARY, REAL = (PROBS, LABEL), (SCORE, FLAG), (PRED, TRUE)
with torchvision_stand_in():
    _MAP = MeanAveragePrecision(iou_thresholds=[0.5, 0.75], rec_thresholds=[0.1, 0.3, 0.5])

CASES = {
    "accuracy": Case(
        c.MulticlassAccuracy(4, average="micro"), MULTI, lambda: sk.accuracy_score(LABEL, GUESS)
    ),
    "top 2": Case(
        c.MulticlassAccuracy(4, top_k=2, average="micro"),
        MULTI,
        lambda: sk.top_k_accuracy_score(LABEL, PROBS, k=2),
    ),
    "macro F1": Case(
        c.MulticlassF1Score(4), MULTI, lambda: sk.f1_score(LABEL, GUESS, average="macro")
    ),
    "recall by class": Case(
        c.MulticlassRecall(4, average=None),
        MULTI,
        lambda: sk.recall_score(LABEL, GUESS, average=None),
    ),
    "confusion matrix": Case(
        c.MulticlassConfusionMatrix(4), MULTI, lambda: sk.confusion_matrix(LABEL, GUESS)
    ),
    "kappa": Case(
        c.MulticlassCohenKappa(4), MULTI, lambda: sk.cohen_kappa_score(LABEL, GUESS), FLOAT32
    ),
    "Matthews": Case(
        c.MulticlassMatthewsCorrCoef(4), MULTI, lambda: sk.matthews_corrcoef(LABEL, GUESS), FLOAT32
    ),
    "Jaccard": Case(
        c.MulticlassJaccardIndex(4),
        MULTI,
        lambda: sk.jaccard_score(LABEL, GUESS, average="macro"),
        FLOAT32,
    ),
    "AUROC": Case(c.BinaryAUROC(), BINARY, lambda: sk.roc_auc_score(FLAG, SCORE), FLOAT32),
    "multiclass AUROC": Case(
        c.MulticlassAUROC(4),
        MULTI,
        lambda: sk.roc_auc_score(LABEL, PROBS, multi_class="ovr"),
        FLOAT32,
    ),
    "binned ROC": Case(c.BinaryROC(thresholds=200), BINARY, None, FLOAT32),
    "average precision": Case(
        c.BinaryAveragePrecision(), BINARY, lambda: sk.average_precision_score(FLAG, SCORE), FLOAT32
    ),
    "binned log AUC": Case(c.BinaryLogAUC(thresholds=9), BINARY, None, FLOAT32),
    "IoU with inferred classes": Case(
        segmentation.MeanIoU(per_class=True), (SEGMENTED, SEGMENTS), None, FLOAT32
    ),
    "calibration": Case(c.BinaryCalibrationError(), BINARY),
    "multilabel F1": Case(
        c.MultilabelF1Score(3),
        (SCORES, FLAGS),
        lambda: sk.f1_score(FLAGS, SCORES > 0.5, average="macro"),
    ),
    "accuracy by row": Case(
        c.BinaryAccuracy(multidim_average="samplewise"),
        (SCORES, FLAGS),
        lambda: ((SCORES > 0.5) == FLAGS).mean(1),
        FLOAT32,
    ),
    "MSE": Case(tm.MeanSquaredError(), REAL, lambda: sk.mean_squared_error(TRUE, PRED)),
    "MAE": Case(tm.MeanAbsoluteError(), REAL, lambda: sk.mean_absolute_error(TRUE, PRED)),
    "MAPE": Case(
        tm.MeanAbsolutePercentageError(),
        REAL,
        lambda: sk.mean_absolute_percentage_error(TRUE, PRED),
    ),
    "R2": Case(tm.R2Score(), REAL, lambda: sk.r2_score(TRUE, PRED)),
    "explained variance": Case(
        tm.ExplainedVariance(), REAL, lambda: sk.explained_variance_score(TRUE, PRED)
    ),
    "Pearson": Case(tm.PearsonCorrCoef(), REAL, lambda: stats.pearsonr(PRED, TRUE)[0]),
    "concordance": Case(regression.ConcordanceCorrCoef(), REAL, None, FLOAT32),
    "Spearman": Case(tm.SpearmanCorrCoef(), REAL, lambda: stats.spearmanr(PRED, TRUE)[0], FLOAT32),
    "Kendall": Case(
        tm.KendallRankCorrCoef(), REAL, lambda: stats.kendalltau(PRED, TRUE)[0], FLOAT32
    ),
    "KL divergence": Case(
        tm.KLDivergence(),
        (PROBS, PROBS[::-1]),
        lambda: stats.entropy(PROBS.T, PROBS[::-1].T).mean(),
    ),
    "retrieval MAP": Case(
        retrieval.RetrievalMAP(),
        (*BINARY, QUERY),
        lambda: _by_query(sk.average_precision_score),
        FLOAT32,
    ),
    "retrieval NDCG": Case(
        retrieval.RetrievalNormalizedDCG(),
        (*BINARY, QUERY),
        lambda: _by_query(lambda true, score: sk.ndcg_score([true], [score])),
        FLOAT32,
    ),
    "retrieval MRR": Case(retrieval.RetrievalMRR(), (*BINARY, QUERY)),
    "word error rate": Case(text.WordErrorRate(), (HEARD, SAID), None, FLOAT32),
    "BLEU": Case(text.BLEUScore(2), (HEARD, [[line] for line in SAID]), None, FLOAT32),
    "edit distances": Case(text.EditDistance(reduction="none"), (HEARD, SAID)),
    "perplexity": Case(
        text.Perplexity(),
        (np.log(PROBS)[:, None], TOKENS),
        lambda: np.exp(sk.log_loss(TOKENS[:, 0], PROBS)),
    ),
    "detection mAP": Case(_MAP, _boxes()),
    "panoptic quality": Case(
        detection.PanopticQuality({0}, {1}), (SEGMENTED, SEGMENTS), None, FLOAT32
    ),
    "mutual information": Case(
        clustering.MutualInfoScore(),
        (GUESS, LABEL),
        lambda: sk.mutual_info_score(LABEL, GUESS),
        FLOAT32,
    ),
    "PSNR": Case(image.PeakSignalNoiseRatio(data_range=1.0), tuple(PICTURES), None, FLOAT32),
    "maximum": Case(tm.MaxMetric(), (PRED,), PRED.max, FLOAT32),
    "concatenation": Case(tm.CatMetric(), (PRED,), lambda: PRED, FLOAT32),
    "classwise wrapper": Case(
        wrappers.ClasswiseWrapper(c.MulticlassF1Score(4, average=None), list("abcd"), prefix="f1_"),
        MULTI,
        lambda: {
            f"f1_{name}": f1
            for name, f1 in zip("abcd", sk.f1_score(LABEL, GUESS, average=None), strict=True)
        },
    ),
    "multioutput wrapper": Case(
        wrappers.MultioutputWrapper(tm.R2Score(), 2),
        PAIRS,
        lambda: sk.r2_score(PAIRS[1], PAIRS[0], multioutput="raw_values"),
    ),
    "arithmetic": Case(
        tm.MeanSquaredError() / tm.MeanAbsoluteError(),
        REAL,
        lambda: sk.mean_squared_error(TRUE, PRED) / sk.mean_absolute_error(TRUE, PRED),
    ),
    "collection": Case(
        tm.MetricCollection({"p": c.BinaryPrecision(), "r": c.BinaryRecall()}, prefix="val_"),
        BINARY,
        lambda: {
            "val_p": sk.precision_score(FLAG, SCORE > 0.5),
            "val_r": sk.recall_score(FLAG, SCORE > 0.5),
        },
    ),
}
