"""How many tokens a batch's loss is the mean of."""

from collections.abc import Mapping
from typing import Any

import torch

IGNORED = -100


class TokenCounter:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        config = getattr(trainer.model, "config", None)
        self._is_ctc = hasattr(config, "ctc_loss_reduction")
        self._void: int = getattr(config, "semantic_loss_ignore_index", IGNORED)
        self._shifts: bool | None = False if getattr(config, "is_encoder_decoder", False) else None

    def count(self, model: Any, batch: Mapping[str, Any]) -> int | None:
        """The labels that are scored, or None if the loss is a mean over rows."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, torch.Tensor) or self._is_ctc:
            return None
        if labels.ndim == 2 and not labels.is_floating_point() and "shift_labels" not in batch:
            if self._shifts is None:
                # Two classes, as a model may be certain of one. FSDP needs both calls on all ranks.
                self._shifts = all([self._ignores_first(model, batch, label) for label in (0, 1)])  # noqa: C419
            labels = labels[:, 1:] if self._shifts else labels
        void = self._void if labels.ndim == 3 else IGNORED  # A label for each pixel.
        return int((labels != void).sum())

    def _ignores_first(self, model: Any, batch: Mapping[str, Any], label: int) -> bool:
        """Whether there is no loss when only the first position has a label, as in a causal model.

        A model's name does not tell: some causal models do not shift, and wrappers hide the name.
        """
        labels = torch.full_like(batch["labels"], IGNORED)
        labels[:, 0] = label
        trainer = self._trainer
        inputs = trainer._prepare_inputs({**batch, "labels": labels})
        with trainer.compute_loss_context_manager():
            loss, _ = trainer.compute_loss(
                model, inputs, return_outputs=True, num_items_in_batch=labels.new_zeros(())
            )
        return bool(loss.mean().isnan() or loss.mean() == 0)
