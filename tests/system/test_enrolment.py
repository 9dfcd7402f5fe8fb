"""Enrolment, roles and revocation, changed while the broker runs."""

import json
import re
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedmq as api


@pytest.fixture
def broker(federation):
    federation.write_model({"w": np.zeros(2)})
    return federation.start_broker()


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def get_roster(federation):
    rows = federation.run_admin("site", "list").stdout.splitlines()[1:]
    return {name: (role, state) for name, role, state, *_ in map(str.split, rows)}


def complete_task(worker, step, task=None):
    task = task or worker.next_task(timeout=20)
    task.reply({"w": task.params["w"] + step}, weight=1, metrics={"step": step})


def read_secret_key(kit):
    return re.search(r'secret-key = "(.*)"', kit.read_text())[1]


@pytest.mark.core
def test_joins_rotates_and_revokes_sites_during_round(federation, broker, fedmq, tmp_path):
    federation.run_admin("submit", federation.write_job(rounds=2))
    a, b, c = (api.Worker(federation.get_kit_path(site)) for site in "abc")
    with a, b, c:
        task_a, task_b, task_c = (worker.next_task(timeout=20) for worker in (a, b, c))

        invitation = federation.run_admin("site", "invite", "d").stdout
        (tmp_path / "d.invite").write_text("\ufeff" + invitation, newline="\r\n")
        fedmq("join", "d.invite", "-o", "d.kit")
        old_kit = shutil.copy(federation.get_kit_path("b"), tmp_path / "stolen.kit")
        fedmq("site", "rotate", "--kit", federation.get_kit_path("b"))
        federation.run_admin("site", "revoke", "c")

        with pytest.raises(api.Denied, match="revoked"):
            complete_task(c, 1000, task_c)
        for kit in old_kit, federation.get_kit_path("c"):
            assert "refused this kit's key" in fedmq("status", "--kit", kit, code=1).stderr
        with api.Worker(tmp_path / "d.kit") as d:
            complete_task(a, 1, task_a)
            complete_task(b, 3, task_b)
            for worker, step in (a, 10), (b, 20), (d, 60):
                complete_task(worker, step)
            assert a.next_task() is None

    assert federation.load_model()["w"].tolist() == [32, 32]
    first, second = federation.read_history()
    assert first["left_out"] == [{"site": "c", "cause": "its kit was revoked"}]
    assert (second["accepted"], second["left_out"]) == (3, [])
    assert not re.search(r"\ba has rejoined|connection of a\b", broker.stderr)
    audit = [
        (event["who"], event["action"], event["subject"])
        for event in read_json_lines(federation.directory / "audit.jsonl")
    ]
    assert [entry for entry in audit if entry[1] != "work"] == [
        ("admin", "submit", "job"),
        ("admin", "invite", "d"),
        ("d", "join", "d"),
        ("b", "rotate", "b"),
        ("admin", "revoke", "c"),
    ]
    sent = read_json_lines(federation.directory / "sites" / "a.kit.sent.jsonl")
    assert [(event["job"], event["round"], event["bytes"], event["metrics"]) for event in sent] == [
        ("job", 1, 16, {"step": 1}),
        ("job", 2, 16, {"step": 10}),
    ]


def test_roster_survives_broker_restart(federation, broker, fedmq, tmp_path):
    federation.run_admin("site", "add", "d")
    invitation = federation.run_admin("site", "invite", "e", "--role", "researcher").stdout.strip()
    federation.run_admin("site", "revoke", "a")
    broker.restart().wait_for_output("listening")
    assert get_roster(federation) == {
        "admin": ("admin", "connected"),
        **dict.fromkeys("bcd", ("site", "enrolled")),
        "e": ("researcher", "invited"),
    }
    fedmq("join", invitation, "-o", "e.kit")
    for kit in tmp_path / "d.kit", tmp_path / "e.kit":
        fedmq("status", "--kit", kit)
        assert stat.S_IMODE(kit.stat().st_mode) == 0o600
        broker_files = [path for path in federation.directory.rglob("*") if path.is_file()]
        assert not any(read_secret_key(kit).encode() in path.read_bytes() for path in broker_files)


def test_invitation_is_single_use_and_only_for_joining(federation, broker, fedmq, tmp_path):
    invitation = federation.run_admin("site", "invite", "d").stdout.strip()
    assert "only invited" in fedmq("status", "--kit", invitation, code=1).stderr
    assert "corrupt" in fedmq("join", invitation[:60], "-o", "truncated.kit", code=1).stderr

    def join(number):
        return fedmq("join", invitation, "-o", f"{number}.kit", code=None).popen.returncode

    with ThreadPoolExecutor() as threads:
        assert sorted(threads.map(join, range(3))) == [0, 1, 1]
    assert "has been used" in fedmq("join", invitation, "-o", "late.kit", code=1).stderr
    working_kits = [
        kit
        for kit in tmp_path.glob("*.kit")
        if "no jobs" in fedmq("status", "--kit", kit, code=None).stdout
    ]
    assert len(working_kits) == 1

    expired_invitation = federation.run_admin(
        "site", "invite", "e", "--hours", "0.0001"
    ).stdout.strip()
    assert "expired" in fedmq("join", expired_invitation, "-o", "e.kit", code=1).stderr
    assert not (tmp_path / "e.kit").exists()


def test_invitation_replaces_old_key_when_used(federation, broker, fedmq):
    invitation = federation.run_admin("site", "invite", "a").stdout.strip()
    fedmq("status", "--kit", federation.get_kit_path("a"))
    fedmq("join", invitation, "-o", "new.kit")
    fedmq("status", "--kit", "new.kit")
    fedmq("status", "--kit", federation.get_kit_path("a"), code=1)


def test_invalid_requests_leave_roster_unchanged(federation, broker, fedmq, tmp_path):
    before = get_roster(federation)
    for arguments, code, expected_message in [
        ("add a", 1, "enrolled already"),
        ("add broker", 1, "reserved"),
        ("add ../d", 2, "must be"),
        ("add d --role broker", 2, "--role must be"),
        ("add d -o federation-1/admin.kit", 1, "never overwritten"),
        ("invite a --role admin", 1, "with the role site"),
        ("revoke d", 1, "no identity is enrolled as d"),
        ("revoke admin", 1, "cannot revoke itself"),
    ]:
        assert (
            expected_message in federation.run_admin("site", *arguments.split(), code=code).stderr
        )
    refused = fedmq("site", "add", "d", "--kit", federation.get_kit_path("a"), code=1)
    assert "needs an admin's kit" in refused.stderr
    assert get_roster(federation) == before
    assert not list(tmp_path.glob("*.kit"))


def test_researcher_manages_only_own_jobs(federation, broker, fedmq, tmp_path):
    federation.run_admin("site", "add", "ada", "--role", "researcher")
    federation.run_admin("submit", federation.write_job(name="theirs"))
    fedmq("submit", federation.write_job(name="hers"), "--kit", "ada.kit")
    broker.restart().wait_for_output("listening")

    class Controller(api.ModelController):
        def run(self):
            self.load_model({"w": np.ones(1)})

    Controller(tmp_path / "ada.kit", job="custom").start()
    with pytest.raises(api.Denied, match="does not belong to ada"):
        Controller(tmp_path / "ada.kit", job="theirs").start()
    with api.Admin(tmp_path / "ada.kit") as ada:
        assert sorted(job["name"] for job in ada.status()["jobs"]) == ["custom", "hers"]
        for call in ada.status, ada.history, ada.fetch, ada.abort, ada.resume, ada.delete:
            with pytest.raises(api.Denied, match="does not belong to ada"):
                call("theirs")
        assert ada.fetch("custom")["w"] == 1
        ada.abort("hers")
    assert "is a researcher" in fedmq("site", "list", "--kit", "ada.kit", code=1).stderr
    federation.run_admin("delete", "hers")
    refused = [
        event["action"]
        for event in read_json_lines(federation.directory / "audit.jsonl")
        if "refused" in event
    ]
    assert refused == ["control", "load", "abort", "resume", "delete", "roster"]


def test_enforces_allowlists_of_jobs_and_sites(federation, broker, fedmq, tmp_path):
    invitation = federation.run_admin("site", "invite", "d").stdout.strip()
    fedmq("join", invitation, "-o", "d.kit", "--jobs", "trial-*, other")
    federation.run_admin("submit", federation.write_job(name="wide", min_sites=3))
    with pytest.raises(api.Denied, match="accepts only the jobs"):
        api.Worker(tmp_path / "d.kit", job="wide")

    federation.run_admin("submit", federation.write_job(name="trial-1", sites="d", min_sites=1))
    with pytest.raises(api.Denied, match="does not have a among its sites"):
        api.Worker(federation.get_kit_path("a"), job="trial-1").next_task(timeout=20)
    with api.Worker(tmp_path / "d.kit") as d:
        complete_task(d, 5)
        assert d.next_task() is None
    assert federation.get_status("wide")["jobs"][0]["sites"] == []
    assert federation.load_model("trial-1")["w"].tolist() == [5, 5]


def test_sends_nothing_when_required_log_is_unwritable(federation, broker, monkeypatch):
    federation.run_admin("submit", federation.write_job(min_sites=1))
    monkeypatch.setenv("FEDMQ_SENT_LOG", "/dev/full")
    with (
        pytest.raises(api.Error, match="FEDMQ_SENT_LOG"),
        api.Worker(federation.get_kit_path("a")) as a,
    ):
        complete_task(a, 1)
    assert federation.read_history() == []
