"""A convolutional network on Fashion-MNIST, trained with PyTorch at two sites.

In this directory, run:

sudo apt-get install dataset-fashion-mnist
python train.py init initial.safetensors
fedmq init demo --sites a,b
python train.py site --kit demo/sites/a.kit --shard 0 &
python train.py site --kit demo/sites/b.kit --shard 1 &
fedmq broker demo --job job.yaml --exit-when-done
python train.py test demo/jobs/fashion/model.safetensors
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedmq

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def create_network():
    return nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 5 * 5, 10),
    ).to(DEVICE)


def load_dataset(directory, split, rows=slice(None)):
    def read_idx_file(kind, header_bytes):
        compressed = (directory / f"{split}-{kind}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(compressed), np.uint8, offset=header_bytes)

    images = read_idx_file("images-idx3", 16).reshape(-1, 1, 28, 28)[rows]
    labels = read_idx_file("labels-idx1", 8)[rows]
    return TensorDataset(torch.tensor(images) / 255, torch.tensor(labels).long())


def train_epoch(network, data, lr):
    network.train()
    optimizer = torch.optim.SGD(network.parameters(), lr, momentum=0.9)
    total_loss = 0
    for images, labels in DataLoader(data, batch_size=64, shuffle=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(images.to(DEVICE)), labels.to(DEVICE))
        loss.backward()
        optimizer.step()
        total_loss += loss.item() * len(labels)
    return total_loss / len(data)


def save_initial_model(arguments):
    fedmq.save(create_network().state_dict(), arguments.model)


def run_site(arguments):
    data = load_dataset(arguments.data, "train", slice(arguments.shard, None, arguments.shards))
    network = create_network()
    with fedmq.Worker(arguments.kit) as worker:
        for task in worker:
            network.load_state_dict(fedmq.to_torch(task.params))
            loss = train_epoch(network, data, task.config["lr"])
            task.reply(network.state_dict(), weight=len(data), metrics={"loss": loss})


@torch.no_grad()
def evaluate_model(arguments):
    network = create_network().eval()
    network.load_state_dict(fedmq.to_torch(fedmq.load(arguments.model)))
    images, labels = load_dataset(arguments.data, "t10k").tensors
    is_correct = network(images.to(DEVICE)).argmax(1).cpu() == labels
    print(f"test accuracy {is_correct.float().mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["init", "site", "test"])
    parser.add_argument("model", nargs="?", default="initial.safetensors")
    parser.add_argument("--kit")
    parser.add_argument("--shard", type=int, default=0, help="the index of this site's shard")
    parser.add_argument("--shards", type=int, default=2, help="the number of shards")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parsed = parser.parse_args()
    commands = {"init": save_initial_model, "site": run_site, "test": evaluate_model}
    commands[parsed.command](parsed)
