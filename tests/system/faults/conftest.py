"""Sites in the test's own process, so that the test controls the order of their steps."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def threads():
    """Runs blocking calls. Closing a worker ends its call, so `connect` is torn down first."""
    with ThreadPoolExecutor(32) as executor:
        yield executor


@pytest.fixture
def connect(federation, threads):
    """Returns a function that connects a worker, as in connect("a", via=proxy)."""
    import fedmq  # imported here, since the ThreadSanitizer build has no Python package

    with contextlib.ExitStack() as workers:

        def connect(site, via=None, to=federation):
            worker = fedmq.Worker(to.get_kit_path(site), "job", address=via and via.address)
            return workers.enter_context(contextlib.closing(worker))

        yield connect
