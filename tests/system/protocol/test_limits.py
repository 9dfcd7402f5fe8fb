"""Exceeding a limit of docs/limits.md gives an error that names the limit, and the job
continues."""

import json

import numpy as np

from support import wire, zmtp


def test_limits_message_size(harness):
    a = harness.join_job("a")
    a.send("ticket", padding=bytes((16 << 20) - 64), x=[[[[[[[[[[[[[[[0]]]]]]]]]]]]]]])
    a.receive("ticket")

    for channel, limit_bytes in (0, 16 << 20), (1, 1 << 20):
        peer = harness.open_raw_connection(channel)
        peer.socket.sendall(bytes([zmtp.LONG]) + (limit_bytes + 1024).to_bytes(8, "big"))
        assert peer.is_disconnected(10)  # on the frame header, before any of the body
    harness.assert_round_succeeds()


def test_limits_tensors_and_model_size(harness):
    admin = harness.join_job("admin", kind="admin")
    for keys, cause in [
        ({"tensors": [0] * 250_001}, "250001 tensors are more than the limit of 250000"),
        ({"tensors": [["n" * 4097, "U8"]]}, "4097 bytes; the limit is 4096"),
        ({"tensors": [["w", "U8", *[1] * 33]]}, "33 dimensions; the limit is 32"),
        ({"tensors": [[f"{n:4096}", "U8"] for n in range(3100)]}, "limit of 12 MiB"),
        ({"tensors": [["w", "U8", (1 << 40) + 1]]}, "limit of 1024 GiB"),
        ({"tensors": [["w", "F64", 1 << 62, 1 << 62]]}, "limit of 1024 GiB"),
        ({"tensors": [["v", "U8", 1 << 40], ["w", "U8", 1]]}, "limit of 1024 GiB"),
        ({"metadata": json.dumps({"k": "v" * (1 << 20)})}, "1048576"),
    ]:
        reply = admin.call("put", transfer=1, window=wire.WINDOW, **keys)
        assert reply["code"] == wire.INVALID
        assert cause in reply["text"]
    settings = json.dumps({"name": "big", "config": {"k": "v" * (1 << 20)}})
    reply = admin.call("check", settings=settings)
    assert reply["code"] == wire.INVALID
    assert "1048576" in reply["text"]
    harness.assert_round_succeeds()


def test_limits_metric_count_and_name_length(harness):
    b = harness.join_job("b")
    for metrics in {str(n): n for n in range(1025)}, {"n" * 256: 1}:
        a = harness.join_job("a")
        with wire.expect_close(wire.INVALID, "at most 1024 numbers, with names of at most 255"):
            a.send_result(a.receive_task(), harness.get_expected_bytes(1000), metrics=metrics)
    a = harness.join_job("a")
    max_metrics = {f"{n:255}": n for n in range(1024)}
    assert "code" not in a.send_result(
        a.receive_task(), harness.get_expected_bytes(1), metrics=max_metrics
    )
    harness.complete_task(b, b.receive_task(), 3)
    harness.assert_model(2)


def test_rejects_result_larger_than_memory(harness):
    controller = harness.join_job("admin", kind="controller", job="free")
    a = harness.join_job("a", job="free")
    a.receive("joined")
    controller.receive("sites")
    controller.send("start", task=1, name="t", max_weight=1, targets=["a"], ignore_errors=True)
    verdict = a.send_result(
        a.receive_task(), b"", tensors=[["w", "U8", 1 << 40]], transfer=1, window=wire.WINDOW
    )
    assert verdict["code"] == wire.REFUSED
    assert "exceed a quarter of the broker's memory" in verdict["text"]


def test_limits_connections_per_site(harness):
    for _ in range(128):
        harness.join_job("a", kind="admin")
    with wire.expect_close(wire.DENIED, "at most 128 connections"):
        harness.join_job("a", kind="admin")
    assert "json" in harness.join_job("b", kind="admin").call("status")


def test_limits_site_count(fedmq, tmp_path):
    sites = ",".join("a" * 50_001)  # longer names would not fit in one argument
    assert "50000" in fedmq("init", tmp_path / "federation", "--sites", sites, code=1).stderr
    assert not (tmp_path / "federation" / "admin.kit").exists()


def test_limits_job_count(federation):
    for index in range(1000):  # an unreadable record counts as a failed job
        directory = federation.directory / "jobs" / f"job-{index}"
        directory.mkdir(parents=True)
        (directory / "job.json").touch()
    federation.write_model({"w": np.zeros(1, np.float32)})
    federation.start_broker()
    job = federation.write_job()
    assert "1000 jobs, which is the limit" in federation.run_admin("submit", job, code=1).stderr
    federation.run_admin("delete", "job-7")
    federation.run_admin("submit", job)
