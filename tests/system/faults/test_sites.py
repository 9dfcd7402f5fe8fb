"""Sites that connect, disconnect, are late or are duplicated, and the addresses that they use."""

import socket
from types import SimpleNamespace

import pytest
from rounds import (
    CHUNKED_BYTES,
    INLINE_BYTES,
    assert_finished,
    make_ramp_model,
    run_round,
    send_reply,
    start_job,
    wait_for_job_end,
    wait_for_site_status,
)
from trainers import RoundLimiter, assert_trained, start_trainers, write_zero_model

import fedmq
from support import FEDMQ, wait_until
from support.fault_proxy import ProxyPort


def test_site_gets_task_after_reconnecting_before_download(federation, make_proxy, connect):
    start_job(federation, min_sites=1)
    proxy = make_proxy(federation)
    a = connect("a", via=proxy)
    wait_for_site_status(federation, "a", lambda site: site["phase"] == "download")
    proxy.disconnect()
    assert run_round(a) == 1
    assert proxy.control.connection_count == 2
    assert_finished(federation, "a")


@pytest.mark.parametrize("phase", ["download", "training", "upload"])
def test_killed_site_gets_task_again(make_federation, make_proxy, tmp_path, phase):
    federation = make_federation("a")
    write_zero_model(federation, CHUNKED_BYTES)
    federation.start_broker(federation.write_job())
    proxy, round_limiter = make_proxy(federation), RoundLimiter(tmp_path)
    if phase != "training":
        stream = proxy.bulk.up if phase == "upload" else proxy.bulk.down
        stream.add_trigger(CHUNKED_BYTES // 2, ProxyPort.stall)
        round_limiter.allow_rounds(1)
    site = start_trainers(federation, "a", via=proxy, round_limiter=round_limiter)
    wait_until(lambda: proxy.bulk.down.byte_count >= CHUNKED_BYTES // 2, "the download")
    wait_for_site_status(federation, "a", lambda site: site["phase"] == phase)
    site.kill()
    proxy.resume()
    round_limiter.allow_rounds(1)
    site.restart().wait()
    assert_trained(federation, 1)


def test_restarted_site_replaces_half_open_connection(federation, make_proxy, connect):
    start_job(federation, min_sites=1)
    proxy = make_proxy(federation)
    connect("a", via=proxy).next_task()
    proxy.stall()
    assert run_round(connect("a")) == 1
    assert_finished(federation, "a")
    proxy.disconnect()


@pytest.mark.parametrize("model_bytes", [INLINE_BYTES, CHUNKED_BYTES])
def test_round_times_out_and_late_site_joins_next_round(federation, connect, model_bytes):
    start_job(federation, model_bytes, rounds=2, round_timeout="2s")
    a, b, c = map(connect, "abc")
    late_task = c.next_task()
    run_round(a, b)
    (line,) = wait_until(federation.read_history, "the round timeout")
    assert line["left_out"] == [{"site": "c", "cause": "it timed out"}]
    assert send_reply(late_task, "c") is False
    assert run_round(a, b, c) == 2
    assert_finished(federation, "ab", "abc")


def test_site_that_connects_during_round_joins_next_round(federation, connect):
    start_job(federation, min_sites=2, rounds=2)
    a, b = connect("a"), connect("b")
    run_round(a)
    c = connect("c")
    wait_for_site_status(federation, "c", lambda site: site["phase"] == "idle")
    assert run_round(b) == 1
    assert run_round(a, b, c) == 2
    assert_finished(federation, "ab", "abc")


def test_permanently_rejects_second_process_with_same_kit(federation, make_proxy, connect):
    start_job(federation, min_sites=1)
    proxy = make_proxy(federation)
    task = connect("a", via=proxy).next_task()
    second_process = start_trainers(federation, "a", via=proxy).wait(code=1)
    assert "this kit is in use: another process is connected" in second_process.stderr
    send_reply(task, "a")
    assert proxy.control.connection_count == 2
    assert_finished(federation, "a")


def test_sites_connect_through_load_balancer_with_other_host_name(federation, make_proxy, connect):
    start_job(federation)
    balancer = SimpleNamespace(address=f"localhost:{make_proxy(federation).port}")
    run_round(*[connect(site, via=balancer) for site in "abc"])
    assert_finished(federation, "abc")


def test_retries_load_balancer_without_backend(federation, make_proxy, connect, threads):
    proxy = make_proxy(federation)
    proxy.control.stop_listening()
    with socket.create_server(("127.0.0.1", proxy.port)) as balancer:
        worker_future = threads.submit(connect, "a", via=proxy)
        for _ in range(6):  # the last is the probe for a wrong broker key
            balancer.accept()[0].close()
    start_job(federation, min_sites=1)
    proxy.control.listen()
    run_round(worker_future.result())
    assert_finished(federation, "a")


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_both_channels_work_over_ipv6(federation, processes, connect):
    ipv6_endpoint = SimpleNamespace(address=f"[::1]:{federation.port}")
    federation.write_model({"w": make_ramp_model(CHUNKED_BYTES)})
    job = federation.write_job(min_sites=1)
    processes.start(
        FEDMQ, "broker", federation.directory, "--job", job, "--listen", ipv6_endpoint.address
    )
    task = connect("a", via=ipv6_endpoint).next_task()
    with fedmq.Admin(federation.admin_kit, address=ipv6_endpoint.address) as admin:
        assert admin.status()["jobs"][0]["sites"][0]["lane"] == "bulk"
    send_reply(task, "a")
    assert wait_for_job_end(federation)["state"] == "finished"


@pytest.mark.parametrize("offset", [0, 1], ids=["control", "bulk"])
def test_reports_port_in_use(federation, processes, offset):
    port = federation.port + offset
    with socket.create_server(("127.0.0.1", port)):
        broker = processes.run(FEDMQ, "broker", federation.directory, code=1)
    assert f":{port}" in broker.stderr and "in use" in broker.stderr
