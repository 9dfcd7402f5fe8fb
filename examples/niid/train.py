"""One of ten sites in the Fashion-MNIST experiment of Li et al., "Federated Learning on Non-IID
Data Silos" (2022), with labels split by a Dirichlet distribution. The script `run` starts them."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fedmq

DATA_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
SITE_COUNT = 10
CONCENTRATION = 0.5
SEED = 0


def create_network():
    return nn.Sequential(
        nn.Conv2d(1, 6, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(6, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, 10),
    ).to(memory_format=torch.channels_last)


def read_idx_file(name, header_bytes):
    compressed = (DATA_DIRECTORY / f"{name}-ubyte.gz").read_bytes()
    return np.frombuffer(gzip.decompress(compressed), np.uint8, offset=header_bytes)


def load_examples(split, select_rows):
    labels = read_idx_file(f"{split}-labels-idx1", 8)
    rows = select_rows(labels)
    images = read_idx_file(f"{split}-images-idx3", 16).reshape(-1, 1, 28, 28)
    return torch.tensor(images[rows]) / 255, torch.tensor(labels[rows]).long()


def split_by_dirichlet(labels):
    """Divides each class, in Dirichlet proportions, among the shards still below the mean size."""
    random = np.random.default_rng(SEED)
    shards = [[] for _ in range(SITE_COUNT)]
    for label in np.unique(labels):
        rows = random.permutation(np.flatnonzero(labels == label))
        has_capacity = [len(shard) < len(labels) / SITE_COUNT for shard in shards]
        proportions = random.dirichlet([CONCENTRATION] * SITE_COUNT) * has_capacity
        offsets = (np.cumsum(proportions / proportions.sum()) * len(rows)).astype(int)[:-1]
        for shard, part in zip(shards, np.split(rows, offsets), strict=True):
            shard.extend(part)
    return shards


def train_network(network, images, labels, epochs, batch_size, **sgd_options):
    optimizer = torch.optim.SGD(network.parameters(), fused=True, **sgd_options)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(batch_size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()


@torch.no_grad()
def compute_accuracy(network, images, labels):
    return (network(images).argmax(1) == labels).double().mean().item()


def run_site(index):
    training_set = load_examples("train", lambda labels: split_by_dirichlet(labels)[index])
    test_set = load_examples("t10k", lambda _: slice(index, None, SITE_COUNT))
    network = create_network()
    torch.set_num_threads(1)
    with fedmq.Worker() as worker:
        for task in worker:
            network.load_state_dict(fedmq.to_torch(task.params))
            if task.name == "evaluate":
                task.reply(
                    weight=len(test_set[1]),
                    metrics={"accuracy": compute_accuracy(network, *test_set)},
                )
            else:
                torch.manual_seed(task.round * SITE_COUNT + index)
                train_network(network, *training_set, **task.config)
                task.reply(network.state_dict(), weight=len(training_set[1]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--initial", help="write the initial model to this file")
    mode.add_argument("--site", type=int, choices=range(SITE_COUNT))
    arguments = parser.parse_args()
    if arguments.initial:
        torch.manual_seed(SEED)
        fedmq.save(create_network().state_dict(), arguments.initial)
    else:
        run_site(arguments.site)
