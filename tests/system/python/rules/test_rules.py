"""Optimizers and robust aggregators, against NumPy."""

import numpy as np
import pytest
import reference_rules
import torch
from job_fixture import SITES, WEIGHTS, JobFixture, assert_same_model, make_mixed_model
from reference_rules import Optimizer

import fedmq

OPTIMIZERS = [
    {"name": "momentum"},
    {"name": "momentum", "beta": 0.5, "learning_rate": 0.7},
    {"name": "nesterov", "beta": 0.5, "learning_rate": 0.8},
    {"name": "adagrad", "learning_rate": 0.1},
    {"name": "adam", "learning_rate": 0.1, "beta1": 0.8},
    {"name": "yogi", "learning_rate": 0.1, "beta2": 0.9, "tau": 0.01},
]
AGGREGATORS = [
    ("mean", lambda m, u: reference_rules.compute_mean_delta(m, u, WEIGHTS.values())),
    ("median", lambda m, u: reference_rules.compute_trimmed_delta(m, u, 3)),
    (
        {"name": "trimmed_mean", "fraction": 0.3},
        lambda m, u: reference_rules.compute_trimmed_delta(m, u, 2),
    ),
    ({"name": "krum", "byzantine": 1}, lambda m, u: reference_rules.compute_krum_delta(m, u, 1, 1)),
    ("multi_krum", lambda m, u: reference_rules.compute_krum_delta(m, u, 2, 5)),
    (
        {"name": "norm_clip", "clip_norm": 12},
        lambda m, u: reference_rules.compute_clipped_delta(m, u, 12, 7),
    ),
]


@pytest.fixture
def federation(make_federation, request):
    federation = make_federation(SITES)
    federation.configure(stage_budget=getattr(request, "param", None))
    return federation


def assert_matches_reference(fixture, aggregate, optimizer, **tolerance):
    reference = Optimizer(**optimizer or {})
    for model, updates, actual in fixture.iterate_rounds():
        assert_same_model(actual, reference.apply(model, aggregate(model, updates)), **tolerance)


@pytest.mark.parametrize(
    ("optimizer", "expected_values"),
    [
        ("momentum", [1, 2.9]),
        ({"name": "adagrad", "learning_rate": 0.01}, [0.00999001]),
        ({"name": "adam", "learning_rate": 0.01}, [0.00990099]),
        ({"name": "yogi", "learning_rate": 0.01}, [0.00990099]),
    ],
)
def test_optimizer_defaults_give_published_first_steps(harness, optimizer, expected_values):
    harness.start_site("a")

    def run(self):
        self.wait_for_sites(1)
        model = self.load_model({"x": np.zeros(1)})
        for expected in expected_values:
            model = self.broadcast_model(
                "train", model, aggregate="mean", optimizer=optimizer
            ).model
            assert model.params["x"][0] == pytest.approx(expected, abs=5e-9)

    harness.run_controller(run)


def test_nesterov_defaults_match_pytorch_sgd_with_diloco_settings(harness):
    fixture = JobFixture(harness)
    initial = np.random.default_rng(0).normal(size=100)
    fixture.submit({"x": initial}, rounds=5, optimizer="nesterov")
    x = torch.tensor(initial)
    reference = torch.optim.SGD([x], lr=0.7, momentum=0.9, nesterov=True)
    for model, updates, actual in fixture.iterate_rounds():
        delta = reference_rules.compute_mean_delta(model, updates, WEIGHTS.values())
        x.grad = -torch.from_numpy(np.asarray(delta["x"], np.float64))
        reference.step()
        np.testing.assert_allclose(actual["x"], x, rtol=0, atol=1e-12)


@pytest.mark.core
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=str)
def test_job_optimizer_matches_reference(harness, optimizer):
    fixture = JobFixture(harness)
    fixture.submit(make_mixed_model(), rounds=4, optimizer=optimizer, buffers=["*.ema"])
    assert_matches_reference(fixture, AGGREGATORS[0][1], optimizer)


@pytest.mark.core
@pytest.mark.parametrize(
    ("federation", "value_count"),
    [(None, 1003), ("1", 30_001), ("3MB", 30_001)],
    indirect=["federation"],
)
@pytest.mark.parametrize(("aggregator", "aggregate"), AGGREGATORS, ids=lambda a: str(a)[:24])
def test_aggregator_matches_reference_in_memory_and_spooled(
    harness, aggregator, aggregate, value_count
):
    fixture = JobFixture(harness)
    fixture.submit(make_mixed_model(value_count), rounds=2, aggregator=aggregator)
    assert_matches_reference(fixture, aggregate, None, ulps=2)


@pytest.mark.parametrize("federation", ["2MB"], indirect=True)
@pytest.mark.parametrize(("aggregator", "aggregate"), AGGREGATORS, ids=lambda a: str(a)[:24])
def test_controller_aggregator_and_optimizer_match_reference(harness, aggregator, aggregate):
    fixture = JobFixture(harness)
    rules = {"aggregate": aggregator, "optimizer": OPTIMIZERS[1], "buffers": ["*.ema"]}

    def run(self):
        self.wait_for_sites(len(SITES))
        model = self.load_model(make_mixed_model(20_001))
        for _ in range(3):
            model = self.broadcast_model("train", model, **rules).model
        self.save_model(model)

    harness.run_controller(run)
    assert_matches_reference(fixture, aggregate, OPTIMIZERS[1], ulps=2)


@pytest.mark.parametrize("aggregator", ["mean", {"name": "trimmed_mean", "fraction": 0}], ids=str)
def test_optimizer_receives_delta_below_one_ulp(harness, aggregator):
    for site, step in zip("abc", [0, 0, 2**-10], strict=True):
        harness.start_site(site, lambda task, step=step: task.reply({"x": task.params["x"] + step}))
    rules = {"aggregator": aggregator, "optimizer": {"name": "momentum", "learning_rate": 3072}}
    job = {"name": "job", "rounds": 1, "min_sites": 3, **rules}
    harness.connect_admin().submit(job, {"x": np.ones(1, np.float16)})
    harness.connect_admin().wait("job")
    assert harness.federation.load_model()["x"] == [2]


@pytest.mark.parametrize(
    ("values", "rules", "expected"),
    [
        ([1, 3], {}, 2),
        ([1, 2, 1e9], {}, 2),
        ([-1e9, 1, 2, 1e9], {}, 1.5),
        ([1, 2, 4, 1e9], {"optimizer": "momentum"}, 3),
        ([1, 2, 4, 9], {"aggregator": {"name": "trimmed_mean", "fraction": 0.2}}, 4),
        ([1e9, 1, 2], {"aggregator": "multi_krum"}, 1.5),
        ([1, 1e9, 2, 6], {"aggregator": "multi_krum"}, 3),
        ([1, 2, 4, 9], {"aggregator": {"name": "multi_krum", "byzantine": 0}}, 4),
        ([1, 2, 4, 9], {"aggregator": {"name": "multi_krum", "keep": 4}}, 4),
    ],
)
def test_robust_rule_drops_at_least_one_update_by_default(harness, values, rules, expected):
    for site, value in zip(SITES, values, strict=False):
        harness.start_site(
            site, lambda task, value=value: task.reply({"x": np.full(1, value, "f4")})
        )
    job = {"name": "job", "rounds": 1, "min_sites": len(values), "aggregator": "trimmed_mean"}
    harness.connect_admin().submit(job | rules, {"x": np.zeros(1, "f4")})
    harness.connect_admin().wait("job")
    assert harness.federation.load_model()["x"] == [expected]


def test_optimizer_keeps_state_with_trainable_subset(harness):
    harness.start_site("a")
    job = {"name": "job", "rounds": 2, "min_sites": 1, "trainable": "x", "optimizer": "momentum"}
    harness.connect_admin().submit(job, {"x": np.zeros(1), "y": np.zeros(1)})
    harness.connect_admin().wait("job")
    assert harness.federation.load_model() == {"x": pytest.approx([2.9]), "y": [0]}


def test_optimizer_preserves_bits_of_unchanged_values(harness):
    model = make_mixed_model() | {"zeros": np.array([0.0, -0.0], np.float32)}
    for site in "abc":
        harness.start_site(site, lambda task, site=site: task.reply(task.params, WEIGHTS[site]))
    job = {"name": "job", "rounds": 2, "min_sites": 3, "optimizer": OPTIMIZERS[3]}
    harness.connect_admin().submit(job, model)
    harness.connect_admin().wait("job")
    saved = harness.federation.load_model()
    assert all(saved[name].tobytes() == values.tobytes() for name, values in model.items())


def test_out_of_range_step_fails_job_and_preserves_model(harness):
    harness.start_site("a")
    optimizer = {"name": "momentum", "learning_rate": 1e5}
    job = {"name": "job", "rounds": 1, "min_sites": 1, "optimizer": optimizer}
    harness.connect_admin().submit(job, {"half": np.zeros(3, np.float16)})
    with pytest.raises(fedmq.JobFailed, match=r"half.*out of the range"):
        harness.connect_admin().wait("job")
    assert harness.federation.load_model()["half"].tolist() == [0, 0, 0]


@pytest.mark.core
@pytest.mark.parametrize("federation", [None, "1"], indirect=True)
def test_krum_handles_full_float32_tiles_with_mask_and_overflow(harness):
    rng = np.random.default_rng(3)
    model = {"w": rng.normal(size=5 * 16384).astype(np.float32)}
    model["w"][20_000] = -np.inf
    updates = [{"w": model["w"] + rng.normal(size=5 * 16384).astype(np.float32)} for _ in SITES]
    updates[0]["w"][40_000] = 3e38
    updates[1]["w"][20_001] += 1000
    for site, update in zip(SITES, updates, strict=True):
        harness.start_site(site, lambda task, update=update: task.reply(update))
    aggregator = {"name": "multi_krum", "byzantine": 2, "keep": 3}
    harness.connect_admin().submit(
        {"name": "job", "rounds": 1, "min_sites": 7, "aggregator": aggregator}, model
    )
    harness.connect_admin().wait("job")
    expected = Optimizer().apply(model, reference_rules.compute_krum_delta(model, updates, 2, 3))
    assert_same_model(harness.federation.load_model(), expected)


def test_krum_fails_round_with_too_few_updates(harness):
    for site in "abcde":
        harness.start_site(site, (lambda task: task.fail("no")) if site == "e" else None)
    job = {"name": "job", "rounds": 1, "min_sites": 5}
    harness.connect_admin().submit(
        job | {"aggregator": {"name": "krum", "byzantine": 1}}, {"x": np.zeros(1)}
    )
    with pytest.raises(fedmq.JobFailed, match="krum needs more than 4 updates, and has 4"):
        harness.connect_admin().wait("job")


PRIVACY = {"clip_norm": 1, "noise_multiplier": 1}
INVALID_SETTINGS = [
    ({"aggregator": "medain"}, '"medain" is not one of krum, mean, median'),
    ({"aggregator": {"fraction": 0.1}}, "needs a name"),
    ({"aggregator": {"name": "median", "fraction": 0.1}}, "fraction does not apply to the median"),
    ({"aggregator": {"name": "trimmed_mean", "fraction": 0.6}}, "fraction must be at most 0.5"),
    ({"aggregator": {"name": "krum", "byzantine": 1}}, r"more than 2 \* byzantine \+ 2"),
    ({"aggregator": "norm_clip"}, "clip_norm is missing"),
    ({"aggregator": "scaffold"}, "workflow: scaffold"),
    ({"optimizer": "adam"}, "optimizer: learning_rate is missing"),
    ({"optimizer": {"name": "momentum", "lr": 1}}, 'unknown key "lr"'),
    ({"optimizer": "momentum", "workflow": "cyclic"}, "does not apply to the cyclic"),
    ({"optimizer": "momentum", "workflow": "scaffold"}, "does not apply to the scaffold"),
    ({"aggregator": "median", "workflow": "fedbuff"}, "does not apply to the fedbuff"),
    ({"buffer_size": 5, "workflow": "fedbuff"}, "above min_sites"),
    ({"privacy": PRIVACY, "reproducible": True}, "privacy cannot be combined with reproducible"),
    ({"privacy": PRIVACY, "aggregator": "median"}, "privacy cannot be combined with median"),
    ({"privacy": PRIVACY, "maximize": "accuracy"}, "metrics have no noise"),
    ({"privacy": PRIVACY | {"noise_multiplier": 0}}, "noise_multiplier must be at least"),
    ({"privacy": PRIVACY | {"max_epsilon": 1}}, "a single round spends"),
    ({"privacy": True}, "privacy: expected keys"),
]


def test_rejects_invalid_rules_at_submission(harness):
    admin = harness.connect_admin()
    for settings, reason in INVALID_SETTINGS:
        with pytest.raises(fedmq.Invalid, match=reason):
            admin.submit(
                {"name": "job", "rounds": 1, "min_sites": 4, **settings}, make_mixed_model()
            )
    assert admin.status() == {"jobs": []}


def test_rejects_inapplicable_controller_rules(harness):
    harness.start_site("a")

    def run(self):
        self.wait_for_sites(1)
        model = self.load_model({"x": np.zeros(1)})
        for task_model, options, reason in [
            (model, {"optimizer": "momentum"}, "optimizer requires aggregate"),
            (model, {"aggregate": "scaffold"}, "with_control"),
            (None, {"aggregate": "mean", "optimizer": "momentum"}, "without an initial model"),
        ]:
            with pytest.raises(fedmq.Invalid, match=reason):
                self.broadcast_model("train", task_model, **options)

    harness.run_controller(run)
