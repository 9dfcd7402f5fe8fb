"""The tunnel's HTTP requests: repeated, lost, reordered and unauthenticated."""

import collections
import contextlib
import random
import socket
import time

import pytest
import transfer_job

import fedmq
from support import FEDMQ, tunnel, wait_until
from support.proxies import is_listening
from support.tunnel import CLOSE, DONE, END, GONE, OPEN, POLL, SEND, Packet, send_packet

GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"CURVE".ljust(52, b"\0")


@pytest.fixture
def port(tunnel_federation):
    transfer_job.start_broker(tunnel_federation)
    return tunnel_federation.tunnel_port


def test_tolerates_gateway_that_repeats_drops_delays_and_caches(tunnel_federation, reserve_port):
    port, rng = tunnel_federation.tunnel_port, random.Random(1)
    fault_counts, recent_exchanges = collections.Counter(), collections.deque(maxlen=20)

    def forward_request(body):
        fault = rng.choice(
            [
                "drop_request",
                "repeat",
                "delay",
                "drop_response",
                "cache",
                "truncate",
                *["none"] * 14,
            ]
        )
        if Packet.unpack(body).verb in (OPEN, CLOSE):
            fault = "none"
        fault_counts[fault] += 1
        if fault == "drop_request":
            return 502, b"Bad Gateway"
        if fault == "delay":
            time.sleep(0.03)
        if fault == "cache" and recent_exchanges:
            return recent_exchanges[0][1]
        response = tunnel.send_request(port, body)
        recent_exchanges.append((body, response))
        if fault == "repeat":
            tunnel.send_request(port, recent_exchanges[0][0])
            return tunnel.send_request(port, body)
        return {"drop_response": None, "truncate": (200, response[1][:-1])}.get(fault, response)

    broker = transfer_job.start_broker(
        tunnel_federation,
        transfer_job.write_job(tunnel_federation, 2_000_000, rounds=5),
        exit_when_done=True,
    )
    with tunnel.start_gateway(reserve_port(), forward_request) as url:
        sites = [
            transfer_job.start_site(tunnel_federation, *site, url) for site in (("a", 1), ("b", 3))
        ]
        broker.wait()
        assert not any("trying again" in site.wait().stderr for site in sites)
    transfer_job.assert_added(tunnel_federation, 2_000_000, 5 * 2)
    assert len(fault_counts) == 7


def test_segments_grow_on_high_latency_link_after_lost_response(tunnel_federation, reserve_port):
    round_trip_s, requested_bytes, dropped_requests = 0.2, [0], []

    def forward_request(body):
        request = Packet.unpack(body)
        is_greeting = (request.verb, request.number) == (
            SEND,
            0,
        )  # delaying it makes the broker hold a poll
        time.sleep(round_trip_s * (5 if is_greeting else 1))
        response = tunnel.send_request(tunnel_federation.tunnel_port, body)
        if request.verb == POLL:
            requested_bytes.append(request.max_bytes)
        if (
            not dropped_requests and Packet.unpack(response[1]).max_bytes > 2e6 * round_trip_s
        ):  # hold time in µs
            dropped_requests.append(request)
            return 502, b"Bad Gateway"
        return response

    job = transfer_job.write_job(tunnel_federation, 3_000_000, min_sites=1)
    transfer_job.start_broker(tunnel_federation, job)
    with tunnel.start_gateway(reserve_port(), forward_request) as url:
        transfer_job.start_site(tunnel_federation, "a", 1, url)
        wait_until(lambda: max(requested_bytes) > 128 << 10, "a large segment")
    assert [packet.verb for packet in dropped_requests] == [POLL]


def test_repeated_request_is_idempotent(port):
    tunnel_id = send_packet(port, OPEN).id
    first = send_packet(port, POLL, tunnel_id, 0, max_bytes=4)
    assert (first.reply, first.data) == (DONE, b"\xff" + bytes(3))
    assert send_packet(port, POLL, tunnel_id, 0, max_bytes=9).data == first.data
    for sequence, part in (1, GREETING[20:]), (0, GREETING[:20]), (0, GREETING[:20]):
        assert send_packet(port, SEND, tunnel_id, sequence, part).reply == DONE
    received, sequence = first.data, 1
    while len(received) < len(GREETING):
        received += send_packet(port, POLL, tunnel_id, sequence, taken=sequence).data
        sequence += 1
    assert received[12:17] == b"CURVE"

    send_packet(port, SEND, tunnel_id, 2, b"\x04\x03bad")
    assert send_packet(port, POLL, tunnel_id, sequence, taken=sequence).reply == END
    send_packet(port, CLOSE, tunnel_id)
    assert send_packet(port, POLL, tunnel_id, sequence).reply == GONE


def test_rejects_invalid_requests(port):
    tunnel_id = send_packet(port, OPEN).id
    assert send_packet(port, POLL, bytes(16)).reply == GONE
    assert send_packet(port, POLL, tunnel_id, 32).reply == GONE
    assert send_packet(port, POLL, tunnel_id, 0, taken=5).reply == GONE
    assert send_packet(port, SEND, tunnel_id, 32, b"x").reply == GONE
    valid_packet = Packet(SEND, tunnel_id, 0, b"xy").pack()
    for body in (
        b"",
        b"hello" * 20,
        valid_packet[:-1],
        valid_packet + b"z",
        Packet(9, tunnel_id).pack(),
    ):
        assert tunnel.send_request(port, body)[0] == 400
    with pytest.raises(ConnectionError):
        tunnel.send_request(port, bytes(2_000_000))
    assert send_packet(port, POLL, tunnel_id).reply == DONE


def test_tunnel_serves_neither_page_nor_metrics(port):
    for path in "/", "/metrics", "/view", "http://127.0.0.1:1/":
        assert tunnel.send_request(port, None, "GET", path) == (
            200,
            b"This is the tunnel of a fedmq broker.\n",
        )


def test_both_ends_report_version_mismatch(tunnel_federation, port, reserve_port):
    assert send_packet(port, OPEN, version=2)[-2:] == (GONE, 1)
    newer_response = 200, Packet(OPEN, reply=GONE, version=2).pack()
    with (
        tunnel.start_gateway(reserve_port(), lambda body: newer_response) as url,
        pytest.raises(fedmq.Unreachable, match="its tunnel has version 2, and this one version 1"),
    ):
        fedmq.Admin(tunnel_federation.admin_kit, address=url)


def test_limits_bytes_from_unauthenticated_client(port):
    tunnel_id = send_packet(port, OPEN).id
    assert send_packet(port, SEND, tunnel_id, 1, bytes(16385)).reply == GONE
    assert send_packet(port, POLL, tunnel_id).reply == GONE


@pytest.fixture
def limited_port(tunnel_federation, processes):
    """With 512 descriptors, a broker allows 256 connections and 32 unauthenticated tunnels."""
    processes.start("prlimit", "--nofile=512", FEDMQ, "broker", tunnel_federation.directory)
    wait_until(lambda: is_listening(tunnel_federation.tunnel_port), "the tunnel's port")
    return tunnel_federation.tunnel_port


def test_unauthenticated_tunnels_evict_only_each_other(tunnel_federation, limited_port):
    with fedmq.Admin(tunnel_federation.admin_kit, address=tunnel_federation.url):
        ids = [send_packet(limited_port, OPEN).id for _ in range(33)]
        assert [send_packet(limited_port, POLL, tunnel_id).reply for tunnel_id in ids[:2]] == [
            GONE,
            DONE,
        ]
        assert "admin  admin  connected" in tunnel_federation.run_admin("site", "list").stdout
        tunnel_federation.run_admin("status", env={"FEDMQ_ADDRESS": tunnel_federation.url})


@pytest.mark.parametrize("sent_bytes", [20, None], ids=["incomplete", "long-poll"])
def test_unauthenticated_connections_do_not_starve_sites(
    tunnel_federation, limited_port, sent_bytes
):
    with contextlib.ExitStack() as stack:
        connections = []
        for tunnel_id in [send_packet(limited_port, OPEN).id for _ in range(32)] * 8:
            poll = b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 48\r\n\r\n"
            connection = stack.enter_context(
                socket.create_connection(("127.0.0.1", limited_port), 8)
            )
            connection.sendall((poll + Packet(POLL, tunnel_id, 9).pack())[:sent_bytes])
            connections.append(connection)
        assert connections[0].recv(1) == b""  # closed before the idle timeout
        tunnel_federation.run_admin("status", env={"FEDMQ_ADDRESS": tunnel_federation.url})
