"""Fixtures for tests with real processes. FEDMQ_BUILD names the build directory under test.

def test_completes_round(federation):
    federation.write_model({"w": np.zeros(3, np.float32)})
    broker = federation.start_broker(federation.write_job(min_sites=1), exit_when_done=True)
    federation.start_site("a", SITE_SOURCE)
    broker.wait()
    assert federation.load_model()["w"].tolist() == [1, 1, 1]
"""

import contextlib
import functools
import itertools
import os
import signal

import pytest

from support import FEDMQ, Federation, Processes, reserve_ports
from support.fault_proxy import FaultProxy
from support.isolated_host import IsolatedHost


@pytest.fixture(scope="session", autouse=True)
def _reset_child_environment():
    """Unsets the variables of the build's Python, which would disable LeakSanitizer in children."""
    for name in "ASAN_OPTIONS", "LD_PRELOAD", "PYTHONPATH":
        os.environ.pop(name, None)
    # A shell ignores SIGINT in background jobs, and child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def processes(tmp_path):
    """Starts child processes in tmp_path, stops them at teardown, and fails on sanitizer
    reports."""
    children = Processes(tmp_path)
    yield children
    children.close()


@pytest.fixture
def fedmq(processes):
    """Runs the command to completion, as in fedmq("init", "--help", code=0).stdout."""
    return functools.partial(processes.run, FEDMQ)


@pytest.fixture
def isolated_host(processes, tmp_path):
    """Runs shell scripts in tmp_path, in a private network namespace."""
    return IsolatedHost(processes, tmp_path)


@pytest.fixture
def reserve_port():
    """Each call reserves three consecutive ports for this test, and returns the first."""
    with contextlib.ExitStack() as reservations:
        yield lambda: reservations.enter_context(reserve_ports())


@pytest.fixture
def make_federation(reserve_port, processes, tmp_path):
    """Each call returns a new federation, as in make_federation(["a", "b"])."""
    indexes = itertools.count(1)

    def create(sites=("a", "b", "c")):
        return Federation(
            processes, tmp_path / f"federation-{next(indexes)}", sites, reserve_port()
        )

    return create


@pytest.fixture
def federation(make_federation):
    """A federation of the sites a, b and c, with no process started."""
    return make_federation()


@pytest.fixture
def make_proxy(reserve_port):
    """Each call returns a FaultProxy for a federation's broker, as in make_proxy(federation)."""
    with contextlib.ExitStack() as proxies:

        def create(federation, **options):
            proxy = FaultProxy(reserve_port(), federation.port, **options)
            return proxies.enter_context(contextlib.closing(proxy))

        yield create
