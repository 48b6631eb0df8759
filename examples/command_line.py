"""The flags that the examples share: where to run, and on what."""

import argparse
import math

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig


def start_ray(description: str) -> tuple[dict, str | None]:
    """Start or join a cluster. Returns a trainer's arguments, and the directory for results."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workers", type=int, default=2, help="workers a trial (default: 2)")
    parser.add_argument("--gpu", action="store_true", help="train on GPUs")
    parser.add_argument("--address", help="a running Ray cluster to use, not a local one")
    parser.add_argument("--storage", help="a directory that all nodes share, for temporary results")
    args = parser.parse_args()
    if args.workers < 1:
        parser.error("--workers must be at least 1")

    if args.address:
        ray.init(address=args.address)
    else:
        ray.init(address="local", num_cpus=args.workers, include_dashboard=False)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if args.gpu and not gpus:
        parser.error("--gpu needs a GPU, and Ray finds none")
    # With fewer GPUs than workers, the workers share them. NCCL cannot do that, but gloo can.
    share = args.gpu and gpus < args.workers
    resources = {"GPU": 0.99 / math.ceil(args.workers / gpus)} if share else None
    return {
        "scaling_config": ScalingConfig(
            num_workers=args.workers, use_gpu=args.gpu, resources_per_worker=resources
        ),
        "torch_config": TorchConfig(backend="gloo" if share else None),
        # TensorFloat-32 would round a GPU's scores too much for the check on the CPU.
        "run_config": RunConfig(worker_runtime_env={"env_vars": {"NVIDIA_TF32_OVERRIDE": "0"}}),
    }, args.storage
