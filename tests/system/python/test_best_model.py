"""The best model is chosen by complete evaluations over the same sites."""

import math
import re

import numpy as np
import pytest

import fedmq
from support import wait_until

WEIGHTS = {"a": 90, "b": 5, "c": 5}
SECURE = {"secure_aggregation": {"threshold": 2}}


def serve_site(harness, site, losses, weights=WEIGHTS):
    """`losses` has a value or a task handler for each round. The model equals its round number."""

    def handle_task(task):
        loss = losses[task.round - 1]
        if task.name == "train":
            task.reply({"w": task.params["w"] + 1})
        elif callable(loss):
            loss(task)
        else:
            task.reply(weight=weights[site], metrics={"loss": loss})

    return harness.start_site(site, handle_task)


def submit_job(harness, **settings):
    job = {"name": "job", "rounds": 4, "min_sites": 3, "minimize": "loss", **settings}
    harness.connect_admin().submit(job, {"w": np.zeros(1)})


def wait_for_best_round(harness):
    harness.connect_admin().wait("job")
    return round(harness.connect_admin().fetch("job", "best")["w"][0])


def fail_task(task):
    task.fail("out of memory")


def omit_metric(task):
    task.reply(weight=90, metrics={"accuracy": 1})


@pytest.mark.parametrize("settings", [{}, SECURE], ids=["plain", "secure"])
@pytest.mark.parametrize("fault", [math.nan, -math.inf, fail_task, omit_metric])
@pytest.mark.parametrize("losses", [[None, 9, 7, 8], [9, None, 7, 8], [9, 8, 7, None]])
def test_partial_evaluation_does_not_improve_best_model(harness, fault, losses, settings):
    serve_site(harness, "a", [fault if loss is None else loss for loss in losses])
    for site in "bc":
        serve_site(harness, site, [0 if loss is None else 1 for loss in losses])
    submit_job(harness, **settings)
    assert wait_for_best_round(harness) == 3
    assert re.search(r'"loss".*(site|sum:) a |site a .*"loss"', harness.broker.stderr)


def test_zero_total_weight_counts_toward_early_stopping(harness):
    def reply_without_weight(task):
        task.reply(weight=0, metrics={"loss": 0})

    for site in "abc":
        serve_site(harness, site, [5, reply_without_weight, reply_without_weight, 1])
    submit_job(harness, patience=2)
    assert wait_for_best_round(harness) == 1
    assert harness.federation.load_model()["w"] == 3


def test_selects_best_model_without_site_that_never_evaluates(harness):
    serve_site(harness, "a", [fail_task] * 4)
    for site in "bc":
        serve_site(harness, site, [3, 2, 1, 2])
    submit_job(harness)
    assert wait_for_best_round(harness) == 3


def test_job_without_a_valid_evaluation_fails(harness):
    serve_site(harness, "a", [math.nan] * 4)
    submit_job(harness, min_sites=1)
    with pytest.raises(fedmq.JobFailed, match="no best model"):
        harness.connect_admin().wait("job")
    assert harness.federation.load_model()["w"] == 4


@pytest.mark.parametrize("settings", [{}, SECURE], ids=["plain", "secure"])
@pytest.mark.parametrize(("late_loss", "last_loss", "expected"), [(0, 6, 1), (99, 4, 4)])
def test_late_site_does_not_change_the_comparison(
    harness, settings, late_loss, last_loss, expected
):
    def connect_late_site(task):
        serve_site(harness, "a", [late_loss] * 4)
        wait_until(lambda: len(harness.federation.get_status()["jobs"][0]["sites"]) == 3, "site a")
        task.reply(weight=5, metrics={"loss": 5})

    serve_site(harness, "b", [connect_late_site, 6, 6, last_loss])
    serve_site(harness, "c", [5, 6, 6, last_loss])
    submit_job(harness, min_sites=2, **settings)
    assert wait_for_best_round(harness) == expected


@pytest.mark.parametrize(("leaving_weight", "expected"), [(4, 3), (90, 1)])
def test_compares_the_remaining_sites_after_a_restart(harness, leaving_weight, expected):
    workers = dict(zip("abc", harness.connect_workers("abc"), strict=True))
    submit_job(harness, site_timeout="1s")
    for worker in workers.values():
        worker.next_task(30).reply({"w": np.ones(1)})
    for site, weight, loss in ("a", leaving_weight, 50), ("b", 5, 2), ("c", 5, 2):
        workers[site].next_task(30).reply(weight=weight, metrics={"loss": loss})
    wait_until(
        lambda: (harness.federation.directory / "jobs/job/best.safetensors").exists(), "best"
    )
    harness.broker.stop()  # first, since round 2 would fail if its sites left
    for worker in workers.values():
        worker.close()
    for site in "bc":
        harness.threads.submit(serve_site, harness, site, [2, 3, 1, 1.5])
    harness.federation.start_broker()
    assert wait_for_best_round(harness) == expected
