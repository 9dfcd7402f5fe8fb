"""A job whose broker is killed, or gets ENOSPC, at each disk operation in sequence."""

import itertools
import json
import shutil
import signal

import pytest
from trainers import assert_trained, start_trainers, write_zero_model

from support import BUILD, wait_until

ROUND_COUNT = 1
MODEL_BYTES = 96 << 10  # two tiles in the spool


class DiskFaultRun:
    """One job from submission to completion, with `fault` at disk operation `step`."""

    def __init__(self, federation, fault, step):
        self.federation = federation
        self.directory = federation.directory / "jobs"
        self.marker_path = federation.directory / "fault"
        self.job = federation.directory / "job.yaml"
        shutil.rmtree(self.directory / "job", ignore_errors=True)
        env = {
            "LD_PRELOAD": BUILD / "faults_disk.so",
            "ASAN_OPTIONS": "verify_asan_link_order=0",
            "DISK_FAULT": fault,
            "DISK_FAULT_STEP": step,
            "DISK_FAULT_MARKER": self.marker_path,
        }
        self.broker = federation.start_broker(self.job, env=env)
        self.sites = start_trainers(federation, federation.sites)
        wait_until(
            lambda: not (self.broker.is_running and self.sites.is_running), "a process to exit"
        )

    def assert_consistent(self):
        """Any checkpoint of the job is a complete round's model, and the history has that round."""
        if (self.directory / "job/job.json").exists():
            header = (self.directory / "job/model.safetensors").read_bytes()[8:4096]
            fields = json.JSONDecoder().raw_decode(header.decode(errors="replace"))[0]
            round_number = int(fields["__metadata__"]["fedmq.round"])
            assert_trained(self.federation, round_number)
            assert len(self.federation.read_history()) >= round_number

    def assert_finished(self):
        self.sites.wait()
        assert_trained(self.federation, ROUND_COUNT)
        assert [line["status"] for line in self.federation.read_history()] == ["ok"] * ROUND_COUNT
        assert not list(self.federation.directory.rglob(".*"))
        self.broker.kill()


def generate_runs(make_federation, fault):
    """Yields a run for each `step`, until a job finishes with fewer than `step` disk operations."""
    federation = make_federation("ab")
    federation.configure(stage_budget=1)
    write_zero_model(federation, MODEL_BYTES)
    federation.write_job(rounds=ROUND_COUNT, reproducible=True)
    for step in itertools.count(1):
        print("step", step)
        run = DiskFaultRun(federation, fault, step)
        if not run.marker_path.exists():
            run.assert_finished()
            assert step > 40
            return
        run.assert_consistent()
        run.marker_path.unlink()
        yield run
        run.assert_finished()


@pytest.mark.timeout(300)
def test_kill_at_any_operation_loses_no_state(make_federation):
    for run in generate_runs(make_federation, "kill"):
        run.broker.wait(code=-signal.SIGKILL)
        run.broker = run.federation.start_broker(run.job)


@pytest.mark.timeout(300)
def test_full_disk_at_any_operation_is_reported_and_job_resumes(make_federation):
    for run in generate_runs(make_federation, "full"):
        if not run.broker.is_running:  # the submission failed
            assert "No space left on device" in run.broker.wait(code=1).stderr
            run.broker = run.federation.start_broker(run.job)
        elif run.sites.returncode != 0:
            assert "No space left on device" in run.broker.stderr
            assert "No space left on device" in run.sites.stderr
            run.federation.run_admin("resume", "job")
            run.sites.restart()
