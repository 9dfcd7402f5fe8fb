"""Which jobs a worker without a job name serves, and what revocation and rotation cancel."""

import json

import numpy as np
import pytest

import fedmq
from support import FEDMQ, wait_until

MODEL = {"w": np.zeros(2)}


def submit_job(kit, name):
    with fedmq.Admin(kit) as admin:
        admin.submit({"name": name, "rounds": 1, "min_sites": 1}, MODEL)


def get_job_states(harness):
    return {job["name"]: job["state"] for job in harness.federation.get_status()["jobs"]}


@pytest.fixture
def researcher_kit(harness, tmp_path):
    harness.federation.run_admin("site", "add", "ada", "--role", "researcher")
    return tmp_path / "ada.kit"


@pytest.mark.core
def test_unnamed_worker_serves_only_admin_jobs(harness, researcher_kit, caplog):
    submit_job(researcher_kit, "research")
    unnamed_worker = harness.connect_worker("a", None)
    wait_until(lambda: "job research belongs to a researcher" in caplog.text)
    assert harness.connect_worker("b", "research").next_task(20).job == "research"
    submit_job(harness.federation.admin_kit, "official")
    assert unnamed_worker.next_task(20).job == "official"


def test_unnamed_worker_does_not_rejoin_a_job_with_a_new_owner(harness, researcher_kit):
    submit_job(harness.federation.admin_kit, "job")
    worker = harness.connect_worker("a", None)
    worker.next_task(20)
    harness.broker.stop()
    path = harness.federation.directory / "jobs/job/job.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"owner": "ada"}))
    harness.broker.restart()
    with pytest.raises(fedmq.Denied, match="now belongs to a researcher"):
        worker.next_task(20)


@pytest.mark.parametrize("role", ["researcher", "admin"])
def test_revocation_aborts_the_jobs_of_the_owner(harness, tmp_path, role):
    harness.federation.run_admin("site", "add", "ada", "--role", role)
    submit_job(tmp_path / "ada.kit", "job")
    submit_job(harness.federation.admin_kit, "other")
    worker = harness.connect_worker("a")
    worker.next_task(20)
    harness.federation.run_admin("site", "revoke", "ada")
    with pytest.raises(fedmq.JobFailed, match="aborted: its owner ada was revoked"):
        worker.next_task(20)
    assert get_job_states(harness) == {"job": "aborted", "other": "waiting"}

    harness.federation.run_admin("resume", "job")
    harness.broker.restart()
    assert get_job_states(harness) == {"job": "waiting", "other": "waiting"}


def test_job_of_a_missing_owner_is_aborted_at_startup(harness, researcher_kit):
    submit_job(researcher_kit, "job")
    harness.broker.stop()
    path = harness.federation.directory / "roster.json"
    roster = json.loads(path.read_text())
    roster["identities"] = [entry for entry in roster["identities"] if entry["name"] != "ada"]
    path.write_text(json.dumps(roster))
    harness.broker.restart()
    wait_until(lambda: get_job_states(harness) == {"job": "aborted"})


@pytest.mark.parametrize(("name", "role"), [("admin", "admin"), ("a", "site")])
def test_rotation_cancels_the_open_invitation(harness, processes, name, role):
    federation = harness.federation
    kit = federation.admin_kit if role == "admin" else federation.get_kit_path(name)
    invitation = federation.run_admin("site", "invite", name, "--role", role).stdout.strip()
    other_invitation = federation.run_admin("site", "invite", "d").stdout.strip()
    processes.run(FEDMQ, "site", "rotate", "--kit", kit)
    processes.run(FEDMQ, "join", invitation, "-o", "other.kit", code=1)
    harness.broker.restart()
    processes.run(FEDMQ, "join", invitation, "-o", "other.kit", code=1)
    processes.run(FEDMQ, "status", "--kit", kit)
    processes.run(FEDMQ, "join", other_invitation, "-o", "d.kit")
