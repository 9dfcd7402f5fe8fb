"""F16 and BF16 models accumulate changes below half an ulp, through the residual."""

import ml_dtypes
import numpy as np
import pytest
import safetensors
from reference_rules import Optimizer, to_float64

import fedmq
from support import FEDMQ, wait_until

SITES = "abcd"
ROUND_COUNT = 8


@pytest.fixture
def federation(make_federation, request):
    federation = make_federation(SITES)
    federation.configure(stage_budget=getattr(request, "param", None))
    return federation


def make_model(size=1003):
    """Returns tensors of ones, whose order by name differs from their order by dtype."""
    return {
        "a": np.ones(size, np.float16),
        "b": np.ones((3, 7), ml_dtypes.bfloat16),
        "c": np.ones(0, np.float16),
        "d.running_var": np.ones(5, np.float16),
        "e": np.ones(size, ml_dtypes.bfloat16),
    }


def get_ulp(values):
    return float(ml_dtypes.finfo(values.dtype).eps)


def make_deltas(values, ulp_count):
    """Every third delta is 0, which exposes a residual at a wrong index."""
    is_changed = np.arange(values.size).reshape(values.shape) % 3 > 0
    return is_changed * ulp_count * get_ulp(values)


def reply_with_values(site, task):
    """Half of the sites add an ulp. The mean is a tie, which rounds back to an even value."""
    params = dict(task.params)
    for name in params.keys() & make_model().keys():
        steps = make_deltas(params[name], site in "ab")
        params[name] = (to_float64(params[name]) + steps).astype(params[name].dtype)
    task.reply(params)


def reply_with_diff(site, task):
    task.reply(
        {n: make_deltas(v, 1 / 8).astype(v.dtype) for n, v in task.params.items()}, diff=True
    )


def serve_sites(harness, reply):
    for site in SITES:
        harness.start_site(site, lambda task, site=site: reply(site, task))


def run_job(harness, model, reply, **settings):
    serve_sites(harness, reply)
    admin = harness.connect_admin()
    admin.submit({"name": "job", "rounds": ROUND_COUNT, "min_sites": 4, **settings}, model)
    admin.wait("job")
    return harness.federation.load_model()


def assert_changed_by(model, ulp_count):
    assert model
    for name, values in model.items():
        assert values.dtype == make_model()[name].dtype
        np.testing.assert_array_equal(to_float64(values), 1 + make_deltas(values, ulp_count), name)


COMMON_SETTINGS = [
    {},
    {"aggregator": "median"},
    {"aggregator": "trimmed_mean"},
    {"aggregator": {"name": "multi_krum", "byzantine": 0}},
    {"aggregator": {"name": "norm_clip", "clip_norm": 100}},
    {"optimizer": {"name": "momentum", "beta": 0}},
    {"workflow": "fedbuff", "buffer_size": 4},
    {"secure_aggregation": {"threshold": 3}},
    {"trainable": "*"},
    {"compression": "int8"},
]


@pytest.mark.parametrize("settings", [*COMMON_SETTINGS, {"workflow": "scaffold"}], ids=str)
def test_accumulates_small_means(harness, settings):
    assert_changed_by(
        run_job(harness, make_model(), reply_with_values, **settings), ROUND_COUNT / 2
    )


@pytest.mark.parametrize("settings", [*COMMON_SETTINGS, {"aggregator": "krum"}], ids=str)
def test_accumulates_small_diffs(harness, settings):
    assert_changed_by(run_job(harness, make_model(), reply_with_diff, **settings), ROUND_COUNT / 8)


def test_accumulates_small_diffs_along_a_relay(harness):
    model = run_job(harness, make_model(70_001), reply_with_diff, workflow="cyclic")
    assert_changed_by(model, ROUND_COUNT * len(SITES) / 8)


@pytest.mark.core
@pytest.mark.parametrize("federation", ["1", "1500KB"], indirect=True)
@pytest.mark.parametrize("aggregator", ["mean", "median"])
def test_accumulates_from_the_spool_and_from_early_folds(harness, aggregator):
    model = run_job(harness, make_model(70_001), reply_with_diff, aggregator=aggregator)
    assert_changed_by(model, ROUND_COUNT / 8)


def test_accumulates_under_privacy(harness):
    model = {name: make_model()[name] for name in "abe"}
    privacy = {"clip_norm": 100, "noise_multiplier": 1e-9}
    assert_changed_by(run_job(harness, model, reply_with_values, privacy=privacy), ROUND_COUNT / 2)


def test_accumulates_small_adam_steps(harness):
    settings = {"name": "adam", "learning_rate": 2e-3}
    model = {"e": make_model()["e"]}
    actual = run_job(harness, model, reply_with_values, optimizer=settings, rounds=40)["e"]
    reference, delta = Optimizer(**settings), make_deltas(actual, 1 / 2)
    steps = np.array([reference.step("e", delta) for _ in range(40)])
    assert steps.max() < get_ulp(actual) / 2 < steps.sum(axis=0).max() / 10
    np.testing.assert_allclose(to_float64(actual), 1 + steps.sum(axis=0), 0, get_ulp(actual) / 2)


def test_residual_follows_tensors_through_select_and_merge(harness):
    serve_sites(harness, reply_with_diff)

    def run(self):
        self.wait_for_sites(len(SITES))
        model = self.load_model(make_model())
        for pattern in ["[abc]", "[de]*"] * ROUND_COUNT:
            partial_model = self.broadcast_model(
                "train", model.select(pattern), aggregate="mean"
            ).model
            model = model.merge(partial_model)
        assert_changed_by(model.params, ROUND_COUNT / 8)

    harness.run_controller(run)


def test_residual_does_not_alter_values_that_all_sites_send(harness):
    """Round 1 leaves a residual of -2, which would make each later value negative."""
    replies = {1: [1024, 1024, 1024, 1016], 2: [1024] * 4, 3: [0.5] * 4, 4: [-0.0] * 4}
    sent = {}

    def reply(site, task):
        sent[task.round] = task.params["x"].item()
        task.reply({"x": np.full(1, replies[task.round][SITES.index(site)], ml_dtypes.bfloat16)})

    model = run_job(harness, {"x": np.full(1, 1024, ml_dtypes.bfloat16)}, reply, rounds=4)
    assert sent == {1: 1024, 2: 1024, 3: 1024, 4: 0.5}
    assert model["x"].tobytes() == np.full(1, -0.0, ml_dtypes.bfloat16).tobytes()


def test_first_mean_equals_that_of_the_aggregate_command(harness, processes, tmp_path):
    rng = np.random.default_rng(0)
    dtypes = np.float64, np.float32, np.float16, ml_dtypes.bfloat16
    magnitudes = np.exp2(np.resize(np.arange(-28, 12), 5000))
    updates = {
        site: {np.dtype(t).name: (rng.normal(size=5000) * magnitudes).astype(t) for t in dtypes}
        for site in SITES
    }
    model = {name: np.full_like(values, 1e4) for name, values in updates["a"].items()}
    actual = run_job(harness, model, lambda site, task: task.reply(updates[site]), rounds=1)
    for site in SITES:
        fedmq.save(updates[site], tmp_path / site)
    processes.run(FEDMQ, "aggregate", "-o", tmp_path / "mean", *(tmp_path / s for s in SITES))
    for name, expected in fedmq.load(tmp_path / "mean").items():
        assert actual[name].tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("optimizer", [None, {"name": "momentum", "beta": 0}], ids=str)
def test_residual_survives_broker_kills(harness, optimizer):
    """Each run of the broker adds an eighth of an ulp, which only the residual holds."""
    worker = harness.connect_worker("a")
    job = {"name": "job", "rounds": ROUND_COUNT, "min_sites": 1}
    harness.connect_admin().submit(
        job | ({"optimizer": optimizer} if optimizer else {}), make_model()
    )
    directory = harness.federation.directory / "jobs/job"

    def get_saved_round():
        with safetensors.safe_open(directory / "model.safetensors", "numpy") as checkpoint:
            return int(checkpoint.metadata()["fedmq.round"])

    for task in worker:
        if task.round > 1:
            wait_until(lambda task=task: get_saved_round() == task.round - 1, "the checkpoint")
            harness.broker.kill()
            harness.broker = harness.federation.start_broker()
        reply_with_diff("a", task)
    assert_changed_by(harness.federation.load_model(), ROUND_COUNT / 8)
    assert len(list(directory.glob("*.state-" + "?" * 32))) == (4 if optimizer else 2)
