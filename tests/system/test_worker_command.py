"""`fedmq worker -- COMMAND`."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from support import FEDMQ, wait_until
from support.sites import start_sites

COPY_MODEL = 'cp "$FEDMQ_MODEL" "$FEDMQ_RESULT"'


@pytest.fixture
def scratch_directory(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def start_worker(federation, scratch_directory):
    def start(*command):
        env = {"TMPDIR": scratch_directory, "FEDMQ_ROUND": "stale"}
        return federation.start_site("a", FEDMQ, "worker", "--", *command, env=env)

    return start


def start_job(federation, **settings):
    federation.write_model({"w": np.ones(3)})
    job = federation.write_job(**{"min_sites": 1, **settings})
    return federation.start_broker(job, exit_when_done=True)


def test_command_trains_through_files(federation, start_worker, scratch_directory):
    broker = start_job(federation, rounds=2, config={"lr": 0.05, "note": "$(id) é"})
    trainer = """
import json, os, sys
from safetensors.numpy import load_file, save_file
env = os.environ
assert sys.argv[1:] == ["$HOME; *", "--kit"]
assert os.stat(os.path.dirname(env["FEDMQ_MODEL"])).st_mode & 0o077 == 0
print(*(env["FEDMQ_" + name] for name in ["TASK", "ROUND", "SITE", "CONFIG"]))
save_file({"w": load_file(env["FEDMQ_MODEL"])["w"] * 2}, env["FEDMQ_RESULT"])
with open(env["FEDMQ_REPORT"], "w") as report:
    json.dump({"weight": 5, "metrics": {"loss": 1e-7}, "diff": env["FEDMQ_ROUND"] == "2"}, report)
"""
    worker = start_worker(sys.executable, "-c", trainer, "$HOME; *", "--kit").wait()
    broker.wait()
    assert worker.stdout.splitlines() == [
        'train 1 a {"lr":0.05,"note":"$(id) é"}',
        'train 2 a {"lr":0.05,"note":"$(id) é"}',
    ]
    assert federation.load_model()["w"].tolist() == [6, 6, 6]
    assert federation.read_history()[0]["metrics"] == {"loss": pytest.approx(1e-7)}
    assert list(scratch_directory.iterdir()) == []


def test_report_without_result_completes_evaluation(federation, start_worker):
    broker = start_job(federation, workflow="evaluate", rounds=None)
    start_worker(
        "sh", "-c", 'echo \'{"weight": 7, "metrics": {"f1": .5}}\' >"$FEDMQ_REPORT"'
    ).wait()
    assert broker.wait().stdout.splitlines()[1].split()[-3:] == ["a", "7", "0.5"]


def test_omits_non_finite_metrics_and_accepts_result(federation, start_worker):
    spellings = ["NaN", "-Infinity", "inf", "-nan", ".nan", "1e999", "null", '"NA"', "[]"]
    metrics = "".join(f', "m{index}": {text}' for index, text in enumerate(spellings))
    report = f'{{"diff": true, "metrics": {{"loss": 0.25{metrics}}}}}'
    broker = start_job(federation)
    worker = start_worker("sh", "-c", f"{COPY_MODEL}; echo '{report}' >$FEDMQ_REPORT").wait()
    broker.wait()
    assert federation.load_model()["w"].tolist() == [2, 2, 2]
    assert federation.read_history()[0]["metrics"] == {"loss": 0.25}
    for index in range(len(spellings)):
        assert f'metric "m{index}" is not a finite number' in worker.stderr


@pytest.mark.parametrize("excess_bytes", [0, 1])
def test_passes_config_of_any_size_as_file(
    federation, start_worker, scratch_directory, excess_bytes
):
    text_bytes = (128 << 10) - len('FEDMQ_CONFIG={"text":""}\0') + excess_bytes
    broker = start_job(federation, config={"text": "x" * text_bytes})
    script = f'wc -c <"$FEDMQ_CONFIG_FILE"; printf %s "$FEDMQ_CONFIG" | cut -c -200; {COPY_MODEL}'
    file_bytes, variable = start_worker("sh", "-c", script).wait().stdout.splitlines()
    broker.wait()
    assert int(file_bytes) == text_bytes + len('{"text":""}')
    assert ("FEDMQ_CONFIG_FILE" if excess_bytes else '{"text":"xxx') in variable
    assert list(scratch_directory.iterdir()) == []


def test_accepts_result_with_alias_and_other_float_width(federation, start_worker):
    trained = np.float32([1.5, 2, 3])
    result = federation.write_model({"w": trained, "head": trained}, "result.safetensors")
    broker = start_job(federation)
    start_worker("sh", "-c", f"cp {result} $FEDMQ_RESULT").wait()
    broker.wait()
    ((name, values),) = federation.load_model().items()
    assert (name, values.dtype, values.tolist()) == ("w", np.float64, [1.5, 2, 3])


def test_logs_failure_details_only_at_site(federation, start_worker, scratch_directory):
    other = federation.write_model({"v": np.ones(3)}, "other.safetensors")
    rounds = [
        ("echo patient-17 >&2; mkdir $(dirname $FEDMQ_MODEL)/x; exit 3", "status 3", "patient-17"),
        ("kill -9 $$", "signal 9", "signal 9"),
        ("true", "no usable result", "wrote neither"),
        ("echo patient-17 >$FEDMQ_RESULT", "no usable result", "result.safetensors"),
        (f"{COPY_MODEL}; echo 'patient-17: 1' >$FEDMQ_REPORT", "no usable result", "unknown key"),
        (f"{COPY_MODEL}; echo 'weight: many' >$FEDMQ_REPORT", "no usable result", "weight"),
        (f"cp {other} $FEDMQ_RESULT", "w", "refused"),
    ]
    cases = "".join(f"{n}) {script};; " for n, (script, _, _) in enumerate(rounds, 1))
    broker = start_job(federation, rounds=len(rounds) + 1, min_sites=2, quorum=1)
    start_sites(federation, "b")
    worker = start_worker("sh", "-c", f"case $FEDMQ_ROUND in {cases} *) {COPY_MODEL};; esac").wait()
    broker.wait()
    *failed, last = federation.read_history()
    for line, (_, cause, logged) in zip(failed, rounds, strict=True):
        assert cause in line["left_out"][0]["cause"]
        assert logged in worker.stderr
    assert last["accepted"] == 2
    assert "patient" not in broker.stderr + json.dumps(failed)
    assert list(scratch_directory.iterdir()) == []


def test_worker_exits_when_command_cannot_start(federation, start_worker):
    broker = start_job(federation)
    assert "cannot run ./absent" in start_worker("./absent").wait(1).stderr
    assert "could not start" in broker.wait(1).stderr


def has_exited(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("traps_sigterm", [False, True])
def test_signal_stops_command_and_keeps_task_pending(
    federation, start_worker, scratch_directory, traps_sigterm
):
    broker = start_job(federation)
    trap = "trap 'echo trapped' TERM" if traps_sigterm else "true"
    worker = start_worker("sh", "-c", f"{trap}; sleep 60 & echo sleep_pid $!; wait; sleep 60")
    sleep_pid = int(worker.wait_for_output(r"sleep_pid (\d+)")[1])
    worker.signal(signal.SIGTERM)
    wait_until(lambda: has_exited(sleep_pid))
    if traps_sigterm:
        worker.wait_for_output("trapped")
        worker.signal(signal.SIGTERM)
    worker.wait(1)
    assert list(scratch_directory.iterdir()) == []

    start_worker("sh", "-c", COPY_MODEL).wait()
    broker.wait()
    assert [line["accepted"] for line in federation.read_history()] == [1]
