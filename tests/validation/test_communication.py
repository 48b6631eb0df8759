"""Users' code that communicates gives its one-process answer, or is refused on every rank."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import all_reduce
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP
from torchmetrics.classification import BinaryAUROC

from ray_syncval import Collect, Mean, SetupError, Sum, reduce_metrics, validate
from tests.helpers import LOSS, class_loader, labelled, logged, loss_of, network
from tests.validation.test_models import sharded

EXPECTED = pytest.approx({"loss": loss_of(network(), labelled(9))})


def summed(values):
    all_reduce(values := values.clone())
    return values


def gathered(values):
    parts = [torch.empty_like(values) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, values)
    return torch.cat(parts)


def gathered_objects(values):
    dist.all_gather_object(parts := [None] * dist.get_world_size(), values)
    return torch.cat(parts)


def gathered_into_one(values, size=2):
    dist.all_gather_into_tensor(whole := torch.empty(size * len(values), 3), values)
    return whole


def broadcast(values):
    dist.broadcast(values := values.clone(), 0)
    return values


def sent(values):
    (dist.recv if dist.get_rank() else dist.send)(values, 1 - dist.get_rank())
    return values


def in_a_thread(values):
    found = []
    thread = threading.Thread(target=lambda: found.append(summed(values)))
    thread.start()
    time.sleep(0.3)  # The step has other work before it needs the result.
    thread.join()
    return found[0]


def in_a_pool(values):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(summed, values).result()


def with_flag(values):
    dist.all_reduce(done := torch.tensor(1), dist.ReduceOp.MIN, async_op=True).wait()
    return values * done


def on_batches(change, **options):
    """A job with 2 batches on rank 0 and 1 on rank 1, so that a real collective would hang."""

    def step(model, batch):
        return change(model(batch[0])), batch[1]

    return lambda rank: validate(network(), class_loader(9), LOSS, step=step, **options)


def swallowed(values):
    with suppress(Exception):
        values = summed(values)
    return values


def in_a_backward_pass(values):
    with torch.enable_grad():
        leaf = values.clone().requires_grad_()
        leaf.register_hook(summed)
        leaf.sum().backward()
    return leaf.grad


def redistributed_as_on_a_gpu(values):
    return torch.ops._dtensor.shard_dim_alltoall(values, 1, 0, dist.group.WORLD.group_name)


def gathered_as_compiled_code_does(values):
    gather = torch.ops._c10d_functional.all_gather_into_tensor_out.default
    return gather(values, 2, dist.group.WORLD.group_name, out=values.repeat(2, 1))


REFUSED = [
    ("all_reduce", summed),
    ("all_gather", gathered),
    ("all_gather_object", gathered_objects),
    ("all_gather_", gathered_into_one),
    ("broadcast", broadcast),
    ("send", sent),
    ("all_reduce", lambda x: functional.all_reduce(x, "sum", dist.group.WORLD)),
    ("all_reduce", with_flag),
    ("all_reduce", in_a_thread),
    ("all_reduce", in_a_pool),
    ("all_reduce", in_a_backward_pass),
    ("all_reduce", swallowed),
    ("shard_dim_alltoall", redistributed_as_on_a_gpu),
    ("all_gather_into_tensor_out", gathered_as_compiled_code_does),
]


def test_a_barrier_passes(ranks):
    assert ranks.agreed(2, on_batches(lambda x: (dist.barrier(), x)[1])) == EXPECTED


@pytest.mark.parametrize(("name", "change"), REFUSED, ids=range(len(REFUSED)))
def test_any_other_collective_in_a_step_is_refused_by_name(ranks, name, change):
    message = ranks.refusal(2, on_batches(change))
    assert f"torch.distributed's {name}" in message and "data_parallel" in message
    assert "test_communication.py" in message or "<dynamic-code>" in message


def test_the_advice_to_skip_the_call_in_evaluation_mode_gives_the_reference(ranks):
    class Summing(nn.Module):
        def forward(self, values):
            return summed(values) if self.training else values

    assert (
        ranks.agreed(2, lambda _: validate(network(Summing()), class_loader(9), LOSS)) == EXPECTED
    )


def test_sync_batch_norm_is_scored(ranks):
    found = ranks.agreed(2, lambda _: validate(network(nn.SyncBatchNorm(8)), class_loader(9), LOSS))
    assert found == pytest.approx({"loss": loss_of(network(nn.BatchNorm1d(8)), labelled(9))})


def test_a_compiled_model_is_refused_and_still_communicates_afterwards(ranks):
    class Summing(nn.Module):
        def forward(self, values):
            return functional.all_reduce(values, "sum", dist.group.WORLD) + 0

    def job(rank):
        model = torch.compile(Summing(), backend="aot_eager")
        with pytest.raises(RuntimeError, match="all_reduce"):
            validate(model, [(torch.ones(2), None)] * 3, {"sum": Sum(lambda output, _: output)})
        with torch.no_grad():
            return model.eval()(torch.ones(2) * rank + 1).tolist()

    assert ranks.agreed(2, job) == [3.0, 3.0]


def test_a_loss_that_averages_over_ranks_is_refused(ranks):
    def loss(output, target):
        return summed(cross_entropy(output, target)) / dist.get_world_size()

    metrics = {"loss": Mean(loss, weight=lambda _, target: len(target))}
    message = ranks.refusal(3, lambda _: validate(network(), class_loader(9), metrics))
    assert "Metric 'loss'" in message and "Turn its communication off" in message


def test_a_contrastive_loss_that_gathers_is_refused_until_that_is_turned_off(ranks):
    def job(gather):
        def loss(output, _):
            others = gathered(output) if gather else output
            return cross_entropy(output @ others.T, torch.arange(len(output)), reduction="none")

        return lambda rank: validate(network(), class_loader(8), LOSS | {"contrast": Mean(loss)})

    message = ranks.refusal(2, job(True))
    assert "Metric 'contrast'" in message and "all_gather" in message
    outputs = network()(labelled(8).tensors[0]).split(4)
    expected = sum(cross_entropy(o @ o.T, torch.arange(4)).item() for o in outputs) / 2
    assert ranks.agreed(2, job(False))["contrast"] == pytest.approx(expected)


def test_torchmetrics_inside_compute_gives_the_reference(ranks):
    from sklearn.metrics import roc_auc_score

    def auroc(items):
        metric = BinaryAUROC()
        scores, labels = map(torch.tensor, zip(*items, strict=True))
        metric.update(scores, labels)
        return metric.compute()

    def pairs(output, target):
        return list(zip(output[:, 0].sigmoid().tolist(), (target == 0).tolist(), strict=True))

    metrics = {"auroc": Collect(pairs, compute=auroc)}
    inputs, target = labelled(23).tensors
    expected = roc_auc_score(target == 0, network()(inputs)[:, 0].detach())
    found = ranks.agreed(2, lambda _: validate(network(), class_loader(23), metrics))
    assert found == pytest.approx({"auroc": expected})


def test_a_compute_that_divides_by_a_noted_world_size_is_refused(ranks):
    metrics = {
        "n": Collect(lambda _, t: t, compute=lambda rows: summed(torch.tensor(len(rows))) / 2)
    }
    message = ranks.refusal(2, lambda _: validate(network(), class_loader(9), metrics))
    assert "`compute` communicates" in message


def test_a_compute_that_asks_for_the_world_size_runs_as_in_one_process(ranks):
    def count(rows):
        return len(gathered_objects(torch.tensor(rows))) * summed(torch.tensor(1.0)).item()

    metrics = {"n": Collect(lambda _, target: target, compute=count)}
    assert ranks.agreed(2, lambda _: validate(network(), class_loader(9), metrics)) == {"n": 9}


def test_a_step_that_hands_a_collective_to_an_older_thread_gets_a_warning(ranks):
    def job(rank):
        def step(model, batch):
            return pool.submit(summed, model(batch[0])).result(), batch[1]

        with ThreadPoolExecutor(1) as pool, logged() as messages:
            pool.submit(int).result()
            validate(network(), class_loader(8), LOSS, step=step)
        return messages

    [message], none = ranks.run(2, job)
    assert "step-communicates" in message and "all_reduce" in message and not none


def test_an_unrelated_thread_s_collective_gets_no_warning(ranks):
    def job(rank):
        inbox, found = queue.SimpleQueue(), []
        threading.Thread(target=lambda: found.append(summed(inbox.get()))).start()

        def step(model, batch):
            inbox.put(torch.ones(1))
            while not found:  # The step is at work for as long as the collective takes.
                time.sleep(0.2)
            return model(batch[0]), batch[1]

        with logged() as messages:
            return validate(network(), class_loader(9), LOSS, step=step), messages

    assert ranks.agreed(2, job) == (EXPECTED, [])


def test_code_that_does_not_communicate_sees_its_real_rank(ranks):
    metrics = {"ranks": Collect(lambda *_: [(dist.get_rank(), dist.get_world_size())])}
    found = ranks.agreed(2, lambda _: validate(network(), class_loader(8), metrics))
    assert [tuple(pair) for pair in found["ranks"]] == [(0, 2), (1, 2)]


def test_another_thread_communicates_meanwhile_and_all_is_restored(ranks):
    def job(rank):
        before = dict(vars(dist.ProcessGroup)), threading.Thread.start
        go, found = threading.Event(), []
        saver = threading.Thread(
            target=lambda: go.wait() and found.append(summed(torch.tensor(rank)))
        )
        saver.start()

        def step(model, batch):
            go.set()
            saver.join()
            return model(batch[0]), batch[1]

        scores = validate(network(), class_loader(9), LOSS, step=step)
        return scores, int(found[0]), before == (vars(dist.ProcessGroup), threading.Thread.start)

    assert ranks.agreed(2, job) == (EXPECTED, 1, True)


@pytest.mark.parametrize(("change", "warned"), [(with_flag, 0), (lambda x: (summed(x), x)[1], 1)])
def test_beside_fsdp_a_step_that_exchanges_values_gets_a_warning(ranks, change, warned):
    def job(rank):
        with logged() as messages:
            scores = validate(
                sharded(network()),
                class_loader(9, 3),
                LOSS,
                step=lambda m, b: (change(m(b[0])), b[1]),
            )
        return scores, sum("step-communicates" in message for message in messages), len(messages)

    assert ranks.run(2, job) == [(EXPECTED, warned, warned), (EXPECTED, 0, 0)]


@pytest.mark.parametrize("where", ["step", "metric"])
def test_a_sharded_model_beside_the_scored_one_never_hangs(ranks, where):
    def job(rows, advised=False):
        def run(rank):
            teacher = sharded(network())
            if where == "metric" and not advised:
                metrics = {"loss": (nn.CrossEntropyLoss(), lambda x, target: (teacher(x), target))}
                return validate(nn.Identity(), class_loader(rows), metrics)
            model = nn.ModuleDict({"teacher": teacher} if advised else {})
            return validate(
                model, class_loader(rows), LOSS, step=lambda _, b: (teacher(b[0]), b[1])
            )

        return run

    assert "nn.ModuleDict" in ranks.refusal(2, job(9))
    assert ranks.agreed(2, job(9, advised=True)) == EXPECTED


def test_a_ddp_model_beside_the_scored_one_never_hangs_on_its_buffers(ranks):
    def job(rank, rows, advised=False):
        teacher = DDP(network(nn.BatchNorm1d(8))).eval()
        teacher.module[1].running_mean += rank
        model = nn.ModuleDict({"teacher": teacher} if advised else {})
        return validate(model, class_loader(rows), LOSS, step=lambda _, b: (teacher(b[0]), b[1]))

    def expected(rows):
        return pytest.approx({"loss": loss_of(network(nn.BatchNorm1d(8)), labelled(rows))})

    assert "nn.ModuleDict" in ranks.refusal(2, lambda rank: job(rank, 3))
    assert ranks.agreed(2, lambda rank: job(rank, 3, advised=True)) == expected(3)


def test_a_compute_that_makes_a_group_is_refused(doomed):
    def compute(items):
        dist.new_group([0])
        return len(items)

    metrics = {"m": Collect(lambda output, _: output, compute=compute)}
    message = doomed.refusal(2, lambda rank: validate(network(), class_loader(9), metrics))
    assert "made a process group" in message


@pytest.mark.parametrize(
    "second",
    [lambda: validate(network(seed=1), class_loader(9), LOSS), lambda: reduce_metrics({"a": 1})],
    ids=["validate", "reduce_metrics"],
)
def test_a_call_from_a_second_thread_during_a_pass_is_refused(ranks, second):
    def job(rank):
        calls = []

        def step(model, batch):
            calls.append(pool.submit(second).exception())
            return model(batch[0]), batch[1]

        with ThreadPoolExecutor(1) as pool, pytest.raises(SetupError, match="another thread"):
            validate(network(), class_loader(8), LOSS, step=step)
        return "another thread" in str(calls[0]), validate(network(), class_loader(9), LOSS)

    assert ranks.agreed(2, job) == (True, EXPECTED)
