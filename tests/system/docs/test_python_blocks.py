"""Runs the docs' Python blocks in this process, with definitions for their placeholder names."""

import os
import shutil

import numpy as np
import pytest
import torch

import fedmq
from support import FEDMQ, ROOT
from support.docs import get_blocks
from support.sites import compute_mean_step, start_sites

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

from flwr.client import NumPyClient

ZEROS = {"w": np.zeros(2, np.float32)}


@pytest.fixture(autouse=True)
def _enter_state_directory(federation, monkeypatch):
    monkeypatch.chdir(federation.directory)
    shutil.copy(federation.get_kit_path("a"), "site-a.kit")
    federation.write_model(ZEROS)


@pytest.fixture
def start_job(federation):
    """Each call starts a job of two rounds for one site."""

    def start(**settings):
        job = federation.write_job(name="fashion", min_sites=1, rounds=2, **settings)
        federation.start_broker(job)

    return start


def run_block(source, **names):
    exec(source, {"fedmq": fedmq, **names})


def test_worker_example_trains(federation, start_job):
    def train(network, lr):
        network["w"].data += lr
        return 0.5

    start_job(config={"lr": 3})
    (source,) = get_blocks("python.md#workers")
    run_block(source, network=torch.nn.ParameterDict({"w": torch.ones(2)}), train=train, data=[1])
    assert federation.load_model("fashion")["w"].tolist() == [6, 6]


def test_pytorch_helpers_example_trains(federation, start_job):
    """Each round is one step on a loss whose gradient is 1."""
    network = torch.nn.Linear(2, 1, bias=False)
    federation.write_model({"weight": np.zeros((1, 2), np.float32)})
    start_job(workflow="scaffold", config={"lr": 0.5})
    (source,) = get_blocks("python.md#fedprox-and-scaffold-with-pytorch")
    placeholders = {
        "batches": [(torch.ones(2), None)],
        "loss_of": lambda out, _: out.sum(),
        "data": [1],
    }
    with fedmq.Worker("site-a.kit") as worker:
        run_block(source, torch=torch, network=network, worker=worker, **placeholders)
    assert federation.load_model("fashion")["weight"].tolist() == [[-1, -1]]


def test_controller_example_trains(federation):
    federation.start_broker()
    start_sites(federation, "abc", job="mine")
    (source,) = get_blocks("python.md#controllers")
    run_block(source)
    assert federation.load_model("mine")["w"] == pytest.approx(10 * compute_mean_step("abc"))


def test_scaffold_controller_example_trains(federation):
    (source,) = get_blocks("algorithms.md#scaffold-and-fedprox")

    class Controller(fedmq.ModelController):
        def run(self):
            self.wait_for_sites(1)
            run_block(f"{source}self.save_model(model)", self=self, model=self.load_model(ZEROS))

    federation.start_broker()
    start_sites(federation, "b")
    Controller("admin.kit", "job").start()
    assert federation.load_model()["w"].tolist() == [2, 2]


def test_sites_with_pinned_keys_complete_secure_task(federation, processes):
    _, source, _ = get_blocks("secure-aggregation.md#secure-aggregation")
    (commands,) = get_blocks("secure-aggregation.md#requiring-secure-aggregation")
    env = {"PATH": f"{FEDMQ.parent}:{os.environ['PATH']}"}
    for line in commands.splitlines():
        for site in "abc":
            processes.run("sh", "-c", line.replace("oslo", site), cwd="sites", env=env)
    assert os.path.exists("sites/a.kit.roster")

    class Controller(fedmq.ModelController):
        def run(self):
            self.wait_for_sites(3)
            run_block(
                f"{source}self.save_model(outcome.model)", self=self, model=self.load_model(ZEROS)
            )

    federation.start_broker()
    start_sites(federation, "abc")
    Controller("admin.kit", "job").start()
    assert federation.load_model()["w"] == pytest.approx(compute_mean_step("abc"))


def test_c_controller_example_runs_secure_task(federation, processes, workspace):
    """Inserts the block into the example controller."""
    *_, lines = get_blocks("secure-aggregation.md#secure-aggregation")
    example = (ROOT / "examples/controller/flow.c").read_text()
    workspace.compile(example.replace("request.aggregate = FEDMQ_AGGREGATE_MEAN;", lines))
    federation.start_broker()
    start_sites(federation, "abc", job="line")
    processes.run(workspace.directory / "site", federation.admin_kit)
    assert federation.load_model("line")["w"] == pytest.approx(compute_mean_step("abc"))
    assert os.path.exists("sites/a.kit.unmasked/line.json")


def test_flower_example_trains(federation, start_job):
    class MyClient(NumPyClient):
        def get_parameters(self, config):
            return [np.array([5.0])]

        def fit(self, parameters, config):
            return [parameters[0] + 1], 1, {}

    save_source, site_source = get_blocks("migrating.md#flower")
    run_block(save_source, MyClient=MyClient)
    start_job()
    run_block(site_source, MyClient=MyClient)
    assert federation.load_model("fashion")["0"].tolist() == [7]


def test_flare_example_trains(federation, start_job):
    """Uses a child process, since the Client API supports one site per process."""
    start_job()
    (source,) = get_blocks("migrating.md#nvidia-flare")
    train = "def train(params): return {'w': params['w'] + 1}, 0.5\n"
    federation.start_site("a", train + source).wait()
    assert federation.load_model("fashion")["w"].tolist() == [2, 2]
    assert federation.read_history("fashion")[-1]["metrics"] == {"loss": 0.5}
