"""Exact validation for the `Trainer` of Lightning, under either of its package names."""

from importlib.util import find_spec

from ray_syncval._base.libraries import require_extra

require_extra("lightning", "pytorch_lightning" if find_spec("pytorch_lightning") else "lightning")

from ray_syncval.lightning._trainer import with_exact_validation  # noqa: E402

__all__ = ["with_exact_validation"]
