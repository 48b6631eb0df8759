"""An epoch of a Transformers `Trainer`, evaluation included: with our default, and without."""

import tempfile
from contextlib import nullcontext
from typing import Any

import torch

from benchmarks.harness.answers import Answer
from benchmarks.harness.findings import OURS, Findings, Target, duration, ratio
from benchmarks.harness.race import Laps, Stopwatch, race
from benchmarks.harness.ranks import on_ranks

_USUAL = "The Trainer's own"
_AGAIN = "The Trainer's own again, to show the noise"
_BATCH = 8


def _trainer(directory: str, rows: int) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config: Any = transformers.BertConfig
    model: Any = transformers.BertForSequenceClassification
    data = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(100, (rows, 32))]
    arguments = transformers.TrainingArguments(
        directory,
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=_BATCH,
        per_device_eval_batch_size=_BATCH,
        eval_strategy="epoch",
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    trainer: Any = transformers.Trainer(
        model(config(vocab_size=100, num_hidden_layers=2, **sizes)),
        arguments,
        train_dataset=data,
        eval_dataset=data[: rows // 4 + 3],
        compute_metrics=lambda seen: {"hits": (seen.predictions.argmax(1) == seen.label_ids).sum()},
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _measure(rows: int, rounds: int) -> Laps:
    from ray_syncval.transformers._trainer import in_worker

    def epoch(watch: Stopwatch, ours: bool = False) -> Answer:
        block = in_worker(exact=True) if ours else nullcontext()
        with tempfile.TemporaryDirectory() as directory, block:
            trainer = _trainer(directory, rows)
            watch.start()
            loss = trainer.train().training_loss
            watch.stop()
        return {"loss": loss, "hits": trainer.state.log_history[0]["eval_hits"]}

    contenders = {OURS: lambda watch: epoch(watch, ours=True), _USUAL: epoch, _AGAIN: epoch}
    return race(contenders, epoch(Stopwatch()), rounds, warm_up=False)


def run(quick: bool) -> Findings:
    rows, rounds = (32, 1) if quick else (1024, 11)
    laps = on_ranks(2, _measure, rows, rounds)
    return Findings(
        f"An epoch in Transformers: a small BERT, {rows:,} rows and a quarter to evaluate, 2 ranks",
        ["", "Time", "Against the Trainer's own"],
        [
            [name, duration(seconds), ratio(laps.ratio(name, _USUAL))]
            for name, seconds in laps.medians().items()
        ],
        [Target("Transformers, an epoch against its own", laps.ratio(OURS, _USUAL), 1.05)],
    )
