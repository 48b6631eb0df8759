"""A mistake in the trainer's options raises in its constructor."""

import functools

import pytest
import torch
from ray.train import ScalingConfig
from torch.utils.data import DataLoader
from torchmetrics import BootStrapper, MeanSquaredError

from ray_syncval import ByGroup, Mean, SetupError, SyncValTrainer
from ray_syncval._ray.worker.auto_validation import replacement_note, with_scores
from tests.helpers import LOSS, Stream, class_loader, labelled, logged

STREAM = DataLoader(Stream(range(7)), 2)


def trainer(**options):
    defaults = {"val_data": class_loader(9), "val_metrics": LOSS}
    return SyncValTrainer(
        print, scaling_config=ScalingConfig(num_workers=2), **(defaults | options)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_data": labelled(9)}, r"`val_data`: .*TensorDataset.*DataLoader\(dataset"),
        ({"val_data": {"val": class_loader(9), "ood": torch.ones(3)}}, "`val_data`: .*Tensor"),
        ({"val_data": {}}, "must hold sets"),
        ({"val_data": 5}, "`val_data`: .*int"),
        ({"val_data": STREAM}, "val_presharded"),
        ({"val_data": lambda: None}, r"`val_data` must be a function of \(config\)"),
        ({"val_data": {"val": iter([])}}, "iterator"),
        ({"val_data": "val", "datasets": {"val": list}}, "pass `val_step`"),
        ({"val_data": "val", "val_step": lambda model, batch: batch}, "no dataset 'val'"),
        ({"val_step": lambda batch: batch}, r"function of \(model, batch\)"),
        ({"val_metrics": [torch.nn.L1Loss()]}, "must be a dict"),
        ({"val_metrics": {"e": BootStrapper(MeanSquaredError())}}, "`val_metrics`: Metric 'e'"),
        ({"val_metrics": {"e": torch.nn.L1Loss(reduction="avg")}}, "'avg' is not a reduction"),
        ({"val_data": []}, "`val_data`: It has no batch"),
        ({"val_data": [class_loader(9), class_loader(5)]}, "go in a dict"),
        ({"val_data": labelled(9).tensors}, r"A batch is a Tensor, not \(inputs, target\)"),
        ({"val_data": lambda config: None, "val_max_batches": 0}, "max_batches"),
        ({"val_data": lambda config: None, "val_max_batches": {"ood": 0}}, "max_batches"),
        *(
            ({"val_metrics": {"e": metric}}, r"`e` must be a function of \(output, target\)")
            for metric in (
                lambda output: output,
                Mean(torch.sub, weight=lambda target: 1),
                (torch.nn.L1Loss(), lambda output: output),
                ByGroup(torch.nn.L1Loss(), lambda target: target),
                ByGroup(Mean(lambda output: output), torch.sub),
            )
        ),
        ({"val_expected_rows": -1}, "expected_rows"),
        ({"val_max_batches": {"ood": 1}}, "names the set 'ood'"),
        ({"expected_rows": 9}, "is called `val_expected_rows`"),
        ({"reduce": {"loss": "average"}}, "not a rule"),
        ({"data_parallel": "dp"}, r"`data_parallel` must be a function of \(config\)"),
        ({"ignore_warnings": True}, "takes a list"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(SetupError, match=message):
        trainer(**options)


def test_what_would_work_is_not_refused():
    def decorated(function):
        return functools.wraps(function)(lambda *args: function(*args, 1))

    trainer(val_metrics={"e": (Mean(lambda error: error), lambda output, target: output - target)})
    trainer(val_metrics={"e": decorated(lambda output, target, scale: output)})
    trainer(val_data=[class_loader(9)], val_step=decorated(lambda model, episode, shots: None))
    trainer(val_data=list(class_loader(9)))
    trainer(val_data=lambda config: None, val_max_batches={"ood": 1}, val_expected_rows={"val": 9})


def test_the_check_warns_of_nothing_and_draws_no_random_numbers():
    loaders = {
        "a": class_loader(9, drop_last=True, shuffle=True),
        "b": DataLoader(Stream(range(7)), 2, drop_last=True),
    }
    before = torch.get_rng_state()
    with logged() as warnings:
        trainer(val_data=loaders, val_presharded={"b": False})
    assert warnings == [] and torch.equal(before, torch.get_rng_state())


def test_exact_scores_replace_what_tune_would_name_alike_and_nothing_else():
    own = {"val": {"loss": 1, "time": 2}, "val/acc": 3, "ood": 4, "epoch": 5}
    scores = {"val": {"loss": 6, "acc": 7}, "ood": {"loss": 8}}
    expected = {"val": {"loss": 6, "time": 2, "acc": 7}, "ood": {"loss": 8}, "epoch": 5}
    assert with_scores(own, scores) == expected


def test_only_a_score_that_differs_from_the_loop_s_is_said_to_replace_it():
    own = {"loss": 0.7137541, "auc": 0.5}
    assert replacement_note(own, {"loss": 0.7137543}) is None
    message = replacement_note(own, {"loss": 0.7137543, "auc": 0.75}).message
    assert message.endswith("At first, 'auc' is 0.75, where the loop reported 0.5.")
