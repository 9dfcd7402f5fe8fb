"""These tests import fedmq, so pytest must run in the build's own Python, as ./dev test does."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import fedmq


class BrokerHarness:
    """A broker process, with workers and controllers in the test's own process."""

    def __init__(self, federation, cleanup):
        self.federation = federation
        self.broker = federation.start_broker()
        self.threads = cleanup.enter_context(ThreadPoolExecutor(8))
        self._cleanup = cleanup

    def connect_admin(self):
        return self._cleanup.enter_context(fedmq.Admin(self.federation.admin_kit))

    def connect_worker(self, site, job="job"):
        return self._cleanup.enter_context(fedmq.Worker(self.federation.get_kit_path(site), job))

    def connect_workers(self, sites):
        return [self.connect_worker(site) for site in sites]

    def start_site(self, site, handle_task=None, job="job"):
        """Starts a site that calls `handle_task`, or adds 1. Returns a future of its tasks."""

        def run_site(worker):
            tasks = []
            with worker:
                for task in worker:
                    tasks.append(task)
                    if handle_task:
                        handle_task(task)
                    else:
                        task.reply({name: value + 1 for name, value in task.params.items()})
            return tasks

        return self.threads.submit(run_site, self.connect_worker(site, job))

    def create_controller(self, run, job="job", **options):
        controller_class = type("Controller", (fedmq.ModelController,), {"run": run})
        return controller_class(self.federation.admin_kit, job, **options)

    def run_controller(self, run, job="job", **options):
        self.create_controller(run, job, **options).start()


@pytest.fixture
def harness(federation):
    with contextlib.ExitStack() as cleanup:
        yield BrokerHarness(federation, cleanup)
