"""Collective jobs, against NumPy. Ranks are threads of this process unless a test kills them."""

import concurrent.futures
import functools
import signal

import ml_dtypes
import numpy as np
import pytest

import fedmq
from support import BUILD, wait_until
from support.fault_proxy import ProxyPort

LARGE_COUNT = 700_001  # spans several chunks and windows of float64, with a partial last chunk
UFUNCS = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def start_job(federation, exit_when_done=True, **settings):
    settings.setdefault("site_timeout", 60)  # bounds the threads of a failed test
    job = federation.write_job(workflow="collective", model=None, rounds=None, **settings)
    return federation.start_broker(job, exit_when_done=exit_when_done)


def start_ranks(federation, work, sites=None, addresses=None):
    """Returns one future per site, of the value or exception of work(worker)."""

    def run(site):
        address = (addresses or {}).get(site)
        try:
            with fedmq.Worker(federation.get_kit_path(site), "job", address=address) as worker:
                return work(worker)
        except Exception as error:
            return error

    pool = concurrent.futures.ThreadPoolExecutor(8)
    return [pool.submit(run, site) for site in sites or federation.sites]


def wait_for_results(futures):
    return [future.result(60) for future in futures]


def run_ranks(*arguments, **options):
    return wait_for_results(start_ranks(*arguments, **options))


@functools.cache
def make_random_values(rank, count, dtype="f8"):
    """Floats vary in magnitude, so that a different summation order changes the result's bits."""
    random = np.random.default_rng([rank, count])
    if np.dtype(dtype).kind in "iu":
        return np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    return (random.normal(size=count) * random.choice([1e-3, 0.1, 100], count)).astype(dtype)


def compute_expected_reduction(count, dtype="f8", op="sum", world_size=3):
    return functools.reduce(
        UFUNCS[op], [make_random_values(rank, count, dtype) for rank in range(world_size)]
    )


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def assert_all_failed(outcomes, broker, error_class, text):
    for outcome in outcomes:
        assert type(outcome) is error_class
        assert text in str(outcome)
    assert text in broker.wait(code=1).stderr


@pytest.mark.core
def test_all_reduce_applies_every_dtype_and_op_in_rank_order(federation):
    integers = [f"{code}{width}" for code in "iu" for width in (1, 2, 4, 8)]
    floats = ["f2", "f4", "f8", ml_dtypes.bfloat16]
    cases = [(67, dtype, op) for dtype in integers for op in UFUNCS]
    cases += [(67, dtype, op) for dtype in floats for op in ("sum", "min", "max")]
    cases += [(count, "f8", "sum") for count in (0, 1, 8192, 8193, LARGE_COUNT, 5)]
    cases += [(LARGE_COUNT, "u1", "xor"), (LARGE_COUNT, "f2", "sum")]
    broker = start_job(federation)

    def work(worker):
        return [
            worker.all_reduce(make_random_values(worker.rank, n, dtype), op)
            for n, dtype, op in cases
        ]

    for results in run_ranks(federation, work):
        for result, case in zip(results, cases, strict=True):
            assert_identical(result, compute_expected_reduction(*case))
    assert f"finished after {len(cases)} operations" in broker.wait().stderr


@pytest.mark.core
def test_gather_and_broadcast_preserve_values(federation):
    uneven_counts = [
        (0, 0, 0),
        (2, 0, 5),
        (5000, 5000, 1),
        (3, LARGE_COUNT, 0),
        (LARGE_COUNT, 7, 9000),
    ]
    special_values = np.array([np.nan, -0.0, np.inf], ">f4")
    start_job(federation)

    def work(worker):
        rank = worker.rank
        for count in 0, 3, 4000, LARGE_COUNT:
            concatenated = np.concatenate(
                [make_random_values(source, count) for source in range(3)]
            )
            assert_identical(worker.all_gather(make_random_values(rank, count)), concatenated)
            assert_identical(
                worker.broadcast(make_random_values(rank, count), 1), make_random_values(1, count)
            )
        for counts in uneven_counts:
            concatenated = np.concatenate(
                [make_random_values(source, counts[source]) for source in range(3)]
            )
            assert_identical(
                worker.all_gather_v(make_random_values(rank, counts[rank])), concatenated
            )
        assert_identical(
            worker.broadcast(special_values if rank == 2 else np.zeros_like(special_values), 2),
            special_values.astype("<f4"),
        )
        assert worker.all_gather(rank).tolist() == [0, 1, 2]
        assert worker.all_reduce(np.float32(rank)).tolist() == 3
        assert worker.all_gather_v(np.full((2, rank), rank).T).tolist() == [[1, 1], [2, 2], [2, 2]]
        assert worker.all_reduce([rank == 1, False], "or").tolist() == [True, False]

    assert run_ranks(federation, work) == [None] * 3


def test_c_ranks_reduce_in_place_despite_corruption(federation, make_proxy):
    broker = start_job(federation)
    proxy = make_proxy(federation)
    proxy.bulk.down.corrupt(after=100_000)
    env = {"FEDMQ_ADDRESS": proxy.address}
    ranks = [federation.start_site(site, BUILD / "test_rank", env=env) for site in "abc"]
    for process in *ranks, broker:
        process.wait()
    assert proxy.bulk.connection_count > 3


def test_views_keep_result_buffer_alive(federation):
    start_job(federation, min_sites=1)
    with fedmq.Worker(federation.get_kit_path("a"), "job") as worker:
        views = [worker.all_reduce(np.full(LARGE_COUNT, float(i)))[-2:] for i in range(3)]
        assert [view.tolist() for view in views] == [[0, 0], [1, 1], [2, 2]]


def test_assigns_ranks_by_site_name_and_rejects_site_beyond_world_size(make_federation):
    federation = make_federation(["oslo", "bern", "rome"])
    broker = start_job(federation, exit_when_done=False, min_sites=2, config={"depth": 3})
    with (
        fedmq.Worker(federation.get_kit_path("rome")) as rome,
        fedmq.Worker(federation.get_kit_path("oslo")) as oslo,
    ):
        assert (oslo.rank, rome.rank, rome.world_size, rome.config) == (0, 1, 2, {"depth": 3})
        (error,) = run_ranks(federation, lambda worker: worker.rank, ["bern"])
        assert type(error) is fedmq.JobFailed
        assert "no rank for bern" in str(error)
        with pytest.raises(fedmq.Invalid, match="has no tasks"):
            oslo.next_task()
        with pytest.raises(fedmq.Invalid, match='"xor" does not apply to F64'):
            oslo.all_reduce([1.0], "xor")
        (job,) = federation.get_status("job")["jobs"]
        assert job["state"] == "running"
        assert [site["phase"] for site in job["sites"]] == ["idle", "working", "working"]
    broker.wait_for_output("job job finished")


def test_task_job_has_no_ranks(federation):
    federation.write_model({"w": np.zeros(3, np.float32)})
    federation.start_broker(federation.write_job(min_sites=1))
    (outcome,) = run_ranks(federation, lambda worker: worker.rank, ["a"])
    assert type(outcome) is fedmq.Invalid
    assert "ranks need `workflow: collective`" in str(outcome)


def test_hooks_observe_and_replace_values(federation):
    start_job(federation, min_sites=1)
    operations = []

    def before(operation):
        operations.append((operation.name, operation.sequence, operation.op, operation.root))
        return operation.array * 10

    with fedmq.Worker(federation.get_kit_path("a"), "job") as worker:
        worker.before_operation = before
        worker.after_operation = lambda operation: operation.array + 1
        assert worker.all_reduce([1, 2], "max").tolist() == [11, 21]
        assert worker.broadcast([3], 0).tolist() == [31]
        worker.done()
    assert operations == [("all_reduce", 0, "max", None), ("broadcast", 1, None, 0)]


def raise_private_error(_worker):
    raise ValueError("private")


@pytest.mark.parametrize(
    ("make_invalid_call", "error_class", "text"),
    [
        (lambda w: w.all_reduce(np.ones((3, 3))), fedmq.RanksDisagree, "(rank 1) calls all_red"),
        (lambda w: w.all_reduce(np.ones((3, 2))), fedmq.RanksDisagree, "in rows of shape (2,)"),
        (lambda w: w.done(), fedmq.RanksDisagree, "site b (rank 1) is done, but"),
        (lambda w: w.broadcast([1], 3), fedmq.NoSuchRank, "site b (rank 1) names rank 3 as root"),
        (lambda w: w.done(7), fedmq.SiteFailed, "site b (rank 1) failed with exit code 7"),
    ],
)
def test_invalid_call_fails_job_for_all_ranks(federation, make_invalid_call, error_class, text):
    broker = start_job(federation)
    outcomes = run_ranks(
        federation, lambda w: make_invalid_call(w) if w.rank == 1 else w.all_reduce(np.ones((2, 3)))
    )
    assert_all_failed(outcomes, broker, error_class, text)


def test_exception_fails_job_without_leaking_its_text(federation):
    broker = start_job(federation)
    *others, local_error = run_ranks(
        federation, lambda w: raise_private_error(w) if w.rank == 2 else w.all_reduce([1])
    )
    assert isinstance(local_error, ValueError)
    assert_all_failed(others, broker, fedmq.SiteFailed, "site c (rank 2) failed with exit code 1")
    assert "private" not in broker.stderr


SINGLE_CALL_SOURCE = """
import time, fedmq
worker = fedmq.Worker(job="job")
worker.all_reduce([1])
print("called")
time.sleep(60)
"""


def reduce_twice(worker):
    return [worker.all_reduce([1]) for _ in range(2)]


@pytest.mark.parametrize(
    ("fault", "settings", "text"),
    [
        ("kill", {"site_timeout": 1}, "site c (rank 2) has been disconnected for 1 s"),
        ("restart", {}, "site c (rank 2) was restarted"),
        (None, {"max_call_interval": 1}, "site c (rank 2) has made no call for 1 s"),
        (None, {"progress_timeout": 1}, "(progress_timeout), waiting for site c (rank 2)"),
    ],
)
def test_error_names_dead_or_unresponsive_rank(federation, fault, settings, text):
    broker = start_job(federation, **settings)
    others = start_ranks(federation, reduce_twice, ["a", "b"])
    faulty_rank = federation.start_site("c", SINGLE_CALL_SOURCE)
    faulty_rank.wait_for_output("called")
    if fault:
        getattr(faulty_rank, fault)()
    assert_all_failed(wait_for_results(others), broker, fedmq.SiteFailed, text)


def test_revoking_rank_fails_job_immediately(federation):
    broker = start_job(federation, site_timeout=600)
    others = start_ranks(federation, reduce_twice, ["a", "b"])
    federation.start_site("c", SINGLE_CALL_SOURCE).wait_for_output("called")
    federation.run_admin("site", "revoke", "c")
    assert_all_failed(wait_for_results(others), broker, fedmq.SiteFailed, "site c (rank 2) left")
    (line,) = (federation.directory / "sites/c.kit.sent.jsonl").read_text().splitlines()
    assert '"operation":"all_reduce","sequence":0' in line


def test_ranks_report_lost_state_after_broker_restart(federation):
    broker = start_job(federation, exit_when_done=False, min_sites=2)
    federation.start_site("c", SINGLE_CALL_SOURCE)
    waiting = start_ranks(federation, reduce_twice, ["a"])
    wait_until(lambda: [job["round"] for job in federation.get_status()["jobs"]] == [1])
    broker.restart()
    (error,) = wait_for_results(waiting)
    assert type(error) is fedmq.JobFailed
    assert "start every site again" in str(error)
    results = run_ranks(federation, lambda worker: worker.all_reduce(2).item(), ["a", "b"])
    assert results == [4, 4]


def test_rank_times_out_on_dead_broker(federation):
    broker = start_job(federation, min_sites=1, site_timeout=0.5)
    with fedmq.Worker(federation.get_kit_path("a"), "job") as worker:
        worker.all_reduce([1])
        broker.signal(signal.SIGKILL)
        broker.wait(code=None)
        with pytest.raises(fedmq.Unreachable, match="site_timeout"):
            worker.all_reduce([1])


@pytest.mark.parametrize("site", ["a", "b", "c"])
def test_disconnects_and_corruption_do_not_change_result(federation, make_proxy, site):
    broker = start_job(federation)
    proxy = make_proxy(federation)
    for direction in proxy.bulk.up, proxy.bulk.down:
        direction.add_trigger(1_500_000, lambda _: proxy.disconnect())
        direction.corrupt(after=9_000_000)
        direction.add_trigger(14_000_000, ProxyPort.disconnect)
    for direction in proxy.control.up, proxy.control.down:
        direction.add_trigger(60_000, ProxyPort.disconnect)
    counts = [LARGE_COUNT] * 3 + [3000] * 4

    def work(worker):
        return [worker.all_reduce(make_random_values(worker.rank, count)) for count in counts]

    for results in run_ranks(federation, work, addresses={site: proxy.address}):
        for result, count in zip(results, counts, strict=True):
            assert_identical(result, compute_expected_reduction(count))
    assert proxy.control.connection_count >= 4
    assert f"finished after {len(counts)} operations" in broker.wait().stderr


def test_stalled_rank_does_not_disconnect_other_ranks(federation, make_proxy):
    federation.configure(heartbeat="200ms")
    broker = start_job(federation)
    stalled, healthy = make_proxy(federation), make_proxy(federation)
    stalled.bulk.up.add_trigger(1_000_000, lambda _: stalled.stall())
    ranks = start_ranks(
        federation,
        lambda worker: worker.all_reduce(make_random_values(worker.rank, LARGE_COUNT)),
        addresses={"a": stalled.address, "c": healthy.address},
    )
    broker.wait_for_output("lost the connection of a")
    wait_until(
        lambda: federation.get_status("job")["jobs"][0]["sites"][0]["last_contact_seconds"] > 2
    )
    stalled.resume()
    for result in wait_for_results(ranks):
        assert_identical(result, compute_expected_reduction(LARGE_COUNT))
    assert (healthy.control.connection_count, healthy.bulk.connection_count) == (1, 1)
