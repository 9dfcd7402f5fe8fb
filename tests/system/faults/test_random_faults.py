"""Long jobs under random faults, with sites and a controller in C.

FEDMQ_SEED determines the faults and the delays between them, but not the thread schedule.
"""

import collections
import contextlib
import functools
import os
import random
import re
import statistics
import time
from pathlib import Path

import pytest
from rounds import IS_SANITIZED, list_open_files
from trainers import RoundLimiter, assert_trained, start_trainers, write_zero_model

from support import BUILD, wait_until

SEED = int(os.environ.get("FEDMQ_SEED", "1"))
MODEL_BYTES = 600_000
ROUNDS_PER_FAULT = 2
SOAK = [pytest.mark.soak, pytest.mark.timeout(1800)]


@pytest.fixture
def print_measurement(request, capsys):
    """Returns a function that prints a measurement, bypassing capture in a soak test."""

    def print_measurement(line):
        is_soak = request.node.get_closest_marker("soak")
        with capsys.disabled() if is_soak else contextlib.nullcontext():
            print(f"\n{request.node.name}: {line}", end=" ")

    return print_measurement


def wait_for_round(federation, round_number, processes):
    path = federation.directory / "jobs/job/history.jsonl"

    def is_round_complete():
        for process in processes:
            assert process.is_running, str(process)
        return (path.read_bytes().count(b"\n") if path.exists() else 0) >= round_number

    wait_until(is_round_complete, f"round {round_number}")


class FaultInjector:
    """A reproducible job behind a fault proxy, and the faults that can be injected into it."""

    def __init__(self, federation, proxy, round_count, has_controller, **settings):
        self.federation, self.proxy, self.round_count = federation, proxy, round_count
        self.rng = random.Random(SEED)
        self.round_limiter = RoundLimiter(federation.directory)
        federation.configure(**settings)
        model = write_zero_model(federation, MODEL_BYTES)
        job = (
            None if has_controller else federation.write_job(rounds=round_count, reproducible=True)
        )
        self.broker = federation.start_broker(job)
        self.clients = [
            start_trainers(federation, n, proxy, self.round_limiter) for n in ("ab", "c")
        ]
        if has_controller:
            arguments = federation.admin_kit, model, len(federation.sites), round_count
            env = {"FEDMQ_ADDRESS": proxy.address}
            self.clients += [
                federation.start_site("a", BUILD / "faults_controller", *arguments, env=env)
            ]

    def kill_broker(self):
        self.broker.restart()

    def stop_broker(self):
        wait_until(self.federation.is_listening, "the broker's port")
        self.broker.stop(code=0).restart()

    def kill_client(self):
        self.rng.choice(self.clients).restart()

    def disconnect(self):
        self.rng.choice([self.proxy, *self.proxy.ports]).disconnect()

    def stall_and_disconnect(self):
        port = self.rng.choice(self.proxy.ports)
        self.rng.choice([port.up, port.down]).stall()
        time.sleep(self.rng.uniform(0, 0.1))
        self.proxy.disconnect()
        self.proxy.resume()

    def corrupt(self):
        port = self.rng.choice(self.proxy.ports)
        after = self.rng.randrange(MODEL_BYTES if port is self.proxy.bulk else 1000)
        self.rng.choice([port.up, port.down]).corrupt(after)

    def inject_faults(self, faults):
        """Injects 75% of `faults` while rounds are running, and the others during a recovery."""
        max_delay_s = 0.05 if IS_SANITIZED else 0.02
        for fault in self.rng.sample(faults, len(faults)):
            if self.rng.random() < 0.75:
                wait_for_round(
                    self.federation, self.round_limiter.last_round, [self.broker, *self.clients]
                )
            self.round_limiter.allow_rounds(ROUNDS_PER_FAULT)
            time.sleep(self.rng.uniform(0, max_delay_s))
            print(f"by round {self.round_limiter.last_round}: {fault.__name__}")
            fault(self)
        wait_for_round(self.federation, self.round_limiter.last_round, [self.broker, *self.clients])

    def finish_job(self):
        self.round_limiter.allow_rounds(self.round_count)
        for client in self.clients:
            client.wait()
        self.broker.stop(code=0)
        assert_trained(self.federation, self.round_count)
        lines = [(line["round"], line["accepted"]) for line in self.federation.read_history()]
        assert lines == [(round_number + 1, 3) for round_number in range(self.round_count)]
        return (self.federation.directory / "jobs/job/model.safetensors").read_bytes()


COMMON_FAULTS = [
    FaultInjector.kill_broker,
    FaultInjector.kill_broker,
    FaultInjector.kill_client,
    FaultInjector.disconnect,
    FaultInjector.stall_and_disconnect,
]


@pytest.mark.parametrize("has_controller", [False, True], ids=["built-in", "controller"])
@pytest.mark.parametrize("fault_count", [10, pytest.param(200, marks=SOAK)])
def test_kills_and_disconnections_do_not_change_checkpoint(
    make_federation, make_proxy, print_measurement, fault_count, has_controller
):
    faults = COMMON_FAULTS * (fault_count // len(COMMON_FAULTS))
    faults += [FaultInjector.corrupt, FaultInjector.corrupt, FaultInjector.stop_broker] * (
        fault_count // 10
    )
    round_count = len(faults) * ROUNDS_PER_FAULT + 1

    def create_injector(**settings):
        federation = make_federation()
        return FaultInjector(
            federation, make_proxy(federation), round_count, has_controller, **settings
        )

    expected = create_injector().finish_job()
    injector = create_injector(heartbeat="300ms", stage_budget=MODEL_BYTES, threads=3)
    injector.inject_faults(faults)
    assert injector.finish_job() == expected
    counts = collections.Counter(fault.__name__ for fault in faults)
    print_measurement(
        f"the same bytes after {round_count} rounds with seed {SEED} and {dict(counts)}"
    )


def read_memory_kb(process, kind):
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return int(re.search(rf"{kind}: +(\d+)", rollup)[1])


@functools.cache
def read_file_backed_kb(process):
    """Measured once: the kernel can reclaim file-backed pages, which would hide a leak."""
    return read_memory_kb(process, "Rss") - read_memory_kb(process, "Anonymous")


def measure_resources(process):
    """Returns resident kB and the descriptor count, once no spool or checkpoint is open."""

    def list_files_if_idle():
        names = list_open_files(process)
        is_busy = any(re.search(r"/\.spool|/jobs/job($|/\.fedmq|/model)", name) for name in names)
        return not is_busy and names

    descriptor_count = len(
        wait_until(list_files_if_idle, "the spool and the checkpoint to be closed")
    )
    return read_file_backed_kb(process) + read_memory_kb(process, "Anonymous"), descriptor_count


@pytest.mark.parametrize("budget_models", [None, 2, 0], ids=["staged", "folded-early", "spooled"])
@pytest.mark.parametrize("round_count", [100, pytest.param(10_000, marks=SOAK)])
def test_memory_and_descriptors_do_not_grow_with_reconnections(
    federation, make_proxy, print_measurement, round_count, budget_models
):
    """The short run checks only descriptors. LeakSanitizer checks its memory."""
    model_bytes, rounds_per_sample = 96 << 10, 20
    warm_up_round_count = round_count // 5
    total_round_count = warm_up_round_count + round_count
    federation.configure(
        stage_budget=None if budget_models is None else budget_models * model_bytes + 1
    )
    write_zero_model(federation, model_bytes)
    proxy, round_limiter = make_proxy(federation), RoundLimiter(federation.directory)
    broker = federation.start_broker(federation.write_job(rounds=total_round_count + 1))
    sites = start_trainers(federation, "abc", proxy, round_limiter)
    generator = random.Random(SEED)
    samples = []
    while round_limiter.last_round < total_round_count:
        proxy.control.up.add_trigger(
            generator.randrange(rounds_per_sample * 300), lambda _: proxy.disconnect()
        )
        round_limiter.allow_rounds(rounds_per_sample)
        wait_for_round(federation, round_limiter.last_round, [broker, sites])
        if round_limiter.last_round >= warm_up_round_count:
            samples.append([*measure_resources(broker), *measure_resources(sites)])
    round_limiter.allow_rounds(1)
    sites.wait()
    assert_trained(federation, total_round_count + 1)

    assert proxy.control.connection_count > total_round_count / rounds_per_sample
    print_measurement(f"{total_round_count} rounds, {proxy.control.connection_count} connections")
    names = ["broker kB", "broker descriptors", "sites kB", "sites descriptors"]
    window_size = max(len(samples) // 10, 3)
    growth = {}
    for name, series in zip(names, zip(*samples, strict=True), strict=True):
        first, last = (
            statistics.median(series[:window_size]),
            statistics.median(series[-window_size:]),
        )
        print(name, series)
        print_measurement(f"{name}: from {first} to {last}, {last / first - 1:+.2%}")
        if name.endswith("descriptors") or round_count > 100:
            growth[name] = last / first - 1
    assert max(growth.values()) < 0.02, growth
