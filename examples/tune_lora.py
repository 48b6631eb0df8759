"""Tune LoRA on distilgpt2 with TRL's `SFTTrainer`, with two workers a trial, and check the winner.

The validation texts do not divide evenly between the workers. The script loads the best adapter in
this process, has TRL alone evaluate it, and fails if that gives another loss or token accuracy.

Needs, in a clone: pip install '.[transformers]' trl peft, and the model from the Hugging Face Hub
(350 MB).
"""

import math
import os
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import ray
from ray import tune
from ray.train import Checkpoint, ScalingConfig

from ray_syncval import SyncValTrainer

# isort: split
from datasets import Dataset
from peft import LoraConfig, PeftModel
from ray.train.huggingface.transformers import RayTrainReportCallback
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

MODEL = "distilbert/distilgpt2"
VALIDATION_ROWS = 5
SCORES = ("eval_loss", "eval_mean_token_accuracy")


def make_trainer(model, directory: str, lora: LoraConfig | None = None, **settings) -> SFTTrainer:
    paragraphs = (" ".join(text.split()) for text in topics["types"].split("\n\n"))
    texts = [text for text in paragraphs if 30 < len(text) < 120 and text.endswith(".")]
    arguments = SFTConfig(
        output_dir=directory,
        use_cpu=True,  # Without it, Transformers does not join CPU workers into one job.
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        disable_tqdm=True,
        report_to="none",
        **settings,
    )
    return SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_dict({"text": texts[VALIDATION_ROWS:]}),
        eval_dataset=Dataset.from_dict({"text": texts[:VALIDATION_ROWS]}),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        peft_config=lora,
    )


def train_loop(config: dict) -> None:
    trainer = make_trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        "run",  # Relative, so that each trial has its own.
        LoraConfig(r=config["rank"], task_type="CAUSAL_LM", fan_in_fan_out=True),
        learning_rate=5e-3,
        max_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
    )
    trainer.add_callback(RayTrainReportCallback())
    trainer.train()


def scores_in_one_process(checkpoint: Checkpoint, scratch: str) -> dict:
    with checkpoint.as_directory() as directory:
        base = AutoModelForCausalLM.from_pretrained(MODEL)
        model = PeftModel.from_pretrained(base, Path(directory, "checkpoint"))
    return make_trainer(model, scratch).evaluate()


def main() -> int:
    # Ray Train logs even a `print` that is captured, and datasets captures pages of bytecode.
    os.environ.setdefault("RAY_TRAIN_ENABLE_PRINT_PATCH", "0")
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            SyncValTrainer(train_loop, scaling_config=ScalingConfig(num_workers=2)),
            param_space={"rank": tune.grid_search([2, 16])},
            tune_config=tune.TuneConfig(metric="eval_loss", mode="min", reuse_actors=True),
            run_config=tune.RunConfig(storage_path=storage),
        ).fit()
        best = results.get_best_result()
        alone = scores_in_one_process(best.checkpoint, storage)
    ray.shutdown()

    print(f"\nBest: rank={best.config['rank']}, step {best.metrics['step']}")
    for name in SCORES:
        print(f"  {name:26}reported {best.metrics[name]:.4f}, in one process {alone[name]:.4f}")
    agree = all(math.isclose(best.metrics[name], alone[name], rel_tol=1e-4) for name in SCORES)
    if results.errors or not agree:
        print("FAILED: a trial failed, or the checkpoint does not reproduce the reported score.")
        return 1
    print("The checkpoint reproduces the reported score.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
