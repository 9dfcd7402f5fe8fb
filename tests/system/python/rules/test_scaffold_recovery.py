"""SCAFFOLD reaches the optimum when sites lose variates, arrive late or leave.

Each site minimizes curvature * (w - center)^2 / 2, for which FedAvg's local steps miss the optimum.
"""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fedmq
from fedmq.torch import Scaffold
from support import wait_until

CURVATURES = {"a": 1.0, "b": 2.0, "c": 4.0}
CENTERS = {"a": -3.0, "b": 1.0, "c": 20.0}
INITIAL = {"w": np.zeros(1)}
ROUND_COUNT = 50


def compute_optimum(sites):
    return np.average([CENTERS[s] for s in sites], weights=[CURVATURES[s] for s in sites])


class Site:
    def __init__(self, harness, name, tmp_path):
        self.name, self.directory = name, tmp_path / f"variates-{name}"
        self.worker = harness.connect_worker(name)
        self.network = torch.nn.ParameterDict({"w": torch.zeros(1, dtype=torch.float64)})
        self.helper = Scaffold(self.network, self.directory, history_bytes=0)

    def train(self, task):
        self.helper.load(task)
        w = self.network["w"]
        for _ in range(4):
            w.grad = CURVATURES[self.name] * (w.detach() - CENTERS[self.name])
            self.helper.correct()
            w.data -= 0.06 * w.grad
        self.helper.reply(task)


def run_rounds(sites, round_count):
    for _ in range(round_count):
        for site in sites:
            site.train(site.worker.next_task(30))


def finish_job(harness, sites):
    def run_site(site):
        for task in site.worker:
            site.train(task)

    list(harness.threads.map(run_site, sites))
    return harness.federation.load_model()["w"][0]


def submit_job(harness, **settings):
    job = {"name": "job", "workflow": "scaffold", "rounds": ROUND_COUNT, "min_sites": 3, **settings}
    harness.connect_admin().submit(job, INITIAL)


def run_scaffold(self):
    self.wait_for_sites(3)
    model = self.load_model(INITIAL).with_control()
    for _ in range(ROUND_COUNT):
        model = self.broadcast_model("train", model, aggregate="scaffold").model
    self.save_model(model.without_control())


def corrupt_files(directory):
    for path in directory.rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-8] + np.float64(1234).tobytes())


@pytest.mark.parametrize("lose_variates", [shutil.rmtree, corrupt_files])
@pytest.mark.parametrize("has_controller", [False, True])
def test_restarts_variates_when_a_site_loses_them(harness, tmp_path, lose_variates, has_controller):
    sites = [Site(harness, name, tmp_path) for name in "abc"]
    controller = (
        harness.threads.submit(harness.run_controller, run_scaffold)
        if has_controller
        else submit_job(harness)
    )
    run_rounds(sites, 5)
    lose_variates(sites[2].directory)
    assert finish_job(harness, sites) == pytest.approx(compute_optimum("abc"), abs=1e-6)
    assert controller is None or controller.result() is None
    assert harness.broker.stderr.count("restart from 0, since site c lacks") == 1
    assert all(line["metrics"] == {} for line in harness.federation.read_history())


@pytest.mark.parametrize("counted_round_count", [0, 2])
def test_ignores_saved_variates_that_were_not_counted(harness, tmp_path, counted_round_count):
    sites = [Site(harness, name, tmp_path) for name in "abc"]
    submit_job(harness)
    run_rounds(sites, counted_round_count)
    for _ in range(5):  # more variates than the site stores
        run_rounds(sites[:2], 1)
        task = sites[2].worker.next_task(30)
        task.reply = lambda *_, task=task: task.fail("the upload was lost")
        sites[2].train(task)
    assert finish_job(harness, sites) == pytest.approx(compute_optimum("abc"), abs=1e-6)
    assert "restart from 0" not in harness.broker.stderr


def test_variate_ids_survive_broker_restart(harness, tmp_path):
    sites = [Site(harness, name, tmp_path) for name in "abc"]
    submit_job(harness)
    run_rounds(sites, 5)
    harness.broker.kill()
    shutil.rmtree(sites[2].directory)
    harness.federation.start_broker()
    assert finish_job(harness, sites) == pytest.approx(compute_optimum("abc"), abs=1e-6)


def test_drops_the_variate_of_a_site_that_left(harness, tmp_path):
    sites = [Site(harness, name, tmp_path) for name in "abc"]
    submit_job(harness, rounds=110, site_timeout="100ms")
    run_rounds(sites, 2)
    sites.pop().worker.close()
    assert finish_job(harness, sites) == pytest.approx(compute_optimum("ab"), abs=1e-6)


def test_admits_a_late_site_and_rescales_c(harness):
    """Each site's variate is constant, so c must be their mean."""
    variates, received = {"a": 3, "b": 6, "c": 27}, {}

    def handle_task(site, task):
        received[task.round] = c = task.params["control/w"][0]
        assert task.config == {"lr": 1, "control_variate": task.config["control_variate"]}
        change = variates[site] - task.config["control_variate"]
        metrics = {"control_variate": variates[site]}
        task.reply({**task.params, "control/w": np.array([c + change])}, metrics=metrics)

    workers = {site: harness.connect_worker(site) for site in "ab"}
    submit_job(harness, rounds=4, min_sites=2, config={"lr": 1})
    tasks = {site: worker.next_task(30) for site, worker in workers.items()}
    workers["c"] = harness.connect_worker("c")
    wait_until(lambda: len(harness.federation.get_status()["jobs"][0]["sites"]) == 3, "site c")
    for round in range(4):
        for site in tasks if round == 0 else workers:
            handle_task(site, tasks[site] if round == 0 else workers[site].next_task(30))
    assert received == pytest.approx({1: 0, 2: 9 / 2, 3: 36 / 3, 4: 36 / 3})


def test_fails_if_a_site_cannot_follow_a_restart(harness):
    harness.start_site("a")
    harness.start_site("b", lambda task: task.reply(task.params, metrics={"control_variate": -1}))
    submit_job(harness, min_sites=2)
    with pytest.raises(fedmq.JobFailed, match="site a cannot follow"):
        harness.connect_admin().wait("job")


def test_continues_with_a_variate_that_was_saved_without_an_id(tmp_path):
    """The file name is that of version 0.1.0, whose checkpoints list no variate ids."""
    (tmp_path / "job-1").mkdir()
    fedmq.save({"w": np.array([5.0])}, tmp_path / "job-1/v1-2-round-2-ab.safetensors")
    network = torch.nn.ParameterDict({"w": torch.zeros(1, dtype=torch.float64)})
    params = {"w": np.zeros(1), "control/w": np.array([2.0])}
    task = SimpleNamespace(job="job", job_id=1, round=3, model_id="cd", config={}, params=params)
    helper = Scaffold(network, tmp_path)
    helper.load(task)
    helper.correct()
    assert network["w"].grad.item() == 2 - 5
