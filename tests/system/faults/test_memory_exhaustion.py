"""A broker whose allocation fails."""

import re
import resource
import signal
from pathlib import Path

import pytest
from rounds import IS_SANITIZED, start_job

SITES = "abcdefgh"


@pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer's allocator ignores RLIMIT_DATA")
def test_failed_allocation_is_logged_before_the_abort(make_federation, connect, threads):
    federation = make_federation(SITES)
    broker = start_job(federation, 64, workflow="evaluate", rounds=None)
    sites = [connect(name, to=federation) for name in SITES]
    *first_tasks, last_task = [site.next_task() for site in sites]
    for task in first_tasks:
        task.reply(metrics={f"{index:0255}": 1 for index in range(1024)})
    # The history line needs several megabytes more.
    status = Path(f"/proc/{broker.pid}/status").read_text()
    limit_bytes = int(re.search(r"VmData:\s*(\d+)", status)[1]) << 10
    resource.prlimit(broker.pid, resource.RLIMIT_CORE, (0, 0))
    resource.prlimit(broker.pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
    threads.submit(last_task.reply, metrics={})
    assert "out of memory" in broker.wait(code=-signal.SIGABRT).stderr
