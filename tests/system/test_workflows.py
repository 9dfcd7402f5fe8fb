"""The built-in workflows, with real sites."""

import numpy as np
import pytest
import safetensors

from support import wait_until
from support.sites import compute_mean_step, get_task_rounds, start_sites


def start_job(federation, **settings):
    federation.write_model({"w": np.zeros(3), "frozen": np.ones(2)})
    return federation.start_broker(federation.write_job(**settings), exit_when_done=True)


def load_model_value(federation, job="job", name="model"):
    return federation.load_model(job, name)["w"][0]


def list_tasks(federation):
    return [(line["task"], line["round"]) for line in federation.read_history()]


def test_fedavg_computes_weighted_mean_each_round(federation):
    broker = start_job(federation, rounds=3, config={"lr": 1e-5, "layers": [1, 2]})
    check = 'assert task.config == {"lr": 1e-5, "layers": [1, 2]}'
    sites = start_sites(federation, "abc", check)
    broker.wait()
    for site in sites.values():
        site.wait()
    assert load_model_value(federation) == 3 * compute_mean_step("abc")
    assert list_tasks(federation) == [("train", 1), ("train", 2), ("train", 3)]
    assert federation.read_history()[-1]["metrics"] == {"loss": compute_mean_step("abc")}


@pytest.mark.parametrize(
    ("settings", "fault", "cause"),
    [
        ({}, 'task.fail("no data"); continue', "no data"),
        ({"round_timeout": "1s"}, "time.sleep(60)", "time"),
        ({"max_weight": 2}, "weight = 3", "weight"),
        ({"site_timeout": "100ms"}, "os._exit(1)", ""),
    ],
)
def test_round_completes_with_quorum_when_site_fails(federation, settings, fault, cause):
    broker = start_job(federation, **settings)
    start_sites(federation, "abc", f'if site == "c": {fault}')
    broker.wait()
    assert load_model_value(federation) == compute_mean_step("ab")
    [exclusion] = federation.read_history()[0]["left_out"]
    assert exclusion["site"] == "c"
    assert cause in exclusion["cause"]


@pytest.mark.parametrize("settings", [{"quorum": "all"}, {"quorum": 3}, {"reproducible": True}])
def test_job_fails_below_quorum_and_keeps_last_model(federation, settings):
    broker = start_job(federation, rounds=3, checkpoint_every=0, **settings)
    start_sites(federation, "abc", 'if (site, task.round) == ("c", 2): task.fail("x"); continue')
    assert "quorum" in broker.wait(1).stderr.splitlines()[-1]
    assert load_model_value(federation) == compute_mean_step("abc")


def test_quorum_does_not_decrease_as_sites_leave(federation):
    broker = start_job(federation, rounds=9, site_timeout="200ms")
    start_sites(federation, "abc", 'if (site, task.round) in [("c", 2), ("b", 4)]: os._exit(0)')
    assert "quorum" in broker.wait(1).stderr.splitlines()[-1]
    assert load_model_value(federation) == pytest.approx(
        compute_mean_step("abc") + 2 * compute_mean_step("ab")
    )


def test_round_waits_for_enough_sites_for_quorum(federation, tmp_path):
    broker = start_job(federation, rounds=2, min_sites=2)
    a = start_sites(federation, "a", 'wait_for_file("go")')["a"]
    leave = "task.reply(task.params, weight=0); break"
    start_sites(federation, "b", leave)["b"].wait()
    (tmp_path / "go").touch()
    broker.wait_for_output("fewer than the quorum")
    assert get_task_rounds(a) == [1]
    start_sites(federation, "c")
    broker.wait()
    assert load_model_value(federation) == compute_mean_step("a") + compute_mean_step("ac")


@pytest.mark.parametrize(("quorum", "code"), [(None, 0), ("all", 1)])
def test_resume_requires_only_quorum(federation, tmp_path, quorum, code):
    broker = start_job(federation, rounds=2, site_timeout="3s", quorum=quorum)
    sites = start_sites(federation, "abc", 'if task.round == 2: wait_for_file("go")')
    sites["c"].wait_for_output("blocked")
    broker.stop(1)
    for site in sites.values():
        site.kill()
    broker.restart().wait_for_output("(?s)waiting for 3 sites.*waiting for 3 sites")
    start_sites(federation, "ab")
    broker.wait(code)
    assert load_model_value(federation) == compute_mean_step("abc") + (
        0 if code else compute_mean_step("ab")
    )


@pytest.mark.parametrize("reproducible", [False, True])
def test_seed_and_round_determine_site_sample(federation, reproducible):
    federation.write_model({"w": np.zeros(3)})
    federation.start_broker()
    samples = []
    for name, seed in [("one", 1), ("same", 1), ("other", 2)]:
        job = federation.write_job(
            name=name, rounds=20, sites_per_round=2, seed=seed, reproducible=reproducible
        )
        sites = start_sites(federation, "abc", job=name)
        federation.run_admin("submit", job, "--wait")
        rounds = {site: get_task_rounds(process.wait()) for site, process in sites.items()}
        samples.append(["".join(s for s in rounds if n in rounds[s]) for n in range(1, 21)])
        assert set(samples[-1]) == {"ab", "ac", "bc"}
        assert load_model_value(federation, name) == pytest.approx(
            sum(map(compute_mean_step, samples[-1]))
        )
    assert samples[0] == samples[1] != samples[2]


def test_reproducible_job_keeps_its_sites_across_restart(federation, tmp_path):
    broker = start_job(federation, rounds=4, min_sites=2, reproducible=True)
    sites = start_sites(federation, "ab", 'if task.round == 2: wait_for_file("go")')
    sites["b"].wait_for_output("blocked")
    late_site = start_sites(federation, "c")["c"]
    broker.stop(1)
    broker.restart()
    wait_until(
        lambda: sum(s["connected"] for s in federation.get_status()["jobs"][0]["sites"]) == 3
    )
    (tmp_path / "go").touch()
    broker.wait()
    assert load_model_value(federation) == 4 * compute_mean_step("ab")
    assert get_task_rounds(late_site) == []


def test_updates_only_trainable_tensors(federation):
    broker = start_job(federation, rounds=2, trainable=["w*"], evaluate_every=1)
    start_sites(federation, "abc", 'assert list(task.params) == ["w"]')
    broker.wait()
    assert load_model_value(federation) == 2 * compute_mean_step("abc")
    assert federation.load_model()["frozen"].tolist() == [1, 1]


def test_writes_checkpoints_on_schedule_and_on_sigterm(federation):
    broker = start_job(federation, rounds=9, checkpoint_every=2)
    sites = start_sites(federation, "abc", 'if task.round == 4: wait_for_file("never")')
    sites["a"].wait_for_output("blocked")
    wait_until(lambda: federation.get_status()["jobs"][0]["saved_round"] == 2)
    assert load_model_value(federation) == 2 * compute_mean_step("abc")
    broker.stop(1)
    assert load_model_value(federation) == 3 * compute_mean_step("abc")


def test_first_results_define_empty_model(federation):
    broker = start_job(federation, rounds=2, model=None, allow_empty_model=True)
    define_model = """
        if not task.params:
            import numpy
            task.reply({"w": numpy.full(3, 10.0)}, weight=1)
            continue
    """
    start_sites(federation, "abc", define_model)
    broker.wait()
    assert load_model_value(federation) == 10 + compute_mean_step("abc")


def test_evaluates_on_schedule_and_after_last_round(federation):
    broker = start_job(federation, rounds=3, evaluate_every=2)
    start_sites(federation, "abc")
    broker.wait()
    assert [task for task in list_tasks(federation) if task[0] == "evaluate"] == [
        ("evaluate", 2),
        ("evaluate", 3),
    ]
    assert federation.read_history()[-1]["metrics"]["level"] == 3 * compute_mean_step("abc")


@pytest.mark.parametrize(("goal", "sign"), [("maximize", 1), ("minimize", -1)])
def test_best_model_and_early_stopping_state_survive_restart(federation, tmp_path, goal, sign):
    broker = start_job(federation, rounds=9, patience=3, min_delta=0.5, **{goal: "score"})
    score = f"{sign} * [None, 1, 5, 2, 5.25, 3, 9, 9, 9, 9][task.round]"
    sites = start_sites(federation, "abc", 'if task.round == 4: wait_for_file("go")', score=score)
    sites["a"].wait_for_output("blocked")
    broker.stop(1)
    (tmp_path / "go").touch()
    assert "stopping early" in broker.restart().wait().stderr
    assert load_model_value(federation) == 5 * compute_mean_step("abc")
    assert load_model_value(federation, name="best") == 2 * compute_mean_step("abc")
    with safetensors.safe_open(federation.directory / "jobs/job/best.safetensors", "np") as best:
        assert float(best.metadata()["best_value"]) == sign * 5


def test_restart_after_evaluation_repeats_no_round(federation, tmp_path):
    broker = start_job(federation, rounds=2, evaluate_every=1)
    sites = start_sites(federation, "abc", 'if task.round == 2: wait_for_file("go")')
    for site in sites.values():
        site.wait_for_output("blocked")
    broker.stop(1).restart()
    (tmp_path / "go").touch()
    broker.wait()
    assert list_tasks(federation) == [("train", 1), ("evaluate", 1), ("train", 2), ("evaluate", 2)]
    assert get_task_rounds(sites["a"]) == [1, 2]


def test_ignores_tensors_in_evaluation_result(federation):
    broker = start_job(federation, workflow="evaluate", rounds=None)
    reply_with_nan = (
        'task.reply({"w": task.params["w"] * float("nan")}, metrics={"m": 1}); continue'
    )
    start_sites(federation, "abc", reply_with_nan)
    broker.wait()
    assert [(line["accepted"], line["metrics"]) for line in federation.read_history()] == [
        (3, {"m": 1})
    ]


def test_job_fails_when_no_site_reports_selection_metric(federation):
    broker = start_job(federation, rounds=9, maximize="acuracy")
    start_sites(federation, "abc")
    assert '"acuracy"' in broker.wait(1).stderr.splitlines()[-1]


@pytest.mark.parametrize(("order", "expected_digits"), [(None, 124124), (["c", "a", "c"], 414414)])
def test_cyclic_passes_model_from_site_to_site(federation, order, expected_digits):
    broker = start_job(federation, workflow="cyclic", rounds=2, order=order)
    start_sites(federation, "abc", train="values * 10 + step")
    broker.wait()
    assert load_model_value(federation) == expected_digits


@pytest.mark.parametrize(
    ("fault", "quorum", "expected_digits"),
    [
        ('if site == "b": task.fail("x"); continue', None, 14),
        ('if site == "c": time.sleep(60)', None, 12),
        ('if site == "b": task.fail("x"); continue', "all", 0),
    ],
)
def test_cyclic_skips_failed_site_within_quorum(federation, fault, quorum, expected_digits):
    broker = start_job(federation, workflow="cyclic", turn_timeout="1s", quorum=quorum)
    start_sites(federation, "abc", fault, train="values * 10 + step")
    broker.wait(0 if expected_digits else 1)
    assert load_model_value(federation) == expected_digits


def test_evaluate_prints_table_of_models_by_site(federation):
    federation.write_model({"w": np.full(1, 10.0)}, "old.safetensors")
    federation.write_model({"w": np.full(1, 20.0)}, "new.safetensors")
    models = {"old": "old.safetensors", "new": "new.safetensors"}
    job = federation.write_job(workflow="evaluate", model=None, rounds=None, models=models)
    federation.start_broker()
    start_sites(federation, "abc", 'if (site, task.round) == ("c", 2): task.fail("x"); continue')
    table = federation.run_admin("submit", job, "--wait").stdout
    assert [row.split() for row in table.splitlines()] == [
        ["MODEL", "SITE", "WEIGHT", "level", "score"],
        ["old", "a", "1", "10", "1"],
        ["old", "b", "1", "10", "2"],
        ["old", "c", "2", "10", "4"],
        ["old", "(mean)", "-", "10", "2.75"],
        ["new", "a", "1", "20", "1"],
        ["new", "b", "1", "20", "2"],
        ["new", "c", "-", "-", "-"],
        ["new", "(mean)", "-", "20", "1.5"],
    ]
    assert federation.run_admin("history", "job", "--table").stdout == table


def test_evaluate_fails_below_quorum(federation):
    broker = start_job(federation, workflow="evaluate", rounds=None)
    start_sites(federation, "abc", 'if site != "a": task.fail("x"); continue')
    assert "quorum" in broker.wait(1).stderr.splitlines()[-1]
