"""A site that cannot connect reports the cause."""

import re
import resource

import msgpack
import pytest
import zmq

import fedmq
from support import FEDMQ, wire


def get_connect_error(error_class, kit, **options):
    with pytest.raises(error_class) as raised:
        fedmq.Worker(kit, **options)
    return str(raised.value)


def copy_kit_line(source_kit, key, kit):
    """Replaces the line of `key` in `kit` with the line from `source_kit`."""
    line = re.compile(f"{key} = .*")
    kit.write_text(line.sub(lambda _: line.search(source_kit.read_text())[0], kit.read_text()))
    return kit


def test_reports_that_nothing_listens(federation):
    cause = get_connect_error(fedmq.Unreachable, federation.get_kit_path("a"), connect_timeout=1)
    assert f"{federation.address}: nothing is listening there" in cause


def test_reports_rejected_site_key(make_federation):
    federation, other_federation = make_federation(), make_federation()
    federation.start_broker()
    kit = copy_kit_line(
        federation.get_kit_path("a"), "broker-key", other_federation.get_kit_path("a")
    )
    assert "refused this kit's key" in get_connect_error(
        fedmq.Denied, kit, address=federation.address
    )


def test_reports_wrong_broker_key(make_federation):
    federation, other_federation = make_federation(), make_federation()
    federation.start_broker()
    assert ": wrong broker key" in get_connect_error(
        fedmq.Denied, other_federation.get_kit_path("a"), address=federation.address
    )


def test_distinguishes_proxy_without_backend_from_wrong_key(federation, make_proxy):
    proxy = make_proxy(federation)
    with pytest.raises(fedmq.Unreachable, match="or that is not a fedmq broker"):
        fedmq.Worker(federation.get_kit_path("a"), address=proxy.address, connect_timeout=3)


def test_distinguishes_connection_limit_from_wrong_key(federation):
    broker = federation.start_broker()
    default_limits = resource.prlimit(broker.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, (128, default_limits[1]))
    cause = get_connect_error(fedmq.Unreachable, federation.get_kit_path("a"), connect_timeout=3)
    assert "too many connections" in cause


def test_reports_protocol_version_mismatch(federation):
    """The broker's side is covered by test_rejects_invalid_hello."""
    text = "the broker speaks protocol version 2, and this client version 1"
    with zmq.Context.instance().socket(zmq.ROUTER) as newer_broker:
        newer_broker.linger, newer_broker.rcvtimeo, newer_broker.curve_server = 0, 60_000, True
        newer_broker.curve_secretkey = wire.read_kit(federation.directory / "broker.key")[
            "secret-key"
        ]
        newer_broker.bind(f"tcp://{federation.address}")
        site = federation.start_site("a", FEDMQ, "worker", "--", "true")
        routing_id, hello = newer_broker.recv_multipart()
        assert msgpack.unpackb(hello)["version"] == 1
        newer_broker.send_multipart([routing_id, wire.pack_message("close", code=1, text=text)])
        assert text in site.wait(code=1).stderr
