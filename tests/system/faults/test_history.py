"""A job's history and status: across restarts, for large tasks, and after the job has ended."""

import json
import signal

import numpy as np
from rounds import list_open_files, run_round, send_reply, start_job, wait_for_job_end

import fedmq
from support import wait_until

MODEL_BYTES = 64


def list_tasks(federation):
    return [(line["task"], line["round"], line["status"]) for line in federation.read_history()]


def list_expected_tasks(round_count):
    rounds = range(1, round_count + 1)
    return [(task, round_number, "ok") for round_number in rounds for task in ("train", "evaluate")]


def receive_task(site, name, round_number):
    task = site.next_task(30)
    assert (task.name, task.round) == (name, round_number)
    return task


def reply_to_evaluation(site, round_number):
    receive_task(site, "evaluate", round_number).reply(metrics={"score": round_number})


def test_evaluation_repeated_after_a_kill_has_one_line(federation, connect):
    broker = start_job(federation, MODEL_BYTES, min_sites=1, rounds=2, evaluate_every=1)
    site = connect("a")
    run_round(site)
    reply_to_evaluation(site, 1)
    receive_task(site, "train", 2)
    directory = federation.directory / "jobs/job"
    wait_until(lambda: federation.get_status()["jobs"][0]["saved_round"] == 1, "the checkpoint")
    broker.kill()
    for path in directory.glob("evaluated.*"):  # as after a kill just before its write
        path.unlink()
    site.close()
    broker.restart()
    site = connect("a")
    reply_to_evaluation(site, 1)
    run_round(site)
    reply_to_evaluation(site, 2)
    wait_for_job_end(federation)
    assert list_tasks(federation) == list_expected_tasks(2)


def test_evaluation_repeated_after_an_abort_has_one_line(federation, connect):
    start_job(federation, MODEL_BYTES, min_sites=1, evaluate_every=1)
    site = connect("a")
    run_round(site)
    receive_task(site, "evaluate", 1)
    federation.run_admin("abort", "job")
    site.close()
    federation.run_admin("resume", "job")
    reply_to_evaluation(connect("a"), 1)
    wait_until(lambda: federation.get_status()["jobs"][0]["state"] == "finished", "the job's end")
    assert list_tasks(federation) == list_expected_tasks(1)


def test_tasks_repeated_by_a_custom_controller_have_one_line_each(federation, connect, threads):
    class Controller(fedmq.ModelController):
        def run(self):
            model = self.load_model({"w": np.zeros(1)})
            self.wait_for_sites(1)
            if model.round == 0:
                model = self.broadcast_model("train", model, aggregate="mean").model
                self.save_model(model)
            for name in "validate", "test":
                self.broadcast_model(name, model, round=1, metrics_only=True)

    federation.start_broker()
    for _ in range(2):
        future = threads.submit(Controller(federation.admin_kit, "job").start)
        site = connect("a")
        for task in site:
            task.reply(task.params, metrics={"score": 1})
        future.result()
        site.close()
    assert list_tasks(federation) == [(name, 1, "ok") for name in ("train", "validate", "test")]


def test_evaluation_of_a_lost_model_does_not_count_after_two_restarts(federation, connect):
    settings = {"min_sites": 1, "rounds": 2, "evaluate_every": 1, "checkpoint_every": 0}
    broker = start_job(federation, MODEL_BYTES, **settings)
    site = connect("a")
    run_round(site)
    reply_to_evaluation(site, 1)
    wait_until(
        (federation.directory / "jobs/job/evaluated.safetensors").exists, "the evaluation marker"
    )
    broker.kill()  # round 1 is marked as evaluated, but its model is not saved
    site.close()
    broker.restart()
    site = connect("a")
    send_reply(receive_task(site, "train", 1), "a")
    receive_task(site, "evaluate", 1)
    broker.signal(signal.SIGTERM)  # round 1 is now saved, but not evaluated
    broker.wait()
    site.close()
    broker.restart()
    site = connect("a")
    reply_to_evaluation(site, 1)
    run_round(site)
    reply_to_evaluation(site, 2)
    wait_for_job_end(federation)
    assert list_tasks(federation) == list_expected_tasks(2)


def test_status_and_history_work_after_a_line_longer_than_a_message(federation, connect):
    broker = start_job(federation, MODEL_BYTES, min_sites=1, workflow="evaluate", rounds=None)
    reply_to_evaluation(connect("a"), 1)
    wait_for_job_end(federation)
    broker.stop()
    (line,) = federation.read_history()
    metrics = {f"{index:03}" + "€" * 84: index for index in range(1000)}
    large_line = {**line, "sites": {f"s{index}": {"metrics": metrics} for index in range(70)}}
    text = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in (line, large_line))
    assert len(text.encode()) > 16 << 20
    (federation.directory / "jobs/job/history.jsonl").write_text(text)
    federation.start_broker()

    del line["sites"]
    for arguments in [], ["job"]:
        (job,) = federation.get_status(*arguments)["jobs"]
        assert (job["state"], job["last"], job["truncated"]) == ("finished", line, True)
    assert federation.run_admin("history", "job", "--follow").stdout == text


def test_ended_jobs_hold_no_descriptors(federation, connect):
    def list_job_files():
        return [name for name in list_open_files(broker) if "/jobs/" in name]

    broker = start_job(federation, MODEL_BYTES, min_sites=1)
    run_round(connect("a"))
    wait_until(lambda: "job job finished" in broker.stderr, "the job's end")
    with fedmq.Admin(federation.admin_kit) as admin:
        admin.submit({"name": "other", "rounds": 1, "min_sites": 1}, {"w": np.zeros(1)})
        admin.status("other")
        admin.abort("other")
        admin.history("other")
        assert list_job_files() == []
        assert admin.status()["jobs"][0]["last"]["round"] == 1
        assert list_job_files() == []
        assert len(admin.history("job")) == 1
        assert list_job_files() == []
