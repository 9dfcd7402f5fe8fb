"""A restore from a backup neither resets the privacy budget nor readmits a revoked key."""

import contextlib
import json
import shutil

import numpy as np
import pytest

import fedmq
from support import wait_until

NOISE_MULTIPLIER, DELTA = 4, 1e-5
ROUND_RHO = 1 / (2 * NOISE_MULTIPLIER**2)
ALLOWED_ROUND_COUNT = 6


def compute_epsilon(round_count):
    orders = np.linspace(1.01, 200, 100_000)
    conversion = np.log1p(-1 / orders) - (np.log(DELTA) + np.log(orders)) / (orders - 1)
    return float(np.min(orders * round_count * ROUND_RHO + conversion))


PRIVACY = {
    "clip_norm": 10,
    "noise_multiplier": NOISE_MULTIPLIER,
    "delta": DELTA,
    "max_epsilon": compute_epsilon(ALLOWED_ROUND_COUNT + 0.5),
}


class Backup:
    """The broker's roster and jobs. Kits and their receipts belong to the sites."""

    def __init__(self, federation, broker):
        self._directory, self._broker = federation.directory, broker
        self._copy = federation.directory.with_name("backup")
        with self._stop_broker():
            shutil.copytree(self._directory, self._copy)

    def restore(self):
        with self._stop_broker():
            shutil.rmtree(self._directory / "jobs")
            shutil.copytree(self._copy / "jobs", self._directory / "jobs")
            shutil.copy(self._copy / "roster.json", self._directory)
            (self._directory / "admin.kit.receipts").unlink(missing_ok=True)

    @contextlib.contextmanager
    def _stop_broker(self):
        start_count = self._broker.stop().stderr.count("listening")
        yield
        self._broker.restart()
        wait_until(lambda: self._broker.stderr.count("listening") > start_count, "the broker")


def reply_to_task(task):
    task.reply({"w": task.params["w"] + 1})


def train_rounds(federation, site, round_count):
    """Returns without leaving the job, once the task after the last round has arrived."""
    worker = fedmq.Worker(federation.get_kit_path(site), "job")
    for _ in range(round_count):
        reply_to_task(worker.next_task(20))
    worker.next_task(20)
    worker.__exit__(None, KeyboardInterrupt(), None)


def train_to_end(worker):
    task_count = 0
    with worker:
        while task := worker.next_task(20):
            with contextlib.suppress(fedmq.Refused):
                reply_to_task(task)
            task_count += 1
    return task_count


def get_spent_round_count(federation):
    record = json.loads((federation.directory / "jobs/job/job.json").read_text())
    return record["privacy"]["rho"] / ROUND_RHO


@pytest.fixture
def broker(federation):
    federation.write_model({"w": np.zeros(2, np.float32)})
    return federation.start_broker()


@pytest.fixture
def private_backup(federation, broker):
    """A backup after round 1 of a job that site a then trained to round 4."""
    federation.run_admin("submit", federation.write_job(rounds=99, min_sites=1, privacy=PRIVACY))
    train_rounds(federation, "a", 1)
    backup = Backup(federation, broker)
    train_rounds(federation, "a", 3)
    return backup


@pytest.mark.core
def test_restarted_site_restores_spent_budget(federation, private_backup):
    private_backup.restore()
    assert (
        train_to_end(fedmq.Worker(federation.get_kit_path("a"), "job")) == ALLOWED_ROUND_COUNT - 4
    )
    (job,) = federation.get_status()["jobs"]
    assert (job["state"], job["round"]) == ("finished", 3)
    assert job["privacy"]["epsilon"] == pytest.approx(compute_epsilon(6), rel=1e-3)


def test_late_receipt_adds_to_budget_spent_since_restore(federation, broker, private_backup):
    private_backup.restore()
    with fedmq.Worker(federation.get_kit_path("b"), "job") as worker:
        for _ in range(2):
            reply_to_task(worker.next_task(20))
        worker.next_task(20)  # This open round would be the seventh.
        assert train_to_end(fedmq.Worker(federation.get_kit_path("a"))) == 0
    assert get_spent_round_count(federation) == ALLOWED_ROUND_COUNT
    assert federation.get_status()["jobs"][0]["state"] == "finished"


def test_restart_without_restore_changes_nothing(federation, broker, private_backup):
    broker.restart()
    assert (
        train_to_end(fedmq.Worker(federation.get_kit_path("a"), "job")) == ALLOWED_ROUND_COUNT - 4
    )
    assert get_spent_round_count(federation) == ALLOWED_ROUND_COUNT
    assert "receipt" not in broker.stderr


def test_corrupt_receipt_is_ignored(federation, private_backup):
    private_backup.restore()
    path = federation.get_kit_path("a").with_suffix(".kit.receipts")
    receipt = path.read_bytes()
    path.write_bytes(receipt[:24] + np.float64(100).tobytes() + receipt[32:])
    assert (
        train_to_end(fedmq.Worker(federation.get_kit_path("a"), "job")) == ALLOWED_ROUND_COUNT - 1
    )


def test_running_site_keeps_receipts_without_a_file(federation, broker, monkeypatch, caplog):
    monkeypatch.setenv("FEDMQ_RECEIPTS", str(federation.directory / "missing/receipts"))
    federation.run_admin("submit", federation.write_job(rounds=99, min_sites=1, privacy=PRIVACY))
    backup = Backup(federation, broker)
    worker = fedmq.Worker(federation.get_kit_path("a"), "job")
    for _ in range(ALLOWED_ROUND_COUNT - 1):
        reply_to_task(worker.next_task(20))
    worker.next_task(20)
    backup.restore()
    assert train_to_end(worker) == 1
    assert caplog.text.count("only in memory") == 1


@pytest.fixture
def restored_roster(federation, broker):
    """Site c was revoked after the backup, and only site a has the receipt."""
    federation.run_admin("submit", federation.write_job(min_sites=2))
    backup = Backup(federation, broker)
    with fedmq.Worker(federation.get_kit_path("a"), "job"):
        federation.run_admin("site", "revoke", "c")
        wait_until(federation.get_kit_path("a").with_suffix(".kit.receipts").exists, "the receipt")
    backup.restore()


@pytest.mark.core
def test_stale_roster_serves_no_model_until_confirmed(federation, broker, restored_roster, caplog):
    federation.run_admin(
        "site", "add", "d"
    )  # A newer roster change must not hide the lost revocation.
    with (
        fedmq.Worker(federation.get_kit_path("c"), "job") as revoked,
        fedmq.Worker(federation.get_kit_path("a"), "job") as a,
        fedmq.Worker(federation.get_kit_path("b"), "job") as b,
    ):
        with pytest.raises(fedmq.TimedOut):
            revoked.next_task(1)
        wait_until(lambda: "c waits, since the broker's roster is stale" in caplog.text)
        assert "stale" in federation.run_admin("fetch", "job", "-o", "model", code=1).stderr
        assert "fedmq site confirm" in federation.run_admin("site", "list").stderr

        federation.run_admin("site", "revoke", "c")
        federation.run_admin("site", "confirm")
        for task in a.next_task(20), b.next_task(20):
            reply_to_task(task)
        assert a.next_task(20) is None
    assert federation.load_model()["w"].tolist() == [1, 1]
    assert federation.read_history()[0]["accepted"] == 2
    assert federation.run_admin("site", "list").stderr == ""


def test_stale_roster_survives_a_restart(federation, broker, restored_roster, processes):
    fedmq.Worker(federation.get_kit_path("a"), "job").close()
    wait_until(lambda: json.loads((federation.directory / "roster.json").read_text()).get("stale"))
    broker.restart()
    assert "stale" in federation.run_admin("fetch", "job", "-o", "model", code=1).stderr
    federation.run_admin("site", "confirm")
    broker.restart()
    fedmq.Worker(federation.get_kit_path("a"), "job").close()
    federation.run_admin("fetch", "job", "-o", "model")


def test_stale_roster_suspends_a_running_round(federation, broker, restored_roster):
    with (
        fedmq.Worker(federation.get_kit_path("b"), "job") as b,
        fedmq.Worker(federation.get_kit_path("c"), "job"),
    ):
        b.next_task(20)
        fedmq.Admin(federation.get_kit_path("a")).close()
        (job,) = federation.get_status()["jobs"]
    assert job["state"] == "waiting"
    assert [site["connected"] for site in job["sites"]] == [False, False]
