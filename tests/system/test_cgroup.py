"""The broker derives its limits from its cgroup, whose files a mount namespace replaces here."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

from support import FEDMQ, require_command, wait_until, web, wire

UNSHARE = ["unshare", "--mount", "--map-root-user"]
MIB = 1 << 20


def start_broker_in_cgroup(federation, processes, tmp_path, *arguments):
    require_command(*UNSHARE, "true")
    cgroup = tmp_path / "cgroup"
    cgroup.mkdir()
    (cgroup / "cpu.max").write_text("50000 100000\n")
    (cgroup / "memory.max").write_text(f"{300 * MIB}\n")
    mount = ["sh", "-c", 'mount --bind cgroup /sys/fs/cgroup && exec "$@"', "-"]
    return processes.start(*UNSHARE, *mount, FEDMQ, "broker", federation.directory, *arguments)


def test_thread_count_and_memory_limit_follow_cgroup(federation, processes, tmp_path):
    broker = start_broker_in_cgroup(federation, processes, tmp_path)
    broker.wait_for_output("threads: 1, memory: 300 MiB")
    federation.get_status()
    names = [path.read_text() for path in Path(f"/proc/{broker.pid}/task").glob("*/comm")]
    assert names.count("fedmq-bulk\n") == 1


@pytest.mark.parametrize(
    ("settings", "budget_mib"),
    [
        ({}, 300 / 2),
        ({"optimizer": {"name": "adam", "learning_rate": 1}}, 300 - 64 - 5 * (10 + 20)),
        ({"workflow": "scaffold"}, 300 - 64 - 6 * 20),
    ],
    ids=["mean", "adam", "scaffold"],
)
def test_stage_budget_excludes_memory_of_rules(
    federation, processes, tmp_path, settings, budget_mib
):
    federation.write_model({"w": np.zeros(10 * MIB // 4, np.float32)})
    job = federation.write_job(min_sites=1, **settings)
    start_broker_in_cgroup(federation, processes, tmp_path, "--job", job).wait_for_output(
        "listening on"
    )
    with contextlib.closing(wire.Client(wire.read_kit(federation.get_kit_path("a")))) as site:
        site.send_hello().receive_task()
        wait_until(
            lambda: web.scrape_metrics(federation)["fedmq_stage_budget_bytes"] == budget_mib * MIB,
            "the budget",
        )


@pytest.mark.parametrize("is_declared_by_site", [False, True])
def test_stage_budget_recovers_when_large_job_ends(
    federation, processes, tmp_path, is_declared_by_site
):
    federation.write_model({"w": np.zeros(16 * MIB // 4, np.float32)})
    adam = {"optimizer": {"name": "adam", "learning_rate": 1}}
    no_model = {"model": None, "allow_empty_model": True}
    job = federation.write_job(min_sites=1, **(no_model if is_declared_by_site else adam))
    start_broker_in_cgroup(federation, processes, tmp_path, "--job", job).wait_for_output(
        "listening on"
    )

    def wait_for_budget(budget_bytes):
        wait_until(
            lambda: web.scrape_metrics(federation)["fedmq_stage_budget_bytes"] == budget_bytes,
            "the budget",
        )

    with contextlib.closing(wire.Client(wire.read_kit(federation.get_kit_path("a")))) as site:
        task = site.send_hello().receive_task()
        if is_declared_by_site:
            site.send_update(task, bytes(64 * MIB), tensors=[["w", "U8", 64 * MIB]])
        wait_for_budget(0)
        federation.run_admin("abort", "job")
        wait_for_budget(150 * MIB)
