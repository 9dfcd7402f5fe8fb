"""Fine-tuning with broker kills, against float32 training that does not use fedmq."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from workloads import Gpt2, ResNet18

import fedmq
from support.processes import wait_until

pytestmark = pytest.mark.timeout(1500)

ROUND_COUNT = 20
KILL_ROUNDS = 4, 9, 15
SITE_WEIGHTS = {"a": 100, "b": 250, "c": 650}


@functools.cache
def compute_reference_losses(workload_class, has_adam):
    """Returns the test loss before and after FedAvg, or FedAdam as in Reddi et al. (2021)."""
    workload = workload_class()
    network = workload.create_network()
    state = {name: value.float() for name, value in workload.create_initial_state().items()}
    initial_loss = workload.compute_test_loss(state)
    moments = {name: (0, 0) for name, _ in network.named_parameters() if has_adam}
    for round_number in range(1, ROUND_COUNT + 1):
        deltas = dict.fromkeys(state, 0)
        for site_index, weight in enumerate(SITE_WEIGHTS.values()):
            network.load_state_dict(state, strict=False)
            workload.train(network, round_number, site_index)
            trained, fraction = network.state_dict(), weight / sum(SITE_WEIGHTS.values())
            for name in state:
                deltas[name] += fraction * (trained[name] - state[name])
        for name, delta in deltas.items():
            if name in moments:
                m, v = moments[name]
                m, v = moments[name] = 0.9 * m + 0.1 * delta, 0.99 * v + 0.01 * delta**2
                delta = workload.server_learning_rate * m / (v.sqrt() + 1e-3)
            state[name] += delta
    return initial_loss, workload.compute_test_loss(state)


def run_site(workload, network, kit, site_index):
    """Runs a typical site: float32 master weights, and the network's state_dict as the reply."""
    with fedmq.Worker(kit, "job") as worker:
        for task in worker:
            network.load_state_dict(fedmq.to_torch(task.params), strict=False)
            workload.train(network, task.round, site_index)
            task.reply(network.state_dict(), weight=SITE_WEIGHTS[worker.site])


@pytest.mark.parametrize("rule", ["mean", "adam", "secure"])
@pytest.mark.parametrize("workload_class", [ResNet18, Gpt2])
def test_loss_is_within_one_percent_of_reference(workload_class, rule, federation):
    initial_loss, expected_loss = compute_reference_losses(workload_class, rule == "adam")
    workload = workload_class()
    fedmq.save(workload.create_initial_state(), federation.directory / "initial.safetensors")
    adam = {"name": "adam", "learning_rate": workload.server_learning_rate}
    job = federation.write_job(
        rounds=ROUND_COUNT,
        quorum="all",
        optimizer=adam if rule == "adam" else None,
        secure_aggregation={"threshold": 3} if rule == "secure" else None,
    )
    broker = federation.start_broker(job, exit_when_done=True)
    with ThreadPoolExecutor() as threads:
        sites = [
            threads.submit(
                run_site, workload, workload.create_network(), federation.get_kit_path(site), i
            )
            for i, site in enumerate(SITE_WEIGHTS)
        ]
        for kill_round in KILL_ROUNDS:
            wait_until(lambda n=kill_round: len(federation.read_history()) >= n, timeout=300)
            broker.kill()
            broker.restart()
        broker.wait(timeout=300)
        for site in sites:
            site.result()

    rounds = [(line["round"], line["accepted"]) for line in federation.read_history()]
    assert rounds == [(number + 1, 3) for number in range(ROUND_COUNT)]
    state = safetensors.torch.load_file(federation.directory / "jobs/job/model.safetensors")
    assert {value.dtype for value in state.values()} - {torch.int64} == {workload.dtype}
    loss = workload.compute_test_loss(state)
    print(f"initial_loss={initial_loss:.4f}, expected_loss={expected_loss:.4f}, loss={loss:.4f}")
    assert expected_loss < 0.95 * initial_loss
    assert loss == pytest.approx(expected_loss, rel=0.01)
