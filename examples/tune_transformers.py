"""Tune distilgpt2 on Python's own help texts with two workers a trial, and check the winner.

The texts differ in length, so a mean of batch losses is not the loss per token. The script reloads
the best checkpoint in this process, scores one text at a time without padding, and fails if that is
not the reported perplexity. To be quick on a CPU, it trains only the last block, for a few steps.

Needs, in a clone: pip install '.[transformers]', and the model from the Hugging Face Hub (350 MB).
"""

import math
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import ray
import torch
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


def train_loop(config: dict) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)
    train_set, val_set = load_data(tokenizer)
    arguments = TrainingArguments(
        output_dir="run",  # Relative, so that each trial has its own.
        use_cpu=True,  # Without it, Transformers does not join CPU workers into one job.
        learning_rate=config["lr"],
        max_steps=4,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_only_model=True,
        save_total_limit=1,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=train_set,
        eval_dataset=val_set,
        callbacks=[RayTrainReportCallback()],
    )
    trainer.train()


def perplexity_in_one_process(checkpoint: Checkpoint) -> float:
    with checkpoint.as_directory() as directory:
        model = AutoModelForCausalLM.from_pretrained(Path(directory, "checkpoint")).eval()
    log_probabilities = []
    for row in load_data(AutoTokenizer.from_pretrained(MODEL))[1]:
        ids = torch.tensor(row["input_ids"])
        with torch.no_grad():
            predicted = model(ids[None]).logits[0, :-1].double().log_softmax(1)
        log_probabilities += predicted.gather(1, ids[1:, None]).flatten().tolist()
    return math.exp(-sum(log_probabilities) / len(log_probabilities))


def main() -> int:
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            SyncValTrainer(train_loop, scaling_config=ScalingConfig(num_workers=2)),
            param_space={"lr": tune.grid_search([3e-4, 1e-5])},
            tune_config=tune.TuneConfig(metric="eval_loss", mode="min", reuse_actors=True),
            run_config=tune.RunConfig(
                storage_path=storage,
                checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            ),
        ).fit()
        best = results.get_best_result()
        perplexity = perplexity_in_one_process(best.checkpoint)
    ray.shutdown()

    reported = math.exp(best.metrics["eval_loss"])
    print(f"\nBest: lr={best.config['lr']}, step {best.metrics['step']}")
    print(f"  perplexity reported         {reported:.4f}")
    print(f"  checkpoint, text by text    {perplexity:.4f}")
    if results.errors or not math.isclose(reported, perplexity, rel_tol=1e-4):
        print("FAILED: a trial failed, or the checkpoint does not reproduce the reported score.")
        return 1
    print("The checkpoint reproduces the reported score.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
