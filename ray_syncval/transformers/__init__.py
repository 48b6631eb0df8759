"""Exact evaluation for the `Trainer` of Hugging Face Transformers."""

from ray_syncval._base.optional import require_extra

require_extra("transformers", "transformers", "accelerate")

from ray_syncval.transformers._trainer import with_exact_evaluation  # noqa: E402

__all__ = ["with_exact_evaluation"]
