"""Tune distilgpt2 on Python's own help texts with two workers a trial, and check the winner.

The texts differ in length, so a mean of batch losses would depend on the batches. The script loads
the best checkpoint in this process, has the Trainer alone evaluate all texts as one batch, and
fails if that is not the reported loss. To be quick on a CPU, it trains only the last block.

Needs, in a clone: pip install '.[transformers]', and the model from the Hugging Face Hub (350 MB).
"""

import math
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import ray
from ray import tune
from ray.train import Checkpoint, ScalingConfig

from ray_syncval import SyncValTrainer

# isort: split
from ray.train.huggingface.transformers import RayTrainReportCallback
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

MODEL = "distilbert/distilgpt2"
VALIDATION_ROWS = 11


def load_data(tokenizer) -> tuple[list[dict], list[dict]]:
    paragraphs = (" ".join(text.split()) for text in topics["types"].split("\n\n"))
    texts = [text for text in paragraphs if 30 < len(text) < 160 and text.endswith(".")]
    rows = [{"input_ids": ids} for ids in tokenizer(texts)["input_ids"]]
    return rows[VALIDATION_ROWS:], rows[:VALIDATION_ROWS]


def make_trainer(model, directory: str, **settings) -> Trainer:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    train_set, val_set = load_data(tokenizer)
    arguments = TrainingArguments(
        output_dir=directory,
        use_cpu=True,  # Without it, Transformers does not join CPU workers into one job.
        disable_tqdm=True,
        report_to="none",
        **settings,
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return Trainer(model, arguments, collator, train_set, val_set)


def train_loop(config: dict) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)
    trainer = make_trainer(
        model,
        "run",  # Relative, so that each trial has its own.
        learning_rate=config["lr"],
        max_steps=2,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_only_model=True,
    )
    trainer.add_callback(RayTrainReportCallback())
    trainer.train()


def loss_in_one_process(checkpoint: Checkpoint, scratch: str) -> float:
    with checkpoint.as_directory() as directory:
        model = AutoModelForCausalLM.from_pretrained(Path(directory, "checkpoint"))
    trainer = make_trainer(model, scratch, per_device_eval_batch_size=VALIDATION_ROWS)
    return trainer.evaluate()["eval_loss"]


def main() -> int:
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            SyncValTrainer(train_loop, scaling_config=ScalingConfig(num_workers=2)),
            param_space={"lr": tune.grid_search([3e-4, 1e-5])},
            tune_config=tune.TuneConfig(metric="eval_loss", mode="min", reuse_actors=True),
            run_config=tune.RunConfig(storage_path=storage),
        ).fit()
        best = results.get_best_result()
        alone = loss_in_one_process(best.checkpoint, storage)
    ray.shutdown()

    reported = best.metrics["eval_loss"]
    print(f"\nBest: lr={best.config['lr']}, step {best.metrics['step']}")
    print(f"  eval_loss reported {reported:.5f}, in one process {alone:.5f}")
    if results.errors or not math.isclose(reported, alone, rel_tol=1e-5):
        print("FAILED: a trial failed, or the checkpoint does not reproduce the reported score.")
        return 1
    print("The checkpoint reproduces the reported score.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
