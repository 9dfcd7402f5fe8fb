"""Worker and Task, against a real broker."""

import logging
import signal

import numpy as np
import pytest

import fedmq
from support import wait_until

ZERO_MODEL = {"w": np.zeros(2, np.float32)}


def start_broadcast(controller, model=ZERO_MODEL, site_count=1, **options):
    controller.wait_for_sites(site_count)
    return controller.broadcast_model("train", model, blocking=False, callback=id, **options)


@pytest.mark.core
@pytest.mark.parametrize("value_count", [3, 1 << 20])
def test_averages_full_and_diff_replies(harness, value_count):
    a, b = harness.connect_workers("ab")

    def run(controller):
        model = {"w": np.full(value_count, 10, np.float32), "steps": np.int64(1)}
        config = {"lr": 1e-5, "é": [np.float32(0.5), None]}
        pending = start_broadcast(controller, model, site_count=2, aggregate="mean", config=config)
        first, second = a.next_task(), b.next_task()
        assert (a.site, first.name, first.round) == ("a", "train", 1)
        assert first.config == {"lr": 1e-5, "é": [0.5, None]}
        assert first.model_id == second.model_id

        first.params["w"] += 4
        first.reply(first.params, weight=3, metrics={"loss": np.float32(1), "only a": 7})
        first.params["w"][:] = np.nan
        second.reply({"steps": 8, "w": np.full(value_count, 8, ">f4")}, 1, {"loss": 5}, diff=True)

        outcome = pending.wait()
        assert (outcome.status, outcome.error, outcome.missing) == ("ok", None, [])
        assert (outcome.model.params["w"] == 15).all() and outcome.model.params["steps"] == 3
        assert outcome.metrics == {"loss": 2, "only a": 7}
        assert [(r.site, r.weight, r.model) for r in outcome.results] == [
            ("a", 3, None),
            ("b", 1, None),
        ]

    harness.run_controller(run)
    assert list(a) == []


def test_retained_params_outlive_later_tasks_and_worker(harness):
    site = harness.start_site("a")

    def run(controller):
        controller.wait_for_sites(1)
        model = {"w": np.zeros(1 << 20, np.float32)}
        for _ in range(4):
            model = controller.broadcast_model("train", model, aggregate="mean").model

    harness.run_controller(run)
    retained = [(task.round, set(np.unique(task.params["w"]))) for task in site.result()]
    assert retained == [(1, {0}), (2, {1}), (3, {2}), (4, {3})]


@pytest.mark.parametrize(
    ("params", "weight", "reason"),
    [
        ({"module.w": ZERO_MODEL["w"]}, 1, r"module\.w"),
        ({"w": np.zeros(2, np.int64)}, 1, "I64"),
        ({"w": np.float32([0, np.nan])}, 1, "NaN"),
        (ZERO_MODEL, -1, "weight"),
    ],
)
def test_worker_continues_after_rejection(harness, params, weight, reason):
    a = harness.connect_worker("a")

    def run(controller):
        pending = start_broadcast(controller, aggregate="mean")
        with pytest.raises(fedmq.Refused, match=reason) as rejection:
            a.next_task().reply(params, weight)
        assert pending.wait().model is None
        assert pending.wait().results[0].error in str(rejection.value)

        pending = start_broadcast(controller, aggregate="mean")
        a.next_task().reply({"w": np.float32([1, 2])})
        assert pending.wait().model.params["w"].tolist() == [1, 2]

    harness.run_controller(run, ignore_result_error=True)


def test_invalid_arguments_leave_task_open(harness):
    a = harness.connect_worker("a")

    def run(controller):
        pending = start_broadcast(controller)
        task = a.next_task()
        for arguments, error, message in [
            ({"params": [1]}, TypeError, "params"),
            ({"weight": "3"}, TypeError, "weight"),
            ({"metrics": {"x" * 300: 1}}, ValueError, "metrics"),
            ({"metrics": [1]}, TypeError, "metrics"),
            ({"metrics": {"loss": "low"}}, TypeError, r"metrics\['loss'\]"),
            ({"metrics": {"loss": np.zeros(2)}}, ValueError, r"metrics\['loss'\]"),
            ({"diff": "yes"}, TypeError, "diff"),
        ]:
            with pytest.raises(error, match=message):
                task.reply(**{"params": ZERO_MODEL, **arguments})
        with pytest.raises(TypeError, match="reason"):
            task.fail(OSError("private"))
        task.reply(metrics={"loss": 1})
        with pytest.raises(fedmq.Error, match="already has a reply"):
            task.reply(ZERO_MODEL)
        assert pending.wait().metrics == {"loss": 1}

    harness.run_controller(run)


def test_sends_failure_reason_but_only_exception_type(harness):
    def train(_task):
        raise KeyError("patient 4711")

    harness.start_site("a", lambda task: task.fail("no data since Monday"))
    crashed = harness.start_site("b", train)

    def run(controller):
        errors = [
            result.error for result in start_broadcast(controller, site_count=2).wait().results
        ]
        assert errors == ["no data since Monday", "KeyError"]

    harness.run_controller(run, ignore_result_error=True)
    assert "4711" in str(crashed.exception()) and "4711" not in harness.broker.stderr


def test_unanswered_task_counts_as_skipped(harness):
    a = harness.connect_worker("a")

    def run(controller):
        pending = start_broadcast(controller)
        task = a.next_task()
        with pytest.raises(fedmq.TimedOut):
            a.next_task(timeout=0.01)
        with pytest.raises(fedmq.Error, match="taken the next task"):
            task.reply(ZERO_MODEL)
        assert "skipped" in pending.wait().results[0].error

    harness.run_controller(run, ignore_result_error=True)


def test_connection_errors_have_distinct_types(harness, make_federation):
    offline_federation = make_federation(["a"])
    with pytest.raises(fedmq.Unreachable, match=offline_federation.address):
        fedmq.Worker(offline_federation.get_kit_path("a"), connect_timeout=0.2)
    with pytest.raises(fedmq.Error, match=r"absent\.kit"):
        fedmq.Worker(offline_federation.directory / "absent.kit")
    with pytest.raises(ValueError, match="connect_timeout"):
        fedmq.Worker(offline_federation.get_kit_path("a"), connect_timeout=-1)
    with pytest.raises(fedmq.Denied), fedmq.Admin(harness.federation.get_kit_path("a")) as site:
        site.abort("job")


def test_close_wakes_blocked_thread(harness):
    a = harness.connect_worker("a")
    waiting = harness.threads.submit(a.next_task)
    wait_until(waiting.running)
    a.close()
    assert isinstance(waiting.exception(), fedmq.Error)
    with pytest.raises(fedmq.Error, match="closed"):
        a.next_task()


def test_logs_lost_connection(harness, caplog):
    harness.connect_worker("a")
    harness.broker.kill()
    record = wait_until(lambda: caplog.records)[0]
    assert (record.name, record.levelno) == ("fedmq", logging.WARNING)


@pytest.mark.parametrize("statement", ["worker.next_task()", "worker.next_task(); time.sleep(99)"])
def test_sigint_stops_worker_and_task_is_reassigned(harness, statement):
    is_training = "sleep" in statement
    source = f"""
        import fedmq, time
        with fedmq.Worker(job="job") as worker:
            {statement.replace(";", "; print('training');")}
    """
    site = harness.federation.start_site("a", source)

    def run(controller):
        controller.wait_for_sites(1)
        if is_training:
            pending = start_broadcast(controller)
            site.wait_for_output("training")
        site.signal(signal.SIGINT)
        assert "KeyboardInterrupt" in site.wait(-signal.SIGINT).stderr
        if not is_training:
            pending = start_broadcast(controller, site_count=0, targets=["a"])
        harness.start_site("a")
        assert pending.wait().model is None
        assert pending.wait().results[0].model.params["w"].tolist() == [1, 1]

    harness.run_controller(run)


def test_reports_uncaught_exception_without_with_block(harness):
    source = """
        import fedmq
        for task in fedmq.Worker(job="job"):
            1 / 0
    """
    site = harness.federation.start_site("a", source)

    def run(controller):
        assert start_broadcast(controller).wait().results[0].error == "ZeroDivisionError"

    harness.run_controller(run, ignore_result_error=True)
    site.wait(1)


def test_forked_children_do_not_affect_parent(harness):
    source = """
        import gc, multiprocessing, os, sys
        import fedmq, torch

        multiprocessing.set_start_method("fork")

        def train(task):
            if os.fork() == 0:
                try:
                    task.fail("from the child")
                except fedmq.Error as error:
                    print(error)
                task.params.clear()
                gc.collect()
                sys.exit(3)  # through the with block, the exit handlers and every destructor
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
            rows = task.params["w"].reshape(4, -1)
            loader = torch.utils.data.DataLoader(rows, num_workers=2)
            return {"w": torch.cat(list(loader)).ravel() + 1}

        with fedmq.Worker(job="job") as worker:
            for task in worker:
                task.reply(train(task))
    """
    site = harness.federation.start_site("a", source)

    def run(controller):
        model = {"w": np.zeros(1 << 20, np.float32)}
        for _ in range(2):
            model = start_broadcast(controller, model, aggregate="mean").wait().model
        assert (model.params["w"] == 2).all()

    harness.run_controller(run)
    assert site.wait().stdout.count("before fork()") == 2
