"""The memory that the broker releases after a job, and which of its threads use the disk."""

import re
from pathlib import Path

import numpy as np
import pytest
from rounds import IS_SANITIZED, assert_finished, run_round, start_job

import fedmq
from support import wait_until

MIB = 1 << 20


def read_counter(path, name):
    return int(re.search(rf"^{name}:\s*(\d+)", Path(path).read_text(), re.MULTILINE)[1])


@pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer's allocator keeps freed memory")
@pytest.mark.parametrize("settings", [{}, {"workflow": "cyclic"}])
def test_deleting_a_job_returns_its_memory(federation, connect, settings):
    model_bytes = 96 * MIB
    federation.configure(threads=2)  # malloc may keep 64 MiB of the receiving heap
    broker = federation.start_broker()

    def get_resident_bytes():
        return read_counter(f"/proc/{broker.pid}/status", "RssAnon") << 10

    with fedmq.Admin(federation.admin_kit) as admin:
        idle_bytes = get_resident_bytes()
        job = {"name": "job", "rounds": 2, "min_sites": 1, **settings}
        admin.submit(job, {"w": np.zeros(model_bytes // 4, np.float32)})
        worker = connect("a")
        run_round(worker)
        assert get_resident_bytes() > idle_bytes + model_bytes
        run_round(worker)
        admin.wait("job")
        admin.delete("job")
        wait_until(lambda: get_resident_bytes() < idle_bytes + 72 * MIB, "the memory's release")


def test_event_loop_does_not_read_or_write_the_spool(federation, connect):
    model_bytes = 60 << 10  # inline, and below the threshold for parallel work
    federation.configure(stage_budget=1)
    broker = start_job(federation, model_bytes, rounds=3, min_sites=2)
    workers = connect("a"), connect("b")

    def get_io_bytes(directory):
        return np.array([read_counter(directory / "io", name) for name in ("rchar", "wchar")])

    process = Path(f"/proc/{broker.pid}")
    loop_thread = process / "task" / str(broker.pid)
    run_round(*workers)
    process_bytes, loop_bytes = get_io_bytes(process), get_io_bytes(loop_thread)
    run_round(*workers)
    run_round(*workers)
    assert_finished(federation, "ab", "ab", "ab")
    assert all(get_io_bytes(process) - process_bytes > 4 * model_bytes)
    assert all(get_io_bytes(loop_thread) - loop_bytes < model_bytes)
