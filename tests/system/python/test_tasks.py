"""A controller's broadcast, send and relay tasks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedmq
from support import wait_until

ZERO_MODEL = {"w": np.zeros(1)}


def get_value(model):
    return model.params["w"].item()


def append_digit(digit):
    return lambda task: task.reply({"w": task.params["w"] * 10 + digit})


def start_digit_sites(harness):
    """Each site appends its digit to the value, which therefore records the order of the sites."""
    return [harness.start_site(site, append_digit(digit)) for digit, site in enumerate("abc", 1)]


@pytest.mark.core
def test_each_result_has_model_without_aggregation(harness):
    start_digit_sites(harness)

    def run(controller):
        assert controller.wait_for_sites(3) == ["a", "b", "c"]
        outcome = controller.broadcast_model("train", ZERO_MODEL, targets=["c", "a"])
        assert outcome.model is None
        actual = [(r.site, r.round, r.late, get_value(r.model)) for r in outcome.results]
        assert actual == [("a", 1, False, 1), ("c", 1, False, 3)]

    harness.run_controller(run)


def test_dict_model_inherits_round_and_metadata(harness):
    sites = start_digit_sites(harness)

    def run(controller):
        controller.wait_for_sites(3)
        controller.save_model(controller.load_model(ZERO_MODEL), metadata={"kind": "median"})
        model = controller.load_model()
        for _ in range(2):
            results = controller.broadcast_model("train", model).results
            model = {"w": np.median([result.model.params["w"] for result in results], axis=0)}
            controller.save_model(model)
        saved = controller.load_model()
        assert (get_value(saved), saved.round, saved.metadata) == (22, 2, {"kind": "median"})

    harness.run_controller(run)
    assert [task.round for task in sites[0].result()] == [1, 2]


def test_relay_passes_model_to_each_target(harness):
    start_digit_sites(harness)

    def run(controller):
        controller.wait_for_sites(3)
        values = []
        outcome = controller.relay_model(
            "train",
            ZERO_MODEL,
            targets=["c", "a", "b", "c"],
            callback=lambda r: values.append(get_value(r.model)),
        )
        assert (outcome.status, get_value(outcome.model), outcome.model.round) == ("ok", 3123, 1)
        assert [result.site for result in outcome.results] == ["c", "a", "b", "c"]
        assert values == [3, 31, 312, 3123]
        assert sorted(
            str(int(get_value(controller.relay_model("train", ZERO_MODEL, order="any").model)))
        ) == list("123")

    harness.run_controller(run)


def test_relay_and_send_skip_disconnected_site(harness):
    harness.start_site("a", append_digit(1))
    harness.start_site("c", append_digit(3))

    def run(controller):
        controller.wait_for_sites(2)
        outcome = controller.relay_model(
            "train", ZERO_MODEL, targets=list("abc"), assignment_timeout=0.5
        )
        assert (outcome.status, get_value(outcome.model), outcome.missing) == ("ok", 13, ["b"])
        assert get_value(controller.send_model("train", ZERO_MODEL, targets=["c", "a"]).model) == 3
        assert (
            get_value(
                controller.send_model("train", ZERO_MODEL, targets=["b", "a"], order="any").model
            )
            == 1
        )
        assert (
            get_value(
                controller.send_model(
                    "train", ZERO_MODEL, targets=["b", "c"], assignment_timeout=0.5
                ).model
            )
            == 3
        )

    harness.run_controller(run)


def test_relay_reports_late_result_without_forwarding_it(harness):
    a, b = harness.connect_workers("ab")

    def run(controller):
        controller.wait_for_sites(2)
        pending = controller.relay_model(
            "train", ZERO_MODEL, result_timeout=1, blocking=False, callback=id
        )
        late_task, timely_task = a.next_task(), b.next_task()
        assert append_digit(1)(late_task) is False
        append_digit(2)(timely_task)
        outcome = pending.wait()
        assert [(result.site, result.late) for result in outcome.results] == [
            ("a", True),
            ("b", False),
        ]
        assert get_value(outcome.model) == 2

    harness.run_controller(run)


def test_new_site_joins_relay_with_dynamic_targets(harness):
    a = harness.connect_worker("a")

    def run(controller):
        controller.wait_for_sites(1)
        pending = controller.relay_model(
            "train", ZERO_MODEL, dynamic_targets=True, blocking=False, callback=id
        )
        task = a.next_task()
        harness.start_site("b", append_digit(2))
        controller.wait_for_sites(2)
        harness.threads.submit(controller.send_model, "train", ZERO_MODEL, targets=["b"]).result()
        append_digit(1)(task)
        assert get_value(pending.wait().model) == 12

    harness.run_controller(run)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"min_responses": 1, "wait_after_min": 0}, "ok"),
        ({"min_responses": 1, "wait_after_min": 0.05}, "ok"),
        ({"timeout": 1}, "timeout"),
    ],
)
def test_late_result_reaches_callback_but_not_mean(harness, options, status):
    a, b = harness.connect_workers("ab")
    late_results = []

    def run(controller):
        controller.wait_for_sites(2)
        background_options = {"aggregate": "mean", "blocking": False, "callback": id}
        pending = controller.broadcast_model("train", ZERO_MODEL, **background_options, **options)
        straggler_task = b.next_task()
        append_digit(1)(a.next_task())
        outcome = pending.wait()
        assert (outcome.status, outcome.missing, get_value(outcome.model)) == (status, ["b"], 1)

        pending = controller.broadcast_model("train", outcome.model, **background_options)
        assert straggler_task.reply({"w": np.full(1, 1000.0)}, metrics={"loss": 4}) is False
        append_digit(1)(a.next_task())
        append_digit(3)(b.next_task())
        assert get_value(pending.wait().model) == 12
        (result,) = wait_until(lambda: late_results)
        assert (result.site, result.round, result.late, result.metrics) == (
            "b",
            1,
            True,
            {"loss": 4},
        )

    controller = harness.create_controller(run)
    controller.on_late_result = late_results.append
    controller.start()


def test_dispatches_tasks_oldest_first_and_skips_cancelled_task(harness):
    a = harness.connect_worker("a")

    def run(controller):
        controller.wait_for_sites(1)
        first, second, third = (
            controller.broadcast_model(name, blocking=False, callback=id)
            for name in ["1", "2", "3"]
        )
        second.cancel()
        assert (second.wait().status, second.wait().missing) == ("cancelled", ["a"])
        assert (first.done, second.done) == (False, True)
        for pending, name in [(first, "1"), (third, "3")]:
            task = a.next_task()
            assert (task.name, task.params) == (name, {})
            task.reply()
            assert pending.wait().status == "ok"
        first.cancel()
        assert first.wait().status == "ok"

    harness.run_controller(run)


def test_logs_callback_exception_and_waits_for_open_tasks(harness, caplog):
    start_digit_sites(harness)
    received = []

    def on_result(result):
        received.append((result.site, get_value(result.model)))
        raise RuntimeError("callback error")

    def run(controller):
        controller.wait_for_sites(3)
        controller.broadcast_model("train", ZERO_MODEL, blocking=False, callback=on_result)

    harness.run_controller(run)
    assert sorted(received) == [("a", 1), ("b", 2), ("c", 3)]
    assert caplog.text.count("RuntimeError: callback error") == 3


def test_callback_starts_next_task(harness):
    harness.start_site("a")
    values = []

    def run(controller):
        def send(model):
            controller.send_model("train", model, blocking=False, callback=on_result)

        def on_result(result):
            values.append(get_value(result.model))
            if len(values) < 3:
                send(result.model)

        controller.wait_for_sites(1)
        send(ZERO_MODEL)

    harness.run_controller(run)
    assert values == [1, 2, 3]


def test_excludes_excess_weight_and_enforces_quorum(harness):
    def reply_with_excess_weight(task):
        with pytest.raises(fedmq.Refused):
            task.reply(task.params, weight=11)

    harness.start_site("a")
    harness.start_site("b", reply_with_excess_weight)

    def run(controller):
        controller.wait_for_sites(2)
        options = {"aggregate": "mean", "max_weight": 10, "reproducible": True}
        assert get_value(controller.broadcast_model("train", ZERO_MODEL, **options).model) == 1
        outcome = controller.broadcast_model("train", ZERO_MODEL, quorum=2, **options)
        assert outcome.model is None and "quorum" in outcome.error
        assert "weight" in outcome.results[1].error

    harness.run_controller(run, ignore_result_error=True)


def test_task_ends_when_site_is_lost(harness):
    source = """
        import fedmq, os
        fedmq.Worker(job="job").next_task()
        os._exit(0)
    """
    harness.federation.start_site("a", source)

    def run(controller):
        controller.wait_for_sites(1)
        outcome = controller.send_model("train", ZERO_MODEL, site_timeout=0.05)
        assert (outcome.status, outcome.model) == ("site_lost", None)

    harness.run_controller(run, ignore_result_error=True)


def test_errors_name_invalid_arguments(harness):
    def run(controller):
        for arguments, error, message in [
            ({"name": 3}, TypeError, "name"),
            ({"model": "file"}, TypeError, "model"),
            ({"targets": "abc"}, TypeError, "targets"),
            ({"targets": []}, ValueError, "targets"),
            ({"targets": ["no such name!"]}, ValueError, "target"),
            ({"config": {"lr": object()}}, TypeError, "config"),
            ({"config": {"lr": float("nan")}}, ValueError, "config"),
            ({"timeout": -1}, ValueError, "timeout"),
            ({"min_responses": 1.5}, TypeError, "min_responses"),
            ({"aggregate": "sum"}, ValueError, '"sum" is not one of krum, mean, median'),
            ({"order": "any"}, TypeError, "order"),
            ({"callback": 1}, TypeError, "callback"),
            ({"blocking": False}, ValueError, "callback"),
        ]:
            with pytest.raises(error, match=message):
                controller.broadcast_model(**{"targets": ["a"], **arguments})
        with pytest.raises(ValueError, match="result_timeout"):
            controller.relay_model(result_timeout=-0.5)
        with pytest.raises(ValueError, match="count"):
            controller.wait_for_sites(-1)
        with pytest.raises(ValueError, match="event must be one of"):
            controller.subscribe("finished", id)

    harness.run_controller(run)


def test_delivers_results_that_exceed_one_message(make_federation):
    federation = make_federation([f"s{index:02}" for index in range(64)])
    federation.start_broker()
    metric_names = [f"{index:255}" for index in range(1024)]

    def run_site(site):
        with fedmq.Worker(federation.get_kit_path(site), "job") as worker:
            for task in worker:
                task.reply(metrics=dict.fromkeys(metric_names, int(site[1:])))

    class Controller(fedmq.ModelController):
        def run(self):
            self.wait_for_sites(64)
            results = self.broadcast_model("evaluate", ZERO_MODEL, metrics_only=True).results
            assert [result.site for result in results] == federation.sites
            for index, result in enumerate(results):
                assert result.metrics == dict.fromkeys(metric_names, index)

    with ThreadPoolExecutor(64) as threads:
        site_results = threads.map(run_site, federation.sites)
        Controller(federation.admin_kit, "job").start()
        list(site_results)
