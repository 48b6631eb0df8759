"""Tiny trainers, each with a trait of its own. All are built alike in every process."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate import PartialState
from torch import nn

from ray_syncval._base.warn import process_warnings

# The oldest Transformers that we support is too old for this TRL.
HAS_TRL = bool(find_spec("trl")) and not hf.__version__.startswith("4.")
RNG = np.random.default_rng(0)
ROWS = [{"input_ids": RNG.integers(2, 20, n).tolist()} for n in (9, 2, 3, 12, 1, 5, 7)]
BERT = {
    "vocab_size": 20,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "initializer_range": 0.5,
}
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}


def collate(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def seeded(kind, *args, **kwargs):
    torch.manual_seed(0)
    return kind(*args, **kwargs)


def tiny_gpt():
    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    return seeded(hf.GPT2LMHeadModel, hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def trainer_of(model, directory, batch=2, rows=ROWS, kind=hf.Trainer, options=None, **arguments):
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": batch}
    arguments = hf.TrainingArguments(
        str(directory), **{"learning_rate": 0.05, **sizes, **QUIET, **arguments}
    )
    options = {"data_collator": collate, "eval_dataset": rows, **(options or {})}
    return kind(model, arguments, train_dataset=[ROWS[0], ROWS[3]] * 4, **options)


def as_one_batch(model, directory, rows=ROWS):
    """The Trainer's `eval_loss` in this process, with none of our code."""
    return trainer_of(model, directory, len(rows), rows).evaluate()["eval_loss"]


@torch.no_grad()
def per_token(model, rows=ROWS, shift=1):
    """The loss per token, from one unpadded row at a time."""
    losses = []
    for row in rows:
        ids = torch.tensor(row["input_ids"])
        logits = model.eval()(input_ids=ids[None]).logits[0, : len(ids) - shift].double()
        losses += F.cross_entropy(logits, ids[shift:], reduction="none").tolist()
    return sum(losses) / len(losses)


def untimed(scores):
    return {key: value for key, value in scores.items() if not key.endswith(("time", "second"))}


def warned():
    return [each.message for each in process_warnings.take_caveats()]


def count_labels(prediction):
    labels = prediction.label_ids
    return {"firsts": str(labels[:, 0]), "tokens": int((labels != -100).sum())}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([{"input_ids": (row["input_ids"] * 4)[:4]} for row in ROWS])


class Tagger(nn.Module):
    """Its loss is a mean over rows of unequal length. Its CRF takes no label of -100."""

    def __init__(self, crf, layer=nn.Identity):
        super().__init__()
        self.crf = crf
        self.emit = nn.Sequential(nn.Embedding(20, 20), layer())
        self.moves = nn.Parameter(torch.randn(20, 20))

    def forward(self, input_ids, attention_mask, labels):
        emitted = self.emit(input_ids)
        if not self.crf:
            losses = F.cross_entropy(emitted.flatten(0, 1), labels.flatten(), reduction="sum")
            return {"loss": losses / len(labels), "logits": emitted}
        losses = []
        for scores, tags, length in zip(emitted, labels, attention_mask.sum(1), strict=True):
            paths, tags = scores[0], tags[:length]
            for score in scores[1:length]:
                paths = (paths[:, None] + self.moves).logsumexp(0) + score
            true = scores.gather(1, tags[:, None]).sum() + self.moves[tags[:-1], tags[1:]].sum()
            losses.append(paths.logsumexp(0) - true)
        return {"loss": torch.stack(losses).mean(), "logits": emitted}


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.layers(input_ids[:, :1].float()).square().mean()}


class Counting(hf.Trainer):
    """Keeps a count of what it gathers, which is right without us."""

    tokens = 0

    def compute_loss(self, model, inputs, **options):
        counts = self.accelerator.gather_for_metrics(inputs["attention_mask"].sum(1))
        self.tokens += int(counts.sum())
        self.last = int(counts[-1])
        return super().compute_loss(model, inputs, **options)

    def log(self, logs, *args):
        logs.update(eval_counted=self.tokens, eval_last=self.last)
        super().log(logs, *args)


class Adding(hf.Trainer):
    """Keeps a count too, but gathers nothing."""

    tokens = 0

    def compute_loss(self, model, inputs, **options):
        self.tokens += int(inputs["attention_mask"].sum())
        return super().compute_loss(model, inputs, **options)

    def log(self, logs, *args):
        logs.update(eval_counted=self.tokens)
        super().log(logs, *args)


class Listing(hf.Trainer):
    """Notes the batches that it scores, in a list that its loop reads."""

    def compute_loss(self, model, inputs, **options):
        self.batches.append(inputs["labels"].tolist())
        return super().compute_loss(model, inputs, **options)

    def evaluation_loop(self, *args, **kwargs):
        self.batches = []
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics["eval_batches"] = str(self.batches)
        return output


class Comparing(Listing):
    """Its loss depends on the batches before."""

    def compute_loss(self, model, inputs, **options):
        loss, outputs = super().compute_loss(model, inputs, **options)
        return loss * len(self.batches), outputs


class FromZero(Adding):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tokens = self.rows = 0

    def compute_loss(self, model, inputs, **options):
        self.rows += len(inputs["labels"])
        return super().compute_loss(model, inputs, **options)

    def log(self, logs, *args):
        logs.update(eval_length=self.tokens / self.rows)


class Summing(hf.Trainer):
    """Adds up its ranks' counts itself."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tokens = torch.zeros(())

    def compute_loss(self, model, inputs, **options):
        self.tokens += inputs["attention_mask"].sum()
        return super().compute_loss(model, inputs, **options)

    def log(self, logs, *args):
        logs.update(eval_counted=self.accelerator.reduce(self.tokens, "sum").item())


class Tally:
    """Collects out of sight, as a metric's `add_batch` does."""

    def __init__(self):
        self.rows = 0


class Mixing(hf.Trainer):
    """Puts what it gathers in a list, and in an object."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.lengths, self.tally = [], Tally()

    def compute_loss(self, model, inputs, **options):
        lengths = self.accelerator.gather_for_metrics(inputs["attention_mask"].sum(1))
        self.lengths += lengths.tolist()
        self.tally.rows += len(lengths)
        return super().compute_loss(model, inputs, **options)

    def log(self, logs, *args):
        logs.update(eval_lengths=str(self.lengths), eval_rows=self.tally.rows)
        super().log(logs, *args)


def generating(directory, **options):
    sizes = {"vocab_size": 20, "d_model": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    model = seeded(hf.T5ForConditionalGeneration, hf.T5Config(**sizes, decoder_start_token_id=0))
    arguments = hf.Seq2SeqTrainingArguments(
        str(directory),
        per_device_eval_batch_size=3,
        predict_with_generate=True,
        generation_max_length=4,
        **QUIET,
    )
    return hf.Seq2SeqTrainer(model, arguments, collate, None, ROWS, **options)


def reward(prompts, **_):
    return [float(len(prompt)) for prompt in prompts]


def of_trl(name, directory, lora=False, rows=6, options=None, **arguments):
    import peft
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {f"w{n}": n for n in range(20)}
    core = Tokenizer(models.WordLevel(words, "w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0", pad_token="w1")
    rng = np.random.default_rng(1)

    def texts():
        return ["".join(f" w{n} " for n in rng.integers(2, 8, 2 + row)) for row in range(rows)]

    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}
    data = Dataset.from_dict({column: texts() for column in columns[name]})
    if arguments.get("precompute_ref_log_probs"):  # The ranks share a file beside the dataset's.
        with PartialState(cpu=True).main_process_first():
            if not Path(directory, "data").exists():
                data.save_to_disk(Path(directory, "data"))
        data = Dataset.load_from_disk(Path(directory, "data"))
    config = hf.LlamaConfig(**BERT, bos_token_id=0, eos_token_id=0, pad_token_id=1)
    model, options = seeded(hf.LlamaForCausalLM, config), dict(options or {})
    if lora:
        options["peft_config"] = peft.LoraConfig(r=2, init_lora_weights=False)
    elif name == "DPO":
        options["ref_model"] = hf.LlamaForCausalLM(config)
    if name == "GRPO":
        options["reward_funcs"] = reward
        arguments = {"num_generations": 2, "max_completion_length": 4, **arguments}
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    plain = {"bf16": False, "gradient_checkpointing": False, "learning_rate": 0.05}
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=getattr(trl, f"{name}Config")(
            str(directory), **{**sizes, **plain, **QUIET, **arguments}
        ),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        **options,
    )
