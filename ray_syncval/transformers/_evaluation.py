# mypy: allow-untyped-calls
"""One pass of `validate` over a Trainer's own `prediction_step`."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer, find_batch_size

from ray_syncval._api.scoring import validate
from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import replaced
from ray_syncval._metrics.collect import Collect
from ray_syncval._metrics.means import Sum
from ray_syncval._ray.worker.transformers import ray_batches_in
from ray_syncval._tensors.batches import plain
from ray_syncval.transformers._tokens import IGNORED, TokenCounter


class _Scored(NamedTuple):
    loss: torch.Tensor | None
    weight: int  # How many tokens or rows the loss is the mean of.
    rows: int
    kept: dict[str, Any]  # What `compute_metrics` gets, by the names of `EvalPrediction`.


class _Outcome:
    """No container, so that its arrays reach the ranks as they are, and not as lists."""

    def __init__(self, scores: dict[str, Any], arrays: dict[str, Any]) -> None:
        self.scores = scores
        self.arrays = arrays


class Evaluation:
    def __init__(
        self, trainer: Any, loss_only: bool, ignore_keys: list[str] | None, predicts: bool
    ) -> None:
        self._trainer = trainer
        self._predicts = predicts
        self._loss_only = loss_only
        self._ignore_keys = ignore_keys
        self._counter = TokenCounter(trainer)
        self._tokens: int | None = None
        self.has_gathered = False  # Whether a step has asked for the other ranks' values.

    def run(self, loader: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scores, and the other fields of an `EvalLoopOutput`."""
        trainer = self._trainer
        metrics: dict[str, Any] = {
            "total": Sum(lambda batch, _: _total(batch)),
            "weight": Sum(lambda batch, _: 0 if batch.loss is None else batch.weight),
            "with_loss": Sum(lambda batch, _: int(batch.loss is not None)),
            "rows": Sum(lambda batch, _: batch.rows),
        }
        if not self._loss_only:
            metrics["computed"] = Collect(lambda batch, _: [batch.kept], compute=self._compute)
        model = trainer.model_wrapped
        shard = ray_batches_in(loader)
        with self._as_one_process():
            found = validate(
                trainer.model if isinstance(model, torch.nn.DataParallel) else model,
                loader if shard is None else shard,
                metrics,
                step=self._step,
                presharded=False if shard is None else None,
                progress=not trainer.args.disable_tqdm,
                # To return all predictions is the purpose of `predict`, whatever their size.
                max_exchange_bytes=sys.maxsize if self._predicts else None,
            )
        outcome = found.get("computed", _Outcome({}, {}))
        scores = dict(outcome.scores)
        if found["with_loss"]:
            if not found["weight"] and not self._predicts:
                raise SetupError("The evaluation data has no token to score, so there is no loss.")
            scores["loss"] = found["total"] / found["weight"] if found["weight"] else math.nan
        return scores, {**outcome.arrays, "num_samples": found["rows"]}

    @contextmanager
    def _as_one_process(self) -> Iterator[None]:
        """Ranks take unequal numbers of steps, so a step must not wait for the others."""
        trainer = self._trainer
        names = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")
        collectives: dict[str, Any] = dict.fromkeys(names, self._own)
        with (
            replaced(trainer.accelerator, **collectives),
            replaced(trainer.args, average_tokens_across_devices=False),
            replaced(trainer, _get_num_items_in_batch=self._items),
        ):
            yield

    def _own(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        self.has_gathered = True
        return value

    def _items(self, batches: Any, device: Any) -> torch.Tensor | None:
        return None if self._tokens is None else torch.tensor(self._tokens, device=device)

    def _step(self, model: Any, batch: Any) -> tuple[_Scored, None]:
        trainer = self._trainer
        rows = find_batch_size(batch) or 1
        self._tokens = self._counter.count(model, batch)
        loss, logits, labels = trainer.prediction_step(
            model, dict(batch), self._loss_only, ignore_keys=self._ignore_keys
        )
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        kept = {"predictions": logits, "label_ids": labels}
        if "loss" in trainer.args.include_for_metrics and loss is not None:
            kept["losses"] = loss.repeat(rows)
        if "inputs" in trainer.args.include_for_metrics:
            main = getattr(trainer.model, "main_input_name", "input_ids")
            kept["inputs"] = dict(batch) if trainer.args.batch_eval_metrics else batch[main]
        return _Scored(loss, rows if self._tokens is None else self._tokens, rows, kept), None

    def _compute(self, batches: list[dict[str, Any]]) -> _Outcome:
        trainer = self._trainer
        by_batch = trainer.args.batch_eval_metrics
        names = ["predictions", "label_ids"] if self._predicts else []
        arrays = {name: self._joined(batches, name) for name in (names if by_batch else batches[0])}
        scores = {}
        is_labelled = all(batches[0][name] is not None for name in ("predictions", "label_ids"))
        if trainer.compute_metrics is not None and is_labelled:
            if by_batch:
                for batch in batches:
                    is_last = batch is batches[-1]
                    scores = trainer.compute_metrics(
                        EvalPrediction(**batch), compute_result=is_last
                    )
            else:
                scores = trainer.compute_metrics(EvalPrediction(**arrays))
        return _Outcome(plain(scores), {name: arrays[name] for name in names})

    def _joined(self, batches: list[dict[str, Any]], name: str) -> Any:
        if batches[0][name] is None:
            return None
        joined = EvalLoopContainer(self._trainer.args.eval_do_concat_batches, padding_index=IGNORED)
        for batch in batches:
            joined.add(batch[name])
        return joined.get_arrays()


def _total(batch: _Scored) -> Any:
    """The sum of a batch's losses. Without a token to score, its mean is NaN."""
    return batch.loss.double() * batch.weight if batch.loss is not None and batch.weight else 0.0
