"""DeepSpeed's engine gets the plain model's score, and trains on as if it had not been scored."""

import os
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from ray_syncval import validate
from tests.helpers import LOSS, class_loader, labelled, logged, loss_of, network

pytestmark = pytest.mark.skipif(find_spec("deepspeed") is None, reason="It needs deepspeed.")
ROWS = (23, 9, 3)  # Even shares, uneven ones, and a rank without a batch.


def trained(model, rank, step, between):
    for number in range(len(ROWS)):
        inputs, target = labelled(16, number).tensors
        step(nn.functional.cross_entropy(model(inputs[rank]), target[rank]))
        yield between(ROWS[number])


def engine_for(rank, stage, kept):
    """Parameters of up to `kept` values stay gathered at stage 3."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            "stage3_param_persistence_threshold": kept,
        },
    }
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def test_every_stage_gives_the_reference_straight_after_a_training_step(doomed):
    def run(rank, stage, kept):
        engine = engine_for(rank, stage, kept)

        def step(loss):
            engine.backward(loss)
            engine.step()

        def score(rows):
            return validate(engine, class_loader(rows), LOSS)["loss"]

        with logged() as messages:
            scores = list(trained(engine, slice(rank, None, 2), step, score))
        return scores, engine.module.training, messages

    def plain_step(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    plain = network()
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    losses = list(trained(plain, slice(None), plain_step, lambda n: loss_of(plain, labelled(n))))
    setups = [(1, 0), (2, 0), (3, 0), (3, 10), (3, 10**5)]
    found = doomed.agreed(2, lambda rank: [run(rank, *setup) for setup in setups])
    assert found == [(pytest.approx(losses, rel=1e-5), True, [])] * len(setups)
