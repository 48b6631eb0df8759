"""`fit(ckpt_path=)` in a worker. The reference is a run that was never stopped."""

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR

from tests.lightning.modules import by_default, loader, log_loss, module_of, pl, trainer_of


def fit(rate, epochs, *, scheduled=False, save=None, start=None, **hooks):
    """The rate of each step, and the last weights."""
    rates, module = [], module_of(pl, log_loss, **hooks)

    def configure_optimizers():
        optimizer = torch.optim.SGD(module.parameters(), lr=rate, momentum=0.9)
        optimizer.register_step_pre_hook(lambda own, *_: rates.append(own.param_groups[0]["lr"]))
        return [optimizer], [CosineAnnealingLR(optimizer, 8, eta_min=rate / 10)] * scheduled

    module.configure_optimizers = configure_optimizers
    trainer = trainer_of(pl, max_epochs=epochs, limit_train_batches=1)
    trainer.fit(module, loader(8), loader(), ckpt_path=start)
    if save:
        trainer.save_checkpoint(save)
    return rates, [each.tolist() for each in module.parameters()]


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_mutation_takes_effect_and_a_plain_resume_changes_nothing(ranks, tmp_path, scheduled):
    def job():
        fit(0.01, 2, scheduled=scheduled, save=tmp_path / "donor.ckpt")
        return [
            fit(r, 4, scheduled=scheduled, start=tmp_path / "donor.ckpt") for r in (0.01, 0.008)
        ]

    def both(rank):
        return by_default(job), [fit(rate, 4, scheduled=scheduled) for rate in (0.01, 0.008)]

    for ((resumed, mutated), warnings), (unbroken, at_new_rate) in ranks.run(2, both):
        assert (resumed, warnings) == ((unbroken[0][2:], unbroken[1]), [])
        assert mutated[0] == pytest.approx(at_new_rate[0][2:], rel=1e-12)
    assert torch.load(tmp_path / "donor.ckpt", weights_only=True)["epoch"] == 2


def test_a_rate_that_the_script_sets_by_hand_stays(tmp_path):
    def edit(checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.008

    def job():
        fit(0.01, 1, save=tmp_path / "donor.ckpt")
        return fit(0.008, 2, start=tmp_path / "donor.ckpt", on_load_checkpoint=edit)[0]

    assert by_default(job) == ([0.008], [])


def test_a_mutation_that_a_schedule_reads_from_the_module_takes_effect(monkeypatch, tmp_path):
    def rates(decay, epochs, start=None):
        def configure_optimizers():
            optimizer = torch.optim.SGD(module.parameters(), lr=1)
            return [optimizer], [LambdaLR(optimizer, lambda n: module.hparams["decay"] ** n)]

        def note(*_):
            seen.append(trainer.optimizers[0].param_groups[0]["lr"])

        seen, trainer = [], trainer_of(pl, max_epochs=epochs)
        hooks = {"configure_optimizers": configure_optimizers, "on_train_batch_start": note}
        module = module_of(pl, log_loss, _hparams=(config := {"decay": decay}), **hooks)
        monkeypatch.setattr("ray_syncval.lightning._callback.training_config", lambda: config)
        trainer.fit(module, loader(4), ckpt_path=start)
        trainer.save_checkpoint(tmp_path / "donor.ckpt")
        return seen

    by_default(rates, 0.5, 2)
    assert by_default(rates, 0.25, 4, tmp_path / "donor.ckpt") == ([0.25**2, 0.25**3], [])


def test_a_cycle_goes_on_from_its_step_after_a_mutation_of_the_batch_size(tmp_path):
    def rates(batch, start=None, **limit):
        def configure_optimizers():
            optimizer = torch.optim.SGD(module.parameters(), lr=1)
            optimizer.register_step_pre_hook(lambda own, *_: seen.append(own.param_groups[0]["lr"]))
            cycle = OneCycleLR(optimizer, 0.01, 32 // batch)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

        whole = {"max_steps": 32 // batch, "max_epochs": -1}
        seen, trainer = [], trainer_of(pl, limit_train_batches=8 // batch, **limit or whole)
        module = module_of(pl, log_loss, configure_optimizers=configure_optimizers)
        trainer.fit(module, loader(64), ckpt_path=start)
        trainer.save_checkpoint(tmp_path / "donor.ckpt")
        return seen

    by_default(lambda: rates(2, max_epochs=1))
    resumed, _ = by_default(rates, 4, tmp_path / "donor.ckpt")
    assert resumed == pytest.approx(rates(4)[4:])


def test_a_training_batch_runs_no_hook_of_ours_and_may_save_a_donor(tmp_path):
    def save(*_):
        assert module.trainer.callbacks == []
        module.trainer.save_checkpoint(tmp_path / "donor.ckpt")

    def job():
        trainer_of(pl, max_steps=1).fit(module, loader(8))
        return torch.load(tmp_path / "donor.ckpt")["ray_syncval"]["rates"]

    module = module_of(pl, log_loss, on_train_batch_end=save)
    assert by_default(job) == ([0.5], [])
