import queue

import numpy as np
import pytest
import reference_rules
import scipy.stats
from job_fixture import SITES, JobFixture, assert_same_model, make_mixed_model
from opacus.accountants import RDPAccountant

import fedmq
from support import wait_until


@pytest.fixture
def federation(make_federation):
    return make_federation(SITES)


def compute_opacus_epsilon(multipliers, delta):
    accountant = RDPAccountant()
    accountant.history = [(multiplier, 1, 1) for multiplier in multipliers]
    return accountant.get_epsilon(delta, alphas=[*accountant.DEFAULT_ALPHAS, 11, 128, 256])


def submit_job(harness, model, **settings):
    harness.connect_admin().submit({"name": "job", "rounds": 1, "min_sites": 1, **settings}, model)


def reply_unchanged(task):
    task.reply(task.params)


def test_clips_updates_freezes_buffers_and_redacts_metrics(harness):
    fixture = JobFixture(harness)
    privacy = {"clip_norm": 12, "noise_multiplier": 1e-20, "sites": 9, "frozen": ["*_var", "*.ema"]}
    fixture.submit(make_mixed_model(), privacy=privacy, optimizer="momentum", buffers="*.ema")
    optimizer = reference_rules.Optimizer("momentum")
    for model, updates, actual in fixture.iterate_rounds():
        deltas = reference_rules.compute_clipped_delta(
            model, updates, 12, 9, is_included=reference_rules.is_parameter
        )
        deltas = {n: d * reference_rules.is_parameter(n, model[n]) for n, d in deltas.items()}
        assert_same_model(actual, optimizer.apply(model, deltas))
    assert [line["metrics"] for line in harness.federation.read_history()] == [{}] * 3


def test_noise_is_independent_and_normal_with_fixed_divisor(harness):
    received = []
    for site in "abc":
        harness.start_site(site, reply_unchanged)
    harness.start_site(
        "d", lambda task: (received.append(task.params["x"].copy()), task.fail("no"))
    )
    privacy = {"clip_norm": 3, "noise_multiplier": 2}
    submit_job(
        harness, {"x": np.zeros(200_001, np.float32)}, rounds=2, min_sites=4, privacy=privacy
    )
    harness.connect_admin().wait("job")
    first, second = received[1], harness.federation.load_model()["x"] - received[1]
    # The noise cannot be seeded, so each bound has a false failure probability of 1e-9.
    for noise in first, second:
        assert scipy.stats.kstest(noise, scipy.stats.norm(scale=3 * 2 / 4).cdf).pvalue > 1e-9
    for a, b in (first, second), (first[1:], first[:-1]), (first[512:], first[:-512]):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.014


def test_accountant_matches_opacus(harness):
    multipliers = [30, 8, 8, 2.5, 1.1, 1.1, 0.6, 0.3]
    harness.start_site("a", lambda task: task.reply(task.params, 77, {"loss": 1}))

    def run(self):
        self.wait_for_sites(1)
        model = self.load_model({"x": np.zeros(1)})
        for multiplier in multipliers:
            privacy = {"clip_norm": 1, "noise_multiplier": multiplier, "delta": 1e-6}
            outcome = self.broadcast_model("train", model, aggregate="mean", privacy=privacy)
            assert (outcome.metrics, outcome.results[0].metrics) == ({}, {})
            assert outcome.results[0].weight == 0

    harness.run_controller(run)
    expected = [compute_opacus_epsilon(multipliers[: n + 1], 1e-6) for n in range(len(multipliers))]
    spent = [line["privacy"]["epsilon"] for line in harness.federation.read_history()]
    assert spent == pytest.approx(expected, rel=1e-9)


def test_job_stops_when_budget_is_spent(harness):
    harness.start_site("a")
    privacy = {"clip_norm": 1, "noise_multiplier": 4, "max_epsilon": 2.5}
    submit_job(harness, {"x": np.zeros(1)}, rounds=100, privacy=privacy)
    harness.connect_admin().wait("job")
    status = harness.connect_admin().status("job")["jobs"][0]
    round_count = status["saved_round"]
    assert (
        compute_opacus_epsilon([4] * round_count, 1e-5)
        <= 2.5
        < compute_opacus_epsilon([4] * (round_count + 1), 1e-5)
    )
    assert status["privacy"]["epsilon"] == pytest.approx(
        compute_opacus_epsilon([4] * round_count, 1e-5)
    )
    assert "privacy spent: epsilon 2." in harness.federation.run_admin("status").stdout
    assert "the privacy budget is spent" in harness.broker.stderr


def test_open_tasks_count_against_the_budget(harness):
    harness.connect_worker("a")
    privacy = {
        "clip_norm": 1,
        "noise_multiplier": 4,
        "max_epsilon": compute_opacus_epsilon([3.9], 1e-5),
    }

    def run(self):
        self.wait_for_sites(1)
        options = {"model": self.load_model({"x": np.zeros(1)}), "aggregate": "mean"}
        first = self.broadcast_model(privacy=privacy, blocking=False, callback=id, **options)
        with pytest.raises(fedmq.BudgetSpent):
            self.broadcast_model(privacy=privacy, **options)
        first.cancel()

    harness.run_controller(run)


def test_rounds_lost_in_crash_stay_charged(harness):
    worker = harness.connect_worker("a")
    privacy = {"clip_norm": 1, "noise_multiplier": 4}
    submit_job(harness, {"x": np.zeros(1)}, rounds=4, checkpoint_every=0, privacy=privacy)
    for task in worker:
        if task.round == 4:
            break
        reply_unchanged(task)
    harness.broker.kill()
    harness.federation.start_broker()
    wait_until(lambda: harness.federation.get_status()["jobs"], "the job")
    spent = harness.federation.get_status()["jobs"][0]["privacy"]["epsilon"]
    assert spent == pytest.approx(compute_opacus_epsilon([4] * 3, 1e-5))


def test_adds_noise_to_round_with_zero_weight(harness):
    harness.start_site("a", lambda task: task.reply({"x": np.full(1, 1e9)}, weight=0))
    submit_job(harness, {"x": np.zeros(1)}, privacy={"clip_norm": 1e6, "noise_multiplier": 1e-6})
    harness.connect_admin().wait("job")
    assert 0 < abs(harness.federation.load_model()["x"][0]) < 9


def test_redacts_late_result(harness):
    worker, late_results = harness.connect_worker("a"), queue.Queue()

    class Controller(fedmq.ModelController):
        def on_late_result(self, result):
            late_results.put(result)

        def run(self):
            self.wait_for_sites(1)
            rules = {"aggregate": "mean", "privacy": {"clip_norm": 1, "noise_multiplier": 1}}
            model = self.load_model({"x": np.zeros(1)})
            pending = self.broadcast_model(model=model, blocking=False, callback=id, **rules)
            task = worker.next_task()
            pending.cancel()
            pending.wait()
            assert task.reply(task.params, 77, {"loss": 1}) is False
            result = late_results.get(timeout=30)
            assert (result.weight, result.metrics) == (0, {})

    Controller(harness.federation.admin_kit, "job").start()
