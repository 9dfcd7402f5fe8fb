"""FedProx and SCAFFOLD on least squares, against the papers' formulas in NumPy."""

import contextlib

import numpy as np
import pytest
import torch

import fedmq
from fedmq.torch import FedProx, Scaffold

LEARNING_RATE, STEP_COUNT, MU = 0.05, 4, 0.5
INITIAL_MODEL = {"weight": np.array([[0.5, -1, 2]]), "running_mean": np.zeros(2)}


def make_site_data(site):
    generator = np.random.default_rng(ord(site))
    return generator.standard_normal((8, 3)), generator.standard_normal((8, 1))


def compute_gradient(site, weight):
    inputs, outputs = make_site_data(site)
    return 2 * (inputs @ weight.T - outputs).T @ inputs / len(inputs)


def run_gradient_descent(site, start, compute_correction):
    weight = start
    for _ in range(STEP_COUNT):
        weight = weight - LEARNING_RATE * (
            compute_gradient(site, weight) + compute_correction(weight)
        )
    return weight


class ReferenceScaffold:
    """Karimireddy et al. 2020, algorithm 1 with option II."""

    def __init__(self, sites):
        self.x, self.c = INITIAL_MODEL["weight"], np.zeros((1, 3))
        self.site_variates = dict.fromkeys(sites, self.c)

    def run_round(self, sites):
        ys = {
            s: run_gradient_descent(s, self.x, lambda _, s=s: self.c - self.site_variates[s])
            for s in sites
        }
        new_variates = {
            s: self.site_variates[s] - self.c + (self.x - ys[s]) / (STEP_COUNT * LEARNING_RATE)
            for s in sites
        }
        self.c = self.c + sum(new_variates[s] - self.site_variates[s] for s in sites) / len(
            self.site_variates
        )
        self.x = sum(ys.values()) / len(sites)
        self.site_variates = self.site_variates | new_variates


class Site:
    def __init__(self, name, helper, *arguments, **options):
        self.name = name
        self.network = torch.nn.Linear(3, 1, bias=False, dtype=torch.float64)
        self.network.register_buffer("running_mean", torch.ones(2, dtype=torch.float64))
        self.helper = helper(self.network, *arguments, **options)

    def handle_task(self, task):
        self.helper.load(task)
        if task.name == "evaluate":
            task.reply(metrics={"first": self.network.weight[0, 0].item()})
            return
        inputs, outputs = map(torch.from_numpy, make_site_data(self.name))
        optimizer = torch.optim.SGD(self.network.parameters(), LEARNING_RATE)
        for _ in range(STEP_COUNT):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(self.network(inputs), outputs).backward()
            self.helper.correct()
            optimizer.step()
        self.helper.reply(task)


def run_job(harness, handlers, **settings):
    job = {"name": "job", "rounds": 4, "min_sites": len(handlers), **settings}
    admin = harness.connect_admin()
    admin.submit(job, INITIAL_MODEL)
    for future in [harness.start_site(name, handle_task) for name, handle_task in handlers.items()]:
        future.result()
    return admin.fetch("job")


def test_fedprox_matches_reference(harness):
    handlers = {name: Site(name, FedProx).handle_task for name in "ab"}
    model = run_job(harness, handlers, workflow="fedavg", config={"mu": MU})
    x = INITIAL_MODEL["weight"]
    for _ in range(4):
        x = (
            sum(
                run_gradient_descent(site, x, lambda weight, x=x: MU * (weight - x))
                for site in "ab"
            )
            / 2
        )
    np.testing.assert_allclose(model["weight"], x, rtol=1e-12)


def test_scaffold_matches_reference_with_sampled_and_restarted_sites(harness, tmp_path):
    rounds = {}

    def make_handler(name):
        def handle_task(task):
            if task.name == "train":
                rounds.setdefault(task.round, []).append(name)
            Site(name, Scaffold, tmp_path / name).handle_task(task)

        return handle_task

    handlers = {name: make_handler(name) for name in "abc"}
    model = run_job(
        harness, handlers, workflow="scaffold", rounds=6, sites_per_round=2, evaluate_every=3
    )
    reference = ReferenceScaffold("abc")
    for round in range(1, 7):
        reference.run_round(rounds[round])
    assert model.keys() == INITIAL_MODEL.keys()
    np.testing.assert_allclose(model["weight"], reference.x, rtol=1e-10)


class FakeTask:
    """A stub of fedmq.Task, with which a test chooses the sequence of rounds."""

    name, job, job_id, config = "train", "job", 1, None

    def __init__(self, reference, round, model_id, is_rejected=False):
        self.params = {
            **INITIAL_MODEL,
            "weight": reference.x.copy(),
            "control/weight": reference.c.copy(),
        }
        self.round, self.model_id, self._is_rejected = round, model_id, is_rejected

    def reply(self, params, _weight, _metrics):
        if self._is_rejected:
            raise fedmq.Refused("late")
        self.sent = {name: values.numpy().copy() for name, values in params.items()}


# Each step is (round, model_id, the number of earlier updates that the broker still counts).
HISTORIES = {
    "the same model again": [(1, "a", 0), (2, "b", 1), (2, "b", 1), (3, "c", 2)],
    "under another number": [(1, "a", 0), (2, "b", 1), (3, "b", 1), (4, "c", 2)],
    "from another model": [(1, "a", 0), (2, "b", 1), (3, "c", 2), (2, "d", 1), (3, "e", 2)],
    "refused": [(1, "a", 0), (2, "bad", 1), (3, "c", 1)],
    "a new job of that name": [(r, str(r), r - 1) for r in range(1, 7)] + [(1, "f", 0)],
}


@pytest.mark.parametrize("restart_site", [False, True])
@pytest.mark.parametrize("history", HISTORIES)
def test_replayed_round_does_not_update_variate_twice(tmp_path, history, restart_site):
    site = Site("a", Scaffold, tmp_path, history_bytes=0)
    for round, model_id, counted_update_count in HISTORIES[history]:
        if restart_site:
            site = Site("a", Scaffold, tmp_path, history_bytes=0)
        reference = ReferenceScaffold("ab")
        for _ in range(counted_update_count):
            reference.run_round("a")
        task, before = (
            FakeTask(reference, round, model_id, model_id == "bad"),
            reference.site_variates["a"],
        )
        with contextlib.suppress(fedmq.Refused):
            site.handle_task(task)
            control = reference.c
            reference.run_round("a")
            np.testing.assert_allclose(task.sent["weight"], reference.x, rtol=1e-10)
            expected = control + reference.site_variates["a"] - before
            np.testing.assert_allclose(task.sent["control/weight"], expected, rtol=1e-10)
    assert len(list(tmp_path.rglob("*.safetensors"))) <= 3


def test_new_job_with_same_name_starts_without_variates(tmp_path):
    for job_id in 1, 2:
        reference = ReferenceScaffold("a")
        task = FakeTask(reference, job_id * 3, str(job_id))
        task.job_id = job_id
        Site("a", Scaffold, tmp_path).handle_task(task)
        reference.run_round("a")
        np.testing.assert_allclose(task.sent["weight"], reference.x, rtol=1e-10)


def test_warns_of_replay_older_than_history(caplog, tmp_path):
    site = Site("a", Scaffold, tmp_path, history_bytes=0)
    for round in 1, 2, 3, 4, 5, 2:
        site.handle_task(FakeTask(ReferenceScaffold("a"), round, str(round)))
    assert "lacks the control variate that the broker counted" in caplog.text


def test_tied_weights_are_corrected_once(tmp_path):
    network = torch.nn.Sequential(*[torch.nn.Linear(1, 1, bias=False)] * 2)
    task = FakeTask(ReferenceScaffold("a"), 1, "a")
    task.params = {f"{c}{i}.weight": np.ones((1, 1), "f4") for i in "01" for c in ("", "control/")}
    scaffold = Scaffold(network, tmp_path)
    scaffold.load(task)
    network(torch.tensor([3.0])).backward()
    scaffold.correct()
    assert network[0].weight.grad.item() == 6 + 1
    scaffold.reply(task)
    assert task.sent["control/0.weight"] == task.sent["control/1.weight"] == 1 + 6


def test_errors_name_missing_variate_state_and_settings(tmp_path):
    task = FakeTask(ReferenceScaffold("a"), 1, "a")
    (tmp_path / "job-1").mkdir()
    (tmp_path / "job-1/v2-1.safetensors").touch()
    with pytest.raises(fedmq.Invalid, match=r"v2-1\.safetensors is not a control variate of"):
        Site("a", Scaffold, tmp_path).handle_task(task)
    task.params, task.config = dict(INITIAL_MODEL), {}
    with pytest.raises(fedmq.Invalid, match="needs workflow: scaffold"):
        Site("a", Scaffold, tmp_path / "other").handle_task(task)
    with pytest.raises(TypeError, match="state"):
        Site("a", Scaffold, None)
    with pytest.raises(fedmq.Invalid, match="needs mu"):
        Site("a", FedProx).handle_task(task)
