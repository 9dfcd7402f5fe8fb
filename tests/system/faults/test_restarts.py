"""Recovery of a broker after it is killed or stopped."""

import os
import signal

import pytest
from rounds import (
    CHUNKED_BYTES,
    INLINE_BYTES,
    assert_finished,
    assert_saved,
    run_round,
    send_reply,
    start_job,
    wait_for_job_end,
    wait_for_site_status,
)

from support import FEDMQ, wait_until

GRACE_PERIOD_S = 30  # Kubernetes' default delay between SIGTERM and SIGKILL


def wait_for_saved_round(federation, round_number):
    wait_until(
        lambda: federation.get_status()["jobs"][0].get("saved_round") == round_number,
        "the checkpoint",
    )


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("model_bytes", [INLINE_BYTES, CHUNKED_BYTES])
@pytest.mark.parametrize("trainable", [None, ["w"]])
def test_sites_do_not_retrain_open_round(
    federation, connect, signal_number, model_bytes, trainable
):
    broker = start_job(federation, model_bytes, rounds=3, trainable=trainable)
    a, b, c = map(connect, "abc")
    run_round(a, b, c)
    wait_for_saved_round(federation, 1)
    run_round(a)
    tasks = {"b": b.next_task(), "c": c.next_task()}
    broker.signal(signal_number)
    broker.wait(code=None)
    broker.restart()
    for site, task in tasks.items():
        send_reply(task, site)
    assert run_round(a, b, c) == 3
    assert_finished(federation, "abc", "abc", "abc")


def test_resends_upload_interrupted_by_kill(federation, make_proxy, connect, threads):
    broker = start_job(federation, min_sites=1)
    proxy = make_proxy(federation)
    a = connect("a", via=proxy)
    proxy.bulk.up.add_trigger(CHUNKED_BYTES // 2, lambda _: broker.kill())
    round_future = threads.submit(run_round, a)
    broker.wait(code=-signal.SIGKILL).restart()
    round_future.result()
    assert a.next_task() is None
    assert_finished(federation, "a")


def test_ignores_result_based_on_unsaved_model(federation, connect):
    broker = start_job(federation, min_sites=2, rounds=2, checkpoint_every=0)
    a, b = connect("a"), connect("b")
    for worker in a, b:
        task = worker.next_task()
        task.reply({"w": task.params["w"] + 100})
    assert run_round(a) == 2
    stale_task = b.next_task()
    broker.restart()
    send_reply(stale_task, "b")
    assert [run_round(a, b), run_round(a, b)] == [1, 2]
    assert_finished(federation, "ab", "ab")


@pytest.mark.parametrize("direction", ["up", "down"])
def test_sigterm_saves_and_exits_despite_stalled_connections(
    federation, make_proxy, connect, threads, direction
):
    model_bytes = 8 << 20
    broker = start_job(federation, model_bytes, min_sites=1, rounds=2, checkpoint_every=0)
    proxy = make_proxy(federation)
    a = connect("a", via=proxy)
    run_round(a)
    stream = getattr(proxy.bulk, direction)
    stream.add_trigger(model_bytes // 2, lambda _: proxy.stall())
    round_future = threads.submit(run_round, a)
    wait_until(lambda: stream.byte_count >= 1.5 * model_bytes, "the stall")
    broker.signal(signal.SIGTERM)
    broker.wait(timeout=GRACE_PERIOD_S / 3)
    assert_saved(federation, "a")
    proxy.resume()
    broker.restart()
    assert round_future.result() == 2
    assert_finished(federation, "a", "a")


def test_site_disconnected_at_job_end_receives_end_message(
    federation, make_proxy, connect, threads
):
    broker = start_job(federation, min_sites=1)
    proxy = make_proxy(federation)
    a = connect("a", via=proxy)
    proxy.bulk.up.add_trigger(CHUNKED_BYTES, lambda _: proxy.control.down.stall())
    round_future = threads.submit(run_round, a)
    assert_finished(federation, "a")
    broker.restart()
    proxy.disconnect()
    proxy.resume()
    round_future.result()
    assert a.next_task() is None


def test_broker_continues_after_sigstop(federation, connect, caplog):
    federation.configure(heartbeat="200ms")
    broker = start_job(federation, min_sites=2)
    a, b = connect("a"), connect("b")
    run_round(a)
    wait_for_site_status(federation, "b", lambda site: site["phase"] == "download")
    broker.signal(signal.SIGSTOP)
    wait_until(lambda: caplog.text.count("no response") == 2, "the sites' heartbeat timeouts")
    broker.signal(signal.SIGCONT)
    run_round(b)
    assert_finished(federation, "ab")


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.fixture
def broker_stopped_in_round_3(federation, connect):
    broker = start_job(federation, min_sites=1, rounds=3)
    a = connect("a")
    for round_number in 1, 2:
        run_round(a)
        wait_for_saved_round(federation, round_number)
    broker.stop(code=0)
    a.close()
    return broker


@pytest.mark.parametrize(
    "corrupt_file", [flip_last_bit, lambda path: os.truncate(path, 100), os.remove]
)
def test_corrupt_checkpoint_falls_back_to_previous(
    federation, connect, broker_stopped_in_round_3, corrupt_file
):
    corrupt_file(federation.directory / "jobs/job/model.safetensors")
    broker_stopped_in_round_3.restart().wait_for_output(
        "warning: .*the previous checkpoint, of round 1$"
    )
    a = connect("a")
    assert [run_round(a), run_round(a)] == [2, 3]
    assert_finished(federation, "a", "a", "a")


def test_job_fails_until_valid_checkpoint_is_restored(
    federation, connect, broker_stopped_in_round_3
):
    latest = federation.directory / "jobs/job/model.safetensors"
    backup = latest.read_bytes()
    flip_last_bit(latest)
    flip_last_bit(latest.with_suffix(".safetensors.previous"))
    broker_stopped_in_round_3.restart()
    assert "no usable checkpoint is left" in wait_for_job_end(federation)["error"]
    latest.write_bytes(backup)
    wait_until(lambda: federation.get_status()["jobs"][0]["state"] == "failed", "the failure")
    federation.run_admin("resume", "job")
    assert run_round(connect("a")) == 3
    assert_finished(federation, "a", "a", "a")


def test_rejects_second_broker_on_state_directory(federation, processes, reserve_port, connect):
    start_job(federation, min_sites=1)
    task = connect("a").next_task()
    other_address = f"127.0.0.1:{reserve_port()}"
    second_broker = processes.run(
        FEDMQ, "broker", federation.directory, "--listen", other_address, code=1
    )
    assert "another broker" in second_broker.stderr
    send_reply(task, "a")
    assert_finished(federation, "a")
