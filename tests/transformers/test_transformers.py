"""`with_exact_evaluation`, and Ray's Transformers callback under `SyncValTrainer`."""

import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import ray.data
import ray.train
import torch
import transformers as hf
from ray.train import ScalingConfig
from ray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer
from torch.nn.functional import cross_entropy

from ray_syncval import SyncValError, SyncValTrainer
from ray_syncval.transformers import with_exact_evaluation

MODEL = "distilbert/distilgpt2"
RNG = np.random.default_rng(0)
ROWS = [{"input_ids": RNG.integers(2, 20, n).tolist()} for n in (9, 2, 3, 12, 1, 5, 7)]


def collate(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def tiny_gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def trainer_of(model, directory, batch=2, rows=ROWS, kind=hf.Trainer, options=None, **arguments):
    arguments = hf.TrainingArguments(
        str(directory),
        use_cpu=True,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=batch,
        learning_rate=0.05,
        disable_tqdm=True,
        report_to="none",
        **arguments,
    )
    return kind(model, arguments, collate, [ROWS[0], ROWS[3]] * 4, rows, **(options or {}))


@torch.no_grad()
def reference(model, rows=ROWS, shift=1):
    """The loss per token, from one unpadded row at a time."""
    losses = []
    for row in rows:
        ids = torch.tensor(row["input_ids"])
        logits = model.eval()(input_ids=ids[None]).logits[0, : len(ids) - shift].double()
        losses += cross_entropy(logits, ids[shift:], reduction="none").tolist()
    return sum(losses) / len(losses)


def text_rows():
    words = topics["types"].split()
    texts = [" ".join(words[20 * n : 20 * n + size]) for n, size in enumerate((14, 2, 5, 9, 3))]
    return [{"input_ids": ids} for ids in hf.AutoTokenizer.from_pretrained(MODEL)(texts).input_ids]


def count_labels(prediction):
    labels = prediction.label_ids
    return {"firsts": labels[:, 0].tolist(), "tokens": int((labels != -100).sum())}


class Gathering(hf.Trainer):
    def compute_loss(self, model, inputs, **options):
        self.accelerator.gather_for_metrics(inputs["labels"].sum())
        return super().compute_loss(model, inputs, **options)


class Intruder(hf.TrainerCallback):
    def on_save(self, args, state, control, **_):
        if args.should_save:
            path = Path(args.output_dir, "checkpoint-1", "trainer_state.json")
            path.write_text('{"log_history": [{"step": 1, "eval_loss": 0.0}]}')


def tiny_t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "d_model": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0)).eval()


def generating_trainer(directory, **options):
    arguments = hf.Seq2SeqTrainingArguments(
        str(directory),
        use_cpu=True,
        per_device_eval_batch_size=3,
        predict_with_generate=True,
        generation_max_length=4,
        report_to="none",
    )
    return hf.Seq2SeqTrainer(tiny_t5(), arguments, collate, None, ROWS, **options)


def predictions(exact, directory="predicted"):
    options = {"compute_metrics": count_labels}
    unlabelled = trainer_of(tiny_gpt(), directory)
    unlabelled.data_collator = lambda rows: {"input_ids": collate(rows)["input_ids"]}
    trainers = {
        "causal": trainer_of(tiny_gpt(), directory, options=options),
        "one_batch": trainer_of(tiny_gpt(), directory, batch=8),
        "unlabelled": unlabelled,
        "generated": generating_trainer(directory, **options),
    }
    found = {}
    for name, trainer in trainers.items():
        output = (with_exact_evaluation(trainer) if exact else trainer).predict(ROWS)
        scores = {k: v for k, v in output.metrics.items() if not k.endswith(("time", "second"))}
        found[name] = output._replace(metrics=scores)
    return found


def on_all_ranks(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def loop(config):
    # Only the class name is swapped. An earlier run has left a checkpoint of a later step.
    Path("plain/checkpoint-99").mkdir(parents=True, exist_ok=True)
    schedule = {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 3}
    options = {"callbacks": [RayTrainReportCallback()]}
    trainer_of(tiny_gpt(), "plain", options=options, **schedule).train()

    options = {
        "callbacks": [RayTrainReportCallback(), hf.EarlyStoppingCallback(2, 99.0)],
        "compute_metrics": count_labels,
    }
    schedule = {**schedule, "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "loss"}
    schedule["load_best_model_at_end"] = True  # Early stopping needs it in Transformers 4.
    trainer = trainer_of(tiny_gpt(), "exact", kind=Gathering, options=options, **schedule)
    with_exact_evaluation(trainer).train()
    found = {"best": trainer.state.best_metric}

    model = hf.AutoModelForCausalLM.from_pretrained(MODEL)
    for batch in (1, 2, 8):
        trainer = with_exact_evaluation(trainer_of(model, "real", batch, text_rows()))
        found[f"batch_{batch}"] = trainer.evaluate()["eval_loss"]

    shard = ray.train.get_dataset_shard("val")
    batches = shard.iter_torch_batches(
        batch_size=2, collate_fn=lambda batch: collate([ROWS[n] for n in batch["id"]])
    )
    trainer = prepare_trainer(trainer_of(tiny_gpt(), "shard", rows=batches))
    found["shard"] = with_exact_evaluation(trainer).evaluate()["eval_loss"]
    predicted = predictions(exact=True)
    found["predictions_agree"] = all(
        repr(each) == repr(predicted) for each in on_all_ranks(predicted)
    )
    if ray.train.get_context().get_world_rank() == 0:
        torch.save(predicted, config["predicted"])
    ray.train.report(found)


@pytest.fixture(scope="module")
def distilgpt2():
    return hf.AutoModelForCausalLM.from_pretrained(MODEL), text_rows()


@pytest.fixture(scope="module")
def predicted(tmp_path_factory):
    return str(tmp_path_factory.mktemp("predicted") / "outputs.pt")


@pytest.fixture(scope="module")
def reports(sweep, distilgpt2, predicted):
    trainer = SyncValTrainer(
        loop,
        scaling_config=ScalingConfig(num_workers=2),
        datasets={"val": ray.data.from_items([{"id": n} for n in range(len(ROWS))])},
        exact_datasets=["val"],
        timeout=100,
    )
    return sweep(trainer, {"predicted": predicted})[1]


def saved_model(report):
    return hf.GPT2LMHeadModel.from_pretrained(report["saved"] / "checkpoint")


def test_rays_callback_pairs_no_old_score_with_new_weights(reports):
    assert [(r["step"], "eval_loss" in r) for r in reports[:2]] == [(3, False), (6, True)]
    for report in reports[:2]:
        path = report["saved"] / "checkpoint" / "trainer_state.json"
        assert hf.TrainerState.load_from_json(path).global_step == report["step"]


def test_exact_scores_reach_tune_and_early_stopping(reports):
    exact = reports[2:-1]
    assert [report["step"] for report in exact] == [1, 2, 3]
    for report in exact:
        assert report["eval_loss"] == pytest.approx(reference(saved_model(report)), rel=1e-6)
        assert report["eval_firsts"] == [row["input_ids"][0] for row in ROWS]
        assert report["eval_tokens"] == sum(len(row["input_ids"]) for row in ROWS)
    assert reports[-1]["best"] == min(report["eval_loss"] for report in exact)


def test_a_ray_dataset_is_scored_whole(reports):
    assert reports[-1]["shard"] == pytest.approx(reference(tiny_gpt()), rel=1e-6)


def test_predict_returns_what_one_process_does_with_the_true_loss(reports, predicted, tmp_path):
    assert reports[-1]["predictions_agree"]
    found = torch.load(predicted, weights_only=False)
    t5_loss = tiny_t5()(**collate(ROWS)).loss.item()
    losses = {"generated": t5_loss, "unlabelled": None}
    for name, usual in predictions(exact=False, directory=tmp_path).items():
        exact = found[name]
        np.testing.assert_allclose(exact.predictions, usual.predictions, 1e-5, 1e-6, strict=True)
        np.testing.assert_array_equal(exact.label_ids, usual.label_ids, strict=True)
        loss = losses.get(name, reference(tiny_gpt()))
        assert exact.metrics.pop("test_loss", None) == (loss and pytest.approx(loss, rel=1e-6))
        usual.metrics.pop("test_loss", None)
        assert exact.metrics == usual.metrics


def test_predict_keeps_the_datasets_order_and_takes_rows_with_no_token(tmp_path):
    has_strategy = hasattr(hf.TrainingArguments, "train_sampling_strategy")
    grouped = (
        {"train_sampling_strategy": "group_by_length"}
        if has_strategy
        else {"group_by_length": True}
    )
    trainer = with_exact_evaluation(trainer_of(tiny_gpt(), tmp_path, **grouped))
    assert trainer.predict(ROWS).label_ids[:, 0].tolist() == [row["input_ids"][0] for row in ROWS]
    output = trainer.predict(ROWS[4:5])
    assert math.isnan(output.metrics["test_loss"]) and output.predictions.shape == (1, 1, 20)


def test_perplexity_ignores_batch_size_and_rank_count(reports, distilgpt2, tmp_path):
    model, rows = distilgpt2
    losses = [reports[-1][f"batch_{batch}"] for batch in (1, 2, 8)]
    losses += [with_exact_evaluation(trainer_of(model, tmp_path, 3, rows)).evaluate()["eval_loss"]]
    expected = math.exp(reference(model, rows))
    assert [*map(math.exp, losses)] == pytest.approx([expected] * 4, rel=1e-4)


def unshifted_models():
    torch.manual_seed(0)
    bert = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    bart = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 1, "init_std": 0.5}
    yield hf.BertForMaskedLM(hf.BertConfig(vocab_size=20, initializer_range=0.5, **bert))
    yield hf.BartForCausalLM(hf.BartConfig(vocab_size=20, **bart))


def test_models_that_do_not_shift_count_every_label(tmp_path):
    for model in unshifted_models():
        loss = with_exact_evaluation(trainer_of(model, tmp_path)).evaluate()["eval_loss"]
        assert loss == pytest.approx(reference(model, shift=0), rel=1e-6)


def test_generation_with_an_encoder_and_decoder(tmp_path):
    def generated(prediction):
        return {"ids": prediction.predictions.tolist()}

    trainer = generating_trainer(tmp_path, compute_metrics=generated)
    usual = trainer.evaluate()
    exact = with_exact_evaluation(trainer).evaluate()
    assert exact["eval_ids"] == usual["eval_ids"]
    assert exact["eval_loss"] == pytest.approx(tiny_t5()(**collate(ROWS)).loss.item(), rel=1e-6)


def test_named_sets_batched_metrics_and_predict(tmp_path):
    seen = []

    def running(prediction, compute_result):
        seen.append(len(prediction.label_ids))
        return {"rows": sum(seen)} if compute_result else None

    model, options = tiny_gpt(), {"compute_metrics": running}
    trainer = trainer_of(model, tmp_path, 1, {"a": ROWS}, options=options, batch_eval_metrics=True)
    scores = with_exact_evaluation(trainer).evaluate()
    assert scores["eval_a_loss"] == pytest.approx(reference(model), rel=1e-6)
    assert scores["eval_a_rows"] == len(ROWS)
    trainer = with_exact_evaluation(trainer_of(model, tmp_path))
    assert len(trainer.predict(ROWS).label_ids) == len(ROWS)


def test_refusals(tmp_path):
    class OwnLoop(hf.Trainer):
        def evaluation_loop(self, *args, **kwargs):
            raise NotImplementedError

    with pytest.raises(SyncValError, match="OwnLoop has its own `evaluation_loop`"):
        with_exact_evaluation(trainer_of(tiny_gpt(), tmp_path, kind=OwnLoop))
    with pytest.raises(SyncValError, match="no token to score"):
        with_exact_evaluation(trainer_of(tiny_gpt(), tmp_path, rows=ROWS[4:5])).evaluate()


def test_a_checkpoint_that_another_run_wrote_is_refused(tmp_path, monkeypatch):
    from ray_syncval._ray.worker.frameworks import FrameworkReports

    fresh_metrics = FrameworkReports().fresh_metrics
    monkeypatch.setattr(ray.train, "report", lambda metrics, checkpoint: fresh_metrics(metrics))
    options = {"callbacks": [Intruder(), RayTrainReportCallback()]}
    with pytest.raises(SyncValError, match="its own `output_dir`"):
        trainer_of(tiny_gpt(), tmp_path, options=options, max_steps=1).train()


def test_void_pixels_are_not_counted(tmp_path):
    torch.manual_seed(0)
    blocks = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "num_attention_heads": [1]}
    config = hf.SegformerConfig(
        **blocks, hidden_sizes=[4], patch_sizes=[3], strides=[1], mlp_ratios=[1], num_labels=3
    )
    model = hf.SegformerForSemanticSegmentation(config).eval()
    pixels, labels = torch.randn(3, 3, 4, 4), torch.randint(3, (3, 4, 4))
    labels[0, 1:] = 255
    rows = [{"pixel_values": p, "labels": each} for p, each in zip(pixels, labels, strict=True)]
    expected = cross_entropy(model(pixels).logits, labels, ignore_index=255).item()
    arguments = hf.TrainingArguments(
        str(tmp_path), use_cpu=True, per_device_eval_batch_size=1, report_to="none"
    )
    trainer = with_exact_evaluation(hf.Trainer(model, arguments, eval_dataset=rows))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-6)
