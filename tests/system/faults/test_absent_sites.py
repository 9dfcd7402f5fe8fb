"""Sites that have left, were revoked, or do not return after a restart."""

import pytest
from rounds import assert_finished, run_round, send_reply, start_job, wait_for_job_end

from support import wait_until

MODEL_BYTES = 64


def list_causes(federation):
    return [
        {entry["site"]: entry["cause"] for entry in line["left_out"]}
        for line in federation.read_history()
    ]


def run_first_round(federation, sites):
    run_round(*sites)
    wait_until(lambda: federation.get_status()["jobs"][0]["saved_round"] == 1, "the checkpoint")


@pytest.mark.parametrize("is_reproducible", [False, True])
def test_closed_site_is_not_awaited(federation, connect, is_reproducible):
    settings = {"rounds": 3, "quorum": 2, "site_timeout": "none", "reproducible": is_reproducible}
    start_job(federation, MODEL_BYTES, **settings)
    a, b, c = map(connect, "abc")
    run_round(a, b, c)
    c.next_task()
    c.close()
    sites = federation.get_status()["jobs"][0]["sites"]
    assert sites[2]["left_out"] == "round 2: it left the job"
    assert [run_round(a, b), run_round(a, b)] == [2, 3]
    assert_finished(federation, "abc", "ab", "ab")
    cause = {"c": "it left the job"}
    assert list_causes(federation) == [{}, cause, cause if is_reproducible else {}]


@pytest.mark.parametrize("is_reproducible", [False, True])
def test_site_revoked_before_a_restart_is_not_awaited(federation, connect, is_reproducible):
    settings = {"rounds": 2, "quorum": 2, "site_timeout": "none", "reproducible": is_reproducible}
    broker = start_job(federation, MODEL_BYTES, **settings)
    a, b, c = map(connect, "abc")
    run_first_round(federation, [a, b, c])
    tasks = {site.site: site.next_task() for site in (a, b)}
    federation.run_admin("site", "revoke", "c")
    broker.stop().restart()
    for name, task in tasks.items():
        send_reply(task, name)
    assert_finished(federation, "abc", "ab")
    expected = {"c": "its kit was revoked, or never issued"} if is_reproducible else {}
    assert list_causes(federation) == [{}, expected]


def test_site_timeout_counts_from_the_restart(federation, connect):
    """The wait for min_sites consumes site_timeout, so no round waits for round_timeout."""
    settings = {"rounds": 3, "quorum": 2, "site_timeout": "5s", "round_timeout": "4s"}
    broker = start_job(federation, MODEL_BYTES, reproducible=True, **settings)
    a, b, c = map(connect, "abc")
    run_first_round(federation, [a, b, c])
    broker.stop()
    for site in a, b, c:
        site.close()
    broker.restart()
    a, b = map(connect, "ab")
    assert [run_round(a, b), run_round(a, b)] == [2, 3]
    wait_for_job_end(federation)
    assert [line["status"] for line in federation.read_history()] == [
        "ok",
        "site_lost",
        "site_lost",
    ]
