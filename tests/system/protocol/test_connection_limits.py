"""The broker disconnects or throttles a misbehaving peer, but never a conforming peer, and the job
continues. Each test sends a bounded amount: a few times the broker's memory limit for that case."""

import contextlib
import os
import re
import resource
import signal
import time

import msgpack
import pytest

from support import FEDMQ, wait_until, wire, zmtp
from support.wire import TILE, pack_message

MIB = 1 << 20
CONTROL, BULK = 0, 1
on_each_channel = pytest.mark.parametrize("channel", [CONTROL, BULK], ids=["control", "bulk"])


@contextlib.contextmanager
def assert_rss_growth_below(harness, limit_mib):
    initial_mib = harness.get_peak_rss_mib()
    yield
    print(f"the broker's peak RSS grew by {harness.get_peak_rss_mib() - initial_mib} MiB")
    assert harness.get_peak_rss_mib() - initial_mib < limit_mib


def open_authenticated_connection(harness, channel, kind="admin"):
    """Returns an authenticated raw connection of site a."""
    if channel == CONTROL:
        peer = harness.open_raw_connection(CONTROL).handshake_curve(harness.read_kit("a"))
        peer.send(wire.pack_hello(kind=kind))
    else:
        ticket = harness.join_job("a", kind=kind).request_ticket()
        peer = harness.open_raw_connection(BULK).handshake_plain(ticket)
        peer.send(b"")
    peer.receive()
    return peer


def receive_message(peer, message_type):
    while (message := msgpack.unpackb(peer.receive()))["type"] != message_type:
        pass
    return message


@pytest.mark.core
@pytest.mark.parametrize(
    ("channel", "frame_bytes", "frame_count", "max_bytes"),
    [
        pytest.param(CONTROL, MIB, 1, 600 * MIB, id="control-large"),
        pytest.param(CONTROL, 0, 1000, 2 * MIB, id="control-empty"),
        pytest.param(CONTROL, 100, 1000, 8 * MIB, id="control-tiny"),
        pytest.param(BULK, MIB, 1, 600 * MIB, id="bulk-large"),
        pytest.param(BULK, 0, 10000, 24 * MIB, id="bulk-empty"),
        pytest.param(BULK, 40, 1000, 400 * MIB, id="bulk-tiny"),
    ],
)
def test_disconnects_on_oversized_incomplete_message(
    harness, channel, frame_bytes, frame_count, max_bytes
):
    peer, body = open_authenticated_connection(harness, channel), bytes(frame_bytes)
    if (
        channel == CONTROL and frame_bytes < MIB
    ):  # Python encrypts small frames too slowly to reach 16 MiB
        peer.send(bytes(16 * MIB), zmtp.MORE)

    def make_frames():
        if channel == BULK:
            return peer.encode(body, zmtp.MORE) * frame_count
        return b"".join(peer.encode(body, zmtp.MORE) for _ in range(frame_count))

    with assert_rss_growth_below(harness, 200):
        assert peer.send_until_disconnected(make_frames, max_bytes)
    harness.broker.wait_for_output("closed a connection: incomplete")
    harness.assert_round_succeeds()


@on_each_channel
def test_disconnects_on_incomplete_message_in_tiny_segments(harness, channel):
    peer = open_authenticated_connection(harness, channel)

    def make_frame():
        time.sleep(0.0002)  # each frame is read separately, and pins its own receive buffer
        return peer.encode(bytes(40), zmtp.MORE)

    with assert_rss_growth_below(harness, 64):
        assert peer.send_until_disconnected(make_frame, MIB)
    harness.broker.wait_for_output("incomplete message in too many TCP segments")
    harness.assert_round_succeeds()


@on_each_channel
def test_connections_of_one_site_share_one_limit(harness, channel):
    peers = [open_authenticated_connection(harness, channel) for _ in range(4)]
    for peer in peers:
        peer.send(bytes(MIB if channel == BULK else 9 * MIB), zmtp.MORE)
    harness.broker.wait_for_output("incomplete messages on several connections of one site")
    wait_until(
        lambda: sum(not peer.is_disconnected() for peer in peers) == 1,
        "all but one peer to be disconnected",
    )
    harness.assert_round_succeeds()


@on_each_channel
def test_disconnects_on_multipart_message(harness, channel):
    peer = open_authenticated_connection(harness, channel)
    peer.send(pack_message("ping"), zmtp.MORE)
    peer.send(pack_message("ping"))
    assert peer.is_disconnected(20)
    harness.broker.wait_for_output("the peer sent a multipart message")


@on_each_channel
def test_disconnects_on_large_frames_before_handshake(harness, channel):
    incomplete_frame = zmtp.encode_frame(bytes(MIB), zmtp.COMMAND)[:-1]
    with assert_rss_growth_below(harness, 80):
        peers = []
        for _ in range(120):
            peers.append(harness.open_raw_connection(channel))
            peers[-1].send_raw(incomplete_frame)
        assert all(peer.is_disconnected(10) for peer in peers)
    harness.broker.wait_for_output('over 8 KiB before "hello"')
    harness.assert_round_succeeds()


@on_each_channel
def test_idle_unauthenticated_peers_cannot_exhaust_descriptors(harness, channel):
    resource.prlimit(harness.broker.pid, resource.RLIMIT_NOFILE, (300, 300))
    for _ in range(400):
        with contextlib.suppress(ConnectionError):
            harness.open_raw_connection(channel)
    harness.broker.wait_for_output("running out of file descriptors")
    harness.assert_round_succeeds()


def test_evicts_oldest_unauthenticated_peer_at_limit(harness):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit < 8192:
        pytest.skip("the hard RLIMIT_NOFILE is below 8192")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    a, a_task, b, b_task = harness.start_round()
    peers = [harness.open_raw_connection(CONTROL) for _ in range(4097)]
    assert peers[0].is_disconnected(10) and not peers[-1].is_disconnected()
    harness.complete_task(a, a_task, 1)
    harness.complete_task(b, b_task, 3)
    harness.assert_model(2)


def test_disconnects_on_flood_of_expensive_messages(harness):
    """Each message takes longer to parse than to send, so they queue up below the rate limit."""
    peer, message = (
        open_authenticated_connection(harness, CONTROL),
        pack_message("pong", release=[0] * 2_900_000),
    )
    flood = b"".join(peer.encode(message) for _ in range(30))
    assert peer.send_until_disconnected(lambda: flood, len(flood))
    harness.broker.wait_for_output("or a flood")
    harness.assert_round_succeeds()


def test_disconnects_on_flood_of_empty_bulk_frames(harness):
    peer = open_authenticated_connection(harness, BULK)
    with assert_rss_growth_below(harness, 200):
        assert peer.send_until_disconnected(lambda: zmtp.encode_frame(b"") * 10000, 24 * MIB)
    harness.assert_round_succeeds()


@pytest.mark.parametrize("bulk", [False, True], ids=["control", "bulk"])
def test_disconnects_on_chunk_beyond_credit(chunked_harness, bulk):
    a, task, _, _ = chunked_harness.start_round(bulk)
    payload = chunked_harness.get_expected_bytes(1000)
    a.send_update(task, payload, window=2 * TILE)
    stream = a.receive_pull()
    stream.limit = stream.chunk = 3 * TILE
    a.send_chunk(stream.seal(payload))
    chunked_harness.broker.wait_for_output(
        "connection of a: a chunk is out of order or beyond its credit"
    )
    chunked_harness.assert_round_succeeds()


@pytest.mark.core
def test_bounds_send_queue_of_peer_that_pulls_without_reading(make_harness):
    harness = make_harness(4 * MIB)
    harness.join_job("b")
    with assert_rss_growth_below(harness, 250):
        for _ in range(5):  # the queues of successive connections must not accumulate
            peer = open_authenticated_connection(harness, CONTROL, "worker")
            transfer = receive_message(peer, "task")["transfer"]
            for stream in range(1, 200):
                pull = {"stream": stream, "key": os.urandom(32), "limit": 16 * MIB, "chunk": MIB}
                peer.send(pack_message("pull", transfer=transfer, **pull))
                if peer.is_disconnected(0.02):
                    break
    harness.broker.wait_for_output("connection of a: send queue limit exceeded")
    harness.assert_round_succeeds()


def test_bounds_send_queue_of_peer_that_replies_without_reading(make_harness):
    """Queued tasks count toward the limit, although all sites share their buffers."""
    harness = make_harness(TILE // 4, rounds=100_000, checkpoint_every=0)
    b = harness.join_job("b")
    peer = open_authenticated_connection(harness, CONTROL, "worker")
    for _ in range(2000):
        task = b.receive_task()
        b.send_result(task, task["values"])
        peer.send(
            pack_message("update", run=task["run"], assignment=task["assignment"], error="no")
        )
        while not (b.control.poll(10) or peer.is_disconnected()):
            pass
        if peer.is_disconnected():
            break
    harness.broker.wait_for_output("connection of a: send queue limit exceeded", timeout=1)


@pytest.mark.parametrize("one_port", [False, True])
def test_keeps_conforming_sites_when_broker_is_starved_of_cpu(make_federation, processes, one_port):
    """The broker is mostly suspended, so full windows queue up while its timeouts advance."""
    federation = make_federation([f"s{index}" for index in range(12)])
    federation.configure(one_port=one_port)
    broker = federation.start_broker()
    kits = [federation.get_kit_path(site) for site in federation.sites]
    bench = processes.start(
        FEDMQ, "bench", *kits, "--kit", federation.admin_kit, "--size", "6MB", "--rounds", 2
    )
    broker.wait_for_output("has joined")
    for _ in range(12):
        broker.signal(signal.SIGSTOP)
        time.sleep(0.3)
        broker.signal(signal.SIGCONT)
        time.sleep(0.04)
    bench.wait()
    assert not re.search("cut off|closed the|lost the connection", broker.stderr)
