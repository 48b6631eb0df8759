"""`with_exact_evaluation` without other ranks: what `eval_loss` is a mean of."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from ray_syncval import SyncValError
from ray_syncval.transformers import with_exact_evaluation
from tests.transformers import trainers as tiny
from tests.transformers.trainers import ROWS, per_token, seeded, tiny_gpt, trainer_of

BART = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 1, "init_std": 0.5}


def loss_of(trainer):
    return with_exact_evaluation(with_exact_evaluation(trainer)).evaluate()["eval_loss"]


@pytest.mark.parametrize(
    ("make", "shift"),
    [
        (lambda: seeded(hf.LlamaForCausalLM, hf.LlamaConfig(**tiny.BERT)), 1),
        (lambda: seeded(hf.BertForMaskedLM, hf.BertConfig(**tiny.BERT)), 0),
        (lambda: seeded(hf.BartForCausalLM, hf.BartConfig(vocab_size=20, **BART)), 0),
    ],
    ids=["shifted", "masked", "causal_but_unshifted"],
)
def test_every_scored_label_counts_once(tmp_path, make, shift):
    expected = per_token(make(), shift=shift)
    assert loss_of(trainer_of(make(), tmp_path)) == pytest.approx(expected, rel=1e-6)


def test_gpt2_gets_the_trainers_divisor(tmp_path):
    expected = tiny.as_one_batch(tiny_gpt(), tmp_path)
    assert loss_of(trainer_of(tiny_gpt(), tmp_path, 1)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_mean_of_each_rows_mean_is_not_taken_for_one_over_tokens(tmp_path, batch):
    def by_row(outputs, labels, **_):
        return torch.stack([*map(F.cross_entropy, outputs.logits, labels)]).mean()

    trainer = trainer_of(tiny_gpt(), tmp_path, batch, options={"compute_loss_func": by_row})
    expected = sum(per_token(tiny_gpt(), [row], shift=0) for row in ROWS) / len(ROWS)
    assert loss_of(trainer) == pytest.approx(expected, rel=1e-6)


def test_class_weights_give_the_loss_of_one_batch(tmp_path):
    def weighted(outputs, labels, **_):
        return F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), torch.arange(20.0))

    model, whole = tiny_gpt().eval(), tiny.collate(ROWS)
    expected = weighted(model(**whole), whole["labels"]).item()
    trainer = trainer_of(model, tmp_path, options={"compute_loss_func": weighted})
    assert loss_of(trainer) == pytest.approx(expected, rel=1e-6)


def test_void_pixels_are_not_counted(tmp_path):
    blocks = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "num_attention_heads": [1]}
    config = hf.SegformerConfig(
        **blocks, hidden_sizes=[4], patch_sizes=[3], strides=[1], mlp_ratios=[1], num_labels=3
    )
    model = seeded(hf.SegformerForSemanticSegmentation, config).eval()
    pixels, labels = torch.randn(3, 3, 4, 4), torch.randint(3, (3, 4, 4))
    labels[0, 1:] = 255
    rows = [{"pixel_values": p, "labels": each} for p, each in zip(pixels, labels, strict=True)]
    expected = F.cross_entropy(model(pixels).logits, labels, ignore_index=255).item()
    trainer = trainer_of(model, tmp_path, 1, rows, options={"data_collator": None})
    assert loss_of(trainer) == pytest.approx(expected, rel=1e-6)


@pytest.mark.skipif(not tiny.HAS_TRL, reason="needs TRL")
def test_trls_running_metrics_are_untouched(tmp_path):
    scores = with_exact_evaluation(tiny.of_trl("SFT", tmp_path)).evaluate()
    assert tiny.untimed(scores) == tiny.untimed(tiny.of_trl("SFT", tmp_path).evaluate())
    assert scores["eval_mean_token_accuracy"] > 0


def test_predict_keeps_the_datasets_order(tmp_path):
    has_strategy = hasattr(hf.TrainingArguments, "train_sampling_strategy")
    grouped = (
        {"train_sampling_strategy": "group_by_length"}
        if has_strategy
        else {"group_by_length": True}
    )
    trainer = with_exact_evaluation(trainer_of(tiny_gpt(), tmp_path, **grouped))
    assert trainer.predict(ROWS).label_ids[:, 0].tolist() == [row["input_ids"][0] for row in ROWS]


def test_no_token_to_score_is_no_loss(tmp_path):
    model = seeded(hf.LlamaForCausalLM, hf.LlamaConfig(**tiny.BERT))
    assert math.isnan(loss_of(trainer_of(model, tmp_path, rows=ROWS[4:5])))


def test_only_a_trainer_is_taken():
    with pytest.raises(SyncValError, match="not GPT2LMHeadModel"):
        with_exact_evaluation(tiny_gpt())
