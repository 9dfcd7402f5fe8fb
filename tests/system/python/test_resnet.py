"""Trains a ResNet-50 state_dict, and compares each mean with NumPy's in float64.

The initial weights are random, or come from the safetensors file that FEDMQ_RESNET50 names.
"""

import copy
import os

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision

import fedmq

WEIGHTS = {"a": 1, "b": 30, "c": 977}


def assert_within_bound(name, mean, updates):
    weights = np.float64(list(WEIGHTS.values()))
    values = np.stack([update.numpy() for update in updates], dtype=np.float64)
    assert (mean.dtype, mean.shape) == (updates[0].numpy().dtype, updates[0].shape), name
    expected = np.tensordot(weights, values, 1) / weights.sum()
    if mean.dtype == np.int64:
        assert mean == np.rint(expected), name
    else:
        magnitude = np.tensordot(weights, np.abs(values, out=values), 1) / weights.sum()
        bound = np.spacing(np.abs(mean)) + (len(weights) + 2) * 2.0**-52 * magnitude
        assert (np.abs(mean - expected) <= bound).all(), name


def train(network, task, batch_count):
    network.load_state_dict(fedmq.to_torch(task.params))
    network.zero_grad()
    with torch.no_grad():
        for _ in range(batch_count - 1):  # makes num_batches_tracked differ between sites
            network(torch.rand(2, 3, 32, 32))
    network(torch.rand(2, 3, 32, 32)).square().mean().backward()
    torch.optim.SGD(network.parameters(), lr=1e-4).step()


@pytest.mark.timeout(300)
def test_resnet50_means_are_within_error_bound(harness):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    initial_network = torchvision.models.resnet50()
    if weights := os.environ.get("FEDMQ_RESNET50"):
        initial_network.load_state_dict(safetensors.torch.load_file(weights))
    networks = [initial_network, copy.deepcopy(initial_network), copy.deepcopy(initial_network)]
    initial_counter = initial_network.bn1.num_batches_tracked.item()
    workers = harness.connect_workers(WEIGHTS)

    def run(controller):
        controller.wait_for_sites(3)
        model = controller.load_model(initial_network.state_dict())
        for _ in range(3):
            pending = controller.broadcast_model(
                "train", model, aggregate="mean", blocking=False, callback=id
            )
            for worker, network, batch_count in zip(workers, networks, [1, 1, 2], strict=True):
                task = worker.next_task()
                train(network, task, batch_count)
                task.reply(network.state_dict(), weight=WEIGHTS[worker.site])
            model = pending.wait().model
            states = [network.state_dict() for network in networks]
            assert model.params.keys() == states[0].keys()
            for name, mean in model.params.items():
                assert_within_bound(name, mean, [state[name] for state in states])
        counter = model.params["bn1.num_batches_tracked"]
        assert (model.round, counter.dtype, counter) == (3, np.int64, initial_counter + 6)

    harness.run_controller(run)
