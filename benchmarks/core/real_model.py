"""A pass with distilgpt2, over the Python manual's text that ships with the interpreter."""

import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.harness.answers import Answer
from benchmarks.harness.findings import OURS, Findings, Target, duration, ratio
from benchmarks.harness.race import Contender, Laps, race, timed
from benchmarks.harness.ranks import from_all, on_ranks
from ray_syncval import validate

_MODEL = "distilbert/distilgpt2"
_FLOOR = "Floor: bare loop"
_AGAIN = "The floor again, to show the noise"
_ALONE = "Bare loop on rank 0 alone"
_TOKENS = 64
_BATCH = 2


def _load(quick: bool, rows: int) -> tuple[nn.Module, Tensor]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = " ".join(" ".join(topics.values()).split())[: 20 * rows * _TOKENS]
    if quick:
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=256, n_embd=16, n_layer=1, n_head=2)
        model, tokens = transformers.GPT2LMHeadModel(config), list(text.encode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL)
        tokens = transformers.AutoTokenizer.from_pretrained(_MODEL)(text)["input_ids"]
    return model.eval(), torch.tensor(tokens[: rows * (_TOKENS + 1)]).view(rows, -1)


def _step(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    return model(tokens[:, :-1], use_cache=False).logits.flatten(0, 1), tokens[:, 1:].flatten()


@torch.no_grad()
def _bare(model: nn.Module, data: Tensor, ranks: int) -> Answer:
    total = torch.zeros((), dtype=torch.float64)
    if dist.get_rank() < ranks:
        for batch in DataLoader(data[dist.get_rank() :: ranks], _BATCH):
            total += cross_entropy(*_step(model, batch), reduction="sum")
    dist.all_reduce(total)
    return {"loss": total.item() / (len(data) * _TOKENS)}


@torch.no_grad()
def _reference(model: Any, data: Tensor) -> Answer:
    """From the model's own loss. Every row has as many tokens. It also warms the model up."""
    mine = data.chunk(dist.get_world_size())[dist.get_rank()].split(_BATCH)
    losses = from_all([model(batch, labels=batch).loss.item() for batch in mine])
    return {"loss": statistics.fmean(loss for share in losses for loss in share)}


class _ForwardClock:
    """Adds up the time inside the model, separately for each pass."""

    def __init__(self, model: nn.Module) -> None:
        self.passes: dict[str, list[float]] = {}
        model.register_forward_pre_hook(lambda *_: self._add(-time.perf_counter()))
        model.register_forward_hook(lambda *_: self._add(time.perf_counter()))

    def _add(self, seconds: float) -> None:
        self._current[-1] += seconds

    def over(self, name: str, work: Callable[[], Answer]) -> Contender:
        def one_pass() -> Answer:
            self._current = self.passes.setdefault(name, [])
            self._current.append(0.0)
            return work()

        return timed(one_pass)


def _measure(quick: bool, rows: int, rounds: int) -> tuple[Laps, Laps]:
    """The laps, and each as a multiple of its own time in the model, which cancels most noise."""
    model, data = _load(quick, rows)
    expected = _reference(model, data)
    loader, metrics = DataLoader(data, _BATCH), {"loss": nn.CrossEntropyLoss()}
    passes = {
        OURS: lambda: validate(model, loader, metrics, step=_step, progress=False),
        _FLOOR: lambda: _bare(model, data, dist.get_world_size()),
        _AGAIN: lambda: _bare(model, data, dist.get_world_size()),
        _ALONE: lambda: _bare(model, data, 1),
    }
    clock = _ForwardClock(model)
    laps = race(
        {n: clock.over(n, work) for n, work in passes.items()}, expected, rounds, warm_up=False
    )
    ranks = from_all(clock.passes)
    relative = {
        name: [lap / max(rank[name][i] for rank in ranks) for i, lap in enumerate(seconds)]
        for name, seconds in laps.seconds.items()
    }
    return laps, Laps(relative)


def run(quick: bool) -> Findings:
    rows, rounds = (8, 1) if quick else (32, 5)
    laps, relative = on_ranks(2, _measure, quick, rows, rounds)
    return Findings(
        f"A pass: {'a tiny GPT-2' if quick else 'distilgpt2'}, {rows * _TOKENS:,} tokens, 2 ranks",
        [
            "",
            "Time",
            "Fastest and slowest round",
            "Against the floor",
            "Against its own forward calls",
        ],
        [
            [
                name,
                duration(seconds),
                f"{duration(min(laps.seconds[name]))}, {duration(max(laps.seconds[name]))}",
                ratio(laps.ratio(name, _FLOOR)),
                f"{relative.medians()[name]:.3f}x",
            ]
            for name, seconds in laps.medians().items()
        ],
        [
            # The model's own time varies by more than the 2% that is to be shown.
            Target(
                "Real model, against the bare loop, each over its forward calls",
                relative.ratio(OURS, _FLOOR),
                1.02,
            ),
            Target(
                "Real model, faster than rank 0 alone", laps.ratio(_ALONE, OURS), 1.8, at_least=True
            ),
        ],
    )
