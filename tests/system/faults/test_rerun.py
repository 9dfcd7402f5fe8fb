"""`fedmq broker --job --exit-when-done`: its exit code, and running it again."""

import signal

import numpy as np
import pytest
from rounds import assert_finished, assert_saved, make_ramp_model, run_round, send_reply

MODEL_BYTES = 64


def start_broker(federation, job):
    return federation.start_broker(job, exit_when_done=True)


def write_job(federation, **settings):
    federation.write_model({"w": make_ramp_model(MODEL_BYTES)})
    return federation.write_job(min_sites=1, **settings)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("has_job_option", [True, False])
def test_signal_before_the_end_exits_with_1(federation, connect, signal_number, has_job_option):
    job = write_job(federation, rounds=2)
    broker = start_broker(federation, job if has_job_option else None)
    if not has_job_option:
        federation.run_admin("submit", job)
    site = connect("a")
    run_round(site)
    task = site.next_task()
    broker.signal(signal_number)
    assert "stopped before the job had ended" in broker.wait(code=1).stderr
    assert_saved(federation, "a")
    broker.restart()
    send_reply(task, "a")
    broker.wait(code=0)
    assert_finished(federation, "a", "a")


@pytest.mark.parametrize(
    "changed",
    [
        {"w": make_ramp_model(MODEL_BYTES) + 1},
        {"v": make_ramp_model(MODEL_BYTES)},
        {"w": make_ramp_model(MODEL_BYTES).reshape(2, -1)},
    ],
)
def test_unfinished_job_rejects_a_changed_model(federation, connect, changed):
    job = write_job(federation, rounds=3)
    broker = start_broker(federation, job)
    site = connect("a")
    run_round(site)
    run_round(site)
    task = site.next_task()
    broker.stop(code=1)
    path = federation.write_model(changed)
    assert f"another initial model than {path}" in broker.restart().wait(code=1).stderr
    path.unlink()
    broker.restart()
    send_reply(task, "a")
    broker.wait(code=0)
    assert_finished(federation, "a", "a", "a")


@pytest.mark.parametrize("has_checksums", [True, False], ids=["current", "from-0.1.0"])
def test_finished_evaluation_is_not_printed_for_another_model(federation, connect, has_checksums):
    for name in "old", "new":
        federation.write_model({"w": np.zeros(1)}, f"{name}.safetensors")
    models = {"old": "old.safetensors", "new": "new.safetensors"}
    job = write_job(federation, workflow="evaluate", rounds=None, model=None, models=models)
    broker = start_broker(federation, job)
    site = connect("a")
    for _ in models:
        site.next_task().reply(metrics={"score": 0.25})
    table = broker.wait().stdout
    if not has_checksums:
        (federation.directory / "jobs/job/initial.json").unlink()

    unchanged = start_broker(federation, job).wait()
    assert "job job had already finished" in unchanged.stderr
    assert unchanged.stdout == table

    path = federation.write_model({"w": np.ones(1)}, "new.safetensors")
    changed = start_broker(federation, job).wait(code=1)
    assert f"another initial model than {path}" in changed.stderr
    assert changed.stdout == ""
