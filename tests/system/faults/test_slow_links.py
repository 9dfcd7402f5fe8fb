"""Connections on which one frame takes longer than the timeout of six heartbeats."""

import types

import pytest
from rounds import assert_finished, run_round, start_job

from support import FEDMQ, Federation, proxies, wait_until

HEARTBEAT = "250ms"
BYTES_PER_SECOND = 25_000  # 2.4 s for the message, and 2.6 s for a chunk
MESSAGE_BYTES, CHUNKED_BYTES = 60_000, 68_000
for_each_direction = pytest.mark.parametrize("direction", ["up", "down"])


def limit_rate(proxy, direction):
    for port in proxy.ports:
        getattr(port, direction).limit_rate(BYTES_PER_SECOND)


@for_each_direction
@pytest.mark.parametrize(
    ("route", "model_bytes"),
    [
        ("direct", MESSAGE_BYTES),
        ("direct", CHUNKED_BYTES),
        ("one port", CHUNKED_BYTES),
        ("socks", MESSAGE_BYTES),
        ("socks", CHUNKED_BYTES),
        ("tunnel", CHUNKED_BYTES),
        ("buffering gateway", CHUNKED_BYTES),
        ("tunnel command", CHUNKED_BYTES),
    ],
)
def test_any_received_byte_counts_as_progress(
    federation,
    make_proxy,
    connect,
    processes,
    reserve_port,
    tmp_path,
    monkeypatch,
    route,
    model_bytes,
    direction,
):
    tunnel_port, proxy_port = reserve_port(), reserve_port()
    federation.configure(
        heartbeat=HEARTBEAT, one_port=route == "one port", tunnel=f"127.0.0.1:{tunnel_port}"
    )
    broker = start_job(federation, model_bytes, min_sites=1, site_timeout="1ms")
    broker.wait_for_output("listening on")
    http_port = tunnel_port if "tunnel" in route else proxy_port if "gateway" in route else None
    proxy = make_proxy(types.SimpleNamespace(port=http_port or federation.port))
    if http_port:
        proxy.address = f"http://localhost:{proxy.port}"
    if route == "buffering gateway":
        proxies.start_nginx(processes, tmp_path, proxy_port, tunnel_port)
    if route == "socks":
        proxies.start_microsocks(processes, proxy_port)
        monkeypatch.setenv("FEDMQ_SOCKS_PROXY", f"127.0.0.1:{proxy_port}")
    monkeypatch.setenv("no_proxy", "localhost")
    if route == "tunnel command":
        command = processes.start(FEDMQ, "tunnel", proxy.address)
        proxy.address = command.wait_for_output(r"FEDMQ_ADDRESS=(\S+)\n")[1]
    limit_rate(proxy, direction)

    run_round(connect("a", via=proxy))
    assert_finished(federation, "a")
    assert "lost the connection" not in broker.stderr
    assert sum(getattr(port, direction).byte_count for port in proxy.ports) < 1.5 * model_bytes


@for_each_direction
def test_leaf_tolerates_slow_upstream_connection(
    make_proxy, connect, processes, tmp_path, reserve_port, direction
):
    root = Federation(processes, tmp_path / "root", [], reserve_port(), leaves=["leaf"])
    leaf = Federation(processes, tmp_path / "leaf", ["a"], reserve_port())
    root.configure(heartbeat=HEARTBEAT)
    leaf.configure(upstream=str(root.get_kit_path("leaf")))
    model_bytes = MESSAGE_BYTES if direction == "down" else CHUNKED_BYTES // 2  # sums are float64
    start_job(root, model_bytes, min_sites=1)
    proxy = make_proxy(root)
    limit_rate(proxy, direction)
    leaf.start_broker(env={"FEDMQ_ADDRESS": proxy.address})
    run_round(connect("a", to=leaf))
    assert_finished(root, "a")
    assert proxy.control.connection_count == 1 and proxy.bulk.connection_count <= 1


@for_each_direction
def test_reconnects_after_stall_within_message(federation, make_proxy, connect, threads, direction):
    federation.configure(heartbeat=HEARTBEAT)
    start_job(federation, MESSAGE_BYTES, min_sites=1)
    proxy = make_proxy(federation)
    stream = getattr(proxy.control, direction)
    stream.add_trigger(MESSAGE_BYTES // 2, lambda _: stream.stall())
    round_future = threads.submit(run_round, connect("a", via=proxy))
    wait_until(lambda: proxy.control.connection_count > 1, "a new connection")
    stream.resume()
    round_future.result()
    assert_finished(federation, "a")
