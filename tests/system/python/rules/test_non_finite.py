"""Finite updates replace a NaN or Inf in the model, such as a quantization observer's bounds."""

import ml_dtypes
import numpy as np
import pytest
from reference_rules import to_float64

SITE_VALUES = {"a": -1, "b": -2, "c": -6}
DTYPES = np.float64, np.float32, np.float16, ml_dtypes.bfloat16
INF, NAN = np.inf, np.nan


def make_model(values):
    """Returns `values` in each float dtype, as a parameter and as a buffer."""
    names = [(f"{np.dtype(t).name}.{kind}", t) for t in DTYPES for kind in ("w", "running_var")]
    return {name: np.array(values, dtype) for name, dtype in names}


def assert_values(model, expected):
    assert model.keys() == make_model(expected).keys()
    for name, values in model.items():
        np.testing.assert_array_equal(to_float64(values), expected, name)


ADAM = {"name": "adam", "learning_rate": 0.1}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, -3),
        ({"optimizer": ADAM}, -3),
        ({"aggregator": {"name": "norm_clip", "clip_norm": 0.1}}, -3),
        ({"aggregator": {"name": "multi_krum", "keep": 3}, "optimizer": ADAM}, -3),
        ({"aggregator": "krum", "optimizer": ADAM}, -1),
        ({"aggregator": {"name": "trimmed_mean", "fraction": 0}, "optimizer": ADAM}, -3),
        ({"workflow": "scaffold", "learning_rate": 0.5}, -3),
        ({"workflow": "fedbuff", "buffer_size": 3, "learning_rate": 0.5, "optimizer": ADAM}, -3),
    ],
    ids=str,
)
def test_replaces_non_finite_values_with_the_mean(harness, settings, expected):
    for site, value in SITE_VALUES.items():
        update = make_model([value, value, value, -INF, NAN, 1])
        harness.start_site(site, lambda task, update=update: task.reply({**task.params, **update}))
    job = {"name": "job", "rounds": 1, "min_sites": 3, **settings}
    harness.connect_admin().submit(job, make_model([INF, -INF, NAN, -INF, NAN, 1]))
    harness.connect_admin().wait("job")
    assert_values(harness.federation.load_model(), [expected] * 3 + [-INF, NAN, 1])


@pytest.mark.parametrize("optimizer", [None, ADAM], ids=str)
def test_median_replaces_a_value_that_most_sites_replace(harness, optimizer):
    for site, values in {"a": [-1, INF], "b": [-2, INF], "c": [INF, 5]}.items():
        harness.start_site(site, lambda task, values=values: task.reply(make_model(values)))

    def run(self):
        self.wait_for_sites(3)
        model = self.load_model(make_model([INF, INF]))
        model = self.broadcast_model("train", model, aggregate="median", optimizer=optimizer).model
        assert_values(model.params, [-1, INF])

    harness.run_controller(run)


@pytest.mark.parametrize("stage_budget", [None, "1", "2160000"])
def test_norm_clip_does_not_clip_replacements(federation, stage_budget, request):
    """Site c alone is clipped, to a tenth of its change. The values span several tiles."""
    federation.configure(stage_budget=stage_budget)
    harness = request.getfixturevalue("harness")
    for site, value in SITE_VALUES.items():
        update = {
            "observer": np.resize(np.float32([value, -INF, 1]), 180_000),
            "w": np.float64([10 if site == "c" else 1]),
        }
        harness.start_site(site, lambda task, update=update: task.reply(update))
    job = {"name": "job", "rounds": 1, "min_sites": 3}
    model = {"observer": np.resize(np.float32([INF, -INF, 1]), 180_000), "w": np.zeros(1)}
    harness.connect_admin().submit(
        job | {"aggregator": {"name": "norm_clip", "clip_norm": 1}}, model
    )
    harness.connect_admin().wait("job")
    saved = harness.federation.load_model()
    assert saved["w"] == pytest.approx([1])
    np.testing.assert_array_equal(saved["observer"], np.resize([-3, -INF, 1], 180_000))


def test_stale_delta_is_relative_to_replaced_value(harness):
    def run(self):
        initial = self.load_model(make_model([INF, INF, INF]))
        current = initial.apply([(initial, initial.merge(make_model([2, 2, INF])), 1)])
        assert_values(current.params, [2, 2, INF])
        stale = initial.merge(make_model([4, INF, INF]))
        changes = [(initial, stale, 0.5), (current, current, 0.5)]
        assert_values(current.apply(changes).params, [3, 2, INF])

    harness.run_controller(run)
