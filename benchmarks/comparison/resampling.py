"""What the jackknife of an AUROC adds to a pass of a real model, and to its report."""

import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC

from benchmarks.harness.findings import Findings, Target, duration
from benchmarks.harness.ranks import on_ranks
from ray_syncval._ray.context import current_context
from ray_syncval._validation.row_sums import RowSumsObserver, gather_scores
from ray_syncval._validation.run import PassOptions, run_validation

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS = 32


def _load(quick: bool, rows: int) -> tuple[Any, TensorDataset]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = " ".join(" ".join(topics.values()).split())[: 10 * rows * _TOKENS]
    torch.manual_seed(0)
    if quick:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 256}
        config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
        model, tokens = transformers.BertModel(config), list(text.encode())
    else:
        model = transformers.AutoModel.from_pretrained(_MODEL)
        tokens = transformers.AutoTokenizer.from_pretrained(_MODEL)(text)["input_ids"]
    inputs = torch.tensor(tokens[: rows * _TOKENS]).view(rows, -1)
    return model, TensorDataset(inputs, inputs[:, 0] % 2)


def _step(model: Any, batch: Any) -> tuple[Any, Any]:
    return model(batch[0]).last_hidden_state[:, 0, 0].sigmoid(), batch[1]


class _Timed(RowSumsObserver):
    """The model's time varies by more than the observer takes, so that is timed by itself."""

    seconds = 0.0

    def batch(self, *args: Any) -> None:
        start = time.perf_counter()
        super().batch(*args)
        self.seconds += time.perf_counter() - start


def _measure(quick: bool, rows: int, rounds: int) -> tuple[float, float]:
    (model, data), context, laps = _load(quick, rows), current_context(), []
    for _ in range(rounds):
        passes: list[Any] = []
        exchange, observer = context.exchange("validate"), _Timed(["auroc"], passes.append)
        arguments = DataLoader(data, 32), {"auroc": BinaryAUROC()}, PassOptions(_step, None, False)
        dist.barrier()
        start = time.perf_counter()
        scores = run_validation(exchange, context.sources, model, *arguments, [observer])
        scored = time.perf_counter()
        for each in gather_scores(exchange, passes, [scores["auroc"]]):
            assert not isinstance(each.sums, str), each.sums
        added = time.perf_counter() - scored + observer.seconds
        laps.append((scored - start - observer.seconds, added))
    passed, added = map(statistics.median, zip(*laps, strict=True))
    return passed, added


def run(quick: bool) -> Findings:
    rows, rounds = (64, 1) if quick else (2000, 3)
    passed, added = on_ranks(2, _measure, quick, rows, rounds)
    return Findings(
        f"Intervals for an AUROC: {'a tiny BERT' if quick else 'MiniLM'}, {rows:,} rows, 2 ranks",
        ["", "Time"],
        [["The pass", duration(passed)], ["Keeping its rows, and the jackknife", duration(added)]],
        [Target("Intervals for an AUROC, of the pass", 100 * added / passed, 5, "%")],
    )
