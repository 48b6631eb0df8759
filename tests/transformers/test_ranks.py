"""Evaluation on gloo ranks, against the Trainer in one process with none of our code."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers as hf

from ray_syncval.transformers import with_exact_evaluation
from ray_syncval.transformers._trainer import in_worker
from tests.layers import Attending, Recurrent, Rotary
from tests.transformers import trainers as tiny
from tests.transformers.trainers import ROWS, of_trl, seeded, tiny_gpt, trainer_of, untimed

pytestmark = pytest.mark.slow
COUNTING = {"compute_metrics": tiny.count_labels}


def gpt(directory, **options):
    return trainer_of(tiny_gpt(), directory, **options)


def tagger(directory, crf, layer=torch.nn.Identity, **options):
    return trainer_of(seeded(tiny.Tagger, crf, layer), directory, **options)


def with_a_closure(directory):
    lengths = []

    class Growing(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss, outputs = super().compute_loss(model, inputs, **options)
            lengths.append(inputs["labels"].shape[1])
            return loss * sum(lengths), outputs

    return tagger(directory, False, kind=Growing)


def by_batch(directory):
    seen = []

    def running(prediction, compute_result):
        seen.extend(prediction.label_ids[:, 0].tolist())
        return {"firsts": str(seen)} if compute_result else None

    options = {"compute_metrics": running}
    return tagger(directory, False, rows={"a": ROWS}, options=options, batch_eval_metrics=True)


def classifier(directory):
    model = seeded(hf.BertForSequenceClassification, hf.BertConfig(**tiny.BERT, num_labels=20))
    options = {
        "data_collator": lambda rows: {**(b := tiny.collate(rows)), "labels": b["labels"][:, 0]}
    }
    return trainer_of(model, directory, options=options)


AS_ONE_PROCESS = {
    "crf": partial(tagger, crf=True, options=COUNTING),
    "mean_over_rows": partial(tagger, crf=False),
    "one_batch": partial(tagger, crf=False, batch=8, options=COUNTING),
    "equal_rows": partial(tagger, crf=False, rows=[ROWS[0]] * 5, options=COUNTING),
    "drop_last": partial(tagger, crf=False, dataloader_drop_last=True),
    "stream": partial(tagger, crf=False, rows=tiny.Stream(), options=COUNTING),
    "count": partial(tagger, crf=False, kind=tiny.Counting),
    "count_with_an_idle_rank": partial(tagger, crf=False, kind=tiny.Counting, batch=8),
    "count_without_gather": partial(tagger, crf=False, kind=tiny.Adding),
    "list_and_object": partial(tagger, crf=False, kind=tiny.Mixing),
    "own_batches": partial(tagger, crf=False, kind=tiny.Listing),
    "count_over_a_stream": partial(tagger, crf=False, kind=tiny.Adding, rows=tiny.Stream()),
    "count_from_zero": partial(tagger, crf=False, kind=tiny.FromZero),
    "count_that_it_adds_up": partial(tagger, crf=False, kind=tiny.Summing),
    "reads_its_list": partial(tagger, crf=False, kind=tiny.Comparing),
    "hidden_state": partial(tagger, crf=False, layer=Recurrent),
    "hidden_state_over_a_stream": partial(tagger, crf=False, layer=Recurrent, rows=tiny.Stream()),
    "reads_a_closure": with_a_closure,
    "by_batch": by_batch,
    "classifier": classifier,
}
TRL = {
    f"{name}_{'lora' if lora else 'full'}": partial(of_trl, name, lora=lora)
    for name in ("SFT", "DPO")
    for lora in (False, True)
    if tiny.HAS_TRL
}
PREDICTING = {
    "causal": partial(gpt, options=COUNTING),
    "unlabelled": partial(
        gpt, options={"data_collator": lambda rows: {"input_ids": tiny.collate(rows)["input_ids"]}}
    ),
    "generated": partial(tiny.generating, **COUNTING),
}
needs_trl = pytest.mark.skipif(not TRL, reason="needs TRL")


def close_to(scores):
    return {k: v if isinstance(v, str) else pytest.approx(v, rel=1e-5) for k, v in scores.items()}


def exact_scores(build, directory):
    return untimed(with_exact_evaluation(build(directory)).evaluate())


@pytest.mark.parametrize(
    ("case", "size"),
    [
        *((case, 2) for case in [*AS_ONE_PROCESS, *TRL]),
        *((case, 3) for case in ["count", *TRL] if "SFT" not in case),
    ],
)
def test_scores_are_those_of_one_process(on_ranks, tmp_path, case, size):
    build = {**AS_ONE_PROCESS, **TRL}[case]
    scores, warnings = on_ranks(size, lambda: exact_scores(build, tmp_path))
    assert ["drop_last" in each or each for each in warnings] == [True] * (case == "drop_last")
    assert scores == close_to(untimed(build(tmp_path).evaluate()))


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_a_loss_over_tokens_is_the_trainers_on_one_batch(on_ranks, tmp_path, batch):
    scores, _ = on_ranks(2, lambda: exact_scores(partial(gpt, batch=batch), tmp_path))
    assert scores["eval_loss"] == pytest.approx(tiny.as_one_batch(tiny_gpt(), tmp_path), rel=1e-6)


@pytest.mark.parametrize("case", PREDICTING)
def test_predict_returns_what_one_process_does(on_ranks, tmp_path, case):
    def predicted(trainer):
        output = trainer.predict(ROWS)
        return output._replace(metrics=untimed(output.metrics))

    build = PREDICTING[case]
    exact, _ = on_ranks(2, lambda: predicted(with_exact_evaluation(build(tmp_path))))
    usual = predicted(trainer := build(tmp_path))
    np.testing.assert_allclose(exact.predictions, usual.predictions, 1e-5, 1e-6, strict=True)
    np.testing.assert_array_equal(exact.label_ids, usual.label_ids, strict=True)
    if "test_loss" in usual.metrics:
        usual.metrics["test_loss"] = tiny.as_one_batch(trainer.model, tmp_path)
    assert exact.metrics == close_to(usual.metrics)


def masking(rows):
    batch = tiny.collate(rows)
    return {**batch, "input_ids": batch["input_ids"] * (torch.rand(batch["labels"].shape) < 0.8)}


STEPS = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "no"}


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(partial(gpt, **STEPS), id="dropout"),
        pytest.param(partial(gpt, rows=tiny.Stream(), **STEPS), id="stream"),
        pytest.param(partial(gpt, batch=3, options={"data_collator": masking}, **STEPS), id="mask"),
        pytest.param(partial(of_trl, "GRPO", rows=5, **STEPS), id="sampled", marks=needs_trl),
    ],
)
def test_training_is_left_as_it_was(on_ranks, tmp_path, build):
    def after_training(wrap):
        (trainer := wrap(build(tmp_path))).train()
        return [*trainer.model.state_dict().values(), torch.get_rng_state()]

    def is_same():
        pairs = zip(after_training(with_exact_evaluation), after_training(lambda t: t), strict=True)
        return all(torch.equal(*pair) for pair in pairs)

    assert on_ranks(2, is_same) == (True, [])


def test_rank_0s_batch_norm_is_scored(on_ranks, tmp_path):
    def losses():
        trainer = trainer_of(seeded(tiny.Normed), tmp_path, **STEPS)
        with_exact_evaluation(trainer).train()
        true = [trainer.model.eval()(**tiny.collate(ROWS))["loss"].item()]
        dist.broadcast_object_list(true)
        return trainer.state.log_history[-2]["eval_loss"], *true

    (reported, true), _ = on_ranks(2, losses)
    assert reported == pytest.approx(true, rel=1e-5)


@needs_trl
@pytest.mark.parametrize("lora", [False, True])
def test_grpo_counts_each_prompt_once(on_ranks, tmp_path, lora):
    build = partial(of_trl, "GRPO", lora=lora, rows=5)
    scores, warnings = on_ranks(2, lambda: exact_scores(build, tmp_path))
    alone = untimed((trainer := build(tmp_path)).evaluate())
    assert scores["eval_reward"] == pytest.approx(
        np.mean(tiny.reward(trainer.eval_dataset["prompt"]))
    )
    assert (scores.keys(), warnings) == (alone.keys(), [])
    assert exact_scores(build, tmp_path) == alone


@needs_trl
def test_early_stopping_on_a_gathered_metric_stops_all_ranks(on_ranks, tmp_path):
    def steps():
        options = {"callbacks": [hf.EarlyStoppingCallback(1)]}
        schedule = {**STEPS, "max_steps": 9, "metric_for_best_model": "eval_rewards/margins"}
        trainer = of_trl("DPO", tmp_path, options=options, greater_is_better=False, **schedule)
        with_exact_evaluation(trainer).train()
        return trainer.state.global_step

    assert on_ranks(3, steps)[0] < 9


class Contrasting(hf.Trainer):
    def compute_loss(self, model, inputs, **options):
        dist.all_reduce(torch.ones(1))
        return super().compute_loss(model, inputs, **options)


class GatheringLater(tiny.Listing):
    def log(self, logs, *args):
        del logs["eval_batches"]
        logs["eval_count"] = self.accelerator.gather(torch.tensor([len(self.batches)])).sum().item()


class Dividing(tiny.FromZero):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.share = len(ROWS) / self.args.world_size

    def log(self, logs, *args):
        logs.update(eval_length=self.tokens / self.share)


class OwnLoop(hf.Trainer):
    def evaluation_loop(self, *args, **kwargs):
        return hf.trainer_utils.EvalLoopOutput(None, None, {"eval_loss": 1.0}, 1)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (partial(gpt, kind=Contrasting), "all_reduce"),
        (partial(gpt, kind=GatheringLater, batch=3), "gathers self.batches from the ranks"),
        (partial(gpt, kind=Dividing, batch=7), "computes with `share`"),
        (partial(gpt, kind=OwnLoop), "does not call the Trainer's"),
        pytest.param(
            partial(of_trl, "GRPO", num_generations=4), "is invalid for input", marks=needs_trl
        ),
    ],
    ids=["collective", "gathers_later", "divides_by_a_share", "own_loop", "groups_span_ranks"],
)
def test_what_cannot_be_exact_runs_as_it_did_with_a_warning(on_ranks, tmp_path, build, reason):
    def both():
        return exact_scores(build, tmp_path), untimed(build(tmp_path).evaluate())

    (scores, usual), (warning,) = on_ranks(2, both)
    assert repr(scores) == repr(usual)
    assert reason in warning


@pytest.mark.parametrize(
    "build",
    [
        partial(tagger, crf=False, layer=Attending),
        partial(tagger, crf=False, layer=Rotary),
        partial(tagger, crf=False, kind=tiny.FromZero),
        partial(tagger, crf=False, kind=tiny.Summing),
        partial(tagger, crf=False, kind=tiny.Listing),
        *([TRL["SFT_lora"], TRL["DPO_full"], partial(of_trl, "GRPO", rows=4)] if TRL else []),
    ],
)
def test_the_usual_steps_run_on_one_rank_each(on_ranks, tmp_path, build):
    def steps():
        class Counter(hf.TrainerCallback):
            def on_prediction_step(self, *_, **__):
                seen.append(1)

        trainer, seen = with_exact_evaluation(build(tmp_path)), []
        trainer.add_callback(Counter())
        trainer.evaluate()
        return len(seen)

    assert on_ranks(2, steps, alike=False) == (2, [])


GATHER = "all_gather_object"


def test_a_list_that_the_script_gathers_through_a_variable_is_not_doubled(on_ranks, tmp_path):
    def job():
        with in_worker(exact=True):
            (trainer := tagger(tmp_path, False, kind=tiny.Listing)).evaluate()
            getattr(dist, GATHER)(parts := [None, None], trainer.batches)
        return sum(map(len, parts))

    batches, (warning,) = on_ranks(2, job)
    assert batches == 4 and "gathers self.batches" in warning


class GatheringAnother(tiny.FromZero):
    def log(self, logs, *args):
        logs.update(eval_rows=self.rows, eval_ranks=len(self.accelerator.gather(torch.ones(1))))


def test_a_counter_beside_another_gather_is_told(on_ranks, tmp_path):
    build = partial(tagger, crf=False, kind=GatheringAnother)
    _, (warning,) = on_ranks(2, lambda: exact_scores(build, tmp_path), alike=False)
    assert "self.rows counts one rank's rows" in warning


def test_a_loader_that_is_not_prepared_counts_its_short_batch_by_its_rows(on_ranks, tmp_path):
    """The Trainer itself takes such a batch for a full one, even in one process."""

    def unprepared(directory):
        trainer = classifier(directory)
        loader = torch.utils.data.DataLoader(ROWS, 2, collate_fn=trainer.data_collator)
        trainer.get_eval_dataloader = lambda _: loader
        return trainer

    scores, warnings = on_ranks(2, lambda: exact_scores(unprepared, tmp_path))
    trainer = unprepared(tmp_path)
    whole = trainer.model.eval()(**trainer.data_collator(ROWS)).loss.item()
    assert (scores["eval_loss"], warnings) == (pytest.approx(whole, rel=1e-6), [])
    assert exact_scores(unprepared, tmp_path)["eval_loss"] == pytest.approx(whole, rel=1e-6)
    assert trainer.evaluate()["eval_loss"] != pytest.approx(whole, rel=1e-3)


def test_a_users_error_is_raised_as_it_is(on_ranks, tmp_path):
    def message():
        trainer = gpt(tmp_path, options={"compute_loss_func": lambda *_, **__: 1 / 0})
        with pytest.raises(ZeroDivisionError) as raised:
            with_exact_evaluation(trainer).evaluate()
        return str(raised.value)

    assert on_ranks(2, message) == ("division by zero", [])
