"""After a load, the rates are those of a run that had the new values from its start."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from ray.train import RunConfig
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR

from ray_syncval import SyncValTrainer, load_checkpoint, save_checkpoint


def warm_up(step, steps):
    return min(1, (step + 1) / steps)


class Decay:
    def __init__(self, gamma):
        self.gamma = gamma

    def __call__(self, step):
        return self.gamma**step


class Own(schedulers.LRScheduler):
    def __init__(self, optimizer, power):
        self.power, self.calls = power, 0
        super().__init__(optimizer)

    def get_lr(self):
        self.calls += 1
        return [rate / self.calls**self.power for rate in self.base_lrs]


# From the optimizer, its rate and a second setting, which is 3 or 4.
SCHEDULES = {
    "none": lambda o, lr, n: [],
    "step": lambda o, lr, n: [schedulers.StepLR(o, 2, 1 / n)],
    "milestones": lambda o, lr, n: [schedulers.MultiStepLR(o, np.array([1, n, 7]), 0.5)],
    "cosine": lambda o, lr, n: [schedulers.CosineAnnealingLR(o, 4 * n, eta_min=lr / 10)],
    "floor": lambda o, lr, n: [schedulers.CosineAnnealingLR(o, 12, eta_min=0.001 * n)],
    "restarts": lambda o, lr, n: [schedulers.CosineAnnealingWarmRestarts(o, n - 1, 2)],
    "one cycle": lambda o, lr, n: [schedulers.OneCycleLR(o, lr, 5 * n, base_momentum=n / 5)],
    "cyclic": lambda o, lr, n: [schedulers.CyclicLR(o, lr / 10, lr, n, mode="triangular2")],
    "closure": lambda o, lr, n: [schedulers.LambdaLR(o, lambda step: np.sin(step / n / 2))],
    "partial": lambda o, lr, n: [schedulers.LambdaLR(o, partial(warm_up, steps=3 * n))],
    "callable": lambda o, lr, n: [schedulers.LambdaLR(o, Decay(1 / n))],
    "product": lambda o, lr, n: [schedulers.MultiplicativeLR(o, lambda step: 1 / n)],
    "averaging": lambda o, lr, n: [SWALR(o, lr / n, 20)],
    "own": lambda o, lr, n: [Own(o, n)],
    "two": lambda o, lr, n: [schedulers.ExponentialLR(o, 1 / n), schedulers.StepLR(o, 2)],
    "chained": lambda o, lr, n: [
        schedulers.ChainedScheduler([schedulers.LinearLR(o, 1 / n), schedulers.StepLR(o, 2)])
    ],
    "sequential": lambda o, lr, n: [
        schedulers.SequentialLR(
            o, [schedulers.LinearLR(o, total_iters=n), schedulers.CosineAnnealingLR(o, 9)], [n]
        )
    ],
    "plateau": lambda o, lr, n: [schedulers.ReduceLROnPlateau(o, factor=1 / n, patience=1)],
    "plateau's floor": lambda o, lr, n: [
        schedulers.ReduceLROnPlateau(o, factor=0.5, patience=1, min_lr=lr / 3)
    ],
    "warm plateau": lambda o, lr, n: [
        schedulers.LinearLR(o),
        schedulers.ReduceLROnPlateau(o, patience=1),
    ],
}


def build(schedule="none", lr=0.1, n=3, decay=0.01, beta=0.99):
    model = nn.Linear(1, 1)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": lr / 2}]
    optimizer = AdamW(groups, lr, (0.9, beta), weight_decay=decay)
    made = SCHEDULES.get(schedule, schedule)(optimizer, lr, n)
    return {"optimizer": optimizer} | {f"scheduler{i}": each for i, each in enumerate(made)}


def train(run, steps):
    optimizer, *made = run.values()
    seen = []
    for _ in range(steps):
        for group in optimizer.param_groups:
            seen += [group["lr"], group["weight_decay"], *group["betas"]]
            group["params"][0].grad = torch.ones_like(group["params"][0])
        optimizer.step()
        for each in made:
            each.step(*[1.0] * isinstance(each, schedulers.ReduceLROnPlateau))
    return [float(each) for each in seen]


def unbroken(schedule, after, steps, **config):
    run = build(schedule, **config)
    train(run, after)
    return train(run, steps)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_generation_trains_as_if_it_had_always_had_its_values(schedule):
    configs = [{"lr": 0.01}, {"lr": 0.01, "n": 4}, {"lr": 0.3, "decay": 0.1, "beta": 0.9}, {}]
    run = build(schedule)
    train(run, 3)
    for number, config in enumerate(configs):
        checkpoint, run = save_checkpoint(**run), build(schedule, **config)
        load_checkpoint(checkpoint, keep=["lr"][: number % 2], **run)
        expected = unbroken(schedule, 3 + 2 * number, 2, **config)
        if len(run) > 1:
            assert [*run.values()][-1].get_last_lr() == pytest.approx(expected[:8:4])
        assert train(run, 2) == pytest.approx(expected, rel=1e-12), config
    assert {float(state["step"]) for state in run["optimizer"].state.values()} == {11}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_resume_changes_nothing_whatever_the_loop_has_set(schedule):
    run = build(schedule)
    for keep in ([], ["lr"]):
        train(run, 3)
        run["optimizer"].param_groups[0]["lr"] *= 0.7
        run["optimizer"].param_groups[1]["weight_decay"] += 0.1
        resumed = build(schedule)
        load_checkpoint(save_checkpoint(**run), keep=keep, **resumed)
        assert train(resumed, 2) == train(run, 2)
        run = resumed


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_going_back_to_the_donors_checkpoint_keeps_the_mutation(schedule):
    donor, heir = build(schedule), build(schedule, lr=0.01, n=4)
    train(donor, 3)
    checkpoint = save_checkpoint(**donor)
    for _ in range(2):
        load_checkpoint(checkpoint, **heir)
        assert train(heir, 4) == pytest.approx(unbroken(schedule, 3, 4, lr=0.01, n=4))


def test_a_schedules_function_may_reach_the_config_in_any_way(monkeypatch):
    def started(n):
        monkeypatch.setattr("ray_syncval._api.checkpoints.training_config", lambda: {"n": n})
        inner = partial(warm_up, steps=3 * n)
        return build(lambda o, *_: [schedulers.LambdaLR(o, lambda step: inner(step))])

    donor = started(3)
    train(donor, 3)
    checkpoint, heir = save_checkpoint(**donor), started(4)
    load_checkpoint(checkpoint, **heir)
    assert train(heir, 1)[0] == pytest.approx(0.1 * 4 / 12)


class Lookahead(torch.optim.Optimizer):
    """As in torch_optimizer, it derives from the class and has a state dict of its own form."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    def state_dict(self):
        return {"fast": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])
        self.param_groups = self.inner.param_groups


def test_an_optimizer_around_another_may_lay_its_state_out_in_any_way():
    donor, heir = build(), build(lr=0.01)
    train(donor, 3)
    checkpoint = save_checkpoint(optimizer=Lookahead(donor["optimizer"]))
    load_checkpoint(checkpoint, optimizer=Lookahead(heir["optimizer"]))
    assert train(heir, 1)[::4] == pytest.approx([0.01, 0.005])
    assert {float(state["step"]) for state in heir["optimizer"].state.values()} == {4}


class Shrinking(schedulers.LRScheduler):
    def __init__(self, optimizer, scale):
        self.scale = scale
        super().__init__(optimizer)

    def get_lr(self):
        self.scale *= 0.9
        return [group["lr"] * self.scale for group in self.optimizer.param_groups]


def resume_late(config):
    """A loop that first shows its objects at a save, when it has changed them by hand."""

    def started(schedule):
        run = build(schedule)
        run["optimizer"].param_groups[0].update(lr=0.3, weight_decay=0.2)  # None has the default.
        return run

    for schedule in ("none", "plateau", "closure", lambda o, lr, n: [Shrinking(o, n)]):
        run, resumed = started(schedule), started(schedule)
        for group in run["optimizer"].param_groups:
            group.update(lr=group["lr"] / 7, weight_decay=0.5)
        train(run, 2)
        load_checkpoint(save_checkpoint(**run), **resumed)
        assert train(resumed, 3) == train(run, 3), schedule

    # Plateaus have cut both rates by the first save, and only the second group's own has mutated.
    def with_head(rate):
        groups = [{"params": [nn.Parameter(torch.ones(1))], "lr": lr} for lr in (0.2, rate)]
        optimizer = AdamW(groups)
        return {
            "optimizer": optimizer,
            "plateau": schedulers.ReduceLROnPlateau(optimizer, patience=0),
        }

    donor, heir, reference = with_head(0.5), with_head(0.8), with_head(0.8)
    train(donor, 3)
    train(reference, 3)
    load_checkpoint(save_checkpoint(**donor), **heir)
    assert train(heir, 2) == pytest.approx(train(reference, 2))


@pytest.mark.usefixtures("cluster")
def test_a_loop_that_loads_only_when_it_resumes_gets_the_right_rates(tmp_path):
    run_config = RunConfig(storage_path=str(tmp_path))
    result = SyncValTrainer(resume_late, train_loop_config={"lr": 1}, run_config=run_config).fit()
    assert result.error is None


def test_a_start_that_the_loop_has_moved_is_no_mutation():
    run, resumed = build("cosine"), build("cosine")
    save_checkpoint(**run)
    run["optimizer"].param_groups[0]["initial_lr"] /= 2
    run["optimizer"].param_groups[0]["lr"] /= 2
    train(run, 2)
    checkpoint = save_checkpoint(**run)
    load_checkpoint(checkpoint, **resumed)
    assert train(resumed, 3) == train(run, 3)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o, lr, last: schedulers.LambdaLR(o, lambda step: 0.5**step, last),
        lambda o, lr, last: schedulers.OneCycleLR(o, [lr, lr / 2], 10, last_epoch=last),
    ],
)
def test_a_scheduler_may_be_built_after_the_load(schedule):
    def from_start(optimizer, lr, n):
        return [schedule(optimizer, lr, -1)]

    donor, heir = build(from_start), build(lr=0.03)
    train(donor, 3)
    load_checkpoint(save_checkpoint(**donor), **heir)
    heir["scheduler"] = schedule(heir["optimizer"], 0.03, 2)
    assert train(heir, 4) == pytest.approx(unbroken(from_start, 3, 4, lr=0.03))


def test_a_mutation_of_one_groups_own_rate_takes_effect():
    donor, heir = build(), build()
    train(donor, 3)
    heir["optimizer"].param_groups[1]["lr"] = 0.7
    load_checkpoint(save_checkpoint(**donor), **heir)
    assert train(heir, 1)[::4] == [0.1, 0.7]


def test_each_object_may_be_loaded_by_a_call_of_its_own():
    donor, heir = build("cosine"), build("cosine", lr=0.01)
    train(donor, 3)
    checkpoint = save_checkpoint(**donor)
    for name, each in heir.items():
        load_checkpoint(checkpoint, **{name: each})
    assert train(heir, 4) == pytest.approx(unbroken("cosine", 3, 4, lr=0.01))


def test_a_loop_can_go_back_and_keep_the_rate_that_it_has_lowered():
    run = build()
    checkpoint = save_checkpoint(**run)
    for keep, rate in ((["lr"], 0.02), ([], 0.1)):
        run["optimizer"].param_groups[0]["lr"] = 0.02
        load_checkpoint(checkpoint, keep=keep, **run)
        assert run["optimizer"].param_groups[0]["lr"] == rate


@pytest.mark.parametrize(
    ("kind", "new"),
    [
        (SGD, {"momentum": 0.5, "nesterov": True}),
        (RMSprop, {"momentum": 0.5, "centered": True}),
        (Adam, {"amsgrad": True, "lr": torch.tensor(0.5)}),
    ],
)
def test_a_setting_that_needs_new_buffers_can_be_switched_on(kind, new):
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    donor, heir = kind([weight]), kind([weight], **new)
    donor.step()
    load_checkpoint(save_checkpoint(optimizer=donor), optimizer=heir)
    before = weight.item()
    heir.step()
    assert {key: heir.param_groups[0][key] for key in new} == new and weight.item() < before


@pytest.mark.parametrize(
    ("schedule", "keep", "rate"), [("cosine", [], 0.01), ("none", ["lr"], 0.01), ("none", [], 0.1)]
)
def test_without_a_record_only_a_schedule_or_keep_tells_of_a_mutation(schedule, keep, rate):
    donor, heir = build(schedule), build(schedule, lr=0.01)
    train(donor, 3)
    checkpoint = save_checkpoint(**donor)
    with open(f"{checkpoint.path}/syncval.json") as file:
        manifest = json.load(file)
    with open(f"{checkpoint.path}/syncval.json", "w") as file:
        json.dump({**manifest, "built_with": {}}, file)
    load_checkpoint(checkpoint, keep=keep, **heir)
    assert train(heir, 4) == pytest.approx(unbroken(schedule, 3, 4, lr=rate))
