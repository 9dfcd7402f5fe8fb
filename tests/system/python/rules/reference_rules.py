"""The rules as their papers define them, in NumPy float64, on dicts of arrays."""

import ml_dtypes
import numpy as np

BUFFER_SUFFIXES = "running_mean", "running_var", "moving_mean", "moving_variance", "ema"


def is_float(values):
    return values.dtype.kind == "f" or values.dtype == ml_dtypes.bfloat16


def is_parameter(name, values):
    return is_float(values) and not name.endswith(BUFFER_SUFFIXES)


def to_float64(values):
    return values.astype(np.float64)


def compute_delta(update, model, name):
    base = to_float64(model[name])
    return np.where(np.isfinite(base), to_float64(update[name]) - np.nan_to_num(base), 0)


def compute_flat_delta(update, model, is_included=lambda name, values: is_float(values)):
    return np.concatenate(
        [compute_delta(update, model, n).ravel() for n in model if is_included(n, model[n])]
    )


def apply_step(values, step):
    exact = to_float64(values) + step
    return (exact if is_float(values) else np.rint(exact)).astype(values.dtype)


def compute_mean_delta(model, updates, weights):
    total = sum(weights)
    return {
        name: sum(w * compute_delta(u, model, name) for u, w in zip(updates, weights, strict=True))
        / total
        for name in model
    }


def compute_trimmed_delta(model, updates, trim_count):
    stacked = {
        name: np.sort([compute_delta(u, model, name) for u in updates], axis=0) for name in model
    }
    return {
        name: rows[trim_count : len(rows) - trim_count].mean(axis=0)
        for name, rows in stacked.items()
    }


def compute_krum_delta(model, updates, byzantine, keep):
    points = np.array([compute_flat_delta(update, model) for update in updates])
    distances = np.sort(((points[:, None] - points) ** 2).sum(axis=2), axis=1)
    scores = distances[:, 1 : len(updates) - byzantine - 1].sum(axis=1)
    return compute_mean_delta(model, [updates[i] for i in np.argsort(scores)[:keep]], [1] * keep)


def compute_clipped_delta(model, updates, clip_norm, divisor, **options):
    scales = [
        min(1, clip_norm / np.linalg.norm(compute_flat_delta(u, model, **options))) for u in updates
    ]
    return {
        name: mean * (sum(scales) / divisor if is_float(model[name]) else 1)
        for name, mean in compute_mean_delta(model, updates, scales).items()
    }


class Optimizer:
    def __init__(self, name=None, learning_rate=1, beta=0.9, beta1=0.9, beta2=0.99, tau=1e-3):
        vars(self).update(locals(), m={}, v={})

    def step(self, key, d):
        m, v = self.m.get(key, 0), self.v.get(key, 0)
        if self.name is None:
            return d
        if self.name in {"momentum", "nesterov"}:
            m = self.m[key] = self.beta * m + d
            return self.learning_rate * (m if self.name == "momentum" else d + self.beta * m)
        if self.name == "adagrad":
            self.m[key], self.v[key] = d, v + d**2
        else:
            self.m[key] = self.beta1 * m + (1 - self.beta1) * d
            self.v[key] = {
                "adam": self.beta2 * v + (1 - self.beta2) * d**2,
                "yogi": v - (1 - self.beta2) * d**2 * np.sign(v - d**2),
            }[self.name]
        return self.learning_rate * self.m[key] / (np.sqrt(self.v[key]) + self.tau)

    def apply(self, model, deltas):
        return {
            name: apply_step(
                x, self.step(name, deltas[name]) if is_parameter(name, x) else deltas[name]
            )
            for name, x in model.items()
        }
