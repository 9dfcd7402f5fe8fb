"""Secure rounds lost in a restart or a restore are repeated, and only over the same sites."""

import json
import shutil

import numpy as np
import pytest
import reference_secure_client

import fedmq
from support import wait_until
from support.sites import compute_mean_step, get_task_rounds, start_sites

SECURE = {"threshold": 2}


def get_unmask_log_path(federation, site):
    return federation.get_kit_path(site).with_suffix(".kit.unmasked") / "job.json"


def assert_model_equals(federation, expected):
    np.testing.assert_allclose(federation.load_model()["w"], expected, 1e-6)


@pytest.mark.parametrize("restart_sites", [False, True])
def test_repeats_round_after_kill_during_unmasking(federation, restart_sites):
    federation.write_model({"w": np.zeros(5, "f4")})
    job = federation.write_job(rounds=2, secure_aggregation={"threshold": 3})
    broker = federation.start_broker(job, exit_when_done=True)
    reference_site = reference_secure_client.Site(federation.get_kit_path("c"))
    sites = start_sites(federation, "ab")
    reference_site.run_task(stop_at=reference_secure_client.UNMASK)
    wait_until(lambda: all(get_unmask_log_path(federation, site).exists() for site in sites))
    broker.kill()
    reference_site.client.close()
    for site in sites.values() if restart_sites else []:
        site.restart()
    broker.restart()
    sites |= start_sites(federation, "c")
    broker.wait()
    assert [line["accepted"] for line in federation.read_history()] == [3, 3]
    assert get_task_rounds(sites["a"]) == ([1, 1, 2] if restart_sites else [1, 2])
    assert_model_equals(federation, 2 * compute_mean_step("abc"))


def run_and_restore(federation, names, **settings):
    """Runs two rounds over `names`, restores an earlier backup, and returns the stopped broker."""
    federation.write_model({"w": np.zeros(5, "f4")})
    broker = federation.start_broker()
    settings = {"rounds": 2, "min_sites": len(names), "secure_aggregation": SECURE} | settings
    federation.run_admin("submit", federation.write_job(**settings))
    jobs, backup = federation.directory / "jobs", federation.directory.parent / "backup"
    broker.stop()
    shutil.copytree(jobs, backup)
    broker.restart()
    for site in start_sites(federation, names).values():
        site.wait()
    broker.stop()
    shutil.rmtree(jobs)
    shutil.copytree(backup, jobs)
    return broker


def wait_for_job_end(federation):
    def get_status():
        return federation.get_status("job")["jobs"][0]

    wait_until(lambda: get_status()["state"] in ("finished", "failed"))
    return get_status()


def test_restore_repeats_rounds_without_a_new_site(make_federation):
    federation = make_federation("abcd")
    run_and_restore(federation, "abc").restart()
    sites = start_sites(federation, "d") | start_sites(federation, "abc")
    for site in sites.values():
        site.wait()
    assert_model_equals(federation, 2 * compute_mean_step("abc"))
    for line in federation.read_history():
        assert line["left_out"] == [
            {"site": "d", "cause": "it was not in the earlier sum of this round"}
        ]


def test_restore_without_one_site_reveals_no_sum_until_it_returns(make_federation):
    federation = make_federation("abcd")
    run_and_restore(federation, "abc", site_timeout=1).restart()
    start_sites(federation, "abd")
    assert "c is missing" in wait_for_job_end(federation)["error"]
    assert_model_equals(federation, 0)
    federation.run_admin("resume", "job")
    start_sites(federation, "abc")
    assert wait_for_job_end(federation)["state"] == "finished"
    assert_model_equals(federation, 2 * compute_mean_step("abc"))


def test_does_not_repeat_round_unmasked_by_version_0_1_0(federation):
    broker = run_and_restore(federation, "abc")
    for site in "abc":
        path = get_unmask_log_path(federation, site)
        shutil.rmtree(path.with_suffix(".rounds"))
        record = json.loads(path.read_text())
        path.write_text(json.dumps({key: record[key] for key in ("version", "job_id", "round")}))
    broker.restart()
    start_sites(federation, "abc")
    assert "their names are unknown" in wait_for_job_end(federation)["error"]
    assert_model_equals(federation, 0)


def test_site_rejects_other_cohort_from_broker(federation):
    broker = run_and_restore(federation, "abc")
    path = get_unmask_log_path(federation, "a").with_suffix(".rounds") / "1.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"sites": ["a", "b", "b"]}))
    broker.restart()
    start_sites(federation, "abc")
    assert "round 1 over other sites" in wait_for_job_end(federation)["error"]
    assert_model_equals(federation, 0)


@pytest.mark.parametrize("privacy", [None, {"clip_norm": 100, "noise_multiplier": 1e-10}])
@pytest.mark.parametrize("targets", ["abc", "ab", "ad"])
def test_restarted_controller_gets_mean_of_earlier_sites(make_federation, targets, privacy):
    federation = make_federation("abcd")
    federation.start_broker()
    start_sites(federation, "abcd")
    means = []

    class Controller(fedmq.ModelController):
        def run(self):
            self.wait_for_sites(4)
            outcome = self.broadcast_model(
                "train",
                self.load_model({"w": np.ones(1, "f4")}),
                targets=list(targets if means else "abc"),
                aggregate="mean",
                secure_aggregation=SECURE,
                privacy=privacy,
            )
            means.append(outcome.model.params["w"][0])
            if len(means) == 1:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Controller(federation.admin_kit, "job").start()
    Controller(federation.admin_kit, "job").start()
    assert means == pytest.approx([1 + (7 / 3 if privacy else compute_mean_step("abc"))] * 2)
