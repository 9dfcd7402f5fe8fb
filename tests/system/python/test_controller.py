"""A controller's models, events and termination."""

import contextlib
import itertools
import signal

import numpy as np
import pytest
import safetensors.numpy

import fedmq
from support import wait_until

ZERO_MODEL = {"w": np.zeros(1)}


def train(controller, model, **options):
    return controller.broadcast_model("train", model, aggregate="mean", **options).model


def serve_remaining_tasks(worker, pending_task):
    """Adds 1 in `pending_task` and each later task. The broker resends a task after a rejection."""
    for task in itertools.chain([pending_task], worker):
        with contextlib.suppress(fedmq.Refused):
            task.reply({"w": task.params["w"] + 1})


def test_save_preserves_round_and_metadata(harness):
    initial = harness.federation.directory / "initial.safetensors"
    safetensors.numpy.save_file(ZERO_MODEL, initial, {"licence": "free"})
    harness.start_site("a")

    def run(controller):
        controller.wait_for_sites(1)
        model = controller.load_model(initial)
        assert (model.round, model.tensor_count, model.metadata) == (0, 1, {"licence": "free"})
        model = train(controller, model)
        controller.save_model(model, metadata={"score": "high"})
        assert harness.federation.load_model()["w"] == 1

        controller.save_model(train(controller, model), "best")
        assert controller.load_named_model("best").params["w"] == 2
        with pytest.raises(fedmq.NotFound):
            controller.load_named_model("worst")
        for saved in controller.load_model(initial), controller.load_model(ZERO_MODEL):
            assert (saved.round, saved.params["w"]) == (1, 1)
            assert saved.metadata == {"licence": "free", "score": "high"}
        controller.save_model(
            controller.put_model({"w": np.full(1, 9.0)}, round=7), background=True
        )

    harness.run_controller(run)
    assert harness.federation.load_model()["w"] == 9
    assert harness.connect_admin().fetch("job", "best")["w"] == 2


def test_sends_only_selected_tensors(harness):
    site = harness.start_site("a")

    def run(controller):
        controller.wait_for_sites(1)
        full_model = controller.load_model(
            {"base": np.zeros(2), "lora.a": np.zeros(1), "head": np.zeros(1)}
        )
        merged = full_model.merge(train(controller, full_model.select("lora.*", "head")))
        values = {name: array.tolist() for name, array in merged.params.items()}
        assert (merged.round, values) == (1, {"base": [0, 0], "lora.a": [1], "head": [1]})
        assert merged.merge({"head": np.full(1, 5.0)}).params["head"] == 5
        with pytest.raises(fedmq.Invalid, match="tail"):
            full_model.select("tail")

    harness.run_controller(run)
    assert site.result()[0].params.keys() == {"lora.a", "head"}


def test_downloaded_params_are_read_only_and_outlive_run(harness):
    models = []

    def run(controller):
        models.extend([controller.load_model(ZERO_MODEL), controller.put_model(ZERO_MODEL)])
        with pytest.raises(ValueError, match="read-only"):
            models[0].params["w"] += 1
        with pytest.raises(TypeError, match="read-only"):
            models[0].params["w"] = np.ones(1)

    controller = harness.create_controller(run)
    controller.start()
    assert models[0].params == ZERO_MODEL
    with pytest.raises(fedmq.Invalid):
        _ = models[1].params
    with pytest.raises(fedmq.Error, match=r"run\(\)"):
        controller.load_model()


def test_empty_model_fails_job_unless_allowed(harness):
    with pytest.raises(fedmq.JobFailed, match="allow_empty_model"):
        harness.run_controller(lambda controller: controller.load_model(), job="strict")
    harness.start_site("a", lambda task: task.reply({"new": np.float32([1])}))
    harness.start_site("b", lambda task: task.reply({"new": np.float32([3])}))

    def run(controller):
        controller.wait_for_sites(2)
        assert train(controller, controller.load_model()).params == {"new": 2}

    harness.run_controller(run, allow_empty_model=True)


def test_waits_for_sites_and_samples_them(harness):
    def run(controller):
        with pytest.raises(fedmq.TimedOut):
            controller.wait_for_sites(1, timeout=0.05)
        harness.connect_workers("cab")
        assert (
            controller.wait_for_sites(3, timeout=None)
            == controller.sample_sites()
            == ["a", "b", "c"]
        )
        samples = [tuple(controller.sample_sites(2, seed)) for seed in range(30)]
        assert set(samples) == {("a", "b"), ("a", "c"), ("b", "c")}
        assert samples == [tuple(controller.sample_sites(2, seed)) for seed in range(30)]
        assert len(controller.sample_sites(5)) == 3

    harness.run_controller(run)


def test_delivers_events_in_order(harness):
    harness.start_site("a")
    events = []

    def run(controller):
        controller.wait_for_sites(1)
        controller.save_model(train(controller, controller.load_model(ZERO_MODEL)))

    controller = harness.create_controller(run)
    expected = [
        ("started", None, None, None),
        ("model_loaded", None, 0, None),
        ("before_task", "train", 0, None),
        ("before_accept", "train", None, "a"),
        ("after_accept", "train", None, "a"),
        ("before_save", None, 1, None),
        ("after_save", None, 1, None),
    ]
    for kind, *_ in expected:
        controller.subscribe(kind, events.append)
    controller.start()
    actual = [
        (e.kind, e.task_name, e.model and e.model.round, e.result and e.result.site) for e in events
    ]
    assert actual == expected


def test_before_accept_callback_excludes_result_from_mean(harness):
    harness.start_site("a")
    outlier_site = harness.start_site(
        "b", lambda task: task.reply({"w": np.full(1, 1e9)}, diff=True)
    )
    zero_weight_site = harness.start_site("c", lambda task: task.reply(task.params, weight=0))

    def validate_result(event):
        if abs(event.result.model.params["w"].item()) / event.result.weight > 100:
            event.refuse(f"too large, diff={event.result.diff}")

    def run(controller):
        with pytest.raises(fedmq.Error, match="before start"):
            controller.subscribe("before_accept", validate_result)
        controller.wait_for_sites(3)
        assert train(controller, ZERO_MODEL).params["w"] == 1

    controller = harness.create_controller(run, ignore_result_error=True)
    controller.subscribe("before_accept", validate_result)
    controller.start()
    with pytest.raises(fedmq.Refused, match="too large, diff=True"):
        outlier_site.result()
    with pytest.raises(fedmq.Refused, match="ZeroDivisionError"):
        zero_weight_site.result()


def test_exception_fails_job_and_propagates_from_start(harness):
    a = harness.connect_worker("a")

    def run(controller):
        controller.wait_for_sites(1)
        raise LookupError("no schedule")

    with pytest.raises(LookupError, match="no schedule"):
        harness.run_controller(run)
    with pytest.raises(fedmq.JobFailed, match=r"its controller raised LookupError$"):
        a.next_task()


def test_panic_in_callback_interrupts_blocked_call(harness):
    a, _unresponsive = harness.start_site("a"), harness.connect_worker("b")

    def run(controller):
        controller.wait_for_sites(2)
        with pytest.raises(fedmq.JobFailed, match="diverged"):
            train(controller, ZERO_MODEL, callback=lambda _: controller.panic("it diverged"))

    with pytest.raises(fedmq.JobFailed, match="diverged"):
        harness.run_controller(run)
    with pytest.raises(fedmq.JobFailed, match="diverged"):
        a.result()


def test_site_error_fails_job_unless_ignored(harness, caplog):
    def run(controller):
        controller.wait_for_sites(2)
        assert train(controller, ZERO_MODEL).params["w"] == 1

    def run_job(job, **options):
        harness.start_site("a", job=job)
        harness.start_site("b", lambda task: task.fail("no disk"), job)
        harness.run_controller(run, job, **options)

    with pytest.raises(fedmq.JobFailed, match=r"\bb\b.*no disk"):
        run_job("strict")
    run_job("lenient", ignore_result_error=True)
    assert "no disk" in caplog.text


def test_hides_site_error_from_other_sites(harness):
    a = harness.connect_worker("a")
    harness.start_site("b", lambda task: task.fail("row 7 of ward B"))

    def run(controller):
        controller.wait_for_sites(2)
        train(controller, ZERO_MODEL)

    with pytest.raises(fedmq.JobFailed, match="ward B"):
        harness.run_controller(run)
    with pytest.raises(fedmq.JobFailed, match=r"a site failed$"):
        list(a)


def test_admin_abort_interrupts_blocked_call(harness):
    a = harness.connect_worker("a")
    job = harness.threads.submit(
        harness.run_controller, lambda controller: train(controller, ZERO_MODEL, targets=["a"])
    )
    a.next_task()
    harness.federation.run_admin("abort", "job")
    with pytest.raises(fedmq.JobFailed, match="abort"):
        job.result()
    with pytest.raises(fedmq.JobFailed, match="abort"):
        a.next_task()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_restarted_controller_resumes_from_saved_model(harness, processes, signal_number):
    source = """
        import sys
        import fedmq, numpy as np

        class Controller(fedmq.ModelController):
            def run(self):
                model = self.load_model({"w": np.zeros(1)})
                print("from", model.round)
                for _ in range(model.round, 3):
                    model = self.send_model("train", model, targets=["a"]).model
                    self.save_model(model)

        Controller(sys.argv[1], job="job").start()
    """
    a = harness.connect_worker("a")
    controller = processes.start_python(source, harness.federation.admin_kit)
    task = a.next_task()
    task.reply({"w": np.ones(1)})
    pending_task = a.next_task()
    controller.signal(signal_number)
    controller.wait(-signal_number).restart().wait_for_output("from 1")
    serve_remaining_tasks(a, pending_task)
    controller.wait()
    assert (pending_task.round, harness.federation.load_model()["w"]) == (2, 3)


@pytest.mark.core
def test_calls_run_again_after_broker_restart(harness):
    a = harness.connect_worker("a")
    start_rounds = []

    def run(controller):
        model = controller.load_model(ZERO_MODEL)
        start_rounds.append(model.round)
        for _ in range(model.round, 2):
            model = train(controller, model, targets=["a"])
            controller.save_model(model)

    job = harness.threads.submit(harness.run_controller, run)
    a.next_task().reply({"w": np.ones(1)})
    pending_task = a.next_task()
    harness.broker.restart()
    wait_until(lambda: len(start_rounds) == 2)
    serve_remaining_tasks(a, pending_task)
    job.result()
    assert (start_rounds, harness.federation.load_model()["w"]) == ([0, 1], 2)


def test_isolates_jobs_on_one_broker(harness):
    def run(controller):
        assert controller.wait_for_sites(2) == sites[controller.job]
        model = controller.load_model({controller.job: np.zeros(1)})
        for _ in range(len(controller.job)):
            model = train(controller, model)
        controller.save_model(model)

    sites = {"one": ["a", "b"], "seven": ["a", "c"]}
    for job, names in sites.items():
        for name in names:
            harness.start_site(name, job=job)
    failing_job = harness.threads.submit(
        harness.run_controller, lambda controller: controller.panic("alone"), "failing"
    )
    for future in [harness.threads.submit(harness.run_controller, run, job) for job in sites]:
        future.result()
    assert isinstance(failing_job.exception(), fedmq.JobFailed)
    assert [harness.federation.load_model(job) for job in sites] == [{"one": 3}, {"seven": 5}]


def test_rejects_second_controller_and_site_kit(harness):
    def run(controller):
        with pytest.raises((fedmq.Exists, fedmq.Denied)):
            harness.run_controller(id)
        with pytest.raises(fedmq.Denied):
            type(controller)(harness.federation.get_kit_path("a"), "other").start()

    harness.run_controller(run)
