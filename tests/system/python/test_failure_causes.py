"""The errors that sites receive when a job fails, no job is running, or a kit is in use."""

import json

import numpy as np
import pytest

import fedmq
from support import wait_until

SECRET = "0.123456"
MODEL = {"w": np.zeros(2)}


def get_site_error(worker, expected_type=fedmq.JobFailed):
    with pytest.raises(expected_type) as raised:
        worker.next_task(20)
    return str(raised.value)


@pytest.mark.core
def test_sites_get_only_the_type_of_a_controller_exception(harness):
    def run(controller):
        controller.wait_for_sites(1)
        raise ValueError(f"site b sent {SECRET}")

    expected = "job job failed: its controller raised ValueError"
    worker = harness.connect_worker("a")
    with pytest.raises(ValueError, match=SECRET):
        harness.run_controller(run)
    assert get_site_error(worker) == expected
    harness.broker.restart()
    assert get_site_error(harness.connect_worker("c")) == expected
    assert (
        harness.connect_admin().status()["jobs"][0]["error"] == f"ValueError: site b sent {SECRET}"
    )


def test_sites_do_not_get_the_error_text_of_a_c_controller(harness):
    class Controller(fedmq.ModelController):
        def run(self):
            raise NotImplementedError

        def _on_run(self, pointer, err):
            """Emulates the `run` callback of a C controller, which sets `err` and returns false."""
            err.text = SECRET.encode()
            return False

    with pytest.raises(fedmq.JobFailed, match=SECRET):
        Controller(harness.federation.admin_kit, "job").start()
    assert get_site_error(harness.connect_worker("a")) == "job job failed: its controller failed"
    assert harness.connect_admin().status()["jobs"][0]["error"] == SECRET


def test_sites_get_complete_panic_reason(harness):
    def run(controller):
        controller.wait_for_sites(1)
        controller.panic("diverged; left out the last round")

    worker = harness.connect_worker("a")
    with pytest.raises(fedmq.JobFailed):
        harness.run_controller(run)
    assert get_site_error(worker) == "job job failed: diverged; left out the last round"


def test_sites_do_not_get_the_error_of_another_site(harness):
    harness.connect_admin().submit({"name": "job", "rounds": 1, "min_sites": 2}, MODEL)
    a, b = harness.connect_workers("ab")
    b.next_task(20).fail(SECRET)
    a.next_task(20).reply(MODEL)
    cause = "round 1: 1 of 2 results were accepted, fewer than the quorum of 2"
    assert get_site_error(a) == f"job job failed: {cause}"
    assert harness.connect_admin().status()["jobs"][0]["error"] == f"{cause}; left out b: {SECRET}"


def test_error_in_old_job_record_is_hidden_from_sites(harness):
    harness.broker.stop()
    directory = harness.federation.directory / "jobs/job"
    directory.mkdir()
    (directory / "job.json").write_text(
        json.dumps({"version": 1, "id": 1, "state": "failed", "error": SECRET})
    )
    harness.broker.restart()
    expected = "job job failed: `fedmq status` shows an admin the cause"
    assert get_site_error(harness.connect_worker("a")) == expected


@pytest.mark.parametrize(
    ("end_action", "expected"),
    [
        ("fail", "job job failed: round 1: 0 of 1 results were accepted"),
        ("abort", "job job was aborted: requested by admin. An admin continues it with"),
        ("finish", "job job has finished"),
    ],
)
def test_waiting_worker_logs_how_last_job_ended(harness, caplog, end_action, expected):
    admin = harness.connect_admin()
    admin.submit({"name": "job", "rounds": 1, "min_sites": 1}, MODEL)
    task = harness.connect_worker("a").next_task(20)
    {
        "fail": lambda: task.fail(SECRET),
        "abort": lambda: admin.abort("job"),
        "finish": lambda: task.reply(MODEL),
    }[end_action]()
    wait_until(lambda: admin.status()["jobs"][0]["state"] != "running")
    worker = harness.connect_worker("b", None)
    wait_until(lambda: f"b waits, since no job is running: {expected}" in caplog.text)
    assert SECRET not in caplog.text
    admin.submit({"name": "next", "rounds": 1, "min_sites": 1}, MODEL)
    assert worker.next_task(20).job == "next"


def test_second_worker_of_one_process_names_the_first(harness):
    harness.connect_admin().submit({"name": "job", "rounds": 1, "min_sites": 1}, MODEL)
    harness.connect_worker("a").next_task(20)
    message = get_site_error(harness.connect_worker("a"), fedmq.Denied)
    assert "an earlier Worker of this process" in message


@pytest.mark.parametrize(
    ("world_size", "expected"),
    [("2", "another rank of a distributed run"), ("1", "another process is connected")],
)
def test_second_process_error_mentions_ranks(harness, monkeypatch, world_size, expected):
    monkeypatch.setenv("WORLD_SIZE", world_size)
    harness.connect_admin().submit({"name": "job", "rounds": 1, "min_sites": 1}, MODEL)
    harness.connect_worker("a").next_task(20)
    second_rank = harness.federation.start_site("a", "import fedmq; fedmq.Worker().next_task()")
    assert expected in second_rank.wait(1).stderr
