"""A DeepSpeed engine resumes as if unbroken, and its checkpoint loads into the plain model."""

import os
from importlib.util import find_spec

import pytest
import torch
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem
from ray.train import Checkpoint
from torch import nn

from ray_syncval import SetupError, load_checkpoint, save_checkpoint
from tests.checkpoints.test_ranks import save
from tests.helpers import as_lists, assert_close, labelled, network, train_step

pytestmark = pytest.mark.skipif(find_spec("deepspeed") is None, reason="It needs deepspeed.")
INPUTS, TARGET = labelled(16).tensors
# ZeRO's stage, and the size up to which a parameter stays gathered at stage 3.
SETUPS = [(1, 0), (2, 0), (3, 0), (3, 10)]


def build(lr, seed=0):
    model = network(seed=seed)
    model.register_buffer("seen", torch.zeros(2))
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def engine_for(rank, stage, kept, lr, seed):
    """Without `lr` it has no optimizer."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": kept, **sizes},
    }
    model, optimizer, scheduler = build(lr, seed) if lr else (build(1, seed)[0], None, None)
    return deepspeed.initialize(None, model, optimizer, lr_scheduler=scheduler, config=config)[0]


def reference(rates, forget_after=None):
    model, optimizer, _ = build(0.1)
    for step, rate in enumerate(rates):
        if step == forget_after:
            optimizer.state.clear()
        optimizer.param_groups[0]["lr"] = rate
        train_step(model, optimizer, INPUTS, TARGET)
    return model


def test_every_stage_resumes_and_loads_into_the_plain_model(doomed, tmp_path):
    def run(rank, stage, kept):
        def train(engine):
            for _ in range(2):
                engine.backward(
                    nn.functional.cross_entropy(engine(INPUTS[rank::2]), TARGET[rank::2])
                )
                engine.step()
            with torch.no_grad():
                return engine(INPUTS).tolist()

        path = tmp_path / f"{stage}-{kept}"
        donor = engine_for(rank, stage, kept, 0.1, 0)
        if (stage, kept) == (3, 0):
            for copy in (donor.module.state_dict(), [p.detach() for p in donor.parameters()]):
                with pytest.raises(SetupError, match="is a placeholder"):
                    save_checkpoint(average=copy)
        donor.module.seen += rank * (stage == 2)
        train(donor)
        save(path, model=donor, optimizer=donor.optimizer, scheduler=donor.lr_scheduler)
        found = [train(donor)]
        remote = Checkpoint(path.name, SubTreeFileSystem(str(tmp_path), LocalFileSystem()))
        for lr, source in ((0.1, path), (0.02, remote), (0.1, tmp_path / "plain")):
            heir = engine_for(rank, stage, kept, lr, 1)
            parts = {"optimizer": heir.optimizer, "scheduler": heir.lr_scheduler}
            load_checkpoint(source, model=heir, **parts if source == path else {})
            assert source == tmp_path / "plain" or heir.module.seen.equal(donor.module.seen)
            found.append(train(heir))
        heir = engine_for(rank, stage, kept, 0.1, 1)
        load_checkpoint(tmp_path / "plain", model=heir.module)
        found.append(train(heir))
        if stage == 3:  # As for a teacher, or to score a winner that fits no single device.
            load_checkpoint(path, model=(teacher := engine_for(rank, stage, kept, None, 1)))
            save(tmp_path / f"teacher-{kept}", model=teacher)
        if stage == 2:
            load_checkpoint(path, model=engine_for(rank, 1, 0, 0.1, 1))
            with pytest.raises(SetupError, match=r"saved at ZeRO stage 2.* at stage 3"):
                load_checkpoint(path, model=engine_for(rank, 3, 0, 0.1, 1))
        with pytest.raises(SetupError, match="part of its engine"):
            save_checkpoint(optimizer=donor.optimizer)
        return found

    saved = reference([0.1, 0.05])
    save(tmp_path / "plain", model=saved)
    unbroken = reference([0.1, 0.05, 0.025, 0.0125])
    mutated, anew = reference([0.1, 0.05, 0.005, 0.0025]), reference([0.1, 0.05] * 2, 2)
    expected = [each(INPUTS).tolist() for each in (unbroken, unbroken, mutated, anew, anew)]
    found = doomed.agreed(2, lambda rank: [run(rank, *setup) for setup in SETUPS])
    assert_close(found, [expected] * len(SETUPS), 1e-4)
    for stage, kept in [*SETUPS, ("teacher", 0), ("teacher", 10)]:
        load_checkpoint(tmp_path / f"{stage}-{kept}", model=(plain := build(0.1, 1)[0]))
        assert_close(as_lists(plain), as_lists(saved), 1e-5)
