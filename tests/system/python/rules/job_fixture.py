"""Jobs whose sites reply with random updates, and record the tasks and the updates."""

import collections

import ml_dtypes
import numpy as np
from reference_rules import is_float, to_float64

SITES = "abcdefg"
WEIGHTS = dict(zip(SITES, [3, 1, 40, 7, 2, 11, 5], strict=True))


def make_mixed_model(value_count=1003):
    """Returns every float dtype at an odd length, interleaved with buffers, a mask and integers."""
    rng = np.random.default_rng(0)
    dtypes = np.float64, np.float32, np.float16, ml_dtypes.bfloat16
    model = {f"{np.dtype(t).name}.weight": rng.normal(size=value_count).astype(t) for t in dtypes}
    return model | {
        "float32.a": rng.normal(size=(3, 5)).astype(np.float32),
        "float32.b.running_var": np.full(7, 50, np.float32),
        "float32.empty": np.zeros(0, np.float32),
        "float64.ema": np.ones(5),
        "mask": np.array([0.5, -np.inf, np.nan], np.float32),
        "steps": np.array([1000, 2000]),
    }


class JobFixture:
    def __init__(self, harness, sites=SITES):
        self.harness, self.sites = harness, sites
        self.task_models = {}
        self.updates = collections.defaultdict(dict)
        self._futures = [
            harness.start_site(site, lambda t, s=site: self._handle_task(s, t)) for site in sites
        ]

    def _handle_task(self, site, task):
        self.task_models[task.round] = model = {n: v.copy() for n, v in task.params.items()}
        rng = np.random.default_rng([ord(site), task.round])
        deviation = 0.05 * (1 + SITES.index(site))
        steps = {
            name: rng.normal(size=values.shape) * (deviation if is_float(values) else 9)
            for name, values in model.items()
        }
        steps = {name: step.astype(model[name].dtype) for name, step in steps.items()}
        exact = {name: to_float64(model[name]) + to_float64(steps[name]) for name in model}
        is_diff = site == "b"
        update = steps if is_diff else {n: exact[n].astype(model[n].dtype) for n in model}
        self.updates[task.round][site] = exact if is_diff else update
        task.reply(update, WEIGHTS[site], {"loss": 1}, diff=is_diff)

    def submit(self, model, rounds=3, **settings):
        admin = self.harness.connect_admin()
        job = {"name": "job", "rounds": rounds, "min_sites": len(self.sites), **settings}
        admin.submit(job, model)
        admin.wait("job")

    def iterate_rounds(self):
        """Yields each round's input model, the sites' updates, and the output model."""
        for future in self._futures:
            future.result()
        models = [*self.task_models.values(), self.harness.federation.load_model()]
        assert len(models) > 1
        for round_number, updates in self.updates.items():
            yield (
                models[round_number - 1],
                [updates[s] for s in sorted(updates)],
                models[round_number],
            )


def assert_same_model(actual, expected, ulps=1.01):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name].dtype == values.dtype
        tolerance = (
            max(ulps * float(ml_dtypes.finfo(values.dtype).eps), 1e-13) if is_float(values) else 0
        )
        np.testing.assert_allclose(
            to_float64(actual[name]), to_float64(values), tolerance, tolerance, err_msg=name
        )
