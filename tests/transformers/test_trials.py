"""Trainers under `SyncValTrainer`, with no added line. One trial holds every case."""

import os
from pathlib import Path

import pytest
import ray.data
import ray.train
import torch
import transformers as hf
from ray.train import ScalingConfig
from ray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer

from ray_syncval import SyncValError, SyncValTrainer, best_result, compare
from ray_syncval.transformers import with_exact_evaluation
from tests.lightning.population import assert_trained_as_configured, run_pbt
from tests.transformers import trainers as tiny
from tests.transformers.trainers import ROWS, as_one_batch, tiny_gpt, trainer_of


class Intruder(hf.TrainerCallback):
    def on_save(self, args, state, control, **_):
        if args.should_save:
            path = Path(args.output_dir, "checkpoint-1", "trainer_state.json")
            path.write_text('{"log_history": [{"step": 1, "eval_loss": 0.0}]}')


def rates_and_weights(directory, resume=None, **settings):
    schedule = {"max_steps": 4, "warmup_steps": 1, "save_steps": 2, "logging_steps": 1}
    trainer = trainer_of(tiny_gpt(), directory, **schedule, **settings)
    trainer.train(resume_from_checkpoint=resume)
    trainer.accelerator.wait_for_everyone()
    return {
        "rates": [log["learning_rate"] for log in trainer.state.log_history[2:4]],
        "decay": trainer.optimizer.param_groups[0]["weight_decay"],
        "weights": torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist(),
    }


def dpo_scores(directory):
    trainer = tiny.of_trl("DPO", directory, lora=True, rows=5, precompute_ref_log_probs=True)
    return tiny.untimed(trainer.evaluate())


def allow_resuming():
    # Transformers 4.46 cannot otherwise load the random state that it has saved.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = str(int(hf.__version__.startswith("4.")))


def loop():
    # An earlier run has left a checkpoint of a later step.
    Path("stale/checkpoint-99").mkdir(parents=True, exist_ok=True)
    schedule = {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 3}
    options = {"callbacks": [RayTrainReportCallback()]}
    trainer_of(tiny_gpt(), "stale", options=options, **schedule).train()

    options = {
        "callbacks": [RayTrainReportCallback(), hf.EarlyStoppingCallback(2, 99.0)],
        "compute_metrics": tiny.count_labels,
    }
    schedule = {**schedule, "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "loss"}
    schedule["load_best_model_at_end"] = True  # Early stopping needs it in Transformers 4.
    trainer = trainer_of(tiny_gpt(), "exact", options=options, **schedule)
    trainer.train()
    found = {"best": trainer.state.best_metric}

    found["twice"] = with_exact_evaluation(trainer_of(tiny_gpt(), "twice")).evaluate()["eval_loss"]
    batches = ray.train.get_dataset_shard("val").iter_torch_batches(
        batch_size=2, collate_fn=lambda batch: tiny.collate([ROWS[n] for n in batch["id"]])
    )
    trainer = prepare_trainer(trainer_of(tiny_gpt(), "shard", rows=batches))
    found["shard"] = trainer.evaluate()["eval_loss"]

    if tiny.HAS_TRL:
        found["dpo"] = dpo_scores("dpo")

    allow_resuming()
    mutation = {"learning_rate": 0.008, "weight_decay": 0.1}
    found["donor"] = rates_and_weights("donor")
    found["resumed"] = rates_and_weights("resumed", "donor/checkpoint-2")
    found["mutated"] = rates_and_weights("mutated", "donor/checkpoint-2", **mutation)
    found["fresh"] = rates_and_weights("fresh", **mutation)
    ray.train.report(found)


@pytest.fixture(scope="module")
def run(sweep):
    trainer = SyncValTrainer(
        loop,
        scaling_config=ScalingConfig(num_workers=2),
        datasets={"val": ray.data.from_items([{"id": n} for n in range(len(ROWS))])},
        timeout=100,
    )
    return sweep(trainer)


@pytest.fixture(scope="module")
def reports(run):
    return run[1]


def test_rays_callback_pairs_no_old_score_with_new_weights(reports):
    assert [(r["step"], "eval_loss" in r) for r in reports[:2]] == [(3, False), (6, True)]
    for report in reports[:2]:
        path = report["saved"] / "checkpoint" / "trainer_state.json"
        assert hf.TrainerState.load_from_json(path).global_step == report["step"]


def test_exact_scores_reach_tune_and_early_stopping(reports, tmp_path):
    exact = reports[2:-1]
    assert [report["step"] for report in exact] == [1, 2, 3]
    for report in exact:
        model = hf.GPT2LMHeadModel.from_pretrained(report["saved"] / "checkpoint")
        assert report["eval_loss"] == pytest.approx(as_one_batch(model, tmp_path), rel=1e-6)
        assert report["eval_tokens"] == sum(len(row["input_ids"]) for row in ROWS)
    assert reports[-1]["best"] == min(report["eval_loss"] for report in exact)


def test_the_winner_has_no_warning(run, warnings_given):
    best_result(run[0], "eval_loss", "min")
    assert warnings_given("ignore_warnings") == []


@pytest.mark.parametrize("case", ["twice", "shard"])
def test_every_row_is_scored_once(reports, case, tmp_path):
    assert reports[-1][case] == pytest.approx(as_one_batch(tiny_gpt(), tmp_path), rel=1e-6)


@pytest.mark.skipif(not tiny.HAS_TRL, reason="needs TRL")
def test_trl_gives_the_scores_of_one_process(reports, tmp_path):
    assert reports[-1]["dpo"] == pytest.approx(dpo_scores(tmp_path), rel=1e-4, abs=1e-6)


def test_a_plain_resume_goes_on_exactly(reports):
    assert reports[-1]["resumed"] == reports[-1]["donor"]


def test_a_mutation_takes_effect_on_resuming(reports):
    mutated, fresh = reports[-1]["mutated"], reports[-1]["fresh"]
    assert mutated["rates"] == pytest.approx(fresh["rates"]) and max(mutated["rates"]) < 0.008
    assert mutated["decay"] == 0.1


def mean_label(prediction):
    return {"mean_label": float(prediction.predictions[:, 0].argmax(1).mean())}


def resuming(config):
    allow_resuming()
    trainer = trainer_of(
        tiny_gpt(),
        "run",
        config["batch"],
        ROWS * 4,
        options={"callbacks": [RayTrainReportCallback()], "compute_metrics": mean_label},
        learning_rate=config["lr"],
        lr_scheduler_type="constant",
        per_device_train_batch_size=config["batch"],
        max_steps=3,
        eval_strategy="steps",
        **dict.fromkeys(["eval_steps", "save_steps", "logging_steps"], 1),
    )
    checkpoint = ray.train.get_checkpoint()
    start = checkpoint and os.path.join(checkpoint.to_directory(), "checkpoint")
    trainer.train(resume_from_checkpoint=start)


@pytest.fixture(scope="module")
def population(sweep):
    return run_pbt(sweep, resuming, "eval_loss", "min")


def test_a_clone_trains_at_its_own_rate(population):
    assert_trained_as_configured(population[1], "learning_rate")


def test_the_loss_gets_intervals_and_other_scores_say_how_to(population):
    found = compare(population[0])
    assert found.tied, found.reason
    assert "resample=True" in str(compare(population[0], "eval_mean_label", "max"))


def test_a_checkpoint_that_another_run_wrote_is_refused(tmp_path):
    from ray_syncval.transformers._trainer import in_worker

    options = {"callbacks": [Intruder(), RayTrainReportCallback()]}
    with in_worker(exact=False), pytest.raises(SyncValError, match="its own `output_dir`"):
        trainer_of(tiny_gpt(), tmp_path, options=options, max_steps=1).train()
