"""A controller's secure aggregation tasks, against means that NumPy computes."""

import re

import ml_dtypes
import numpy as np
import pytest
import reference_secure_client

import fedmq

SECURE = {"threshold": 2}
LARGE_VALUE_COUNT = 150_001
WEIGHTS = {"a": 60_000, "b": 17, "c": 4_000}


def make_random_array(shape, *seed):
    return np.random.default_rng(seed).standard_normal(shape)


def make_mixed_model():
    mask = np.triu(np.full((40, 40), -np.inf, "f4"), 1)
    mask[0, 1] = np.nan
    return {
        "f64": make_random_array(700, 1),
        "f32": make_random_array(LARGE_VALUE_COUNT, 2).astype("f4"),
        "f16": make_random_array(513, 3).astype("f2"),
        "bf16": make_random_array(255, 4).astype(ml_dtypes.bfloat16),
        "mask": mask,
        "same": make_random_array(9, 5),
        "empty": np.zeros(0, "f4"),
        "count": np.array([2**62 + 1, -5], "i8"),
        "bytes": np.arange(301).astype("u1"),
        "flags": np.array([True, False, True]),
    }


def train(model, site):
    site_index = "abc".index(site)
    floats = {
        name: (model[name] + make_random_array(model[name].shape, site_index) / 100).astype(
            model[name].dtype
        )
        for name in ("f64", "f32", "f16", "bf16", "mask")
    }
    integers = {
        "count": model["count"] + [1000 * site_index + 7, -site_index],
        "bytes": model["bytes"] + np.uint8(100 + site_index),
        "flags": model["flags"] ^ [site == "a", site == "a", site == "b"],
    }
    return model | floats | integers


def serve_sites(harness, handle_task, sites="abc"):
    return [
        harness.start_site(site, lambda task, site=site: handle_task(task, site)) for site in sites
    ]


def run_secure_round(harness, initial, **options):
    outcomes = []

    def run(controller):
        controller.wait_for_sites(3)
        defaults = {"aggregate": "mean", "secure_aggregation": SECURE}
        outcome = controller.broadcast_model(
            "train", controller.load_model(initial), **defaults | options
        )
        outcomes.append((outcome, outcome.model and outcome.model.params))

    harness.run_controller(run, ignore_result_error=True)
    return outcomes[0]


def get_site_errors(outcome):
    return {result.site: result.error for result in outcome.results if result.error}


@pytest.mark.core
@pytest.mark.parametrize("diff", [False, True])
def test_secure_mean_equals_plain_mean_for_all_tensor_kinds(harness, diff):
    initial = make_mixed_model()

    def handle_task(task, site):
        values = train(dict(task.params), site)
        if diff:
            with np.errstate(invalid="ignore"):
                values = {
                    name: (np.bitwise_xor if name == "flags" else np.subtract)(values[name], before)
                    for name, before in task.params.items()
                }
        metrics = {"loss": 1e-9 * WEIGHTS[site], site: 1, "nan": np.nan if site == "b" else 0}
        task.reply(values, weight=WEIGHTS[site], metrics=metrics, diff=diff)

    serve_sites(harness, handle_task)

    def run(controller):
        controller.wait_for_sites(3)
        model = controller.load_model(initial)
        plain = controller.broadcast_model("train", model, aggregate="mean")
        secure = controller.broadcast_model(
            "train", model, aggregate="mean", secure_aggregation=SECURE
        )
        assert secure.metrics == {"loss": pytest.approx(plain.metrics["loss"], rel=1e-15)}
        assert [(result.weight, result.metrics) for result in secure.results] == [(0, {})] * 3
        for name, expected in plain.model.params.items():
            actual = secure.model.params[name]
            assert actual.dtype == expected.dtype
            if expected.dtype.kind in "iub" or name == "same":
                assert actual.tobytes() == expected.tobytes(), name
            else:
                ulp = float(ml_dtypes.finfo(expected.dtype).eps)
                np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), ulp, 1e-10)

    harness.run_controller(run)


def test_integer_mean_rounds_half_to_even(harness):
    steps = {"a": [1, 1, -1, -1, 3], "b": [0] * 5, "c": [9] * 5}
    serve_sites(
        harness,
        lambda task, site: task.reply(
            {"n": np.array(steps[site], "i4")}, weight=3 * (site != "c"), diff=True
        ),
    )
    _, params = run_secure_round(harness, {"n": np.array([0, 1, 0, 1, -4], "i4")})
    assert params["n"].tolist() == [0, 2, 0, 0, -2]


@pytest.mark.parametrize(
    ("reply", "broker_message", "local_pattern"),
    [
        ({"params": {"w": np.array([0, np.nan], "f4")}}, "has NaN or Inf", r"\bw\b"),
        ({"params": {"w": np.array([0, 7.25], "f4")}}, "out of the range", r"by 7\.25"),
        ({"params": {"v": np.zeros(2, "f4")}}, "not the model's", r"\bv\b"),
        ({"weight": 12345}, "max_weight", r"12345"),
    ],
)
def test_site_rejects_own_invalid_update_without_sending_details(
    harness, reply, broker_message, local_pattern
):
    def handle_task(task, site):
        valid_reply = {"params": {"w": np.array([2, -2], "f4")}, "weight": 10}
        if site != "c":
            return task.reply(**valid_reply)
        with pytest.raises(fedmq.Refused, match=local_pattern):
            task.reply(**valid_reply | reply)

    sites = serve_sites(harness, handle_task)
    secure_options = SECURE | {"range": 2}
    outcome, params = run_secure_round(
        harness, {"w": np.zeros(2, "f4")}, secure_aggregation=secure_options, max_weight=10
    )
    assert params["w"].tolist() == [2, -2]
    assert broker_message in get_site_errors(outcome)["c"] and not re.search(
        local_pattern, get_site_errors(outcome)["c"]
    )
    for site in sites:
        site.result()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"secure_aggregation": SECURE | {"range": 1e12}, "max_weight": 1e15},
        {"privacy": {"clip_norm": 1e5, "noise_multiplier": 1e-17}},
    ],
    ids=["default", "range", "privacy"],
)
def test_preserves_small_updates_beside_large_updates(harness, options):
    is_private = "privacy" in options
    large = 1e3 if is_private else 1e10
    updates = {
        site: {
            "large": (large * make_random_array((3, 4), index, 1)).astype("f4"),
            "small": (1e-5 * make_random_array((30, 40), index, 2)).astype("f4"),
            "channels": np.array([large, 1, 1e-2], "f4") * (index + 1),
            "bf16": (1e-5 * make_random_array((3, 4), index, 3)).astype(ml_dtypes.bfloat16),
            "f16": (1e-3 * make_random_array((3, 4), index, 4)).astype("f2"),
        }
        for index, site in enumerate(WEIGHTS)
    }
    serve_sites(
        harness, lambda task, site: task.reply(updates[site], weight=WEIGHTS[site], diff=True)
    )
    initial = {name: np.full_like(values, 2**-20) for name, values in updates["a"].items()}
    _, params = run_secure_round(harness, initial, **options)
    for name, actual in params.items():
        weights = None if is_private else list(WEIGHTS.values())
        changes = [update[name].astype("f8") for update in updates.values()]
        expected = 2**-20 + np.average(changes, axis=0, weights=weights)
        limits = ml_dtypes.finfo(actual.dtype)
        rtol, atol = max(float(limits.eps), 1e-5), max(float(limits.smallest_subnormal) / 2, 1e-11)
        np.testing.assert_allclose(actual.astype("f8"), expected, rtol, atol, err_msg=name)


def test_large_integer_changes_are_exact(harness):
    steps = {"a": 2**40 + 1, "b": 2**40 + 2, "c": 2**40 + 6}
    serve_sites(harness, lambda task, site: task.reply({"n": np.array([steps[site], 3], "i8")}))
    assert run_secure_round(harness, {"n": np.zeros(2, "i8")})[1]["n"].tolist() == [2**40 + 3, 3]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_half_precision_accumulates_changes_below_one_ulp(harness, dtype):
    ulp = float(ml_dtypes.finfo(dtype).eps)
    serve_sites(
        harness, lambda task, site: task.reply({"w": task.params["w"] + dtype(ulp * (site == "a"))})
    )

    def run(controller):
        controller.wait_for_sites(3)
        model = controller.load_model({"w": np.ones((2, 2), dtype)})
        options = {"aggregate": "mean", "secure_aggregation": SECURE}
        for _ in range(12):
            model = controller.broadcast_model("train", model, **options).model
        assert model.params["w"].astype("f8").tolist() == [[1 + 4 * ulp] * 2] * 2

    harness.run_controller(run)


@pytest.mark.parametrize("optimizer", [None, "momentum"])
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_finite_values_from_all_sites_replace_non_finite_values(harness, shape, optimizer):
    inf, nan = np.inf, np.nan
    sent = {
        "a": [-1, 0, 2, 5, -inf, 3],
        "b": [-2, 0, 2, inf, -inf, 3],
        "c": [-6, 0, 5, 5, -inf, 3],
    }
    serve_sites(
        harness, lambda task, site: task.reply({"w": np.array(sent[site], "f4").reshape(shape)})
    )
    initial = np.array([inf, -inf, nan, inf, -inf, 1], "f4").reshape(shape)
    _, params = run_secure_round(harness, {"w": initial}, optimizer=optimizer)
    np.testing.assert_allclose(params["w"].ravel(), [-3, 0, 3, inf, -inf, 3], 1e-6)


def test_sum_is_rescaled_after_the_site_with_the_largest_change_drops_out(harness):
    serve_sites(harness, lambda task, _: task.reply({"w": np.full((2, 2), 1e-3, "f4")}), "ab")

    def run(controller):
        reference_site = reference_secure_client.Site(
            harness.federation.get_kit_path("c"), bound=2**60
        )
        controller.wait_for_sites(3)
        model = controller.load_model({"w": np.zeros((2, 2), "f4")})
        options = {"aggregate": "mean", "secure_aggregation": SECURE}
        pending = controller.broadcast_model("train", model, blocking=False, callback=id, **options)
        reference_site.run_task(stop_at=reference_secure_client.MASK)
        reference_site.client.send("bye")
        np.testing.assert_allclose(pending.wait().model.params["w"], 1e-3, 1e-6)
        reference_site.client.close()

    harness.run_controller(run, ignore_result_error=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"privacy": {"clip_norm": 1, "noise_multiplier": 1}},
        {"aggregate": None, "metrics_only": True},
    ],
    ids=["mean", "privacy", "evaluation"],
)
def test_zero_weight_sites_do_not_count_towards_threshold(harness, options):
    serve_sites(
        harness, lambda task, site: task.reply(task.params, weight=site == "a", metrics={"loss": 1})
    )
    outcome, _ = run_secure_round(harness, {"w": np.zeros(2, "f4")}, **options)
    assert outcome.model is None and outcome.metrics == {}
    assert "1 of 3 accepted results have a weight above 0" in outcome.error


def test_evaluation_without_any_weight_has_no_metrics(harness):
    serve_sites(harness, lambda task, _: task.reply(weight=0, metrics={"loss": 1}))
    outcome, _ = run_secure_round(
        harness, {"w": np.zeros(2, "f4")}, aggregate=None, metrics_only=True
    )
    assert outcome.error is None and outcome.metrics == {}


def test_zero_weight_site_counts_towards_quorum_and_hides_no_metric(harness):
    replies = {"a": (1, 1), "b": (3, 5), "c": (0, np.nan)}

    def handle_task(task, site):
        weight, loss = replies[site]
        task.reply({"w": np.full(2, weight, "f4")}, weight=weight, metrics={"loss": loss})

    serve_sites(harness, handle_task)
    outcome, params = run_secure_round(harness, {"w": np.zeros(2, "f4")}, quorum=3)
    assert params["w"].tolist() == [2.5, 2.5]
    assert outcome.metrics == {"loss": 4} and get_site_errors(outcome) == {}


def test_applies_optimizer_to_secure_sum(harness):
    serve_sites(
        harness, lambda task, _: task.reply({name: v + 1 for name, v in task.params.items()})
    )

    def run(controller):
        controller.wait_for_sites(3)
        model = controller.load_model({"w": np.zeros(2, "f4"), "running_var": np.zeros(1, "f4")})
        options = {"aggregate": "mean", "optimizer": "momentum", "secure_aggregation": SECURE}
        first = controller.broadcast_model("train", model, **options).model
        params = controller.broadcast_model("train", first, **options).model.params
        np.testing.assert_allclose(params["w"], 2.9, 1e-6)
        np.testing.assert_allclose(params["running_var"], 2, 1e-6)
        with pytest.raises(fedmq.Invalid, match="only once"):
            controller.broadcast_model("train", model, **options)
        with pytest.raises(fedmq.Invalid, match="requires aggregate or metrics_only"):
            controller.broadcast_model("train", first, secure_aggregation=SECURE)

    harness.run_controller(run)


def test_cancels_sum_that_waits_for_site(harness):
    serve_sites(harness, lambda task, _: task.reply(task.params), "ab")

    def run(controller):
        reference_site = reference_secure_client.Site(harness.federation.get_kit_path("c"))
        controller.wait_for_sites(3)
        model = controller.load_model({"w": np.zeros(2, "f4")})
        options = {"aggregate": "mean", "secure_aggregation": SECURE}
        pending = controller.broadcast_model("train", model, blocking=False, callback=id, **options)
        reference_site.run_task(stop_at=reference_secure_client.MASK)
        pending.cancel()
        assert pending.wait().status == "cancelled"
        reference_site.client.close()

    harness.run_controller(run)


def test_sites_clip_updates_with_privacy(harness):
    initial = {"w": np.zeros(10_000, "f4"), "running_var": np.ones(2, "f4"), "n": np.ones(1, "i8")}
    changes = {"a": 30, "b": 0.005, "c": -0.002}  # site a is clipped to 0.01

    def handle_task(task, site):
        frozen_values = {"running_var": np.full(2, 1e6, "f4"), "n": np.array([99])}
        trained = {"w": task.params["w"] + changes[site]} | frozen_values
        task.reply(trained, weight=WEIGHTS[site], metrics={"loss": 1})

    serve_sites(harness, handle_task)
    outcome, params = run_secure_round(
        harness,
        initial,
        privacy={"clip_norm": 1, "noise_multiplier": 0.003, "frozen": "running_var"},
    )
    assert params["w"].mean() == pytest.approx(0.013 / 3, abs=7e-5)
    assert params["w"].std() == pytest.approx(0.001, rel=0.06)
    assert params["running_var"].tolist() == [1, 1] and params["n"].tolist() == [1]
    assert outcome.metrics == {}
    assert harness.federation.read_history()[0]["privacy"]["epsilon"] > 0
