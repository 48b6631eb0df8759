"""Early stopping and ReduceLROnPlateau act on the same value on every rank. No Ray.

    torchrun --standalone --nproc-per-node 2 examples/torchrun_early_stopping.py

Ranks that act on their own shard's loss lower the learning rate in different epochs, and the
first to stop leaves the others waiting. At the end, this script checks that all ranks took the
same decisions, and that scikit-learn gives the best weights the loss that was reported.
"""

import argparse
import copy
import math
import os
import sys

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

from ray_syncval import Mean, validate

MAX_EPOCHS = 40
PATIENCE = 4
METRICS = {
    "val_loss": nn.CrossEntropyLoss(),
    "val_accuracy": Mean(lambda logits, target: logits.argmax(1) == target),
}


def load_data():
    pixels, digits = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits))
    # The seed gives every rank the same split. 359 rows divide evenly over no number of ranks.
    return random_split(data, [len(data) - 359, 359], torch.Generator().manual_seed(0))


def make_model():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def train(train_set, val_set, device):
    """Returns each epoch's (loss, learning rate), the best loss and the weights that had it."""
    torch.manual_seed(0)
    model = DistributedDataParallel(make_model().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    sampler = DistributedSampler(train_set)
    train_loader = DataLoader(train_set, batch_size=64, sampler=sampler, drop_last=True)
    val_loader = DataLoader(val_set, batch_size=32)

    history, best_loss, best_epoch, best_weights = [], math.inf, 0, None
    for epoch in range(MAX_EPOCHS):
        sampler.set_epoch(epoch)
        for pixels, digits in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels.to(device)), digits.to(device)).backward()
            optimizer.step()

        scores = validate(model, val_loader, METRICS)  # The same dict on every rank.
        loss = scores["val_loss"]
        scheduler.step(loss)
        rate = optimizer.param_groups[0]["lr"]
        history.append((loss, rate))
        say(f"epoch {epoch:2}  loss {loss:.4f}  accuracy {scores['val_accuracy']:.3f}  lr {rate:g}")
        if loss < best_loss:
            best_loss, best_epoch = loss, epoch
            best_weights = copy.deepcopy(model.module.state_dict())
        elif epoch - best_epoch >= PATIENCE:
            say(f"Stopping: no improvement since epoch {best_epoch}.")
            break
    return history, best_loss, best_weights


def loss_in_one_process(weights, val_set):
    model = make_model().eval()
    model.load_state_dict(weights)
    pixels, digits = val_set[:]
    with torch.no_grad():
        return log_loss(digits.numpy(), model(pixels).double().softmax(1).numpy())


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true", help="give each rank a GPU, and use NCCL")
    gpu = parser.parse_args().gpu
    if "RANK" not in os.environ:
        parser.error(f"start it with: torchrun --standalone --nproc-per-node 2 {sys.argv[0]}")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpu else "cpu")
    if gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpu else "gloo")

    train_set, val_set = load_data()
    history, best_loss, best_weights = train(train_set, val_set, device)

    histories = [None] * dist.get_world_size()
    dist.all_gather_object(histories, history)
    rank = dist.get_rank()
    dist.destroy_process_group()
    if rank == 0:
        if any(other != history for other in histories):
            sys.exit("MISMATCH: the ranks saw different losses or learning rates.")
        print(f"All {len(histories)} ranks saw the same losses and learning rates.")
        reference = loss_in_one_process(best_weights, val_set)
        print(f"Best loss {best_loss:.6f}; scikit-learn in one process gives {reference:.6f}.")
        if not math.isclose(best_loss, reference, rel_tol=1e-4):
            sys.exit("MISMATCH: the reported loss is not that of the best weights.")


if __name__ == "__main__":
    main()
