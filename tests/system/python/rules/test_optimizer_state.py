"""SCAFFOLD, FedBuff, and the optimizer state that a checkpoint stores."""

import math
import random
import time

import numpy as np
import pytest
import reference_rules
from job_fixture import SITES, JobFixture, assert_same_model, make_mixed_model

import fedmq
from support import wait_until
from support.sites import start_sites


@pytest.fixture
def federation(make_federation):
    return make_federation(SITES)


def remove_control_variates(model):
    return {name: values for name, values in model.items() if not name.startswith("control/")}


def assert_matches_scaffold(fixture, learning_rate, site_count):
    for model, updates, actual in fixture.iterate_rounds():
        deltas = reference_rules.compute_mean_delta(model, updates, [1] * len(updates))
        expected = {
            name: reference_rules.apply_step(
                values,
                deltas[name]
                * (
                    len(updates) / site_count
                    if name.startswith("control/")
                    else learning_rate
                    if reference_rules.is_parameter(name, values)
                    else 1
                ),
            )
            for name, values in model.items()
        }
        assert_same_model(
            actual, expected if len(actual) == len(model) else remove_control_variates(expected)
        )
    first = fixture.task_models[1]
    assert not first["control/bfloat16.weight"].any()
    assert first["control/bfloat16.weight"].dtype == np.float32
    assert "control/steps" not in first and "control/float32.b.running_var" not in first
    assert fixture.harness.federation.load_model().keys() == make_mixed_model().keys()


def test_scaffold_job_matches_reference(harness):
    fixture = JobFixture(harness)
    settings = {"sites_per_round": 3, "learning_rate": 0.5, "buffers": "*.ema"}
    fixture.submit(make_mixed_model(), rounds=4, workflow="scaffold", **settings)
    assert_matches_scaffold(fixture, 0.5, len(SITES))


def test_scaffold_controller_matches_reference_after_reloading_model(harness):
    fixture = JobFixture(harness, "abc")

    def run(self):
        self.wait_for_sites(3)
        for _ in range(3):
            model = self.load_model(make_mixed_model()).with_control()
            rule = {"name": "scaffold", "sites": 4}
            model = self.broadcast_model("train", model, aggregate=rule).model
            self.save_model(model.without_control())

    harness.run_controller(run)
    assert_matches_scaffold(fixture, 1, 4)


class SteppedSites:
    """Sites whose steps the test triggers one at a time."""

    def __init__(self, harness, sites, **settings):
        self.workers = {site: iter(harness.connect_worker(site)) for site in sites}
        self.harness, self.tasks = harness, {}
        job = {"name": "job", "workflow": "fedbuff", "min_sites": len(sites), **settings}
        harness.connect_admin().submit(job, {"x": np.zeros(2), "running_var": np.ones(1)})
        for site in sites:
            self.receive_task(site)

    def receive_task(self, site):
        self.tasks[site] = task = next(self.workers[site])
        return task.round, task.params["x"][0]

    def send_update(self, site, step, variance=1):
        task = self.tasks.pop(site)
        task.reply({"x": task.params["x"] + step, "running_var": np.full(1, variance, float)})

    def wait_for_model(self):
        self.harness.connect_admin().wait("job")
        return self.harness.federation.load_model()


def run_three_rounds_without_site_c(sites):
    for round_number in 1, 2, 3:
        sites.send_update("a", 1)
        sites.send_update("b", 3)
        assert (
            sites.receive_task("a")
            == sites.receive_task("b")
            == (round_number + 1, 2 * round_number)
        )


def test_fedbuff_continues_without_slow_site_and_discounts_stale_update(harness):
    sites = SteppedSites(harness, "abc", rounds=4, buffer_size=2)
    run_three_rounds_without_site_c(sites)
    sites.send_update("c", 1, variance=4)
    sites.send_update("a", 1, variance=1)
    result = sites.wait_for_model()
    assert result["x"].tolist() == [6.75, 6.75]
    assert result["running_var"] == pytest.approx([2])
    stale_line = next(line for line in harness.federation.read_history() if "c" in line["sites"])
    assert (stale_line["round"], stale_line["ended_in_round"]) == (1, 3)


def test_fedbuff_assigns_task_to_new_site_while_others_are_busy(harness):
    sites = SteppedSites(harness, "a", rounds=1)
    harness.start_site("b")
    assert sites.wait_for_model()["x"].tolist() == [1, 1]


def test_fedbuff_reassigns_round_to_lost_site(federation):
    federation.write_model({"w": np.zeros(1)})
    job = federation.write_job(workflow="fedbuff", min_sites=2, buffer_size=2, site_timeout="0.2s")
    broker = federation.start_broker(job, exit_when_done=True)
    start_sites(federation, "ab", 'os._exit(1) if site == "a" else wait_for_file("go")')
    wait_until(lambda: federation.read_history(), "the loss of site a")
    start_sites(federation, "a")
    wait_until(lambda: len(federation.read_history()) == 2, "the second task of site a")
    (federation.directory.parent / "go").touch()
    broker.wait()
    assert federation.load_model()["w"] == [1.5]


def test_fedbuff_drops_update_beyond_max_staleness(harness):
    sites = SteppedSites(harness, "abc", rounds=4, buffer_size=2, max_staleness=2)
    run_three_rounds_without_site_c(sites)
    sites.send_update("c", 100)
    assert sites.receive_task("c") == (4, 6)
    sites.send_update("c", 1)
    sites.send_update("a", 1)
    assert sites.wait_for_model()["x"].tolist() == [7, 7]
    assert "left out c: its update is 3 rounds old" in harness.broker.stderr


def test_fedbuff_applies_learning_rate_and_optimizer(harness):
    sites = SteppedSites(harness, "a", rounds=2, learning_rate=0.5, optimizer="momentum")
    sites.send_update("a", 2)
    assert sites.receive_task("a") == (2, 1)
    sites.send_update("a", 2)
    assert sites.wait_for_model()["x"] == pytest.approx([2.9, 2.9])


def test_fedbuff_fails_when_all_sites_fail(harness):
    sites = SteppedSites(harness, "ab", rounds=2)
    sites.tasks["a"].fail("no data")
    with pytest.raises(fedmq.Refused, match="missing"):
        sites.tasks["b"].reply({"y": np.zeros(1)})
    with pytest.raises(fedmq.JobFailed, match="round 1: 0 updates were accepted"):
        sites.wait_for_model()


def test_controller_applies_updates_of_any_staleness(harness):
    rng = np.random.default_rng(1)
    changes = []

    def handle_task(task):
        before = {name: values.copy() for name, values in task.params.items()}
        after = {
            n: reference_rules.apply_step(v, rng.normal(size=v.shape)) for n, v in before.items()
        }
        changes.append((before, after))
        task.reply(after)

    harness.start_site("a", handle_task)

    def run(self):
        self.wait_for_sites(1)
        models = [self.load_model(make_mixed_model(9001))]
        reference = reference_rules.Optimizer("adam", 0.1)
        for _ in range(3):
            changes.clear()
            scales = [1 / math.sqrt(1 + staleness) for staleness in range(len(models))]
            trained = []
            for model in reversed(models):
                task = self.send_model("train", model, blocking=False, callback=id)
                trained.append(fedmq.wait_any([task]).wait().model)
            latest = models[-1].params
            deltas = reference_rules.compute_mean_delta(
                latest, [after for _, after in changes], scales
            )
            for name in filter(lambda n: reference_rules.is_parameter(n, latest[n]), latest):
                steps = [
                    reference_rules.compute_delta(after, before, name) for before, after in changes
                ]
                deltas[name] = sum(s * step for s, step in zip(scales, steps, strict=True))
            model_deltas = zip(reversed(models), trained, scales, strict=True)
            models.append(
                models[-1].apply(model_deltas, {"name": "adam", "learning_rate": 0.1}, ["*.ema"])
            )
            assert_same_model(models[-1].params, reference.apply(latest, deltas))
        assert models[-1].round == 3

    harness.run_controller(run)


YOGI = {"optimizer": {"name": "yogi", "learning_rate": 0.1}}


def run_job(federation, kill_count=0, rounds=12, **settings):
    federation.write_model({"w": np.linspace(0, 1, 30_000, dtype=np.float32)})
    job = federation.write_job(rounds=rounds, reproducible=True, min_sites=3, **settings)
    broker = federation.start_broker(job, exit_when_done=True)
    start_sites(federation, "abc", "time.sleep(0.03)", "values + step / (1 + values**2)")
    for kill_index in range(kill_count):
        wait_until(
            lambda i=kill_index: len(federation.read_history()) > 3 * i + 1,
            "more rounds",
        )
        time.sleep(random.Random(kill_index).uniform(0, 0.03))
        broker.kill()
        broker = federation.start_broker(job, exit_when_done=True)
    broker.wait()
    return {path.name: path.read_bytes() for path in (federation.directory / "jobs/job").iterdir()}


@pytest.mark.parametrize("settings", [YOGI, {"workflow": "scaffold"}], ids=["yogi", "scaffold"])
def test_killed_and_resumed_job_gives_identical_bytes(make_federation, settings):
    fault_free, killed = (
        run_job(make_federation(), **settings),
        run_job(make_federation(), 3, **settings),
    )
    assert fault_free["model.safetensors"] == killed["model.safetensors"]
    assert b"fedmq.state" in fault_free["model.safetensors"]
    assert sum(".state-" in name for name in killed) == 2


def test_corrupt_optimizer_state_falls_back_to_previous_checkpoint(harness):
    harness.start_site("a")

    def run(self):
        self.wait_for_sites(1)
        model = self.load_model({"x": np.zeros(1)})
        states = []
        for _ in range(2):
            model = self.broadcast_model(
                "train", model, aggregate="mean", optimizer="momentum"
            ).model
            self.save_model(model)
            states += set((harness.federation.directory / "jobs/job").glob("*.state-*")) - set(
                states
            )
        states[1].write_bytes(states[1].read_bytes()[:-1] + b"\x01")
        model = self.load_model()
        assert model.round == 1
        model = self.broadcast_model("train", model, aggregate="mean", optimizer="momentum").model
        assert model.params["x"] == pytest.approx([2.9])

    harness.run_controller(run)
