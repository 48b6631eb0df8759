"""Exact evaluation for the `Trainer` of Hugging Face Transformers."""

from ray_syncval._base.libraries import require_extra, require_version

require_extra("transformers", "transformers", "accelerate")
require_version("transformers")

from ray_syncval.transformers._trainer import with_exact_evaluation  # noqa: E402

__all__ = ["with_exact_evaluation"]
