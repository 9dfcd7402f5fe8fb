"""Kernels, resolvers and thread schedules that differ from the common case."""

import contextlib
import socket

import numpy as np
import pytest
from rounds import make_ramp_model, start_job

from support import BUILD, Federation, proxies, wire, zmtp

MIB = 1 << 20


def make_fault_environment(fault):
    """network.c describes the faults."""
    return {
        "LD_PRELOAD": BUILD / "faults_network.so",
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "NETWORK_FAULT": fault,
    }


def test_closes_connection_with_incomplete_message_without_kernel_counters(federation):
    broker = federation.start_broker(env=make_fault_environment("gvisor"))
    with contextlib.closing(zmtp.Peer(("127.0.0.1", federation.port), b"CURVE")) as peer:
        peer.handshake_curve(wire.read_kit(federation.get_kit_path("a")))
        peer.send(wire.pack_hello(kind="admin"))
        peer.receive()
        assert peer.send_until_disconnected(lambda: peer.encode(bytes(MIB), zmtp.MORE), 300 * MIB)
    broker.wait_for_output("closed a connection: incomplete")
    assert federation.get_status()["jobs"] == []


def test_downloads_slowly_without_kernel_counters(federation, make_proxy, tmp_path):
    federation.configure(heartbeat="200ms", one_port=True)
    start_job(federation, 60_000).wait_for_output("waiting for 3 sites")
    proxy = make_proxy(federation)
    proxy.control.down.limit_rate(25_000)
    env = {"FEDMQ_ADDRESS": proxy.address, **make_fault_environment("gvisor")}
    federation.run_admin(
        "fetch", "job", "--output", federation.directory / "jobs/job/copy.safetensors", env=env
    )
    np.testing.assert_array_equal(federation.load_model(name="copy")["w"], make_ramp_model(60_000))


def test_serves_a_message_that_precedes_the_accepted_event(federation):
    import fedmq

    federation.configure(threads=4)
    broker = federation.start_broker(env=make_fault_environment("late-accept"))
    with contextlib.ExitStack() as stack:  # open connections prevent the reuse of descriptors
        admins = [stack.enter_context(fedmq.Admin(federation.admin_kit)) for _ in range(3)]
        assert [admin.status()["jobs"] for admin in admins] == [[], [], []]
    assert "cut off" not in broker.stderr


@pytest.mark.parametrize("route", ["direct", "socks"])
def test_tries_each_address_of_a_name(federation, processes, reserve_port, route):
    """The first address drops packets, and the second refuses the connection."""
    federation.start_broker()
    port, variable = federation.port, "FEDMQ_ADDRESS"
    if route == "socks":
        port, variable = reserve_port(), "FEDMQ_SOCKS_PROXY"
        proxies.start_microsocks(processes, port)
    env = {variable: f"multiple.test:{port}", **make_fault_environment("dns")}
    with (
        socket.create_server(("127.0.0.3", port), backlog=0),
        socket.create_connection(("127.0.0.3", port)),  # fills the backlog
    ):
        assert federation.run_admin("site", "list", env=env).stdout.startswith("NAME")


@pytest.mark.parametrize("variable", ["FEDMQ_ADDRESS", "FEDMQ_SOCKS_PROXY"])
def test_slow_dns_for_parent_does_not_block_leaf(
    connect, processes, tmp_path, reserve_port, variable
):
    root = Federation(processes, tmp_path / "root", [], reserve_port(), leaves=["leaf"])
    leaf = Federation(processes, tmp_path / "leaf", ["a"], reserve_port())
    leaf.configure(upstream=str(root.get_kit_path("leaf")), threads=1)
    broker = leaf.start_broker(env={variable: "slow.test:1", **make_fault_environment("dns")})
    connect("a", to=leaf)
    broker.wait_for_output("resolving slow.test")
    assert leaf.run_admin("site", "list").stdout.startswith("NAME")
    broker.stop(0)


def test_reports_dns_timeout(federation):
    env = {"FEDMQ_ADDRESS": "slow.test:1", **make_fault_environment("dns")}
    assert "no response from DNS" in federation.run_admin("status", env=env, code=1).stderr
