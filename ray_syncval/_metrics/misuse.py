"""Ways to feed a torchmetrics metric that make its result depend on the batch size."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torchmetrics import MeanMetric

from ray_syncval._base.log import Caveat
from ray_syncval._metrics.base import BatchPosition

# The other multiclass metrics take an argmax, which is the same for logits and probabilities.
_NORMALIZING = (
    "Binary",
    "Multilabel",
    "MulticlassPrecisionRecallCurve",
    "MulticlassCalibrationError",
    "MulticlassHingeLoss",
)


def _guesses_logits(metric: nn.Module) -> bool:
    return any(
        kind.__module__.startswith("torchmetrics.classification")
        and kind.__name__.startswith(_NORMALIZING)
        for kind in type(metric).__mro__
    )


class Misuse:
    """Watches one metric's inputs on one rank, without waiting for their device."""

    def __init__(self, template: nn.Module) -> None:
        self._guesser = next(filter(_guesses_logits, template.modules()), None)
        self._averages = isinstance(template, MeanMetric)
        self._batches = 0
        self._unweighted = False
        self._logit_batches: Tensor | int = 0

    def see(self, position: BatchPosition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = args[0] if args else kwargs.get("preds", kwargs.get("value"))
        if self._guesser is not None:
            if isinstance(first, Tensor) and first.is_floating_point() and first.numel():
                low, high = first.aminmax()
                self._logit_batches = self._logit_batches + ((low < 0) | (high > 1)).long()
                self._batches += 1
        elif self._averages and len(args) + len(kwargs) == 1:
            one_row = position.rows is not None and len(position.rows) == 1
            self._unweighted |= not one_row and not getattr(first, "ndim", 0)

    def counts(self) -> tuple[int, int, int]:
        """The batches taken for logits, those guessed at, and whether any was a bare mean."""
        return int(self._logit_batches), self._batches, self._unweighted

    def caveats(self, counts: Sequence[tuple[int, int, int]]) -> Iterator[Caveat]:
        logits, batches, unweighted = map(sum, zip(*counts, strict=True))
        if 0 < logits < batches:
            yield Caveat(
                "guessed-logits",
                f"The score from {type(self._guesser).__name__} is off. It guesses for each batch "
                "whether it has logits, and took a batch that lay within [0, 1] for probabilities. "
                "Give it probabilities: (metric, lambda output, target: (output.sigmoid(), target))"
                ", or softmax for a multiclass metric.",
            )
        if unweighted:
            yield Caveat(
                "batch-means",
                "A MeanMetric got one number for a batch, without a weight. If it is the mean of "
                "the batch's rows, you get a mean of batch means: pass (value, len(target)). For a "
                "score that is no mean over rows, such as an F1, use Whole(fn).",
            )
