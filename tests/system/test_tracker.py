"""fedmq tracker, with real XGBoost workers, and with mock workers for the error cases."""

import json
import socket
import struct

import pytest

from support import FEDMQ, ROOT
from support.xgboost import NEWEST, OLDEST, create_network_namespace, get_python_command

WORKERS = ROOT / "tests/system/programs/rabit_workers.py"
MAGIC = struct.pack("i", 0xFF99)


def start_tracker(processes, worker_count, port, *options, network=()):
    listen = f"127.0.0.1:{port}"
    tracker = processes.start(
        *network, FEDMQ, "tracker", "--workers", worker_count, "--listen", listen, *options
    )
    tracker.wait_for_output("waiting for")
    return tracker


def assert_trained(output, worker_count):
    *lines, codes = (line for line in output.splitlines() if line.startswith(("{", "codes")))
    assert codes == f"codes {[0] * worker_count}"
    reports = sorted(map(json.loads, lines), key=lambda report: report["rank"])
    assert [report["task"] for report in reports] == sorted(range(worker_count), key=str)
    assert {report["total"] for report in reports} == {worker_count * (worker_count + 1) // 2}
    assert len({report["model"] for report in reports}) == 1
    assert reports[0]["accuracy"] > 0.9


@pytest.mark.parametrize("worker_count", [2, 16])
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_real_workers_train(processes, version, worker_count):
    network = create_network_namespace(processes)
    tracker = start_tracker(processes, worker_count, 9091, network=network)
    workers = processes.run(*network, *get_python_command(version), WORKERS, 9091, worker_count)
    assert_trained(workers.stdout, worker_count)
    assert "WARNING" not in workers.stdout + workers.stderr
    assert sorted(tracker.wait().stdout.splitlines()) == sorted(
        f"hello from {task}" for task in range(worker_count)
    )


@pytest.mark.parametrize(
    ("version", "fault", "text"), [(NEWEST, "fail", "failed"), (OLDEST, "die", "died")]
)
def test_stops_workers_on_failure_and_accepts_restart(processes, version, fault, text):
    network = create_network_namespace(processes)
    tracker = start_tracker(processes, 3, 9091, network=network)
    command = [*network, *get_python_command(version), WORKERS, 9091, 3]
    assert "codes [255, 9, 255]" in processes.run(*command, fault, timeout=40).stdout
    assert f'rank 1 (task "1" at 127.0.0.1) {text}' in tracker.stderr
    assert_trained(processes.run(*command).stdout, 3)
    tracker.wait()


def encode_message(**fields):
    text = json.dumps(fields).encode()
    return struct.pack("i", len(text)) + text


def read_message(connection):
    (length,) = struct.unpack("i", connection.recv(4, socket.MSG_WAITALL))
    return json.loads(connection.recv(length, socket.MSG_WAITALL))


class MockWorker:
    def __init__(self, port, task, host="127.0.0.1"):
        self.port, self.task, self.host, self.rank = port, task, host, -1
        self.error_listener = socket.create_server((host, 0))
        self.error_listener.settimeout(60)
        self.start = self.send_command(
            -1, cmd=1, port=4000, error_port=self.error_listener.getsockname()[1]
        )
        self.world_size = read_message(self.start)["world_size"]

    def send_command(self, world_size, **command):
        connection = socket.create_connection(("127.0.0.1", self.port), 60, (self.host, 0))
        connection.settimeout(None)
        greeting = encode_message(rank=self.rank, task_id=self.task, world_size=world_size)
        connection.sendall(MAGIC + greeting + encode_message(**command))
        assert connection.recv(4) == MAGIC
        return connection

    def join(self):
        self.successor = read_message(self.start)
        self.rank = (self.successor["rank"] - 1) % self.world_size
        return self.rank

    def shut_down(self):
        self.send_command(self.world_size, cmd=2).close()


@pytest.mark.parametrize(("order", "ranks"), [("host", [2, 1, 0]), ("task", [0, 2, 1])])
def test_orders_ring_despite_invalid_connections(processes, reserve_port, order, ranks):
    port = reserve_port()
    tracker = start_tracker(processes, 3, port, "--sort-by", order)
    invalid_messages = [
        b"GET / HTTP/1.1\r\n",
        MAGIC + b"\xff" * 4,
        MAGIC + encode_message(rank="x"),
        MAGIC + b"\t",
    ]
    invalid_connections = [socket.create_connection(("127.0.0.1", port)) for _ in range(300)]
    for connection, text in zip(reversed(invalid_connections), invalid_messages, strict=False):
        connection.sendall(text)
    MockWorker(port, "disconnecting").start.close()
    tracker.wait_for_output("disconnected before the start")

    tasks_and_hosts = [("1", "127.0.0.3"), ("2", "127.0.0.2"), ("10", "127.0.0.2")]
    workers = [MockWorker(port, task, host) for task, host in tasks_and_hosts]
    assert [worker.join() for worker in workers] == ranks
    ring = sorted(workers, key=lambda worker: worker.rank)
    assert [worker.successor["host"] for worker in ring] == [
        worker.host for worker in ring[1:] + ring[:1]
    ]
    for worker in workers:
        worker.shut_down()
    tracker.wait()


def test_reports_and_stops_worker_that_does_not_shut_down(processes, reserve_port):
    port = reserve_port()
    tracker = start_tracker(processes, 2, port, "--timeout", "2s")
    workers = [MockWorker(port, task) for task in "ab"]
    assert [worker.join() for worker in workers] == [0, 1]
    for _ in range(2):
        workers[0].shut_down()
    assert 'rank 1 (task "b" at 127.0.0.1) did not shut down' in tracker.wait(code=1).stderr
    assert workers[1].error_listener.accept()[0].recv(4) == struct.pack("i", 1)


def test_times_out_waiting_for_workers(processes, reserve_port):
    tracker = start_tracker(processes, 2, reserve_port(), "--timeout", "100ms")
    assert "fewer than 2 workers started" in tracker.wait(code=1).stderr


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--workers", "0"], "--workers must be at least 1"),
        (["--workers", "two"], "--workers must be a whole number"),
        (["--workers", "2", "--sort-by", "age"], "must be host or task"),
    ],
)
def test_rejects_invalid_options(fedmq, reserve_port, options, text):
    result = fedmq("tracker", "--listen", f"127.0.0.1:{reserve_port()}", *options, code=2)
    assert text in result.stderr
