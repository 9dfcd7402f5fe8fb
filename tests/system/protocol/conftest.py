"""A real broker, with sites that the test drives at the protocol level."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest

from support import wire, zmtp

# A small quarantine keeps freed memory out of the broker's RSS. The limit stops unbounded growth.
ASAN_OPTIONS = "quarantine_size_mb=4:hard_rss_limit_mb=1500"


class ProtocolHarness:
    """Sites a and b, a model "w" of `value_count` values, and a job with a quorum of 1."""

    def __init__(self, federation, cleanup, value_count, settings, job):
        self.federation, self._cleanup = federation, cleanup
        self.initial = np.arange(value_count, dtype=np.float32) % 1000
        federation.write_model({"w": self.initial})
        federation.configure(**settings)
        self.broker = federation.start_broker(
            federation.write_job(**{"quorum": 1, **job}), env={"ASAN_OPTIONS": ASAN_OPTIONS}
        )
        self.broker.wait_for_output("listening on")

    def read_kit(self, name):
        federation = self.federation
        return wire.read_kit(
            federation.admin_kit if name == "admin" else federation.get_kit_path(name)
        )

    def _close_at_teardown(self, peer):
        return self._cleanup.enter_context(contextlib.closing(peer))

    def connect(self, name):
        return self._close_at_teardown(wire.Client(self.read_kit(name)))

    def join_job(self, name, bulk=False, **hello):
        client = self.connect(name).send_hello(**hello)
        if bulk:
            client.open_bulk()
        return client

    def open_raw_connection(self, channel):
        """Returns a connection to channel 0 (control) or 1 (bulk), before the handshake."""
        address = ("127.0.0.1", self.federation.port + channel)
        return self._close_at_teardown(zmtp.Peer(address, b"PLAIN" if channel else b"CURVE"))

    def start_round(self, bulk=False):
        """Joins sites a and b, and returns each followed by its task."""
        a, b = self.join_job("a", bulk), self.join_job("b", bulk)
        return a, a.receive_task(), b, b.receive_task()

    def get_expected_bytes(self, step):
        return (self.initial + np.float32(step)).tobytes()

    def complete_task(self, client, task, step):
        assert client.download(task) == self.get_expected_bytes(0)
        assert "code" not in client.send_result(task, self.get_expected_bytes(step))

    def assert_model(self, step):
        self.broker.wait_for_output("job job finished")
        assert self.federation.load_model()["w"].tobytes() == self.get_expected_bytes(step)

    def assert_round_succeeds(self):
        a, a_task, b, b_task = self.start_round(bulk=True)
        self.complete_task(a, a_task, 1)
        self.complete_task(b, b_task, 3)
        self.assert_model(2)

    def get_peak_rss_mib(self):
        status = Path(f"/proc/{self.broker.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10


@pytest.fixture
def make_harness(make_federation):
    with contextlib.ExitStack() as cleanup:

        def create(value_count=4, settings=None, **job):
            return ProtocolHarness(
                make_federation(["a", "b"]), cleanup, value_count, settings or {}, job
            )

        yield create


@pytest.fixture
def harness(make_harness):
    """The model is small enough to be inline in messages."""
    return make_harness()


@pytest.fixture
def chunked_harness(make_harness):
    """The model exceeds wire.WINDOW, and its last chunk is partial."""
    return make_harness(400_003)
