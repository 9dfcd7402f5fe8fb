"""Admin, with the built-in fedavg."""

import numpy as np
import pytest

import fedmq

JOB = {"name": "job", "workflow": "fedavg", "rounds": 2, "min_sites": 1}


def test_submits_aborts_resumes_and_deletes_job(harness):
    admin = harness.connect_admin()
    admin.submit(JOB, {"w": np.zeros(1)})
    with pytest.raises(fedmq.Exists):
        admin.submit(JOB, {"w": np.ones(1)})
    admin.abort("job")
    with pytest.raises(fedmq.JobFailed, match="abort"):
        admin.wait("job")

    admin.resume("job")
    harness.start_site("a")
    records = []
    admin.wait("job", records.append)
    assert records == admin.history("job") == harness.federation.read_history()
    assert [job["state"] for job in admin.status("job")["jobs"]] == ["finished"]
    assert admin.fetch("job") == {"w": 2}

    admin.delete("job")
    with pytest.raises(fedmq.NotFound):
        admin.status("job")


def test_submit_validates_settings_and_reads_model_key(harness):
    admin = harness.connect_admin()
    path = harness.federation.write_model({"w": np.full(1, 5.0)})
    with pytest.raises(fedmq.Invalid, match="rouds"):
        admin.submit({**JOB, "rouds": 3}, path)
    admin.submit({**JOB, "model": path})
    assert admin.fetch("job") == {"w": 5}


def test_exception_in_on_record_interrupts_wait(harness):
    admin = harness.connect_admin()
    admin.submit(JOB, {"w": np.zeros(1)})
    task = harness.connect_worker("a").next_task()
    task.reply(task.params)
    with pytest.raises(ZeroDivisionError):
        admin.wait("job", lambda _: 1 / 0)
    assert admin.history("job")
