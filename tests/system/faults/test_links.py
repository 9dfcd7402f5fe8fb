"""Connections that fail, stall, are slow or corrupt data."""

import ctypes
import time

import pytest
from rounds import (
    CHUNKED_BYTES,
    INLINE_BYTES,
    assert_finished,
    is_spooling,
    run_round,
    send_reply,
    start_job,
    wait_for_site_status,
)

from support import wait_until
from support.fault_proxy import ProxyPort

LARGE_BYTES = 8 << 20
BUDGETS = {"staged": None, "folded early": 3 * LARGE_BYTES, "spooled": 1}


def disconnect_and_refuse(proxy):
    for port in proxy.ports:
        port.stop_listening()
    proxy.disconnect()
    proxy.resume()


def stall_upload(federation, proxy, worker, threads):
    """Stalls the site's upload at 60%, and returns the future of its reply."""
    task = worker.next_task()
    proxy.bulk.up.add_trigger(LARGE_BYTES * 6 // 10, ProxyPort.stall)
    reply_future = threads.submit(send_reply, task, worker.site)
    wait_for_site_status(
        federation,
        worker.site,
        lambda site: site["phase"] == "upload" and site["bytes_done"] >= LARGE_BYTES // 2,
    )
    return reply_future


@pytest.mark.parametrize("model_bytes", [INLINE_BYTES, CHUNKED_BYTES])
@pytest.mark.parametrize("closes_round", [False, True])
def test_update_with_lost_ack_counts_once(
    federation, make_proxy, connect, threads, model_bytes, closes_round
):
    start_job(federation, model_bytes, min_sites=2, rounds=2)
    proxy = make_proxy(federation)
    a, b = connect("a", via=proxy), connect("b")
    task = a.next_task()
    if closes_round:
        run_round(b)
    if model_bytes == INLINE_BYTES:
        proxy.control.down.stall()
    else:
        proxy.bulk.up.add_trigger(model_bytes, lambda _: proxy.control.down.stall())
    reply_future = threads.submit(send_reply, task, "a")
    if closes_round:
        wait_until(federation.read_history, "the round's end")
    else:
        wait_for_site_status(federation, "a", lambda site: site["phase"] == "idle")
    assert not reply_future.done()
    proxy.disconnect()
    proxy.resume()
    reply_future.result()
    if not closes_round:
        run_round(b)
    assert run_round(a, b) == 2
    assert_finished(federation, "ab", "ab")


@pytest.mark.parametrize("budget", ["staged", "spooled"])
def test_interrupted_upload_resumes_at_offset(federation, make_proxy, connect, threads, budget):
    federation.configure(stage_budget=BUDGETS[budget], heartbeat="200ms")
    start_job(federation, LARGE_BYTES, min_sites=2)
    proxy = make_proxy(federation)
    a, b = connect("a", via=proxy), connect("b")
    reply_future = stall_upload(federation, proxy, a, threads)
    disconnect_and_refuse(proxy)
    run_round(b)
    time.sleep(1.5)  # longer than any of the transport's timeouts
    for port in reversed(proxy.ports):
        port.listen()
    reply_future.result()
    sent_bytes = sum(port.up.byte_count for port in proxy.ports)  # either channel may carry chunks
    assert LARGE_BYTES < sent_bytes < 1.2 * LARGE_BYTES
    assert_finished(federation, "ab")


@pytest.mark.parametrize("channels", ["bulk", "both"])
def test_interrupted_download_resumes_at_offset(federation, make_proxy, connect, channels):
    start_job(federation, LARGE_BYTES, min_sites=1)
    proxy = make_proxy(federation)
    proxy.bulk.down.add_trigger(
        LARGE_BYTES * 6 // 10,
        ProxyPort.disconnect if channels == "bulk" else lambda _: proxy.disconnect(),
    )
    run_round(connect("a", via=proxy))
    assert proxy.bulk.connection_count == 2
    assert LARGE_BYTES < proxy.bulk.down.byte_count < 1.4 * LARGE_BYTES
    assert_finished(federation, "a")


@pytest.mark.parametrize("budget", BUDGETS)
def test_partial_upload_blocks_no_site_and_is_excluded(
    federation, make_proxy, connect, threads, budget
):
    federation.configure(stage_budget=BUDGETS[budget])
    broker = start_job(federation, LARGE_BYTES, min_sites=3, site_timeout="200ms")
    proxy = make_proxy(federation)
    a, b, c = connect("a"), connect("b"), connect("c", via=proxy)
    stall_upload(federation, proxy, c, threads)
    run_round(a, b)
    disconnect_and_refuse(proxy)
    assert_finished(federation, "ab")
    assert "left out c: it was lost" in broker.stderr
    wait_until(lambda: not is_spooling(broker), "the spool file to be closed")


@pytest.mark.parametrize("channel", ["control", "bulk"])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_detects_bit_flip_and_retransmits(federation, make_proxy, connect, channel, direction):
    federation.configure(one_port=channel == "control")
    start_job(federation, min_sites=1)
    proxy = make_proxy(federation)
    getattr(getattr(proxy, channel), direction).corrupt(after=CHUNKED_BYTES // 2)
    run_round(connect("a", via=proxy))
    assert getattr(proxy, channel).connection_count == 2
    assert_finished(federation, "a")


@pytest.mark.parametrize("direction", ["up", "down"])
def test_stalled_bulk_channel_falls_back_to_control(federation, make_proxy, connect, direction):
    federation.configure(heartbeat="200ms")
    start_job(federation, min_sites=1)
    proxy = make_proxy(federation)
    getattr(proxy.bulk, direction).add_trigger(CHUNKED_BYTES // 2, ProxyPort.stall)
    run_round(connect("a", via=proxy))
    assert getattr(proxy.control, direction).byte_count > CHUNKED_BYTES // 2
    assert_finished(federation, "a")


def limit_bit_rate(direction, bits_per_second, block_bytes=16 << 10):
    def delay_block(_):
        time.sleep(8 * block_bytes / bits_per_second)
        direction.add_trigger(block_bytes, delay_block)

    direction.add_trigger(block_bytes, delay_block)


@pytest.mark.parametrize("one_port", [False, True])
def test_site_at_4_mbit_stays_connected_and_delays_no_other_site(
    federation, make_proxy, connect, threads, one_port
):
    federation.configure(heartbeat="250ms", one_port=one_port)
    start_job(federation, 1 << 20, min_sites=2, site_timeout="1ms")  # 2 s each way
    proxy = make_proxy(federation)
    port = proxy.control if one_port else proxy.bulk
    limit_bit_rate(port.up, 4e6)
    limit_bit_rate(port.down, 4e6)
    a, b = connect("a", via=proxy), connect("b")
    round_future = threads.submit(run_round, a)
    wait_until(lambda: port.down.byte_count > 64 << 10, "the slow download")
    run_round(b)
    assert port.up.byte_count < 1 << 20
    round_future.result()
    assert proxy.control.connection_count == port.connection_count == 1
    assert_finished(federation, "ab")


def test_all_connections_carry_heartbeats_during_training(federation, make_proxy, connect):
    federation.configure(heartbeat="200ms")
    start_job(federation, min_sites=1)
    proxy = make_proxy(federation)
    task = connect("a", via=proxy).next_task()
    streams = [stream for port in proxy.ports for stream in (port.up, port.down)]
    for _ in range(3):
        before = {stream: stream.byte_count for stream in streams}
        wait_until(
            lambda previous=before: all(stream.byte_count > previous[stream] for stream in streams),
            "heartbeats",
        )
    send_reply(task, "a")
    assert [port.connection_count for port in proxy.ports] == [1, 1]


def test_heartbeats_continue_while_training_holds_gil(federation, connect):
    federation.configure(heartbeat="200ms")
    start_job(federation, min_sites=1, site_timeout="1ms")
    task = connect("a").next_task()
    ctypes.PyDLL(None).sleep(2)
    send_reply(task, "a")
    assert_finished(federation, "a")


def test_status_shows_phase_and_progress_of_stalled_sites(
    federation, make_proxy, connect, threads, fedmq
):
    start_job(federation, LARGE_BYTES)
    up, down = make_proxy(federation), make_proxy(federation)
    a, b, c = connect("a", via=up), connect("b", via=down), connect("c")
    stall_upload(federation, up, a, threads)
    down.bulk.down.add_trigger(LARGE_BYTES * 6 // 10, ProxyPort.stall)
    threads.submit(b.next_task)
    c.next_task()
    wait_for_site_status(federation, "b", lambda site: site["bytes_done"] >= LARGE_BYTES // 4)
    up.stall()
    wait_for_site_status(federation, "a", lambda site: site["last_contact_seconds"] > 0.3)

    sites = federation.get_status()["jobs"][0]["sites"]
    assert [site["phase"] for site in sites] == ["upload", "download", "training"]
    for site in sites[:2]:
        assert site["bytes_total"] == LARGE_BYTES and site["bytes_done"] <= 0.6 * LARGE_BYTES
    site_status = fedmq("status", "--kit", federation.get_kit_path("a")).stdout
    assert (
        "upload" in site_status and "download" not in site_status and "training" not in site_status
    )
