"""Clients written for Flower, with Flower's FedAvg as the reference."""

import os

import numpy as np
import pytest

import fedmq
import fedmq.flower

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

from flwr.client import NumPyClient
from flwr.server.strategy.aggregate import aggregate


class Client(NumPyClient):
    """Has more than ten arrays of one shape, which exposes a lexicographic sort of indexes."""

    def __init__(self, example_count):
        self.example_count = example_count

    def get_parameters(self, config):
        return [np.full(2, index, ["f4", "f8"][index % 2]) for index in range(12)]

    def fit(self, parameters, config):
        step = self.example_count * config["lr"] * config["server_round"]
        trained = [array + index * step for index, array in enumerate(parameters)]
        return trained, self.example_count, {"step": step, "device": "cpu"}

    def evaluate(self, parameters, config):
        return float(parameters[11][0]), self.example_count, {"accuracy": 1 / self.example_count}


def start_client(harness, site, client):
    return harness.threads.submit(
        fedmq.flower.start_client, client, harness.federation.get_kit_path(site), "job"
    )


def test_fedavg_matches_flower(harness):
    clients = [Client(1), Client(3)]
    sites = [
        start_client(harness, "a", clients[0]),
        start_client(harness, "b", clients[1].to_client()),
    ]
    job = {"name": "job", "workflow": "fedavg", "rounds": 2, "min_sites": 2, "config": {"lr": 0.5}}
    harness.connect_admin().submit(job, fedmq.flower.initial_model(clients[0]))
    for site in sites:
        site.result()

    expected = clients[0].get_parameters({})
    for round_number in 1, 2:
        expected = aggregate(
            [c.fit(expected, {"lr": 0.5, "server_round": round_number})[:2] for c in clients]
        )
    np.testing.assert_array_equal(
        fedmq.flower.to_arrays(harness.connect_admin().fetch("job")), expected
    )


def test_controller_gets_initial_model_from_client(harness):
    sites = [start_client(harness, "a", Client(1)), start_client(harness, "b", Client(3))]

    def run(controller):
        controller.wait_for_sites(2)
        model = controller.send_model("get_parameters").model
        assert controller.broadcast_model("evaluate", model).metrics == {
            "loss": 11,
            "accuracy": 0.5,
        }

    harness.run_controller(run)
    assert [site.result() for site in sites] == [None, None]


def test_rejects_model_with_unknown_tensor_order(harness):
    site = start_client(harness, "a", Client(1))
    with pytest.raises(fedmq.JobFailed, match="order"):
        harness.run_controller(
            lambda controller: controller.send_model(
                "train", {"fc.bias": np.zeros(2)}, targets=["a"]
            )
        )
    with pytest.raises(fedmq.Invalid, match="initial_model"):
        site.result()
    with pytest.raises(TypeError, match="client"):
        fedmq.flower.start_client(Client)


def test_exception_or_malformed_result_fails_only_that_task(harness, caplog):
    class UnreliableClient(Client):
        def fit(self, parameters, config):
            if config["lr"] == 1:
                raise MemoryError("patient 4711")
            if config["lr"] == 2:
                return parameters, "many", {}
            return super().fit(parameters, config)

    site = start_client(harness, "a", UnreliableClient(1))

    def run(controller):
        controller.wait_for_sites(1)
        model = controller.send_model("get_parameters").model
        outcomes = [controller.send_model("train", model, config={"lr": lr}) for lr in (1, 2, 3)]
        assert [o.results[0].error for o in outcomes] == ["MemoryError", "TypeError", None]
        assert outcomes[2].model.params["1"].tolist() == [7, 7]

    harness.run_controller(run, ignore_result_error=True)
    assert site.result() is None
    assert "4711" in caplog.text and "4711" not in harness.broker.stderr


@pytest.mark.parametrize(("task_name", "method"), [("evaluate", "evaluate"), ("train", "fit")])
def test_unimplemented_client_method_fails_task(harness, task_name, method):
    class IncompleteClient(NumPyClient):
        pass

    site = start_client(harness, "a", IncompleteClient().to_client())

    def run(controller):
        controller.wait_for_sites(1)
        outcome = controller.broadcast_model(task_name, {"0": np.zeros(1)})
        assert outcome.metrics == {}
        assert outcome.results[0].error == f"the Flower client does not implement {method}"

    harness.run_controller(run, ignore_result_error=True)
    assert site.result() is None
