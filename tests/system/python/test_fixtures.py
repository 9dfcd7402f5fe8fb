"""The state that each release stored loads without loss. Never change a directory in fixtures/."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fedmq
from support import FEDMQ

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = sorted(path.parent.name for path in FIXTURES.glob("*/state"))


class StoredState:
    def __init__(self, directory, address):
        self.directory, self.address = directory, address
        self.admin = fedmq.Admin(directory / "admin.kit", address=address, connect_timeout=60)

    def get_status(self, job):
        return self.admin.status(job)["jobs"][0]

    def run_last_round(self, job, sites="ab"):
        """Runs the job's last round. Returns the params of its task, and the final model."""

        def add_one(site):
            kit = self.directory / "sites" / f"{site}.kit"
            with fedmq.Worker(kit, job, address=self.address) as worker:
                task = worker.next_task()
                task.reply({name: values + 1 for name, values in task.params.items()})
                assert worker.next_task() is None
                return task.params

        if self.get_status(job)["state"] == "failed":
            self.admin.resume(job)
        with ThreadPoolExecutor() as threads:
            received, _ = threads.map(add_one, sites)
        return received, self.admin.fetch(job)


@pytest.fixture(params=VERSIONS)
def stored_state(request, tmp_path, processes, reserve_port):
    directory = shutil.copytree(FIXTURES / request.param / "state", tmp_path / "state")
    for path in directory, *directory.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)  # git does not store these modes
    address = f"127.0.0.1:{reserve_port()}"
    broker = processes.start(FEDMQ, "broker", directory, "--listen", address)
    state = StoredState(directory, address)
    with state.admin:
        yield state
    assert "damaged" not in broker.stderr


def test_current_version_has_fixture():
    assert fedmq.__version__ in VERSIONS


def test_loads_stored_models_and_histories(stored_state):
    assert stored_state.get_status("finished")["state"] == "finished"
    assert stored_state.admin.fetch("finished")["w"].tolist() == [2, 2, 2]
    assert stored_state.admin.fetch("finished", "best")["steps"].tolist() == [1]
    assert [line["task"] for line in stored_state.admin.history("finished")] == [
        "train",
        "evaluate",
    ] * 2
    assert stored_state.run_last_round("waiting")[1]["w"].tolist() == [1, 1, 1]


def test_resumes_jobs_with_stored_state(stored_state):
    assert stored_state.run_last_round("momentum")[1]["w"] == pytest.approx([1 + 1.9 + 2.71] * 3)
    assert stored_state.run_last_round("scaffold")[0]["control/w"].tolist() == [2, 2, 2]
    epsilon_before = stored_state.get_status("private")["privacy"]["epsilon"]
    stored_state.run_last_round("private")
    assert 1.4 < epsilon_before < stored_state.get_status("private")["privacy"]["epsilon"] < 2


def test_secure_kits_keep_keys_roster_and_unmask_log(stored_state):
    assert stored_state.run_last_round("secure", "cd")[1]["w"] == pytest.approx([3, 3, 3])
    assert '"round":3' in (stored_state.directory / "sites/c.kit.unmasked/secure.json").read_text()
