"""A state directory that a user changes, moves or adds files to."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
from rounds import (
    assert_finished,
    make_ramp_model,
    run_round,
    send_reply,
    start_job,
    wait_for_job_end,
)

import fedmq
from support import wait_until

MODEL_BYTES = 64


def get_job_status(kit):
    with fedmq.Admin(kit) as admin:
        return admin.status("job")["jobs"][0]


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_user_directory_under_jobs_is_neither_removed_nor_overwritten(federation):
    class Controller(fedmq.ModelController):
        def run(self):
            pytest.fail("the controller was given the user's directory")

    directory = federation.directory / "jobs/job"
    (directory / "notes").mkdir(parents=True)
    (directory / "notes/1.txt").write_text("keep")
    federation.write_model({"w": np.ones(2)}, "jobs/job/model.safetensors")
    expected = read_tree(directory)
    federation.write_model({"w": np.zeros(2)})
    job = federation.write_job()

    assert "belongs to no job" in federation.start_broker(job).wait(code=1).stderr
    federation.start_broker()
    assert federation.get_status()["jobs"] == []
    assert "belongs to no job" in federation.run_admin("submit", job, code=1).stderr
    with pytest.raises(fedmq.Exists, match="belongs to no job"):
        Controller(federation.admin_kit, "job").start()
    assert read_tree(directory) == expected


@pytest.mark.parametrize(
    ("relative_path", "is_replaced"),
    [(".", False), (".", True), ("jobs", False), ("jobs/job", False)],
)
def test_moved_directory_fails_the_job_and_loses_nothing(
    federation, connect, tmp_path, relative_path, is_replaced
):
    kit = shutil.copy(federation.admin_kit, tmp_path)
    start_job(federation, MODEL_BYTES, min_sites=1, rounds=2)
    site = connect("a")
    run_round(site)
    task = site.next_task()
    wait_until(lambda: get_job_status(kit)["saved_round"] == 1, "the checkpoint")
    original = federation.directory / relative_path
    moved = original.rename(tmp_path / "moved")
    if is_replaced:
        shutil.copytree(moved, original)
    expected = read_tree(original)
    send_reply(task, "a")
    error = wait_until(lambda: get_job_status(kit).get("error"), "the failure")
    assert f"{original} was moved or removed" in error
    assert original.exists() == is_replaced
    assert read_tree(original) == expected

    if is_replaced:
        shutil.rmtree(original)
    moved.rename(original)
    federation.run_admin("resume", "job")
    assert_finished(federation, "a", "a")


def test_warns_clients_of_checkpoint_fallback(federation, connect, tmp_path, caplog):
    class Controller(fedmq.ModelController):
        def run(self):
            rounds.append(self.load_model().round)

    broker = start_job(federation, MODEL_BYTES, min_sites=1)
    run_round(connect("a"))
    wait_for_job_end(federation)
    broker.stop()
    jobs = federation.directory / "jobs"
    (jobs / "job/model.safetensors").write_bytes(b"corrupt")
    shutil.copytree(jobs / "job", jobs / "custom")
    (jobs / "custom/job.json").write_text('{"version": 1, "state": "running"}')
    federation.start_broker()
    warning = "using the previous checkpoint, of round 0"

    output = tmp_path / "fetched.safetensors"
    assert warning in federation.run_admin("fetch", "job", "-o", output).stderr
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(output)["w"], make_ramp_model(MODEL_BYTES)
    )
    with fedmq.Admin(federation.admin_kit) as admin:
        admin.fetch("job")
    assert caplog.text.count(warning) == 1
    rounds = []
    Controller(federation.admin_kit, "custom").start()
    assert rounds == [0]
    assert caplog.text.count(warning) == 2
