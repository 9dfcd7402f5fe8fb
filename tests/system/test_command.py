"""The fedmq command's usage, job management and broker lifecycle."""

import json
import re
import signal
import socket
import subprocess
import time

import numpy as np
import pytest
import safetensors.numpy

from support import FEDMQ, wait_until
from support.sites import compute_mean_step, start_sites

MODEL = {"w": np.zeros(3)}


def test_every_command_has_help_with_example(fedmq):
    names = re.findall(r"^  (\w+) {2,}[A-Z]", fedmq("--help").stdout, re.MULTILINE)
    assert {"init", "broker", "submit", "status", "fetch", "worker"} <= set(names)
    for name in names:
        text = fedmq(name, "--help").stdout
        assert text.startswith(f"Usage: fedmq {name} ")
        assert f"Example:\n  fedmq {name} " in text
    assert re.fullmatch(r"fedmq \d+\.\d+\.\d+\n", fedmq("--version").stdout)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("", "Usage"),
        ("brokr", 'unknown command "brokr"'),
        ("init", "an argument is missing"),
        ("init x", "--sites is missing"),
        ("init x --sites", "--sites needs a value"),
        ("init x y --sites a", 'unexpected argument "y"'),
        ("init x --sites a --sites b", "given twice"),
        ("init x --sites a --fast", "unknown option --fast"),
        ("init x --sites a,../b", '"../b" must be'),
        ("init x --sites ,", "names no site"),
        ("init x --sites a --address tcp://127.0.0.1:1", "must be HOST:PORT"),
        ("init x --sites a --address 0.0.0.0:7700", "cannot connect to"),
        ("status", "FEDMQ_KIT is not set"),
        ("fetch job --kit k", "--output is missing"),
        ("worker --kit k --", "an argument is missing"),
    ],
)
def test_usage_error_exits_with_2(fedmq, tmp_path, line, expected_message):
    result = fedmq(*line.split(), code=2)
    assert expected_message in result.stderr
    assert result.stdout == ""
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("address", "listen"),
    [
        ([], "127.0.0.1:7700"),
        (["--address", "[::1]:9000"], "[::1]:9000"),
        (["--address", "broker.invalid:9000"], "*:9000"),
    ],
)
def test_init_writes_private_kits_and_never_overwrites(fedmq, tmp_path, address, listen):
    fedmq("init", "fédé", "--sites", "a, b", *address)
    directory = tmp_path / "fédé"
    assert f'\nlisten: "{listen}"\n' in (directory / "broker.yaml").read_text()
    kits = [directory / "admin.kit", directory / "sites/a.kit", directory / "sites/b.kit"]
    assert [kit.stat().st_mode & 0o777 for kit in kits] == [0o600] * 3
    before = [kit.read_bytes() for kit in kits]
    fedmq("init", "fédé", "--sites", "a", code=1)
    assert [kit.read_bytes() for kit in kits] == before


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        (
            {"qourum": 2},
            'job.yaml: line 6: unknown key "qourum"; the nearest known key is "quorum"',
        ),
        ({"rounds": 0}, "job.yaml: line 4: rounds must be at least 1"),
        ({"privacy": {"clip_norm": 1}}, "line 6: privacy: noise_multiplier is missing"),
        ({"model": "absent.safetensors"}, "absent.safetensors: No such file"),
        ({"model": "job.yaml"}, "job.yaml: line 3: "),
        ({"trainable": "lora*"}, 'matches the trainable pattern "lora*"'),
    ],
)
def test_rejects_invalid_job_before_binding_port(federation, fedmq, settings, expected_message):
    federation.write_model(MODEL)
    job = federation.write_job(**settings)
    with socket.create_server(("127.0.0.1", federation.port)):
        assert (
            expected_message in fedmq("broker", federation.directory, "--job", job, code=1).stderr
        )


def test_broker_reports_cause_of_startup_failure(federation, fedmq):
    assert "`fedmq init`" in fedmq("broker", "nowhere", code=1).stderr
    with socket.create_server(("127.0.0.1", federation.port)):
        assert str(federation.port) in fedmq("broker", federation.directory, code=1).stderr
    federation.configure(thread=2)
    stderr = fedmq("broker", federation.directory, code=1).stderr
    assert re.search(r'broker.yaml: line \d+: unknown key "thread".*"threads"', stderr)
    (federation.directory / "broker.yaml").write_text("version: 2\nnovelty: 1\n")
    assert "format version 2" in fedmq("broker", federation.directory, code=1).stderr


def test_listen_and_fedmq_address_override_address(federation, fedmq, processes, reserve_port):
    address = f"127.0.0.1:{reserve_port()}"
    broker = processes.start(FEDMQ, "broker", federation.directory, "--listen", address)
    broker.wait_for_output(re.escape(address))
    env = {"FEDMQ_KIT": federation.admin_kit, "FEDMQ_ADDRESS": address}
    assert fedmq("status", env=env).stdout == "no jobs\n"
    broker.signal(signal.SIGINT)
    broker.wait(0)


def test_accepts_files_with_bom_and_crlf(federation):
    federation.write_model(MODEL, "modèle 1.safetensors")
    federation.configure(stage_budget="64MiB", threads=1, heartbeat="1.5s", one_port="yes")
    job = federation.directory / "tâche.yaml"
    job.write_text(
        "# Für 2024\nname: 2024\nmodel: modèle 1.safetensors  # ours\nrounds: 1\nmin_sites: 1\n"
        "config:\n  lr: 1e-5\n"
    )
    for path in [job, federation.directory / "broker.yaml", federation.get_kit_path("a")]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    broker = federation.start_broker(job, exit_when_done=True)
    start_sites(federation, "a", train='values + task.config["lr"]', job="2024")
    broker.wait()
    assert federation.load_model("2024")["w"][0] == 1e-5


def test_same_broker_command_resumes_job(federation):
    initial = federation.write_model(MODEL)
    job = federation.write_job(rounds=2, min_sites=1, site_timeout="10m")
    broker = federation.start_broker(job, exit_when_done=True)
    start_sites(federation, "a", 'if task.round == 2: task.fail("not now"); continue')
    broker.wait(1)

    initial.unlink()
    job = federation.write_job(rounds=2, min_sites=1, site_timeout=600)
    broker = federation.start_broker(job, exit_when_done=True)
    wait_until(lambda: federation.get_status()["jobs"][0]["state"] != "failed")
    start_sites(federation, "b")
    broker.wait()
    broker.restart().wait()
    assert federation.load_model()["w"][0] == compute_mean_step("a") + compute_mean_step("b")

    federation.write_job(rounds=3, min_sites=1)
    assert "exists with other settings" in broker.restart().wait(1).stderr
    assert federation.load_model()["w"][0] == compute_mean_step("a") + compute_mean_step("b")


def test_restart_keeps_job_aborted(federation):
    federation.write_model(MODEL)
    broker = federation.start_broker(federation.write_job(), exit_when_done=True)
    broker.wait_for_output("waiting for 3 sites")
    federation.run_admin("abort", "job")
    broker.wait(1)
    assert "abort" in broker.restart().wait(1).stderr.splitlines()[-1]


def test_suspended_broker_does_not_time_out_its_own_client(federation):
    federation.write_model(MODEL)
    federation.configure(heartbeat="50ms")
    broker = federation.start_broker(federation.write_job(), exit_when_done=True)
    broker.wait_for_output("waiting for 3 sites")
    broker.signal(signal.SIGSTOP)
    time.sleep(0.5)  # more than six heartbeats
    broker.signal(signal.SIGCONT)
    assert federation.get_status()["jobs"][0]["state"] == "waiting"
    assert "no response" not in broker.stop(1).stderr


def test_exit_when_done_waits_for_every_job(federation):
    federation.write_model(MODEL)
    broker = federation.start_broker(exit_when_done=True)
    for name in ["one", "two"]:
        federation.run_admin("submit", federation.write_job(name=name, min_sites=1))
    for name in ["one", "two"]:
        start_sites(federation, "a", job=name)["a"].wait()
    broker.wait()
    assert federation.load_model("two")["w"][0] == 1


def test_manages_job_from_submit_to_delete(federation, processes, tmp_path):
    federation.write_model(MODEL)
    job = federation.write_job(rounds=3, min_sites=2, minimize="level")
    federation.start_broker()
    assert federation.run_admin("submit", job).stdout == "job job submitted\n"
    assert "`fedmq delete job`" in federation.run_admin("submit", job, code=1).stderr
    assert federation.get_status("job")["jobs"][0]["state"] == "waiting"

    follow_arguments = ["history", "job", "--follow", "--kit", federation.admin_kit]
    follower = processes.start(FEDMQ, *follow_arguments)
    sites = start_sites(federation, "ab", 'if task.round == 2: wait_for_file("never")')
    sites["b"].wait_for_output("blocked")
    follower.wait_for_output('"evaluate"')
    text = federation.run_admin("status").stdout
    assert text.startswith("job (fedavg): running, 1 of 3 rounds done")
    assert re.search(r"^  b .* training ", text, re.MULTILINE)
    federation.run_admin("delete", "job", code=1)

    federation.run_admin("abort", "job")
    follower.wait(1)
    assert federation.get_status()["jobs"][0]["state"] == "aborted"
    for site in sites.values():
        site.kill()
    federation.run_admin("resume", "job")
    start_sites(federation, "ab")
    lines = processes.run(FEDMQ, *follow_arguments).stdout.splitlines()
    assert [json.loads(line) for line in lines] == federation.read_history()
    assert federation.run_admin("history", "job").stdout.splitlines() == lines

    for option, rounds in [([], 3), (["--model", "best"], 1)]:
        federation.run_admin("fetch", "job", "-o", "out.safetensors", *option)
        fetched = safetensors.numpy.load_file(tmp_path / "out.safetensors")
        assert fetched["w"].tolist() == [rounds * compute_mean_step("ab")] * 3
    federation.run_admin("fetch", "job", "-o", "none.safetensors", "--model", "worst", code=1)
    assert not (tmp_path / "none.safetensors").exists()

    federation.run_admin("delete", "job")
    assert federation.get_status() == {"jobs": []}
    assert "job" in federation.run_admin("status", "job", code=1).stderr


def test_submit_wait_prints_rounds_and_excluded_sites(federation):
    federation.write_model(MODEL)
    federation.start_broker()
    start_sites(federation, "abc", 'if site == "c": task.fail("no \\x1b[2J data"); continue')
    result = federation.run_admin("submit", federation.write_job(rounds=2), "--wait")
    assert result.stdout == "job job finished\n"
    assert re.search(
        r"^round 2 train: ok, 2 accepted, .* s, loss 1.5$", result.stderr, re.MULTILINE
    )
    assert re.search(r"^  left out c: .*no \?\[2J data", result.stderr, re.MULTILINE)


def test_site_cannot_manage_jobs(federation, fedmq):
    federation.write_model(MODEL)
    federation.start_broker(federation.write_job()).wait_for_output("waiting for 3 sites")
    assert "admin" in fedmq("abort", "job", "--kit", federation.get_kit_path("a"), code=1).stderr
    assert federation.get_status()["jobs"][0]["state"] == "waiting"


def test_fails_when_stdout_is_unwritable():
    with open("/dev/full", "w") as full:
        result = subprocess.run([FEDMQ, "--help"], stdout=full, stderr=subprocess.PIPE, check=False)
    assert result.returncode == 1
    assert b"No space left" in result.stderr
