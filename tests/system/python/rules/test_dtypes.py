"""Complex tensors, and opaque tensors whose dtype cannot be averaged, under every rule."""

import ml_dtypes
import numpy as np
import pytest

import fedmq

SITES = "abcde"
RULES = [
    {},
    {"optimizer": {"name": "adam", "learning_rate": 0.1}},
    {"aggregator": "median"},
    {"aggregator": {"name": "multi_krum", "byzantine": 1}},
    {"aggregator": {"name": "norm_clip", "clip_norm": 3}},
    {"privacy": {"clip_norm": 3, "noise_multiplier": 1e-20}, "buffers": []},
    {"compression": "int8"},
    {"secure_aggregation": {"threshold": 5}},
    {"workflow": "scaffold"},
]
OPAQUE = {
    "fnuz": np.arange(256, dtype="u1").view(ml_dtypes.float8_e4m3fnuz),
    "scales": np.arange(256, dtype="u1").view(ml_dtypes.float8_e8m0fnu),
    "float4": np.arange(256, dtype="u1").view([("float4_e2m1fn_x2", "u1")]),
}


@pytest.fixture
def federation(make_federation):
    return make_federation(SITES)


def run_job(harness, name, model, settings):
    """Sites add the same random deltas to a complex tensor as to its float32 view."""

    def train(task, site):
        rng = np.random.default_rng([ord(site), task.round])
        params = dict(task.params)
        for key in sorted(params.keys() - OPAQUE.keys()):
            floats = params[key].view("f4")
            floats += rng.normal(size=floats.shape).astype("f4")
        task.reply(params, weight=ord(site))

    admin = harness.connect_admin()
    admin.submit({"name": name, "rounds": 3, "min_sites": len(SITES), **settings}, model)
    for future in [harness.start_site(site, lambda t, s=site: train(t, s), name) for site in SITES]:
        future.result()
    admin.wait(name)
    return fedmq.load(harness.federation.directory / "jobs" / name / "model.safetensors")


@pytest.mark.parametrize("settings", RULES, ids=str)
def test_complex_mean_equals_float_pairs_and_opaque_tensors_are_preserved(harness, settings):
    table = np.exp(1j * np.arange(301)).astype("c8")
    weight = np.ones(7, "f4")
    actual = run_job(harness, "complex", {"table": table, "w": weight, **OPAQUE}, settings)
    expected = run_job(harness, "pairs", {"table": table.view("f4"), "w": weight}, settings)
    assert actual["table"].dtype == table.dtype and not np.allclose(actual["table"], table)
    np.testing.assert_allclose(actual["table"].view("f4"), expected["table"], 1e-6, 1e-6)
    np.testing.assert_allclose(actual["w"], expected["w"], 1e-6, 1e-6)
    for name, array in OPAQUE.items():
        assert (actual[name].dtype, actual[name].tobytes()) == (array.dtype, array.tobytes())


@pytest.mark.parametrize("workflow", ["fedbuff", "cyclic"])
def test_diff_changes_complex_values_and_preserves_opaque_tensors(harness, workflow):
    admin = harness.connect_admin()
    job = {"name": "job", "workflow": workflow, "rounds": 1, "min_sites": 1}
    admin.submit(job, {"z": np.complex64([1 + 2j]), **OPAQUE})
    diff = {"z": np.complex64([2 - 8j])} | {n: np.zeros(256, a.dtype) for n, a in OPAQUE.items()}
    harness.start_site("a", lambda task: task.reply(diff, diff=True))
    admin.wait("job")
    model = fedmq.load(harness.federation.directory / "jobs/job/model.safetensors")
    assert model["z"] == 3 - 6j
    assert all(model[name].tobytes() == array.tobytes() for name, array in OPAQUE.items())


@pytest.mark.parametrize("settings", [{}, {"secure_aggregation": {"threshold": 2}}], ids=str)
def test_rejects_update_that_changes_opaque_tensor(harness, settings):
    admin = harness.connect_admin()
    job = {"name": "job", "rounds": 1, "min_sites": 3, "quorum": 2, **settings}
    admin.submit(job, {"w": np.zeros(1, "f4"), **OPAQUE})
    for site in "ab":
        harness.start_site(site, lambda task: task.reply({"w": np.ones(1, "f4"), **OPAQUE}))
    worker = harness.connect_worker("c")
    with pytest.raises(fedmq.Refused, match='"fnuz": F8_E4M3FNUZ cannot be averaged'):
        worker.next_task().reply({"w": np.full(1, 9, "f4"), **OPAQUE, "fnuz": OPAQUE["fnuz"][::-1]})
    worker.close()
    admin.wait("job")
    model = fedmq.load(harness.federation.directory / "jobs/job/model.safetensors")
    assert model["w"] == pytest.approx(1) and model["fnuz"].tobytes() == OPAQUE["fnuz"].tobytes()
