"""Confidentiality and integrity against an on-path attacker who reads, modifies or replays data."""

import contextlib
import copy
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq
from nacl.public import PrivateKey

import fedmq
from support import wire, zmtp
from support.wire import TILE

pytestmark = pytest.mark.core


def train_in_background(kit, address):
    """Runs a libfedmq site that adds 1. Returns a future of its task count."""

    def train():
        task_count = 0
        with fedmq.Worker(kit, address=address) as worker:
            for task in worker:
                task_count += 1
                trained = {name: values + 1 for name, values in task.params.items()}
                task.reply(trained, weight=1, metrics={"secret-metric": 1})
        return task_count

    threads = ThreadPoolExecutor(1)
    future = threads.submit(train)
    threads.shutdown(wait=False)
    return future


def sample_substrings(data, size=16):
    return {data[start : start + size] for start in range(0, len(data) - size, 4096)}


@pytest.mark.parametrize("route", ["small", "bulk", "one port", "blocked", *wire.CIPHERS])
def test_capture_contains_no_plaintext_values_or_names(make_federation, make_proxy, route):
    federation = make_federation(["secret-site"])
    initial = np.random.default_rng(1).random(2000 if route == "small" else 100_000, np.float32)
    federation.write_model({"secret-tensor": initial})
    federation.configure(one_port=route == "one port")
    job = federation.write_job(name="secret-job", config={"secret-key": 1})
    broker = federation.start_broker(job, env={"FEDMQ_CIPHER": route})
    cipher = broker.wait_for_output(r"listening on .*, with (\w+)")[1]
    if route in ("aegis128l", "aes256gcm") and cipher != route:
        pytest.skip(f"this libsodium or this CPU has no {route}")
    assert cipher == route or route not in wire.CIPHERS
    proxy = make_proxy(federation, record=True)
    if route == "blocked":
        proxy.bulk.stop_listening()

    kit = federation.get_kit_path("secret-site")
    assert train_in_background(kit, proxy.address).result(60) == 1
    trained = initial + 1
    assert federation.load_model("secret-job")["secret-tensor"].tobytes() == trained.tobytes()

    payload_port = proxy.control if route in ("small", "one port", "blocked") else proxy.bulk
    assert min(payload_port.up.byte_count, payload_port.down.byte_count) > initial.nbytes
    directions = [direction for port in proxy.ports for direction in (port.up, port.down)]
    capture = b"".join(part for direction in directions for part in direction.recordings)
    key = wire.read_kit(kit)["public-key"]
    for secret in (
        b"secret-",
        key,
        *sample_substrings(initial.tobytes()),
        *sample_substrings(trained.tobytes()),
    ):
        assert secret not in capture


@pytest.mark.parametrize("channel", ["control", "bulk"])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_site_recovers_from_flipped_bit(make_harness, make_proxy, channel, direction):
    harness = make_harness(400_003, {"one_port": channel == "control"}, min_sites=1)
    proxy = make_proxy(harness.federation)
    getattr(getattr(proxy, channel), direction).corrupt(after=700_000)
    assert train_in_background(harness.federation.get_kit_path("a"), proxy.address).result(60) == 1
    harness.assert_model(1)
    assert getattr(proxy, channel).connection_count == 2
    assert channel == "control" or proxy.control.connection_count == 1
    assert harness.federation.read_history()[0]["left_out"] == []


def flip_bit(frame, index):
    return frame[:index] + bytes([frame[index] ^ 1]) + frame[index + 1 :]


def test_forged_chunk_closes_only_bulk_connection(chunked_harness):
    a, a_task, b, b_task = chunked_harness.start_round(bulk=True)
    valid_payload, forged_payload = (
        chunked_harness.get_expected_bytes(1),
        chunked_harness.get_expected_bytes(1000),
    )
    a.pull(a_task, TILE)
    downloaded = a.receive("chunk")
    transfer = a.send_update(a_task, valid_payload)
    b.send_update(b_task, chunked_harness.get_expected_bytes(3))
    b_stream = b.receive_pull()

    def replay_chunk(stream):
        frame = stream.seal(valid_payload)
        return [frame, frame]

    def replace_header(stream, frame):
        return [wire.HEADER.pack(wire.CHUNK_MARKER, stream.number, stream.offset) + frame[16:]]

    def replay_at_next_offset(stream):
        frame = stream.seal(valid_payload)
        return [frame, *replace_header(stream, frame)]

    def seal_with_other_sites_key(stream):
        other = copy.copy(b_stream)
        other.number, other.offset, other.chunk = stream.number, stream.offset, TILE
        return [other.seal(forged_payload)]

    def seal_with_earlier_key(stream):
        earlier = copy.copy(first_stream)
        earlier.number, earlier.offset, earlier.chunk = stream.number, stream.offset, TILE
        return [earlier.seal(forged_payload)]

    forgeries = [
        lambda stream: [flip_bit(stream.seal(forged_payload), 100)],
        lambda stream: [flip_bit(frame := stream.seal(forged_payload), len(frame) - 1)],
        lambda stream: [stream.seal(forged_payload)[:-1]],
        lambda stream: [stream.seal(forged_payload), stream.seal(forged_payload)][1:],
        lambda stream: replace_header(stream, downloaded),
        lambda stream: [wire.pack_message("bye")],
        replay_chunk,
        replay_at_next_offset,
        seal_with_other_sites_key,
        seal_with_earlier_key,
    ]
    stream = a.receive_pull()
    first_stream = copy.copy(stream)
    for forge in forgeries:
        stream.chunk = TILE
        with a.bulk.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            for frame in forge(stream):
                a.send_chunk(frame)
            assert monitor.poll(wire.DEFAULT_TIMEOUT_S * 1000)
            a.bulk.disable_monitor()
        a.open_bulk()
        a.send("offer", transfer=transfer)
        stream = a.receive_pull()
    assert "code" not in a.upload(valid_payload, stream)
    assert "code" not in b.upload(chunked_harness.get_expected_bytes(3), b_stream)
    chunked_harness.assert_model(2)


def test_rejects_unknown_key(harness):
    a, a_task, b, b_task = harness.start_round()
    secret = PrivateKey.generate()
    unknown_keys = {"secret-key": bytes(secret), "public-key": bytes(secret.public_key)}
    peer = harness.open_raw_connection(0)
    with pytest.raises(PermissionError, match="400"):
        peer.handshake_curve(harness.read_kit("a") | unknown_keys)
    with pytest.raises(ConnectionError):  # noqa: PT012 (either call may notice)
        peer.send(wire.pack_hello())
        peer.receive()
    harness.broker.wait_for_output("refused an unknown key from 127.0.0.1")

    # The broker also rejects a site's public key without its secret key, and the NULL mechanism.
    with pytest.raises(ConnectionError):
        harness.open_raw_connection(0).handshake_curve(
            harness.read_kit("a") | {"secret-key": bytes(secret)}
        )
    with (
        pytest.raises(ConnectionError),
        contextlib.closing(zmtp.Peer(a.get_address(0), b"NULL")) as peer,
    ):
        peer.receive()
    harness.complete_task(a, a_task, 1)
    harness.complete_task(b, b_task, 3)
    harness.assert_model(2)


def test_ticket_authenticates_only_one_connection(harness):
    a = harness.join_job("a")
    cancelled, ticket = a.request_ticket(), a.request_ticket()
    harness.open_raw_connection(1).handshake_plain(ticket)
    for invalid_ticket in ticket, cancelled, os.urandom(16), b"":
        with pytest.raises(PermissionError, match="400"):
            harness.open_raw_connection(1).handshake_plain(invalid_ticket)
