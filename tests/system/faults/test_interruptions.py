"""A suspended broker, and admin calls that a signal interrupts."""

import contextlib
import signal
import threading
import time

import numpy as np
import pytest
from rounds import (
    CHUNKED_BYTES,
    INLINE_BYTES,
    assert_finished,
    make_ramp_model,
    send_reply,
    start_job,
    wait_for_job_end,
)


@pytest.mark.parametrize(
    ("model_bytes", "heartbeat"),
    [(INLINE_BYTES, "5s"), (CHUNKED_BYTES, "5s"), (CHUNKED_BYTES, "200ms")],
    ids=["message", "chunks", "reconnection"],
)
def test_suspension_does_not_count_toward_round_timeout(
    federation, connect, threads, model_bytes, heartbeat
):
    federation.configure(heartbeat=heartbeat)
    broker = start_job(federation, model_bytes, min_sites=2, round_timeout="2s")
    workers = {site: connect(site) for site in "ab"}
    tasks = {site: worker.next_task() for site, worker in workers.items()}
    broker.signal(signal.SIGSTOP)
    replies = [threads.submit(send_reply, task, site) for site, task in tasks.items()]
    time.sleep(2.5)
    broker.signal(signal.SIGCONT)
    for future in replies:
        future.result()
    assert_finished(federation, "ab")


def test_round_timeout_still_expires_after_a_suspension(federation, connect):
    broker = start_job(federation, min_sites=1, round_timeout="500ms")
    connect("a").next_task()
    broker.signal(signal.SIGSTOP)
    time.sleep(0.5)
    broker.signal(signal.SIGCONT)
    assert wait_for_job_end(federation)["state"] == "failed"


@contextlib.contextmanager
def expect_interrupt(after_seconds):
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    timer = threading.Timer(after_seconds, signal.raise_signal, [signal.SIGUSR1])
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR1, previous_handler)


def test_interrupted_wait_does_not_consume_submit_response(federation, make_proxy):
    import fedmq

    start_job(federation, INLINE_BYTES).wait_for_output("waiting for 3 sites")
    proxy = make_proxy(federation)
    with fedmq.Admin(federation.admin_kit, address=proxy.address) as admin:
        with expect_interrupt(after_seconds=0.3):
            admin.wait("job")
        # The broker responds to the abandoned request during the upload.
        proxy.bulk.up.add_trigger(
            CHUNKED_BYTES // 2, lambda _: federation.run_admin("abort", "job")
        )
        admin.submit(
            {"name": "other", "rounds": 1, "min_sites": 1}, {"w": make_ramp_model(CHUNKED_BYTES)}
        )
        np.testing.assert_array_equal(admin.fetch("other")["w"], make_ramp_model(CHUNKED_BYTES))


def test_admin_call_succeeds_after_interrupted_reconnection(federation, threads):
    import fedmq

    broker = start_job(federation, INLINE_BYTES)
    broker.wait_for_output("waiting for 3 sites")
    with fedmq.Admin(federation.admin_kit) as admin:
        broker.kill()
        with pytest.raises(fedmq.Error):
            admin.status()
        with expect_interrupt(after_seconds=0.3):
            admin.status()
        federation.start_broker()
        status = threads.submit(admin.status).result(timeout=20)
    assert [job["name"] for job in status["jobs"]] == ["job"]
