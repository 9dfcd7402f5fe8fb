"""Compressed updates against NumPy: the decoded values, bit for bit, and each site's residual."""

import functools
import json
import sys

import ml_dtypes
import numpy as np
import pytest
from reference_codec import ReferenceEncoder, encode_payload

import fedmq
from support import FEDMQ, wire
from support.fault_proxy import ProxyPort

COMPRESSIONS = ["int8", "fp16", "bf16"]
LARGE_VALUE_COUNT = 150_001  # spans several chunks in any compression, and ends in a partial block


def make_random_array(shape, *seed, dtype="f4"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def make_deltas(model, *seed):
    """Returns a delta for each tensor."""
    return {
        name: (
            make_random_array(values.shape, *seed) / 16
            if values.dtype.kind in "fV"
            else np.ones_like(values)
        ).astype(values.dtype)
        for name, values in model.items()
    }


def train(model, *seed):
    return {
        name: np.asarray(model[name] + delta) for name, delta in make_deltas(model, *seed).items()
    }


def assert_models_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name].dtype == values.dtype
        np.testing.assert_array_equal(actual[name].astype("f8"), values.astype("f8"), name)


def compute_mean(models):
    return {
        name: (sum(model[name].astype("f8") for model in models) / len(models)).astype(first.dtype)
        for name, first in models[0].items()
    }


def read_sent_byte_counts(federation, site):
    lines = federation.get_kit_path(site).with_suffix(".kit.sent.jsonl").read_text().splitlines()
    return [json.loads(line)["bytes"] for line in lines]


def make_mixed_model():
    mask = np.triu(np.full((40, 40), -np.inf, "f4"), 1)
    mask[0, 1] = np.nan
    floats = {
        "f64": make_random_array(700, 1, dtype="f8"),
        "f32": make_random_array(LARGE_VALUE_COUNT, 2),
        "short": make_random_array((3, 5), 3),
    }
    half_floats = {
        "f16": make_random_array(513, 4, dtype="f2"),
        "bf16": make_random_array(256, 5, dtype=ml_dtypes.bfloat16),
    }
    exact = {
        "mask": mask,
        "bn.running_var": make_random_array(300, 6),
        "statistic": make_random_array(300, 7),
        "scalar": np.array(1, "f4"),
        "empty": np.zeros(0, "f4"),
        "count": np.array([2**62 + 1, -5], "i8"),
        "bytes": np.arange(70_001).astype("u1"),
    }
    return floats | half_floats | exact, set(half_floats), set(exact)


@pytest.mark.core
@pytest.mark.parametrize("diff", [False, True])
@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_decodes_all_tensor_kinds_like_reference(harness, compression, diff):
    initial, half_floats, exact = make_mixed_model()
    encoder = ReferenceEncoder(compression, exact if compression == "int8" else exact | half_floats)

    def compute_update(model, round):
        trained = train(model, round)
        with np.errstate(invalid="ignore"):
            return (
                {name: np.asarray(trained[name] - model[name]) for name in model}
                if diff
                else trained
            )

    rounding_residuals = {}

    def add_diff(name, base, delta):
        if base.dtype.name not in ("float16", "bfloat16"):
            return np.asarray(base + delta)
        # docs/algorithms.md: of the two floats adjacent to `total`, take the nearer to `target`.
        total = base.astype("f8") + delta.astype("f8")
        nearest, target = total.astype(base.dtype), total + rounding_residuals.get(name, 0)
        other = np.nextafter(nearest, np.copysign(np.inf, total - nearest).astype(base.dtype))
        is_other = (total != nearest) & (abs(target - other) < abs(target - nearest))
        rounded = np.where(is_other, other, nearest)
        rounding_residuals[name] = target - rounded
        return rounded

    harness.start_site(
        "a", lambda task: task.reply(compute_update(task.params, task.round), diff=diff)
    )

    def run(controller):
        controller.wait_for_sites(1)
        model = controller.load_model(initial)
        for round in 1, 2, 3:
            before = model.params
            expected = encoder.send(before, compute_update(before, round), diff)
            if diff:
                expected = {name: add_diff(name, before[name], expected[name]) for name in before}
                expected["mask"] = np.where(np.isinf(before["mask"]), -np.inf, expected["mask"])
            model = controller.send_model(
                "train", model, compression=compression, buffers=["stat*"]
            ).model
            assert_models_equal(model.params, expected)
            assert model.params["count"].tolist() == [2**62 + 1 + round, round - 5]

    harness.run_controller(run)


@pytest.mark.parametrize(
    ("compression", "value_count", "budget", "min_ratio"),
    [
        ("int8", LARGE_VALUE_COUNT, None, 3.9),
        ("int8", LARGE_VALUE_COUNT, 1, 3.9),
        ("int8", 50_000, 1, 3.9),  # inline, but spans several spool tiles
        ("fp16", LARGE_VALUE_COUNT, 1, 1.98),
        ("bf16", 1000, None, 1.98),
    ],
)
def test_job_averages_decoded_updates(federation, compression, value_count, budget, min_ratio):
    model = {"w": make_random_array(value_count, 0), "z": make_random_array(999, 1)}
    federation.configure(stage_budget=budget)
    federation.write_model(model)
    job = federation.write_job(rounds=3, min_sites=2, compression=compression)
    broker = federation.start_broker(job, exit_when_done=True)
    encoders = [ReferenceEncoder(compression), ReferenceEncoder(compression)]
    with (
        fedmq.Worker(federation.get_kit_path("a")) as a,
        fedmq.Worker(federation.get_kit_path("b")) as b,
    ):
        for round in 1, 2, 3:
            for index, worker in enumerate((a, b)):
                task = worker.next_task()
                assert_models_equal(task.params, model)
                for name, delta in make_deltas(model, round, index).items():
                    task.params[name] += delta
                task.reply(task.params)
            model = compute_mean([encoders[i].send(model, train(model, round, i)) for i in (0, 1)])
    broker.wait()
    assert_models_equal(federation.load_model(), model)
    assert max(read_sent_byte_counts(federation, "a")) * min_ratio < 4 * (value_count + 999)


def run_rule(harness, job, settings, is_compressed):
    """If not `is_compressed`, the sites send the values that the reference codec decodes."""

    def handle_task(task, index, encoder):
        trained = train(task.params, task.round, index)
        task.reply(trained if is_compressed else encoder.send(task.params, trained))

    admin = harness.connect_admin()
    settings = {"name": job, "rounds": 2, "min_sites": 3, **settings}
    admin.submit(
        settings | ({"compression": "int8"} if is_compressed else {}),
        {"w": make_random_array(70_000, 0)},
    )
    sites = [
        harness.start_site(
            site, functools.partial(handle_task, index=index, encoder=ReferenceEncoder("int8")), job
        )
        for index, site in enumerate("abc")
    ]
    for site in sites:
        site.result()
    return admin.fetch(job)["w"]


@pytest.mark.parametrize(
    "settings",
    [
        {"aggregator": "median"},
        {"aggregator": "krum"},
        {"aggregator": {"name": "norm_clip", "clip_norm": 1}, "optimizer": "momentum"},
        {"workflow": "scaffold"},
        {"workflow": "fedbuff", "buffer_size": 3},
    ],
    ids=["median", "krum", "norm_clip", "scaffold", "fedbuff"],
)
def test_rule_receives_decoded_values(harness, settings):
    packed, plain = (
        run_rule(harness, "packed", settings, True),
        run_rule(harness, "plain", settings, False),
    )
    np.testing.assert_allclose(packed, plain, rtol=0, atol=1e-6)
    sizes = read_sent_byte_counts(harness.federation, "a")
    assert 3.9 * sizes[0] < sizes[-1]


def test_error_feedback_accumulates_small_deltas(harness):
    delta = np.array([1] + [1e-3] * 255, "f4")
    harness.start_site("a", lambda task: task.reply({"w": delta}, diff=True))

    def run(controller):
        controller.wait_for_sites(1)
        model = controller.load_model({"w": np.zeros(256, "f4")})
        for _ in range(30):
            model = controller.broadcast_model(
                "t", model, aggregate="mean", compression="int8"
            ).model
        np.testing.assert_allclose(model.params["w"], 30 * delta, atol=0.5 / 127)

    harness.run_controller(run)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_extreme_values_neither_overflow_nor_underflow(harness, compression):
    largest = np.finfo("f2").max
    model = {
        "huge": np.zeros(300, "f4"),
        "tiny": np.zeros(300, "f4"),
        "beyond": np.full(300, -3e38, "f4"),
        "edge": np.array([-largest, 0] * 150, "f2"),
        "frozen": np.array([-0.0, 1e-42, 3] * 100, "f4"),
    }
    update = model | {
        "huge": np.full(300, 1e30, "f4"),
        "tiny": np.full(300, 1e-30, "f4"),
        "beyond": np.full(300, 3e38, "f4"),
        "edge": np.full(300, largest),  # int8 would round half of these up, to Inf
    }
    harness.start_site("a", lambda task: task.reply(update))

    def run(controller):
        controller.wait_for_sites(1)
        decoded = controller.send_model("train", model, compression=compression).model.params
        for name in "huge", "tiny":
            np.testing.assert_allclose(decoded[name], update[name], rtol=2**-8)
        for name in "beyond", "edge", "frozen":
            assert decoded[name].tobytes() == update[name].tobytes()

    harness.run_controller(run)


class DeterministicSite:
    """A site whose update depends only on the round, and a reference codec that mirrors it."""

    def __init__(self):
        self.initial = {"w": make_random_array(1000, 0), "z": make_random_array(1000, 1)}
        self.encoder = ReferenceEncoder("int8")
        self.trained_rounds = []

    def handle_task(self, task):
        self.trained_rounds.append(task.round)
        update = train(task.params, task.round)
        if task.name == "send_nan":
            update["z"][700] = np.nan
            with pytest.raises(fedmq.Refused, match=r'"z".*value 700 is NaN'):
                task.reply(update)
            return False
        return task.reply(update)

    def run_round(self, controller, model):
        expected = self.encoder.send(model.params, train(model.params, model.round + 1))
        model = controller.broadcast_model(
            "train", model, aggregate="mean", compression="int8"
        ).model
        assert_models_equal(model.params, expected)
        return model


def test_rejected_or_replaced_update_leaves_no_residual(harness):
    site = DeterministicSite()
    future = harness.start_site("a", site.handle_task)

    def run(controller):
        controller.wait_for_sites(1)
        model = site.run_round(controller, controller.load_model(site.initial))
        residual = site.encoder.residual
        site.run_round(controller, model)
        site.encoder.residual = residual
        model = site.run_round(controller, model)
        assert not controller.broadcast_model(
            "send_nan", model, aggregate="mean", compression="int8"
        ).model
        controller.broadcast_model("evaluate", model, metrics_only=True, compression="int8")
        site.run_round(controller, controller.put_model(train(model.params, 9), round=3))

    harness.run_controller(run, ignore_result_error=True)
    future.result()


def test_late_update_leaves_no_residual(harness):
    site, worker = DeterministicSite(), harness.connect_worker("a")

    def run(controller):
        controller.wait_for_sites(1)
        future = harness.threads.submit(lambda: site.handle_task(worker.next_task()))
        model = site.run_round(controller, controller.load_model(site.initial))
        future.result()
        pending = controller.broadcast_model(
            "train", model, compression="int8", blocking=False, callback=lambda _: None
        )
        task = worker.next_task()
        pending.cancel()
        pending.wait()
        assert site.handle_task(task) is False
        harness.threads.submit(lambda: site.handle_task(worker.next_task()))
        site.run_round(controller, controller.put_model(train(model.params, 9), round=2))

    harness.run_controller(run)


@pytest.mark.parametrize(
    ("saved_round", "expected_rounds"), [(2, [1, 2, 3, 4]), (1, [1, 2, 3, 2, 3, 4])]
)
def test_replayed_rounds_do_not_apply_residual_twice(harness, saved_round, expected_rounds):
    site, residuals = DeterministicSite(), {}
    future = harness.start_site("a", site.handle_task)

    def run(controller):
        controller.wait_for_sites(1)
        model = controller.load_model(site.initial)
        is_first_run = model.round == 0
        # From round 2 the site resends its last update. An earlier checkpoint resets the residual.
        site.encoder.residual = residuals[2] if model.round == 2 else {}
        while model.round < 4:
            model = site.run_round(controller, model)
            residuals[model.round] = site.encoder.residual
            if model.round == saved_round:
                controller.save_model(model)
            if model.round == 3 and is_first_run:
                harness.broker.kill()
                harness.broker.restart()

    harness.run_controller(run)
    future.result()
    assert site.trained_rounds == expected_rounds


def test_interrupted_upload_resumes_within_block(federation, make_proxy):
    model = {"w": make_random_array(2_000_000, 0)}
    federation.write_model(model)
    job = federation.write_job(min_sites=1, compression="int8")
    broker = federation.start_broker(job, exit_when_done=True)
    proxy = make_proxy(federation)
    proxy.bulk.up.add_trigger(1_500_000, ProxyPort.disconnect)
    with fedmq.Worker(federation.get_kit_path("a"), address=proxy.address) as worker:
        worker.next_task().reply(train(model, 1))
    broker.wait()
    assert_models_equal(
        federation.load_model(), ReferenceEncoder("int8").send(model, train(model, 1))
    )


def test_compresses_cyclic_job_with_command_sites(federation):
    model = {"w": make_random_array(1000, 0)}
    federation.write_model(model)
    job = federation.write_job(workflow="cyclic", min_sites=1, rounds=2, compression="int8")
    broker = federation.start_broker(job, exit_when_done=True)
    doubling_source = (
        "import os, safetensors.numpy as st; w = st.load_file(os.environ['FEDMQ_MODEL'])['w'];"
        "st.save_file({'w': 2 * w}, os.environ['FEDMQ_RESULT'])"
    )
    federation.start_site("a", FEDMQ, "worker", "--", sys.executable, "-c", doubling_source).wait()
    broker.wait()
    encoder = ReferenceEncoder("int8")
    for _ in range(2):
        model = encoder.send(model, {"w": 2 * model["w"]})
    assert_models_equal(federation.load_model(), model)


def test_accepts_compressed_update_from_independent_client(federation):
    model = {"n": np.array([1, 2], "i8"), "w": make_random_array(300, 0)}
    federation.write_model(model)
    job = federation.write_job(min_sites=1, compression="int8", quorum=1)
    broker = federation.start_broker(job)
    site = wire.Client(wire.read_kit(federation.get_kit_path("a"))).send_hello()
    task = site.receive_task()
    assert (task["compression"], task["packed"]) == ("int8", b"\x02")
    update = train(model, 1)
    values = update["n"].tobytes() + encode_payload("int8", update["w"] - model["w"])
    assert "code" not in site.send_result(task, values, compression="int8", packed=b"\x02")
    site.receive("end")
    site.close()
    broker.stop()
    assert_models_equal(
        federation.load_model(), ReferenceEncoder("int8", {"n"}).send(model, update)
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"compression": "fp16"}, "did not request this compression"),
        ({"compression": "zip"}, '"zip" is not one of none, bf16, fp16, int8'),
        ({"packed": b"\x03"}, "only floats that int8 makes smaller"),
        ({"packed": b""}, "packed"),
        ({"packed": b"\x00"}, "values"),
        ({"values": bytes(16) + b"\xff" * 104}, "value 0 is NaN"),
    ],
)
def test_rejects_invalid_compressed_update(federation, keys, message):
    federation.write_model({"n": np.zeros(2, "i8"), "w": np.zeros(100, "f4")})
    federation.start_broker(federation.write_job(min_sites=1, compression="int8"))
    site = wire.Client(wire.read_kit(federation.get_kit_path("a"))).send_hello()
    keys = {"compression": "int8", "packed": b"\x02", **keys}
    ack = site.send_result(site.receive_task(), keys.pop("values", bytes(120)), **keys)
    site.close()
    assert ack["code"] == wire.REFUSED and message in ack["text"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compression": "int4"}, '"int4" is not one of none, bf16, fp16, int8'),
        ({"compression": "int8", "reproducible": True}, "take bf16 or fp16"),
        ({"compression": "int8", "workflow": "evaluate", "rounds": None}, "does not apply"),
    ],
)
def test_rejects_job_with_invalid_compression(harness, settings, message):
    job = {"name": "job", "workflow": "fedavg", "rounds": 1, "min_sites": 1, **settings}
    with pytest.raises(fedmq.Invalid, match=message):
        harness.connect_admin().submit(job, {"w": np.zeros(1, "f4")})
