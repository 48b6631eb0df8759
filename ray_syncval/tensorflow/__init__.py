"""Exact validation metrics for Keras models under `MultiWorkerMirroredStrategy`."""

from ray_syncval._base.libraries import require_extra

require_extra("tensorflow", "tensorflow", "tf_keras")

from ray_syncval.tensorflow._trainer import SyncValTensorflowTrainer  # noqa: E402
from ray_syncval.tensorflow._validate import validate  # noqa: E402

__all__ = ["SyncValTensorflowTrainer", "validate"]
