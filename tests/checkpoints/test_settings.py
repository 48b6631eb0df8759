"""After a load, the rates are those of a run that had the new values from its start."""

import json
from contextlib import nullcontext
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
from ray_syncval._checkpoints.settings import noting_groups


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


@pytest.fixture
def configure(monkeypatch):
    """Sets the config, as a training function has it at a first start."""
    monkeypatch.setattr("ray_syncval._api.checkpoints._resumed", lambda: None)
    where = "ray_syncval._api.checkpoints.training_config"
    return lambda config: monkeypatch.setattr(where, lambda: config)


def rates_of(run, epochs, step):
    """Each epoch's first rates. `step` trains one."""
    seen = []
    for epoch in epochs:
        seen += [group["lr"] for group in run["optimizer"].param_groups]
        step(epoch)
    return seen


def fine_tune(kind, config, start, stop, load=None):
    """It unfreezes a layer after two epochs, and a resumed run catches up before its load."""
    model = nn.Linear(1, 1)
    run = {"optimizer": (optimizer := SGD([model.weight], config["lr"]))}
    if kind in ("decay", "steeper"):
        run["scheduler"] = schedulers.ExponentialLR(optimizer, 0.5)

    def enter(epoch):
        if epoch == 2:
            optimizer.add_param_group({"params": [model.bias], "lr": 0.003})
        if epoch in (2, 4) and kind in ("share", "fixed"):
            optimizer.param_groups[0]["lr"] = (config["lr"] if kind == "share" else 0.1) / 5**epoch
        if epoch == 2 and kind == "steeper":
            run["scheduler"].gamma = 0.25

    def step(epoch):
        for each in run.values():
            each.step()
        enter(epoch + 1)

    for epoch in range(start + 1):
        enter(epoch)
    if load:
        load(**run)
    return rates_of(run, range(start, stop), step), run


@pytest.mark.parametrize(
    ("kind", "noting", "changes"),
    [
        (kind, noting, changes)
        for kind in ("share", "fixed", "decay", "steeper")
        for noting, changes in [
            (nullcontext, [{}, {}]),  # As under Ray's own trainers.
            (noting_groups, [{}, {}]),
            (noting_groups, [{"dropout": 0.1}, {"dropout": 0.2}]),
            (noting_groups, [{"lr": 0.2}, {"lr": 0.3}]),
        ]
        if kind != "steeper" or "lr" not in changes[0]  # A new schedule loses changes by hand.
    ],
)
def test_a_loop_may_catch_up_with_its_phase_before_the_load(configure, kind, noting, changes):
    checkpoint = None
    for change, start, stop in zip([{}, *changes], (0, 3, 5), (3, 5, 7), strict=True):
        configure(config := {"lr": 0.1} | change)
        with noting():
            seen, run = fine_tune(kind, config, start, stop, partial(load_checkpoint, checkpoint))
        checkpoint = save_checkpoint(**run)
        assert seen == pytest.approx(fine_tune(kind, config, 0, stop)[0][-len(seen) :], rel=1e-12)


@pytest.mark.parametrize("first", [0.001, 0.5])  # The first is also the optimizer's default.
@pytest.mark.parametrize("is_in_config", [False, True])
def test_a_rate_that_is_written_into_the_groups_may_mutate(configure, first, is_in_config):
    checkpoint = None
    for rate in (first, 0.2, 0.001):
        configure({"lr": rate} if is_in_config else {})
        with noting_groups():
            optimizer = SGD(nn.Linear(1, 1).parameters())
        optimizer.param_groups[0]["lr"] = rate
        load_checkpoint(checkpoint, optimizer=optimizer)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)
        checkpoint = save_checkpoint(optimizer=optimizer)


def test_a_group_that_joined_at_a_share_of_the_current_rate_resumes_exactly(configure):
    def build(steps):
        model = nn.Linear(1, 1)
        optimizer = SGD([model.weight], 0.1)
        run = {"optimizer": optimizer, "scheduler": schedulers.ExponentialLR(optimizer, 0.5)}
        if steps:
            load_checkpoint(**run)
        for each in [*run.values()] * steps:
            each.step()
        optimizer.add_param_group(
            {"params": model.bias, "lr": optimizer.param_groups[0]["lr"] / 10}
        )
        return run

    configure({"lr": 0.1})
    with noting_groups():
        donor, heir = build(2), build(0)
    for each in donor.values():
        each.step()
    load_checkpoint(save_checkpoint(**donor), **heir)
    assert [group["lr"] for group in heir["optimizer"].param_groups] == [0.0125, 0.00125]


def test_a_factor_that_was_one_may_mutate_after_the_rate_was_cut(configure):
    checkpoint = None
    for factor, expected in ((1.0, 0.1), (0.1, 0.0025)):
        configure({"factor": factor})
        with noting_groups():
            optimizer = SGD(nn.Linear(1, 1).parameters(), 0.1)
        optimizer.param_groups[0]["lr"] *= factor
        load_checkpoint(checkpoint, optimizer=optimizer)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(expected)
        optimizer.param_groups[0]["lr"] /= 4
        checkpoint = save_checkpoint(optimizer=optimizer)


BY_BATCH = {
    "one cycle": lambda o, n: schedulers.OneCycleLR(o, 0.1, n),
    "cosine": lambda o, n: schedulers.CosineAnnealingLR(o, n),
    "warm cosine": lambda o, n: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, total_iters=9), schedulers.CosineAnnealingLR(o, n - 9)], [9]
    ),
}


def by_batch(kind, start, stop=None, load=None, *, batch=10, epochs=10):
    optimizer, steps = SGD(nn.Linear(1, 1).parameters(), 0.1, 0.9), -(-250 // batch)
    run = {"optimizer": optimizer, "scheduler": BY_BATCH[kind](optimizer, epochs * steps)}
    if load:
        load(**run)

    def step(epoch):
        for each in [*run.values()] * steps:
            each.step()

    return rates_of(run, range(start, stop or epochs), step), run


@pytest.mark.parametrize("kind", BY_BATCH)
@pytest.mark.parametrize("epochs", [6, 20])
def test_a_schedule_of_another_length_goes_on_from_the_saved_step(kind, epochs):
    checkpoint = save_checkpoint(**by_batch(kind, 0, 4)[1])
    seen, _ = by_batch(kind, 4, load=partial(load_checkpoint, checkpoint), epochs=epochs)
    assert seen == pytest.approx(by_batch(kind, 0, epochs=epochs)[0][4:], rel=1e-9)


@pytest.mark.parametrize("new", [{"batch": 20, "epochs": 12}, {"batch": 50, "epochs": 11}])
def test_a_cycle_that_a_larger_batch_shortens_lasts_as_long_as_torchs(new):
    checkpoint = save_checkpoint(**by_batch("one cycle", 0, 4)[1])
    seen, _ = by_batch("one cycle", 4, load=partial(load_checkpoint, checkpoint), **new)
    assert seen == sorted(seen, reverse=True) and seen[-1] > 0


@pytest.mark.parametrize("saved", [2, 3, 6, 9])
@pytest.mark.parametrize("new", [{"length": 24}, {"lr": 0.005}])
@pytest.mark.parametrize(
    "warm",
    [
        lambda o: schedulers.LinearLR(o, 0.1, 1, 3),
        lambda o: schedulers.LambdaLR(o, lambda step: (step + 1) / 4),
    ],
)
def test_schedulers_may_take_turns(warm, new, saved):
    def fit(start, stop, checkpoint=None, lr=0.1, length=12):
        optimizer = SGD(nn.Linear(1, 1).parameters(), lr)
        main = schedulers.CosineAnnealingLR(optimizer, length, lr / 10)
        run = {"optimizer": optimizer, "main": main, "warm": warm(optimizer)}
        if checkpoint:
            load_checkpoint(checkpoint, **run)

        def step(epoch):
            optimizer.step()
            run["warm" if epoch < 3 else "main"].step()

        return rates_of(run, range(start, stop), step), run

    checkpoint = save_checkpoint(**fit(0, saved)[1])
    assert fit(saved, 12, checkpoint, **new)[0] == pytest.approx(fit(0, 12, **new)[0][saved:])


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
