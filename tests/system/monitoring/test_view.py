"""The /view endpoint, which supplies the monitoring page's data."""

import json

import numpy as np
import pytest

from support import BUILD, wait_until
from support.sites import compute_mean_step, start_sites
from support.web import get_view, http_get, start_ready_broker

MODEL = {"w": np.zeros(3, np.float32)}


def wait_for_job(federation, condition, query="job=job"):
    def poll_job():
        job = get_view(federation, query)["job"]
        return job if job and condition(job) else None

    return wait_until(poll_job, "the view")


def wait_for_phases(federation, **phases):
    return wait_for_job(
        federation, lambda job: job["tasks"] and job["tasks"][-1]["awaited"] == phases
    )


def test_timeline_names_pending_sites_and_phases(federation, tmp_path):
    federation.write_model(MODEL)
    start_ready_broker(federation, federation.write_job(site_timeout="none"))
    sites = start_sites(federation, "abc", 'if site == "b": wait_for_file("go")')
    (task,) = wait_for_phases(federation, training=1)["tasks"]
    assert (task["round"], task["status"], task["accepted"], task["targets"]) == (1, "open", 2, 3)
    assert (task["spans"][0]["site"], task["spans"][0]["phase"]) == ("b", "training")

    sites["b"].kill()
    assert wait_for_phases(federation, away=1)["sites"][0]["name"] == "b"
    (tmp_path / "go").touch()
    sites["b"].restart()
    job = wait_for_job(federation, lambda job: job["state"] == "finished")
    (task,) = job["tasks"]
    last = task["spans"][0]
    assert (last["site"], last["fate"]) == ("b", "accepted")
    assert set(last["seconds"]) == {"training", "away"}
    assert last["start"] + sum(last["seconds"].values()) <= task["seconds"] + 1e-5
    assert task["seconds"] == pytest.approx(federation.read_history()[0]["seconds"], abs=0.5)
    loss = {"task": "train", "metric": "loss", "points": [[1, compute_mean_step("abc")]]}
    assert job["curves"] == [loss]


def test_timeline_separates_transfer_from_training(federation, tmp_path):
    federation.write_model({"w": np.zeros(1 << 20, np.float32)})
    start_ready_broker(federation, federation.write_job(min_sites=1))
    start_sites(federation, "a", 'wait_for_file("go")')["a"].wait_for_output("blocked")
    (span,) = wait_for_phases(federation, training=1)["tasks"][0]["spans"]
    assert set(span["seconds"]) <= {"download", "training"}
    (tmp_path / "go").touch()
    (final_span,) = wait_for_job(federation, lambda job: job["state"] == "finished")["tasks"][0][
        "spans"
    ]
    assert final_span["seconds"]["download"] == span["seconds"]["download"] > 0
    assert final_span["seconds"]["training"] >= span["seconds"]["training"]
    assert final_span["seconds"]["upload"] > 0


def test_view_size_is_bounded_with_many_sites_and_rounds(make_federation, processes):
    names = [f"site-{index}" for index in range(140)]
    federation = make_federation(names)
    federation.write_model(MODEL)
    start_ready_broker(federation, federation.write_job(rounds=35))
    processes.run(BUILD / "perf_sites", "job", len(names), 0, *map(federation.get_kit_path, names))
    job = wait_for_job(federation, lambda job: job["state"] == "finished")
    assert [task["round"] for task in job["tasks"]] == list(range(4, 36))
    assert {(len(task["spans"]), task["accepted"]) for task in job["tasks"]} == {(12, 140)}
    assert [site["name"] for site in job["sites"]] == names[:50]
    assert (job["matches"], job["phases"]) == (140, {"gone": 140})
    matching_sites = get_view(federation, "site=E-13")["job"]["sites"]
    assert [site["name"] for site in matching_sites] == ["site-13", *names[130:]]


def test_curves_survive_restart_and_are_downsampled(federation):
    federation.write_model(MODEL)
    broker = start_ready_broker(federation, federation.write_job(min_sites=1))
    start_sites(federation, "a")["a"].wait()
    broker.stop(0)
    (line,) = federation.read_history()
    rounds = range(2, 20_002)
    with (federation.directory / "jobs/job/history.jsonl").open("a") as file:
        file.write("corrupt\n")
        for round_number in rounds:
            print(
                json.dumps({**line, "round": round_number, "metrics": {"loss": round_number}}),
                file=file,
            )
    start_ready_broker(federation)
    assert get_view(federation)["job"]["is_behind"]
    (curve,) = wait_for_job(federation, lambda job: not job["is_behind"])["curves"]
    assert 128 <= len(curve["points"]) <= 257
    assert all(round_number == value for round_number, value in curve["points"])
    assert (curve["points"][0][0], curve["points"][-1][0]) == (1, rounds[-1])


def test_repeated_rounds_appear_once_in_curves(federation, processes):
    start_ready_broker(federation)
    controller_source = """
        import sys, time, fedmq, numpy as np
        class Flow(fedmq.ModelController):
            def run(self):
                self.wait_for_sites(1)
                model = self.load_model(sys.argv[2])
                for _ in range(int(sys.argv[3])):
                    model = self.broadcast_model("train", model, aggregate="mean").model
                time.sleep(600)
        Flow(sys.argv[1], job="job").start()
    """
    site = None
    for round_count in 3, 2:
        arguments = federation.admin_kit, federation.write_model(MODEL), round_count
        controller = processes.start_python(controller_source, *arguments)
        site = site or start_sites(federation, "a")
        expected = [[[round_number + 1, 1] for round_number in range(round_count)]]
        wait_for_job(
            federation,
            lambda job, expected=expected: [c["points"] for c in job["curves"]] == expected,
        )
        controller.kill()


def test_truncates_long_cause_to_valid_utf8(federation):
    federation.write_model(MODEL)
    start_ready_broker(federation, federation.write_job(min_sites=1))
    start_sites(federation, "a", 'task.fail("€" * 250); continue')
    job = wait_for_job(federation, lambda job: job["state"] == "failed")
    assert job["sites"][0]["cause"].startswith("round 1: €€") and "€€" in job["error"]


def test_view_requires_token_and_static_assets_do_not(federation):
    broker = start_ready_broker(federation)
    assert get_view(federation)["jobs"] == []
    assert http_get(federation, "/view", Authorization=None).status == 401
    broker.stop(0)
    federation.configure(http=f"*:{federation.port + 2}", public_metrics=True)
    start_ready_broker(federation)
    assert http_get(federation, "/view", Authorization=None).status == 401
    page = http_get(federation, "/", Authorization=None)
    assert "<title>fedmq" in page.text
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
