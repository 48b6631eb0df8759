"""Other libraries' loaders, each against one process that reads every row once.

The libraries are imported in the ranks alone, which saves this process the time.
"""

import sys
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ray_syncval import Sum, validate
from tests.data.wrappers import outcome, scored
from tests.helpers import Stream, logged, numbers, scores_of

DATA = numbers(23)
ALL = scores_of(range(23))


def needs(*packages):
    missing = [name for name in packages if find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}: make test-ecosystem")


class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {"__init__": lambda *_, **__: None})


@contextmanager
def without_torchvision():
    """timm takes only transforms and layers from torchvision, and these tests use neither."""
    parts = ["", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"]
    parts += [".models", ".models.feature_extraction"]
    names = [] if find_spec("torchvision") else [f"torchvision{part}" for part in parts]
    for name in names:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__getattr__ = lambda name: getattr(Anything("", (), {}), name)
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


class Images:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return np.full((3, 8, 8), row, np.uint8), row


def timm_pass(count, presharded, **options):
    with without_torchvision():
        from timm.data import create_loader

    settings = {"num_workers": 0, "persistent_workers": False, "device": torch.device("cpu")}
    loader = create_loader(Images(count), (3, 8, 8), 4, **settings, **options)
    return scored(loader, step=lambda _, b: (b[1].double() ** 2, b[1]), presharded=presharded)


@needs("timm")
def test_timm_s_padding_is_found_behind_its_prefetcher(ranks):
    message = ranks.refusal(2, lambda _: timm_pass(23, None, distributed=True))
    assert "build such a loader without it" in message
    message = ranks.refusal(2, lambda _: timm_pass(23, True, distributed=True))
    assert "24 rows from a dataset of 23" in message and "padding" in message
    assert outcome(ranks, 2, lambda _: timm_pass(23, False)) == (ALL, [])
    even = outcome(ranks, 2, lambda _: timm_pass(24, True, distributed=True))
    assert even == (scores_of(range(24)), [])


@needs("timm")
@pytest.mark.parametrize("prefetcher", [False, True])
def test_timm_s_loader_with_an_endless_sampler(ranks, prefetcher):
    def job(rank):
        return timm_pass(23, False, use_multi_epochs_loader=True, use_prefetcher=prefetcher)

    assert outcome(ranks, 2, job) == (ALL, [])


@needs("litdata")
def test_litdata_drops_rows_by_itself(ranks, tmp_path):
    def write(rank):
        from litdata.streaming import Cache

        cache = Cache(str(tmp_path), chunk_size=4)
        for row in range(23):
            cache[row] = (float(row**2), row)
        cache.done()
        cache.merge()

    def job(rank, expected_rows=None, **options):
        from litdata import StreamingDataLoader, StreamingDataset

        loader = StreamingDataLoader(StreamingDataset(str(tmp_path), **options), batch_size=4)
        return scored(loader, presharded=True, expected_rows=expected_rows)

    ranks.run(1, write)
    scores, [warning] = outcome(ranks, 2, job)
    assert scores["count"] == 16 and "16 rows" in warning
    message = ranks.refusal(2, lambda rank: job(rank, 23))
    assert "gave 16 rows, but expected_rows is 23" in message and "set it to False" in message
    assert outcome(ranks, 2, lambda rank: job(rank, 23, drop_last=False)) == (ALL, [])


@needs("torchdata")
@pytest.mark.parametrize("kind", ["plain", "shuffled", "distributed", "stream", "workers"])
@pytest.mark.parametrize("moment", ["saved", "begun", "restored"])
def test_a_stateful_loader_gives_all_rows_and_keeps_its_place(ranks, kind, moment):
    def job(rank):
        from torchdata.stateful_dataloader import StatefulDataLoader
        from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

        def make():
            options = {
                "shuffled": {"shuffle": True, "generator": torch.Generator().manual_seed(rank)},
                "distributed": {"sampler": StatefulDistributedSampler(DATA)},
                "workers": {"num_workers": 1, "persistent_workers": True},
            }.get(kind, {})
            return StatefulDataLoader(Stream(range(23)) if kind == "stream" else DATA, 4, **options)

        def at_the_moment():
            loader = make()
            loader.state_dict()
            if moment == "saved":
                return loader, loader
            next(rest := iter(loader))
            if moment == "begun":
                return loader, rest
            restored = make()
            restored.load_state_dict(loader.state_dict())
            return restored, restored

        (loader, rest), (twin, twins_rest) = at_the_moment(), at_the_moment()
        found = scored(loader, presharded=False)
        if kind != "workers":  # There the state holds the workers' own seeds.
            assert repr(loader.state_dict()) == repr(twin.state_dict())
        assert [batch[1].tolist() for batch in rest] == [batch[1].tolist() for batch in twins_rest]
        return found

    assert outcome(ranks, 2, job) == (ALL, [])


def graph_pass(rows, **options):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    edges = torch.tensor([[0, 1], [1, 0]])
    graphs = [
        Data(torch.full((2 + row % 3, 1), float(row)), edges, y=torch.tensor([row])) for row in rows
    ]
    return scored(GraphLoader(graphs, 4), step=lambda _, b: (b.y.double() ** 2, b.y), **options)


@needs("torch_geometric")
def test_graph_batches_are_compared(ranks):
    assert outcome(ranks, 2, lambda _: graph_pass(range(23), expected_rows=23)) == (ALL, [])
    message = ranks.refusal(2, lambda _: graph_pass(torch.randperm(23)[:12].tolist()))
    assert "hold different validation data" in message
    shares = {"presharded": True, "expected_rows": 23}
    assert outcome(ranks, 2, lambda rank: graph_pass(range(rank, 23, 2), **shares)) == (ALL, [])


@needs("monai")
@pytest.mark.parametrize("loader", ["DataLoader", "ThreadDataLoader"])
def test_monai_s_meta_tensors(ranks, tmp_path, loader):
    volumes = np.random.default_rng(0).random((23, 6, 6, 6), np.float32)
    for row, volume in enumerate(volumes):
        np.save(tmp_path / f"{row}.npy", volume)

    def job(rank, rows=range(23)):
        import monai

        files = [{"image": str(tmp_path / f"{row}.npy")} for row in rows]
        dataset = monai.data.Dataset(files, monai.transforms.LoadImaged("image"))
        batches = getattr(monai.data, loader)(dataset, batch_size=4)

        def step(model, batch):
            assert isinstance(batch["image"], monai.data.MetaTensor)
            return model(batch["image"]), torch.zeros_like(batch["image"])

        with logged() as messages:
            return validate(nn.Identity(), batches, {"loss": nn.L1Loss()}, step=step), messages

    assert outcome(ranks, 2, job) == ({"loss": pytest.approx(volumes.mean(dtype=np.float64))}, [])
    message = ranks.refusal(2, lambda rank: job(rank, range(rank, 22, 2)))
    assert "hold different validation data" in message


@needs("accelerate")
def test_accelerate_s_prepared_loader(ranks):
    def job(rank, presharded=True, **options):
        from accelerate.data_loader import prepare_data_loader

        loader = DataLoader(DATA, 4)
        loader = prepare_data_loader(loader, num_processes=2, process_index=rank, **options)
        return scored(loader, presharded=presharded)

    assert outcome(ranks, 2, lambda rank: job(rank, None)) == outcome(ranks, 2, job) == (ALL, [])
    assert outcome(ranks, 2, lambda rank: job(rank, even_batches=False)) == (ALL, [])


@needs("datasets")
def test_hugging_face_datasets(ranks):
    def job(rank, form, **options):
        from datasets import Dataset
        from datasets.distributed import split_dataset_by_node

        rows = Dataset.from_dict({"row": list(range(23))})
        rows = rows.to_iterable_dataset() if "stream" in form else rows
        rows = split_dataset_by_node(rows, rank, 2) if "split" in form else rows
        loader = DataLoader(rows.with_format("torch"), 4)
        return scored(loader, step=lambda _, b: (b["row"].double() ** 2, b["row"]), **options)

    assert outcome(ranks, 2, lambda rank: job(rank, "")) == (ALL, [])
    assert outcome(ranks, 2, lambda rank: job(rank, "stream", presharded=False)) == (ALL, [])
    shares = {"presharded": True, "expected_rows": 23}
    assert outcome(ranks, 2, lambda rank: job(rank, "split", **shares)) == (ALL, [])
    assert outcome(ranks, 2, lambda rank: job(rank, "split stream", **shares)) == (ALL, [])


@needs("webdataset")
def test_webdataset(ranks, tmp_path):
    def write(rank):
        import webdataset

        with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=6, verbose=0) as shards:
            for row in range(23):
                shards.write({"__key__": str(row), "cls": row})

    def job(rank, expected_rows=23, **options):
        import webdataset

        files = sorted(map(str, tmp_path.glob("*.tar")))
        settings = {"nodesplitter": webdataset.split_by_node, "shardshuffle": False, **options}
        rows = webdataset.WebDataset(files, **settings).decode().to_tuple("cls")
        loader = webdataset.WebLoader(rows, batch_size=4, num_workers=2)
        return scored(
            loader,
            {"sum": Sum(lambda _, target: target)},
            step=lambda _, batch: (batch[0], batch[0]),
            presharded=True,
            expected_rows=expected_rows,
        )

    ranks.run(1, write)
    assert outcome(ranks, 2, job) == ({"sum": sum(range(23))}, [])
    _, [warning] = outcome(ranks, 2, lambda rank: job(rank, None))
    assert "23 rows" in warning
    assert "get_worker_info" in ranks.refusal(2, lambda rank: job(rank, workersplitter=None))
