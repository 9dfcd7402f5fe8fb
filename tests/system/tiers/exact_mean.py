"""A model with every dtype, the sites' updates to it, and their mean in rational numbers."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

PERIOD = 61  # each tensor repeats this many values, so few exact means are computed
FLOATS = {"f64": np.float64, "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
INTEGERS = {"i64": np.int64, "u64": np.uint64, "i32": np.int32, "i8": np.int8, "bool": np.bool_}
SIZES = {"f64": 9001, "f32": 40003, "i8": 70001}  # span several tiles and chunks
FROZEN_TENSORS = ("frozen64", "frozen32", "mask64", "mask16")


def make_initial_model():
    types = FLOATS | INTEGERS
    model = {name: np.zeros(SIZES.get(name, 200), dtype) for name, dtype in types.items()}
    frozen = np.append(np.random.default_rng(1).normal(size=99), -0.0)
    mask = np.resize([0.1, -np.inf, np.nan, np.inf], 100)
    frozen_values = frozen, frozen.astype(np.float32), mask, mask.astype(np.float16)
    return (
        model
        | dict(zip(FROZEN_TENSORS, frozen_values, strict=True))
        | {"extreme": np.zeros(PERIOD)}
    )


def get_weight(site_index):
    """The weights include fractions, 0, and one that needs all 53 bits of a double."""
    return [3, 0.1, 1000, 0, 7.25, 2.0**53 - 1, 1e-30][site_index % 7] * (
        1 if site_index < 7 else 0.3
    )


def train_model(model, site_index, round):
    rng = np.random.default_rng([site_index, round])
    trained = {name: model[name].copy() for name in FROZEN_TENSORS}
    for name, dtype in FLOATS.items():
        values = model[name][:PERIOD].astype(np.float64) + rng.normal(size=PERIOD)
        trained[name] = np.resize(values.astype(dtype), model[name].size)
    for name, dtype in INTEGERS.items():
        values = np.frombuffer(rng.bytes(8 * PERIOD), np.uint64)
        values = (values & 1 if dtype is np.bool_ else values).astype(dtype) ^ model[name][:PERIOD]
        trained[name] = np.resize(values, model[name].size)
    exponents = np.resize([1023, -1060, 0], PERIOD)
    return trained | {"extreme": np.ldexp(rng.uniform(-1, 1, PERIOD), exponents)}


def assert_mean(mean, model, site_indexes, round, get_weight=get_weight):
    """Asserts that `mean` of the sites' updates to `model` is within docs/arithmetic.md's bound."""
    updates = [train_model(model, site_index, round) for site_index in site_indexes]
    weights = [Fraction(get_weight(site_index)) for site_index in site_indexes]
    total = sum(weights)
    assert {name: mean[name].dtype for name in mean} == {name: model[name].dtype for name in model}
    for name in FROZEN_TENSORS:
        assert mean[name].tobytes() == model[name].tobytes(), name
    for name in set(model) - set(FROZEN_TENSORS):
        values = mean[name]
        assert values.tobytes() == np.resize(values[:PERIOD], values.size).tobytes(), name
        convert = int if name in INTEGERS else float
        for i in range(PERIOD):
            site_values = [Fraction(convert(update[name][i])) for update in updates]
            terms = [weight * value for weight, value in zip(weights, site_values, strict=True)]
            exact, actual = sum(terms) / total, convert(values[i])
            if name in INTEGERS:
                assert actual == exact.__round__(), (name, i)
                continue
            limits = ml_dtypes.finfo(values.dtype)
            ulp = max(
                math.ulp(actual) * 2.0 ** (52 - limits.nmant), float(limits.smallest_subnormal)
            )
            summation_error = (len(terms) + 2) * Fraction(2) ** -52 * sum(map(abs, terms)) / total
            assert abs(Fraction(actual) - exact) <= Fraction(ulp) + summation_error, (name, i)
