"""A whole job: fine-tune a pretrained encoder under ASHA, for the sake of its worst topic.

The loop logs its loss at every step and saves a moving average, which the trainer scores on two
sets. One trial fails on purpose, with a traceback, and resumes. The script fails if the winner's
checkpoint does not reproduce its scores in one process. The reviews are made up, from templates.
"""

import itertools
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import ray
import ray.train
import ray.train.torch
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from sklearn.metrics import log_loss
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

from ray_syncval import (
    ByGroup,
    SyncValTrainer,
    load_checkpoint,
    log,
    save_checkpoint,
)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EPOCHS = 3
RATES = [1e-3, 1e-5]
SCORE = "new_words/by_topic/max"
TOPICS = {
    "film": ["the plot", "the acting", "the ending", "the music"],
    "food": ["the soup", "the bread", "the dessert"],
    "hotel": ["the room", "the view"],
}
FORMS = ["{} was {}.", "I found {} {}.", "All in all, {} is {}.", "We thought {} really {}."]
# For each label: negative, then positive. "okay" is in both, so no model gets a loss near 0.
WORDS = [["bad", "awful", "poor", "dull", "okay"], ["good", "great", "lovely", "superb", "okay"]]
NEW_WORDS = [["terrible", "dreadful", "okay"], ["wonderful", "excellent", "okay"]]


def reviews(words: list[list[str]]) -> list[tuple]:
    rows = [
        (form.format(thing, word), {"label": label, "topic": topic})
        for (topic, things), label, form in itertools.product(TOPICS.items(), (0, 1), FORMS)
        for thing, word in itertools.product(things, words[label])
    ]
    random.Random(0).shuffle(rows)
    texts, targets = zip(*rows, strict=True)
    tokens = AutoTokenizer.from_pretrained(MODEL)(list(texts), padding=True, return_tensors="pt")
    return [({k: v[i] for k, v in tokens.items()}, each) for i, each in enumerate(targets)]


def make_model() -> nn.Module:
    """The first two layers are enough for these reviews, and quick on a CPU."""
    logging.set_verbosity_error()  # It would list the other layers as unused.
    logging.disable_progress_bar()
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_hidden_layers=2)
    model.base_model.embeddings.requires_grad_(False)
    return model


def step(model: nn.Module, batch: tuple) -> tuple:
    return model(**batch[0]).logits, batch[1]


def row_losses(logits: torch.Tensor, target: dict) -> torch.Tensor:
    return nn.functional.cross_entropy(logits, target["label"], reduction="none")


def train_loop(config: dict) -> None:
    torch.manual_seed(0)
    net = make_model().train()
    model = ray.train.torch.prepare_model(net)
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    # The trainer scores what is saved as `model`, so that name goes to the average.
    state = {"model": average, "trained": model, "optimizer": optimizer}
    start = load_checkpoint(**state).get("epoch", 0)

    loader = ray.train.torch.prepare_data_loader(DataLoader(config["train_set"], batch_size=16))
    for epoch in range(start, EPOCHS):
        if config["lr"] == RATES[0] and epoch == 1 and start == 0:
            raise RuntimeError("A failure on purpose, to show the resume.")
        for batch in loader:
            optimizer.zero_grad()
            loss = row_losses(*step(model, batch)).mean()
            loss.backward()
            optimizer.step()
            average.update_parameters(net)
            log({"train_loss": loss})
        ray.train.report({"resumed_at": start}, save_checkpoint(**state, epoch=epoch + 1))


def score_in_one_process(model: nn.Module, rows: list[tuple]) -> list[float]:
    """The loss, and that of the worst topic, by scikit-learn."""
    with torch.no_grad():
        logits, target = step(model.eval(), next(iter(DataLoader(rows, len(rows)))))
    chances, labels = logits.double().softmax(1).numpy(), target["label"].numpy()
    masks = [np.array(target["topic"]) == topic for topic in TOPICS]
    worst = max(log_loss(labels[mask], chances[mask], labels=[0, 1]) for mask in masks)
    return [log_loss(labels, chances), worst]


def main() -> int:
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    seen = reviews(WORDS)
    sets = {"val": seen[:61], "new_words": reviews(NEW_WORDS)[:75]}
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            SyncValTrainer(
                train_loop,
                train_loop_config={"train_set": seen[61:]},
                scaling_config=ray.train.ScalingConfig(num_workers=2),
                val_data={name: DataLoader(rows, batch_size=16) for name, rows in sets.items()},
                val_step=step,
                val_metrics={
                    "loss": row_losses,
                    "by_topic": ByGroup(row_losses, lambda logits, target: target["topic"]),
                },
            ),
            param_space={"lr": tune.grid_search(RATES)},
            tune_config=tune.TuneConfig(
                metric=SCORE,
                mode="min",
                scheduler=ASHAScheduler(max_t=EPOCHS, reduction_factor=2),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=storage,
                failure_config=tune.FailureConfig(max_failures=1),
                checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            ),
        ).fit()
        best = results.get_best_result()
        model = make_model()
        epoch = load_checkpoint(best.checkpoint, model=model)["epoch"]
        logged = sum(len(f.read_text().splitlines()) for f in Path(best.path).glob("log-*.jsonl"))
        resumed = any(result.metrics["resumed_at"] for result in results)
    ray.shutdown()

    print(f"\nBest: lr={best.config['lr']}, epoch {epoch}, with {logged} training losses logged")
    same = True
    for name, rows in sets.items():
        reported = [best.metrics[name]["loss"], best.metrics[name]["by_topic"]["max"]]
        reference = score_in_one_process(model, rows)
        same &= np.allclose(reported, reference, rtol=1e-5)
        for source, (loss, worst) in [("reported", reported), ("scikit-learn", reference)]:
            print(f"  {name:<10} {source:<13} loss {loss:.6f}, worst topic {worst:.6f}")
    learned = best.metrics["new_words"]["loss"] < 0.6  # Guessing gives 0.69.
    if results.errors or not (resumed and logged and learned and same):
        print("FAILED: a trial did not resume, log or learn, or the checkpoint gives other scores.")
        return 1
    print("The checkpoint reproduces the reported score.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
