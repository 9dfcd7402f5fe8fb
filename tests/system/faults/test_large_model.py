"""A model beyond 32-bit limits, with default settings. Needs 14 GB of memory and 17 GB of disk."""

import json
import struct
import time

import numpy as np
import pytest
from rounds import wait_for_site_status
from trainers import PATTERN_VALUES, compute_expected_delta, start_trainers

from support import FEDMQ, wait_until

VALUE_COUNTS = {"big": (1 << 29) + 12345, "tail": 100}  # float64; "tail" begins beyond 2^32 bytes
TOTAL_VALUE_COUNT = sum(VALUE_COUNTS.values())
BLOCK = np.arange(PATTERN_VALUES * 1009, dtype=np.float64)  # its size does not divide 2^32
BLOCK_OFFSETS = range(0, TOTAL_VALUE_COUNT, BLOCK.size)
TIMEOUT_S = 900


def write_model(path):
    offsets = {
        "big": [0, 8 * VALUE_COUNTS["big"]],
        "tail": [8 * VALUE_COUNTS["big"], 8 * TOTAL_VALUE_COUNT],
    }
    header = {
        name: {"dtype": "F64", "shape": [count], "data_offsets": offsets[name]}
        for name, count in VALUE_COUNTS.items()
    }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for offset in BLOCK_OFFSETS:
            file.write(BLOCK[: TOTAL_VALUE_COUNT - offset])
    return header


def assert_model(path, header, block):
    with path.open("rb") as file:
        actual = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        assert {name: actual[name] for name in header} == header
        first_block = np.fromfile(file, count=block.size)
        np.testing.assert_allclose(first_block, block, rtol=1e-14)
        for offset in BLOCK_OFFSETS[1:]:
            assert np.array_equal(
                np.fromfile(file, count=block.size), first_block[: TOTAL_VALUE_COUNT - offset]
            )


@pytest.mark.large_model
@pytest.mark.timeout(4 * TIMEOUT_S)
def test_trains_tensor_and_file_larger_than_4_gib(make_federation, make_proxy, connect, processes):
    """The sites run in sequence, so that only one has the model in memory."""
    federation = make_federation("ab")
    header = write_model(federation.directory / "initial.safetensors")
    broker = processes.start(FEDMQ, "broker", federation.directory, "--job", federation.write_job())
    broker.wait_for_output("waiting for 2 sites", TIMEOUT_S)
    proxy = make_proxy(federation)
    connect("b", via=proxy, to=federation)
    a = start_trainers(federation, "a")
    wait_for_site_status(federation, "b", lambda site: site["phase"] == "download")
    proxy.close()

    def has_replied():
        time.sleep(0.5)  # each poll starts a process
        return federation.get_status()["jobs"][0]["sites"][0]["phase"] == "idle"

    wait_until(has_replied, "the first update", TIMEOUT_S)
    a.kill()
    start_trainers(federation, "b").wait(timeout=TIMEOUT_S)
    saved = federation.directory / "jobs/job/model.safetensors"
    assert_model(saved, header, BLOCK + compute_expected_delta(federation.sites, 1, BLOCK.size))
