"""Runs the sites of sites.c, and computes their expected result in NumPy."""

import os

import numpy as np

from support import BUILD

PATTERN_VALUES = 61


def write_zero_model(federation, byte_count):
    return federation.write_model({"w": np.zeros(byte_count // 8)})


def start_trainers(federation, names, via=None, round_limiter=None):
    env = {
        "FEDMQ_ADDRESS": via and via.address,
        "ROUND_LIMIT_FILE": round_limiter and round_limiter.path,
    }
    kits = [federation.get_kit_path(name) for name in names]
    return federation.start_site(names[0], BUILD / "faults_sites", *kits, env=env)


class RoundLimiter:
    """Blocks the sites in the rounds after `last_round`."""

    def __init__(self, directory):
        self.path = directory / "round_limit"
        self.path.touch()
        self.last_round = 0

    def allow_rounds(self, round_count):
        self.last_round += round_count
        os.truncate(self.path, self.last_round)


def compute_expected_delta(sites, round_count, value_count):
    """Returns what `round_count` rounds with `sites` add to the first `value_count` values."""
    weights = np.array([ord(name[0]) - ord("a") + 1 for name in sites])
    steps = np.add.outer(np.arange(1, round_count + 1), np.arange(PATTERN_VALUES)) % PATTERN_VALUES
    return np.resize(steps.sum(axis=0), value_count) * np.average(
        1 / (weights + 2), weights=weights
    )


def assert_trained(federation, round_count):
    """Asserts that the saved model is the result of `round_count` rounds with all sites."""
    saved = federation.load_model()["w"]
    np.testing.assert_allclose(
        saved, compute_expected_delta(federation.sites, round_count, saved.size), rtol=1e-11
    )
