"""Random set-ups give the reference, a refusal or a warning, and correct ones are not refused."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from ray_syncval import SetupError
from ray_syncval._base.warn import process_warnings
from tests.data.wrappers import WRAPPERS, padded, scored
from tests.helpers import Stream, numbers, scores_of

pytestmark = pytest.mark.slow

# Each gives the places in the validation set that a rank takes, out of `n`.
EXACT_SPLITS = {
    "strided": lambda n, rank, size: list(range(rank, n, size)),
    "blocks": lambda n, rank, size: list(range(rank * n // size, (rank + 1) * n // size)),
    "all on the last rank": lambda n, rank, size: list(range(n * (rank == size - 1))),
}
FAULTY_SPLITS = {
    "padded": padded,
    "cut": lambda n, rank, size: list(range(rank, n // size * size, size)),
    "overlapping": lambda n, rank, size: list(range(max(0, rank * n // size - 2), n))[: n // size],
    "unseeded": lambda n, rank, size: random.Random(rank).sample(range(n), n)[rank::size],
}
SPLITS = {"whole": lambda n, rank, size: list(range(n)), **EXACT_SPLITS, **FAULTY_SPLITS}
OWN_DATA = ["Subset", "own dataset", "stream"]


@dataclass
class Setup:
    size: int
    rows: list
    dataset: str
    split: str
    by: str
    batch_size: int
    drop_last: bool
    wrapper: str | None
    presharded: bool | None
    expects: bool

    @classmethod
    def drawn(cls, seed, size):
        pick = random.Random(seed)
        by = pick.choice(["sampler", "batch sampler", "distributed", "weighted", *OWN_DATA])
        is_split = by == "distributed" or pick.random() < 0.65
        split = pick.choice([*EXACT_SPLITS, *FAULTY_SPLITS]) if is_split else "whole"
        return cls(
            size,
            sorted(pick.sample(range(60), pick.randint(8, 30))),
            pick.choice(["plain", "Subset", "nested Subsets", "Concat"]),
            {"distributed": "padded", "weighted": "whole"}.get(by, split),
            by,
            pick.randint(2, 6),
            by != "batch sampler" and pick.random() < 0.15,
            pick.choice([None] * 6 + [*WRAPPERS, "list"]),
            is_split if pick.random() < 0.8 else pick.choice([None, not is_split]),
            pick.random() < 0.3,
        )

    def whole(self):
        everything, rows = numbers(60), self.rows
        if self.dataset == "Subset":
            return Subset(everything, rows)
        if self.dataset == "nested Subsets":
            return Subset(Subset(everything, range(59, -1, -1)), [59 - row for row in rows])
        if self.dataset == "Concat":
            return ConcatDataset([Subset(everything, rows[:3]), Subset(everything, rows[3:])])
        return TensorDataset(*everything[rows])

    def places(self, rank):
        return SPLITS[self.split](len(self.rows), rank, self.size)

    def loader(self, rank):
        whole, places, step = self.whole(), self.places(rank), self.batch_size
        rows = [self.rows[place] for place in places]
        if self.by == "batch sampler":
            batches = [places[start : start + step] for start in range(0, len(places), step)]
            return DataLoader(whole, batch_sampler=batches)
        generator = torch.Generator().manual_seed(0)
        dataset, sampler = {
            "sampler": (whole, places),
            "distributed": (whole, DistributedSampler(whole, self.size, rank)),
            "weighted": (whole, WeightedRandomSampler([1] * len(whole), 40, generator=generator)),
            "Subset": (Subset(whole, places), None),
            "own dataset": (TensorDataset(*numbers(60)[rows]), None),
            "stream": (Stream(rows), None),
        }[self.by]
        return DataLoader(dataset, step, sampler=sampler, drop_last=self.drop_last)

    def run(self, rank):
        process_warnings.reset()
        data = self.loader(rank)
        if self.wrapper:
            data = {**WRAPPERS, "list": list}[self.wrapper](data)
        expected = len(self.rows) if self.expects else None
        try:
            return scored(data, presharded=self.presharded, expected_rows=expected)
        except SetupError as error:
            return None, [str(error)]

    def is_correct(self):
        is_indexed = self.wrapper is None and self.by != "stream"
        if self.drop_last or self.by == "weighted":
            return False
        if self.by == "distributed" and is_indexed:
            return True
        if self.split == "whole":
            is_known = is_indexed or self.wrapper == "list"
            return self.presharded is False or (self.presharded is None and is_known)
        taken = sorted(place for rank in range(self.size) for place in self.places(rank))
        is_exact = taken == list(range(len(self.rows)))
        return is_exact and self.presharded is True

    def defines_other_data(self):
        """Whether the ranks were handed other rows, with no trace of where those came from."""
        has_no_indices = self.by in OWN_DATA[1:] or self.wrapper == "list"
        if self.expects and has_no_indices and self.split in ("overlapping", "unseeded"):
            return True  # A total is all that can be known, and it does not show which rows came.
        is_whole = self.size == 1 or not self.presharded
        return is_whole and self.wrapper == "list" and (self.drop_last or self.by == "weighted")


@pytest.mark.parametrize(("size", "count"), [(1, 150), (2, 350), (3, 250), (4, 100)])
def test_no_set_up_gives_another_number_in_silence(ranks, size, count):
    setups = [Setup.drawn(f"{size} {number}", size) for number in range(count)]
    setups = [setup for setup in setups if not setup.defines_other_data()]
    tally = Counter()
    for start in range(0, len(setups), 50):
        some = setups[start : start + 50]
        results = ranks.run(size, lambda rank, some=some: [setup.run(rank) for setup in some])
        for setup, *outcomes in zip(some, *results, strict=True):
            scores, messages = zip(*outcomes, strict=True)
            assert scores == (scores[0],) * size, setup
            is_right = scores[0] == scores_of(setup.rows)
            said = [message for each in messages for message in each]
            assert is_right or said, (setup, scores[0])
            assert is_right or not setup.is_correct(), (setup, said)
            assert not (setup.is_correct() and setup.expects and said), (setup, said)
            tally["right" if is_right else "warned" if scores[0] else "refused"] += 1
    assert tally.keys() == {"right", "warned", "refused"}
