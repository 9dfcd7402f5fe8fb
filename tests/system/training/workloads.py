"""Pretrained networks with real data. A site's training depends only on the model and the round."""

import gzip
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torchvision
from huggingface_hub import hf_hub_download
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer, GPT2LMHeadModel

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
LICENCE_TEXTS = Path("/usr/share/common-licenses")


def read_fashion_mnist(kind, header_bytes):
    data = gzip.decompress((FASHION_MNIST / f"train-{kind}-ubyte.gz").read_bytes())
    return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header_bytes).copy())


class Workload:
    """Subclasses set `inputs`, whose first `test_row_count` rows are used only for the loss."""

    def get_parameter_groups(self, network):
        return network.parameters()

    def train(self, network, round_number, site_index):
        generator = torch.Generator().manual_seed(round_number * 100 + site_index)
        optimizer = torch.optim.SGD(self.get_parameter_groups(network), lr=self.learning_rate)
        network.train()
        for _ in range(self.step_count):
            rows = torch.randint(
                self.test_row_count, len(self.inputs), (self.batch_size,), generator=generator
            )
            self.compute_loss(network, rows).backward()
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def compute_test_loss(self, state):
        network = self.create_network()
        assert not network.load_state_dict(state, strict=False).unexpected_keys
        return self.compute_loss(network.eval(), torch.arange(self.test_row_count)).item()


class ResNet18(Workload):
    dtype = torch.float32
    learning_rate, server_learning_rate = 0.0001, 0.002
    step_count, batch_size, test_row_count = 2, 32, 1000

    def __init__(self):
        images = read_fashion_mnist("images-idx3", 16).view(-1, 1, 28, 28)
        self.inputs = images.expand(-1, 3, -1, -1)
        self.labels = read_fashion_mnist("labels-idx1", 8).long()

    def create_network(self):
        return torchvision.models.resnet18(num_classes=10)

    def get_parameter_groups(self, network):
        """Only the new head has a high rate. At 0.001 in the other layers, training is chaotic: a
        rounding error in the reference changes its loss by over 1%."""
        body = [value for name, value in network.named_parameters() if not name.startswith("fc.")]
        return [{"params": body}, {"params": network.fc.parameters(), "lr": 0.03}]

    def create_initial_state(self):
        path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        state = safetensors.torch.load_file(path)
        return state | {"fc.weight": torch.zeros(10, 512), "fc.bias": torch.zeros(10)}

    def compute_loss(self, network, rows):
        return cross_entropy(network(self.inputs[rows] / 64 - 1), self.labels[rows])


class Gpt2(Workload):
    """As in `save_pretrained`, the initial state stores the tied embedding once."""

    name = "distilbert/distilgpt2"
    dtype = torch.bfloat16
    learning_rate, server_learning_rate = 0.002, 0.002
    step_count, batch_size, test_row_count = 1, 2, 24

    def __init__(self):
        text = " ".join((LICENCE_TEXTS / "GPL-3").read_text().split())
        tokens = torch.tensor(AutoTokenizer.from_pretrained(self.name)(text).input_ids)
        rows = tokens[: len(tokens) // 32 * 32].view(-1, 32)
        self.inputs = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

    def create_network(self):
        no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        return GPT2LMHeadModel.from_pretrained(self.name, dtype=torch.float32, **no_dropout)

    def create_initial_state(self):
        parameters = self.create_network().named_parameters()
        return {name: value.detach().to(self.dtype) for name, value in parameters}

    def compute_loss(self, network, rows):
        return network(self.inputs[rows], labels=self.inputs[rows]).loss
