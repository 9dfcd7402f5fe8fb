"""The published model, for each way to store updates and each kind of invalid update."""

import platform
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from rounds import (
    CHUNKED_BYTES,
    INLINE_BYTES,
    IS_SANITIZED,
    assert_finished,
    assert_saved,
    is_spooling,
    make_ramp_model,
    run_round,
    start_job,
    wait_for_job_end,
)

import fedmq
from support import FEDMQ

SITES = [f"site-{index:02}" for index in range(20)]  # the spool is read eight updates at a time


@pytest.fixture(params=["inline", "staged", "folded early", "spooled"])
def model_bytes(request, federation):
    """The size of a float32 model whose updates the broker stores as `request.param` says."""
    budget = {"folded early": 3 * CHUNKED_BYTES, "spooled": 1}.get(request.param)
    federation.configure(stage_budget=budget)
    return INLINE_BYTES if request.param == "inline" else CHUNKED_BYTES


def get_rejection_reason(worker, params, weight=1):
    with pytest.raises(fedmq.Refused) as raised:
        worker.next_task().reply(params, weight=weight)
    return str(raised.value)


def test_zero_total_weight_publishes_no_model(federation, connect, model_bytes):
    start_job(federation, model_bytes)
    for worker in [connect(site) for site in "abc"]:
        worker.next_task().reply({"w": make_ramp_model(model_bytes) + 1}, weight=0)
    assert "sum to zero" in wait_for_job_end(federation)["error"]
    assert_saved(federation)


def test_rejects_update_with_invalid_weight(federation, connect):
    weights = [-1, float("nan"), float("inf"), 2.0**54]
    start_job(federation, rounds=len(weights))
    a, b, c = map(connect, "abc")
    for weight in weights:
        assert "weight" in get_rejection_reason(c, {"w": make_ramp_model(CHUNKED_BYTES)}, weight)
        run_round(a, b)
    assert_finished(federation, *["ab"] * len(weights))


def test_update_with_non_finite_last_value_does_not_affect_mean(federation, connect, model_bytes):
    broker = start_job(federation, model_bytes, min_sites=3, rounds=2)
    a, b, c = map(connect, "abc")
    for value in np.nan, -np.inf:
        invalid_values = make_ramp_model(model_bytes) + 100
        invalid_values[-1] = value
        run_round(a)
        reason = get_rejection_reason(c, {"w": invalid_values})
        assert '"w"' in reason and str(invalid_values.size - 1) in reason
        run_round(b)
        broker.wait_for_output(f"left out c: .*{reason[-20:]}")
    assert_finished(federation, "ab", "ab")


def test_rejection_describes_layout_difference(federation, connect):
    weight, bias = np.zeros((200, 100), np.float32), np.zeros(200, np.float32)
    cases = [
        ({"weight": weight}, ["bias", "missing"]),
        ({"module.weight": weight, "module.bias": bias}, ["module."]),
        ({"weight": weight.T, "bias": bias}, ["weight", "[100, 200]", "[200, 100]"]),
        ({"weight": weight, "bias": bias.astype(np.int64)}, ["bias", "I64", "F32"]),
    ]
    federation.write_model({"weight": weight, "bias": bias})
    federation.start_broker(federation.write_job(min_sites=2, quorum=1, rounds=len(cases)))
    a, b = connect("a"), connect("b")
    for params, expected_words in cases:
        reason = get_rejection_reason(b, params)
        assert all(word in reason for word in expected_words), reason
        task = a.next_task()
        task.reply({name: values + 1 for name, values in task.params.items()})
    assert wait_for_job_end(federation)["state"] == "finished"
    assert all((values == len(cases)).all() for values in federation.load_model().values())


def test_integer_mean_is_exact_and_float16_does_not_overflow(federation, connect, model_bytes):
    def make_model(count, half):
        return {
            "num_batches_tracked": np.array(count),
            "w": np.full(model_bytes // 4, half, np.float16),
        }

    federation.write_model(make_model(0, 0))
    federation.start_broker(federation.write_job())
    replies = [(2**60 + 1, 65504, 2**51), (2**60 + 5, 65504, 2**51), (2**60 + 11, 65440, 2**52)]
    for worker, (count, half, weight) in zip(list(map(connect, "abc")), replies, strict=True):
        worker.next_task().reply(make_model(count, half), weight=weight)
    wait_for_job_end(federation)
    for name, expected in make_model(2**60 + 7, 65472).items():
        np.testing.assert_array_equal(federation.load_model()[name], expected, strict=True)


def make_mixed_model(generate_values):
    """Returns tensors of each element width, which begin and end inside tiles: 360 kB in total."""
    shapes = {np.float64: 9001, np.float32: (211, 199), ml_dtypes.bfloat16: 50021, np.int32: 5003}
    return {
        np.dtype(dtype).name: generate_values(shape).astype(dtype)
        for dtype, shape in shapes.items()
    }


@pytest.mark.parametrize("is_concurrent", [False, True])
@pytest.mark.parametrize(
    ("budget", "is_spooled"), [(1, True), ("400kB", True), ("2500kB", False), ("3500kB", False)]
)
def test_mean_is_exact_under_small_memory_budgets(
    make_federation, connect, threads, budget, is_spooled, is_concurrent
):
    """With small integers and weights that sum to 256, only NumPy's last operation rounds."""
    generator = np.random.default_rng(5)
    base, *updates = [
        make_mixed_model(lambda shape: generator.integers(-60, 60, shape))
        for _ in range(len(SITES) + 1)
    ]
    weights = [*range(1, len(SITES)), 66]
    federation = make_federation(SITES)
    federation.configure(stage_budget=budget, threads=3)
    federation.write_model(base)
    broker = federation.start_broker(federation.write_job())
    workers = [connect(site, to=federation) for site in SITES]

    def send_update(index):
        is_diff = index % 3 == 0
        sent = {name: x - base[name] if is_diff else x for name, x in updates[index].items()}
        workers[index].next_task().reply(sent, weight=weights[index], diff=is_diff)

    list((threads.map if is_concurrent else map)(send_update, range(1, len(SITES))))
    if is_spooled or not is_concurrent:  # under load, waiting updates may be spooled
        assert is_spooling(broker) == is_spooled
    send_update(0)
    wait_for_job_end(federation)
    for name, saved in federation.load_model().items():
        values = [update[name].astype(np.float64) for update in updates]
        mean = np.average(values, axis=0, weights=weights)
        expected = (mean.round() if name == "int32" else mean).astype(base[name].dtype)
        np.testing.assert_array_equal(saved, expected, strict=True)


@pytest.fixture
def run_reproducible_round(make_federation, processes, connect):
    """Each call runs the same order-sensitive round, and returns the checkpoint's bytes."""
    generator = np.random.default_rng(7)
    updates = {
        site: make_mixed_model(lambda shape: generator.normal(0, 1e4, shape)) for site in SITES
    }
    weights = dict(zip(SITES, generator.uniform(1, 1000, len(SITES)), strict=True))

    def run_reproducible_round(order_seed, emulator=(), **settings):
        federation = make_federation(SITES)
        federation.configure(**settings)
        federation.write_model(make_mixed_model(np.zeros))
        job = federation.write_job(reproducible=True)
        processes.start(*emulator, FEDMQ, "broker", federation.directory, "--job", job)
        workers = [connect(site, to=federation) for site in SITES]
        random.Random(order_seed).shuffle(workers)
        for worker in workers:
            worker.next_task().reply(updates[worker.site], weight=weights[worker.site])
        assert wait_for_job_end(federation)["state"] == "finished"
        terms = [(Fraction(weights[s]), Fraction(updates[s]["float64"][-1])) for s in SITES]
        exact = sum(w * x for w, x in terms) / sum(w for w, _ in terms)
        assert federation.load_model()["float64"][-1] == pytest.approx(float(exact), rel=1e-12)
        return (federation.directory / "jobs/job/model.safetensors").read_bytes()

    return run_reproducible_round


def test_reproducible_checkpoint_is_independent_of_order_threads_and_budget(run_reproducible_round):
    first = run_reproducible_round(1, threads=1)
    assert run_reproducible_round(2, threads=2, stage_budget=1) == first
    assert run_reproducible_round(3, threads=5, stage_budget="2500kB") == first


@pytest.mark.core
@pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer's shadow memory is too much for the emulator")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates older x86 processors")
def test_reproducible_checkpoint_is_independent_of_simd_variant(run_reproducible_round):
    native = run_reproducible_round(1)
    assert run_reproducible_round(2, ["qemu-x86_64", "-cpu", "Haswell"]) == native  # AVX2
    assert (
        run_reproducible_round(3, ["qemu-x86_64", "-cpu", "Nehalem"], stage_budget=1) == native
    )  # baseline
