"""`fedmq bench`, the load generator."""

import re
import signal

import pytest

from support import FEDMQ, wait_until


def list_bench_jobs(federation):
    return list(federation.directory.glob("jobs/bench-*"))


@pytest.mark.core
@pytest.mark.parametrize(("sites", "size"), [("a", "40"), ("ab", "4KB"), ("abc", "3MB")])
def test_times_rounds_and_deletes_job(federation, sites, size):
    federation.start_broker()
    kits = map(federation.get_kit_path, sites)
    output = federation.run_admin("bench", *kits, "--size", size, "--rounds", 4).stdout
    assert f"sites: {len(sites)}\n" in output
    assert "rounds: 4, and every average was right" in output
    median, minimum, maximum = map(
        float, re.search(r"round: (\S+) .* (\S+) s to (\S+)", output).groups()
    )
    assert 0 < minimum <= median <= maximum
    assert not list_bench_jobs(federation)


def test_sigint_deletes_job(federation, processes):
    federation.start_broker()
    options = ["--kit", federation.admin_kit, "--size", "4KB", "--rounds", 1000000]
    bench = processes.start(
        FEDMQ, "bench", federation.get_kit_path("a"), federation.get_kit_path("b"), *options
    )
    wait_until(
        lambda: any(federation.read_history(job.name) for job in list_bench_jobs(federation))
    )
    bench.signal(signal.SIGINT)
    assert "interrupted" in bench.wait(code=1).stderr
    assert not list_bench_jobs(federation)


def test_reports_missing_kit_and_starts_no_job(federation):
    federation.start_broker()
    bench = federation.run_admin("bench", federation.get_kit_path("a"), "nowhere.kit", code=1)
    assert "nowhere.kit" in bench.stderr
    assert not list_bench_jobs(federation)


@pytest.mark.parametrize(("option", "value"), [("size", "big"), ("rounds", 1), ("tensors", 0)])
def test_error_names_invalid_option(federation, option, value):
    bench = federation.run_admin(
        "bench", federation.get_kit_path("a"), f"--{option}", value, code=2
    )
    assert option in bench.stderr.splitlines()[0]
