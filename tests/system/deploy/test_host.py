"""The image, the Compose file and the systemd unit."""

import configparser
import json
import shlex
import shutil

import numpy as np
import pytest

from support import FEDMQ, ROOT
from support.containers import USER_ID, create_volume, find_broker_process
from support.docs import get_blocks

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]

UNIT = ROOT / "deploy" / "fedmq-site@.service"


def test_image_contains_no_compiler_or_source(image):
    assert image.config["User"] == f"{USER_ID}:{USER_ID}"
    assert not [name for name in ("usr/bin/cc", "source") if (image.root / name).exists()]
    assert sum(path.lstat().st_size for path in (image.root / "opt").rglob("*")) < 60e6


def test_compose_broker_trains_and_restores_from_backup(
    image, processes, tmp_path, run_training, fetch_model_value
):
    compose = ROOT / "deploy" / "compose.yaml"
    env = {"DOCKER_HOST": f"unix://{tmp_path}/no-engine", "HOME": tmp_path}
    parsed = processes.run("docker-compose", "-f", compose, "config", "--format=json", env=env)
    service = json.loads(parsed.stdout)["services"]["broker"]
    assert {7700, 7701} <= {port["target"] for port in service["ports"]}
    (path,) = (volume["target"] for volume in service["volumes"])

    data = create_volume(tmp_path / "data")
    (commands,) = get_blocks("operating.md#one-host")
    init = commands.partition("run --rm broker ")[2].splitlines()[0]
    image.start(init.split(), volumes={path: data}).wait()
    container = image.start(service["command"], volumes={path: data})
    container.wait_for_output("listening on .* with aegis128l")
    assert find_broker_process(container).uids().effective == USER_ID
    run_training(data, "first")
    find_broker_process(container).terminate()
    container.wait()

    processes.run("cp", "--archive", data, "restored")
    image.start(volumes={path: tmp_path / "restored"}).wait_for_output("listening on")
    assert fetch_model_value(data, "first") == 2


def test_compose_accepts_documented_commands(processes, tmp_path):
    """Each command passes option and service validation, and then fails to reach the engine."""
    env = {"DOCKER_HOST": f"unix://{tmp_path}/no-engine", "HOME": tmp_path}
    (start,), (backup,) = get_blocks("operating.md#one-host"), get_blocks("operating.md#back-up")
    _, directory, *_ = start.split()
    for line in [*start.splitlines()[1:], *backup.splitlines()]:
        arguments = line.removeprefix("docker compose ").split()
        run = processes.run("docker-compose", *arguments, cwd=ROOT / directory, env=env, code=1)
        assert "no-engine" in run.stderr


def test_documented_commands_install_unit(isolated_host, tmp_path):
    """Without a running systemd, `systemctl start` does nothing."""
    (commands,) = get_blocks("operating.md#a-site-under-systemd")
    isolated_host.run(f"""
        ln -s {ROOT}/deploy . && touch oslo.kit train
        mount -t tmpfs none /etc && mkdir -p /etc/systemd/system
        export SYSTEMD_OFFLINE=1
        {commands}
        test -x /etc/fedmq/fashion/train
        test -L /etc/systemd/system/multi-user.target.wants/fedmq-site@fashion.service
    """)


def test_systemd_accepts_unit(processes, tmp_path):
    unit = tmp_path / "fedmq-site@job.service"
    unit.write_text(UNIT.read_text().replace("ExecStart=fedmq", f"ExecStart={FEDMQ}"))
    assert unit.name not in processes.run("systemd-analyze", "verify", unit).stderr
    processes.run("systemd-analyze", "security", "--offline=true", "--threshold=50", unit)


def test_unit_gives_each_job_own_user_and_exec_path():
    unit = configparser.ConfigParser(interpolation=None, strict=False)
    unit.read(UNIT)
    assert "%i" in unit["Service"]["User"]
    assert unit["Service"]["ExecPaths"] == unit["Service"]["WorkingDirectory"]


def test_unit_command_runs_site(federation, processes, tmp_path):
    unit = configparser.ConfigParser(interpolation=None, strict=False)  # keys may repeat
    unit.read(UNIT)
    command = unit["Service"]["ExecStart"].replace("%i", "job").replace("%d", "/etc/fedmq")
    shutil.copy(federation.get_kit_path("a"), tmp_path / "site.kit")
    trainer = tmp_path / "job" / "train"
    trainer.parent.mkdir()
    trained = federation.write_model({"w": np.array([4.0])}, "trained")
    trainer.write_text(f'#!/bin/sh\ncp {trained} "$FEDMQ_RESULT"\n')
    trainer.chmod(0o755)

    federation.write_model({"w": np.zeros(1)})
    broker = federation.start_broker(federation.write_job(min_sites=1), exit_when_done=True)
    processes.run(FEDMQ, *shlex.split(command.replace("/etc/fedmq", str(tmp_path)))[1:])
    broker.wait()
    assert federation.load_model()["w"].tolist() == [4]
