"""What crosses between processes: tensors and errors."""

import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ray_syncval import RankError, SyncValError, validate
from ray_syncval._base.errors import by_rank, name_ranks
from ray_syncval._distributed import wire
from ray_syncval._ray.context import current_context
from tests.helpers import LOSS


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(1.5, requires_grad=True) * 2,
        torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T,
        torch.arange(6)[::2],
        torch.ones(1).expand(3),
        torch.zeros(0, 4),
        torch.tensor([True, False]),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.eye(2).to_sparse(),
    ],
)
def test_a_tensor_arrives_as_it_was(tensor):
    torch.testing.assert_close(wire.loads(wire.dumps([tensor]))[0], tensor, rtol=0, atol=0)


def test_a_view_travels_without_the_storage_behind_it():
    assert len(wire.dumps(torch.zeros(100_000)[:2])) < 1000


def test_an_error_survives_pickling_even_if_its_cause_would_not():
    class Local(Exception):
        pass

    def step(model, batch):
        raise Local("bad row")

    with pytest.raises(SyncValError, match="rank 0: Local: bad row") as caught:
        validate(nn.Identity(), [0], LOSS, step=step)
    assert isinstance(caught.value.__cause__, Local)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (RankError, str(caught.value))


def test_messages_stay_short_with_many_ranks():
    assert by_rank(["a", "b", None, "b"]) == "rank 0: a; ranks 1 and 3: b"
    assert name_ranks(range(64)).endswith("14, 15 and 48 more")
    assert by_rank([str(rank) for rank in range(64)]).endswith("rank 3: 3; and 60 more")


def test_a_parcel_s_large_arrays_arrive_aligned_and_writable():
    odd = torch.arange(5001, dtype=torch.int16).to(torch.uint8)
    message = [odd, torch.rand(3, 700, dtype=torch.float64).T, odd.bfloat16(), torch.ones(3)]
    columns = np.asfortranarray(np.arange(3000.0).reshape(3, -1))
    parcel = wire.Parcel([message, columns])
    packed = parcel.pack()
    assert len(packed) == parcel.nbytes
    for tensors, array in (wire.Parcel.unpack(memoryview(packed)), parcel.open()):
        torch.testing.assert_close(tensors, message, rtol=0, atol=0)
        np.testing.assert_array_equal(array, columns)
        assert array.flags.aligned and array.flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_rank_0_holds_what_it_gathers_once(doomed):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 2**10

    def job(rank):
        exchange = current_context().exchange("gather")
        exchange.all_gather(dict)
        before = peak()
        values = {"rows": [torch.full((2**18,), rank + 1.0) for _ in range(100)]}
        total = exchange.at_root(
            values, lambda parts: {"sum": sum(t.sum().item() for p in parts for t in p["rows"])}
        )
        return total["sum"], (peak() - before) / (200 * 2**20)

    (total, copies), _ = doomed.run(2, job)
    assert total == 3 * 100 * 2**18
    assert 0.9 < copies < 1.25
