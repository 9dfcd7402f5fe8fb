"""fedmq xgboost, against real XGBoost with its stock server, and against a real gRPC client."""

import json
import socket
import subprocess

import grpc
import numpy as np
import pytest

from support import FEDMQ, ROOT, require_command
from support.fault_proxy import ProxyPort
from support.xgboost import FEDERATED, create_network_namespace, get_python_command

EXAMPLE = ROOT / "examples/xgboost/train.py"
CONFIG = {"rounds": 8, "params": {"objective": "binary:logistic", "max_depth": 3}}
STOCK_SERVER = "import xgboost.federated as f; f.run_federated_server(3, 9091)"
OUTPUT_STEMS = [f"{split}-{rank}" for split in ("rows", "columns") for rank in range(3)]


def start_job(federation, **settings):
    job = federation.write_job(workflow="collective", model=None, rounds=None, **settings)
    return federation.start_broker(job, exit_when_done=True)


def start_bridge(federation, site, *arguments, **options):
    return federation.start_site(site, FEDMQ, "xgboost", "--job", "job", *arguments, **options)


def train_with_stock_server(processes, directory):
    directory.mkdir()
    network = create_network_namespace(processes)
    server = processes.start(*network, *get_python_command(FEDERATED), "-c", STOCK_SERVER)
    env = {
        "FEDERATED_SERVER_ADDRESS": "127.0.0.1:9091",
        "FEDERATED_WORLD_SIZE": 3,
        "FEDMQ_CONFIG": json.dumps(CONFIG),
        "no_grpc_proxy": "127.0.0.1",
    }
    ranks = [
        processes.start(
            *network,
            *get_python_command(FEDERATED),
            EXAMPLE,
            env={**env, "FEDERATED_RANK": rank},
            cwd=directory,
        )
        for rank in range(3)
    ]
    for rank in ranks:
        rank.wait(timeout=300)
    server.kill()
    return directory


def train_with_broker(federation, site_b_env):
    broker = start_job(federation, config=CONFIG)
    sites = [
        start_bridge(
            federation,
            site,
            "--",
            *get_python_command(FEDERATED),
            EXAMPLE,
            cwd=federation.directory,
            env=env,
        )
        for site, env in {"a": {}, "b": site_b_env, "c": {}}.items()
    ]
    for process in *sites, broker:
        process.wait(timeout=300)
    for split in "rows", "columns":
        assert float(sites[0].wait_for_output(f"split by {split}: test accuracy (.*)")[1]) > 0.92
    return federation.directory


@pytest.mark.timeout(600)
def test_training_matches_stock_server_and_is_reproducible_across_disconnects(
    make_federation, make_proxy, processes, tmp_path, reserve_port
):
    stock = train_with_stock_server(processes, tmp_path / "stock")
    first = train_with_broker(
        make_federation(), {"https_proxy": f"http://127.0.0.1:{reserve_port()}"}
    )
    federation = make_federation()
    proxy = make_proxy(federation)
    proxy.control.down.add_trigger(20_000, ProxyPort.disconnect)
    proxy.control.up.add_trigger(40_000, ProxyPort.disconnect)
    proxy.bulk.up.add_trigger(300_000, lambda _: proxy.disconnect())
    second = train_with_broker(federation, {"FEDMQ_ADDRESS": proxy.address})

    assert proxy.control.connection_count >= 4
    for name in OUTPUT_STEMS:
        np.testing.assert_allclose(
            np.load(first / f"{name}.npy"), np.load(stock / f"{name}.npy"), atol=1e-6
        )
        assert (first / f"{name}.json").read_bytes() == (second / f"{name}.json").read_bytes()


def test_passes_oversized_config_as_file(federation, tmp_path):
    config = {"text": "x" * 200_000}
    broker = start_job(federation, min_sites=2, config=config)
    (tmp_path / "scratch").mkdir()
    command = "--", "sh", "-c", 'cat "$FEDMQ_CONFIG_FILE"'
    sites = [
        start_bridge(federation, site, *command, env={"TMPDIR": tmp_path / "scratch"})
        for site in "ab"
    ]
    assert [json.loads(site.wait().stdout) for site in sites] == [config, config]
    broker.wait()
    assert list((tmp_path / "scratch").iterdir()) == []


def encode_varint(number):
    number %= 1 << 64
    return (
        bytes([number])
        if number < 128
        else bytes([number % 128 + 128]) + encode_varint(number >> 7)
    )


def encode_request(sequence, rank, values, *numbers):
    fields = [
        b"\x08",
        encode_varint(sequence),
        b"\x10",
        encode_varint(rank),
        b"\x1a",
        encode_varint(len(values)),
    ]
    extras = [
        encode_varint(8 * key) + encode_varint(number) for key, number in enumerate(numbers, 4)
    ]
    return b"".join([*fields, values, *extras])


def encode_reply(values):
    return b"\x0a" + encode_varint(len(values)) + values if values else b""


class Client:
    def __init__(self, port):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port}", options)
        self.port = port

    def start(self, method, message):
        stub = self.channel.unary_unary(f"/xgboost.collective.federated.Federated/{method}")
        return stub.future(message, timeout=60, wait_for_ready=True)

    def get_error(self, method, message):
        error = self.start(method, message).exception()
        return f"{error.code().name}: {error.details()}"


@pytest.fixture
def two_ranks(federation, reserve_port):
    """Yields the broker, the bridges of two ranks, and a client for each bridge."""
    broker = start_job(federation, min_sites=2)
    ports = {site: reserve_port() for site in "ab"}
    bridges = [start_bridge(federation, s, "--listen", f"127.0.0.1:{p}") for s, p in ports.items()]
    for bridge in bridges:
        bridge.wait_for_output("rank . of 2")
    clients = [Client(port) for port in ports.values()]
    yield broker, bridges, clients
    for client in clients:
        client.channel.close()


def test_rejects_connection_from_other_user(two_ranks):
    as_nobody = "setpriv", "--reuid=65534"
    require_command(*as_nobody, "true")
    _, bridges, clients = two_ranks
    listen = f"cat </dev/tcp/127.0.0.1/{clients[0].port}"
    result = subprocess.run([*as_nobody, "bash", "-c", listen], capture_output=True, timeout=30)
    assert (result.returncode, result.stdout) == (0, b"")
    bridges[0].wait_for_output("run XGBoost as the same user")
    calls = [c.start("Allgather", encode_request(0, rank, b"x")) for rank, c in enumerate(clients)]
    assert [call.result() for call in calls] == [encode_reply(b"xx")] * 2


def test_every_method_and_dtype_returns_exact_reply_despite_invalid_connections(two_ranks):
    broker, bridges, clients = two_ranks
    invalid_connections = [
        socket.create_connection(("127.0.0.1", clients[0].port)) for _ in range(20)
    ]
    invalid_connections[-1].sendall(b"GET / HTTP/1.1\r\n\r\n" * 4)
    invalid_connections[-2].sendall(b"PRI * HTTP/2.0")
    large = np.random.default_rng(1).bytes(1_500_000)
    calls = [
        ("Allgather", [b"ab", b"cd"], (), b"abcd"),
        ("Allgather", [b"", b""], (), b""),
        ("AllgatherV", [b"x", large], (), b"x" + large),
        ("Broadcast", [b"", large], (1,), large),
    ]
    types = ["f2", "f4", "f8", None, "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
    ufuncs = [np.maximum, np.minimum, np.add, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
    for number, dtype in enumerate(types):
        for operation, ufunc in enumerate(ufuncs[: 0 if not dtype else 3 if number < 3 else 6]):
            parts = [np.array(values).astype(dtype) for values in ([-3, 5], [6, 3])]
            sent = [part.tobytes() for part in parts]
            calls.append(("Allreduce", sent, (number, operation), ufunc(*parts).tobytes()))

    assert clients[0].get_error("Gossip", b"").startswith("UNIMPLEMENTED")
    for message, cause in [
        (b"\xff", "malformed"),
        (encode_request(0, 0, bytes(16), 3, 2), "type 3"),
        (encode_request(0, 0, b"abc", 1, 2), "not a multiple"),
    ]:
        error = clients[0].get_error("Allreduce", message)
        assert error.startswith("INVALID_ARGUMENT") and cause in error
    for sequence, (method, sent, numbers, expected) in enumerate(calls):
        futures = [
            client.start(method, encode_request(sequence, rank, sent[rank], *numbers))
            for rank, client in enumerate(clients)
        ]
        assert [future.result() for future in futures] == [encode_reply(expected)] * 2
    second = Client(clients[0].port)
    error = second.get_error("Allgather", encode_request(0, 0, b""))
    assert error.startswith("FAILED_PRECONDITION") and "another process" in error
    for client in *clients, second:
        client.channel.close()
    for process in *bridges, broker:
        process.wait()
    for connection in invalid_connections:
        connection.close()


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (encode_request(0, 1, b"abc"), "the ranks disagree on operation 0"),
        (encode_request(0, 0, b"ab"), "site b (rank 1) calls with the invalid rank 0"),
        (encode_request(5, 1, b"ab"), "site b (rank 1) failed with exit code 1"),
    ],
)
def test_invalid_call_fails_at_every_rank(two_ranks, message, text):
    broker, bridges, (valid_client, invalid_client) = two_ranks
    pending_call = valid_client.start("Allgather", encode_request(0, 0, b"ab"))
    assert invalid_client.get_error("Allgather", message).startswith("ABORTED")
    assert pending_call.exception().code() == grpc.StatusCode.ABORTED
    assert text in pending_call.exception().details()
    valid_client.channel.close()
    invalid_client.channel.close()
    assert text in broker.wait(code=1).stderr
    for bridge in bridges:
        bridge.wait(code=1)


def test_disconnect_during_call_fails_job(federation, two_ranks):
    broker, bridges, (client, _) = two_ranks
    call = client.start("Allgather", encode_request(0, 0, b"ab"))
    while federation.get_status("job")["jobs"][0]["sites"][0]["phase"] != "waiting":
        assert not call.done()
    client.channel.close()
    assert "site a (rank 0) failed" in broker.wait(code=1).stderr
    assert "in the middle of a call" in bridges[0].wait(code=1).stderr


@pytest.mark.parametrize(
    ("command", "text"),
    [
        (["sh", "-c", "exit 3"], "site b (rank 1) failed with exit code 3"),
        (["./missing"], "site b (rank 1) could not start, with exit code 101"),
    ],
)
def test_failed_command_stops_commands_of_other_ranks(federation, command, text):
    broker = start_job(federation, min_sites=2)
    other = start_bridge(federation, "a", "--", "sh", "-c", "trap 'echo stopped' TERM; sleep 60")
    start_bridge(federation, "b", "--", *command).wait(code=1)
    assert text in broker.wait(code=1).stderr
    assert text in other.wait(code=1).stderr
    assert other.stdout == "stopped\n"


def test_listens_only_on_loopback(federation, fedmq):
    result = fedmq(
        "xgboost", "--kit", federation.get_kit_path("a"), "--listen", "0.0.0.0:9091", code=2
    )
    assert "not an IPv4 loopback address" in result.stderr
