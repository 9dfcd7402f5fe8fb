"""A real site, connected to a mock broker that violates the protocol."""

import msgpack
import pytest
import zmq

from support import wire

SITE = """
import fedmq
with fedmq.Worker() as worker:
    for task in worker:
        print("tensors", *task.params, flush=True)
"""


class MockBroker:
    def __init__(self, socket):
        self._socket = socket
        self._routing_id, _hello = socket.recv_multipart()
        self.send("welcome", cipher="xchacha20poly1305", heartbeat_ms=60_000)
        self.send("joined", job="job")

    def send(self, message_type, **fields):
        self._socket.send_multipart([self._routing_id, wire.pack_message(message_type, **fields)])

    def receive(self, message_type):
        while (message := msgpack.unpackb(self._socket.recv_multipart()[1]))[
            "type"
        ] != message_type:
            pass
        return message


@pytest.fixture
def broker_and_site(federation):
    with zmq.Context.instance().socket(zmq.ROUTER) as socket:
        socket.linger, socket.rcvtimeo, socket.curve_server = 0, 60_000, True
        socket.curve_secretkey = wire.read_kit(federation.directory / "broker.key")["secret-key"]
        socket.bind(f"tcp://{federation.address}")
        site = federation.start_site("a", SITE)
        yield MockBroker(socket), site


def test_site_rejects_change_of_job_name(broker_and_site):
    broker, site = broker_and_site
    broker.send("joined", job="other")
    assert "another job than job" in site.wait(code=1).stderr


def test_site_never_pairs_values_with_layout_of_previous_task(broker_and_site):
    broker, site = broker_and_site
    task = {
        "run": 1,
        "assignment": 1,
        "name": "t",
        "round": 1,
        "model": bytes(16),
        "window": 1 << 20,
    }
    broker.send("task", tensors=[["first", "U8", 70_000]], transfer=1, **task)
    broker.receive("pull")
    broker.send("task", tensors=[["second", "U8", 80_000]], transfer=2, **task)
    assert broker.receive("pull")["limit"] == 80_000
    site.kill()
