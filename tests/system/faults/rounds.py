"""Rounds with exactly computable results, and functions that inspect a broker."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np

from support import BUILD, wait_until
from support.sites import STEP, WEIGHT, compute_mean_step

INLINE_BYTES = 4 << 10
CHUNKED_BYTES = 320 << 10
IS_SANITIZED = "FEDMQ_SANITIZE:STRING=\n" not in (BUILD / "CMakeCache.txt").read_text()


def make_ramp_model(byte_count):
    """Returns values whose sums are exact, and in which no two chunks are equal."""
    return (np.arange(byte_count // 4) % 65521).astype(np.float32)


def start_job(federation, byte_count=CHUNKED_BYTES, **settings):
    federation.write_model({"w": make_ramp_model(byte_count)})
    return federation.start_broker(federation.write_job(**settings))


def send_reply(task, site):
    return task.reply({"w": task.params["w"] + STEP[site]}, weight=WEIGHT[site])


def run_round(*workers):
    """Each worker receives a task and replies. Returns the round, which all must share."""
    rounds = set()
    for worker in workers:
        task = worker.next_task()
        send_reply(task, worker.site)
        rounds.add(task.round)
    (round_number,) = rounds
    return round_number


def wait_for_job_end(federation):
    """Waits until job.json records the job's end, and returns the record."""
    path = federation.directory / "jobs/job/job.json"

    def read_final_record():
        record = json.loads(path.read_text()) if path.exists() else {"state": "running"}
        return record["state"] != "running" and record

    return wait_until(read_final_record, "the job's end")


def assert_saved(federation, *rounds):
    """Each item of `rounds` names the sites in that round's mean, as in "ab"."""
    saved = federation.load_model()["w"]
    expected = make_ramp_model(saved.nbytes)
    for sites in rounds:
        expected = (expected.astype(np.float64) + compute_mean_step(sites)).astype(np.float32)
    np.testing.assert_array_equal(saved, expected)


def assert_finished(federation, *rounds):
    record = wait_for_job_end(federation)
    assert record["state"] == "finished", record
    assert [line["accepted"] for line in federation.read_history()] == [
        len(sites) for sites in rounds
    ]
    assert_saved(federation, *rounds)


def wait_for_site_status(federation, name, condition):
    """Waits until the site's status entry satisfies `condition`, and returns the entry."""

    def find_site():
        sites = [site for job in federation.get_status()["jobs"] for site in job["sites"]]
        return next((site for site in sites if site["name"] == name and condition(site)), None)

    return wait_until(find_site, f"the status of {name}")


def list_open_files(process):
    names = []
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(descriptor))
    return names


def is_spooling(broker):
    return any("spool" in Path(name).name for name in list_open_files(broker))
