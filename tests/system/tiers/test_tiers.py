"""Jobs across tiers, on loopback."""

import contextlib
import resource
import tempfile
from pathlib import Path

import numpy as np
import pytest
from exact_mean import assert_mean, get_weight, make_initial_model, train_model
from trees import Tree

import fedmq
from support import FEDMQ, wait_until

SMALL_MODEL = {"w": np.zeros(3, np.float32)}


def reply_with_step(task, step, **reply):
    task.reply({"w": task.params["w"] + step}, **{"weight": 1, **reply})


def wait_for_sites(futures):
    for future in futures:
        future.result(timeout=60)


@pytest.mark.parametrize("budget", [None, "1KiB"], ids=["staged", "spooled"])
def test_three_tiers_give_exact_mean(make_tree, budget):
    tree = make_tree({"x": "abc", "zero": "d", "y": {"g": "", "h": "", "deep": "ij"}}, direct="ef")
    for federation in tree.root, *tree.leaves.values():
        federation.configure(stage_budget=budget)
    brokers = tree.start(make_initial_model())

    def handle_task(site, task):
        site_index = "abcdefghij".index(site)
        metrics = {"all": site_index} | ({"some": site_index} if site in "bcej" else {})
        task.reply(
            train_model(task.params, site_index, 1), weight=get_weight(site_index), metrics=metrics
        )

    wait_for_sites(tree.start_sites(handle_task))
    brokers["root"].wait()
    assert_mean(tree.root.load_model(), make_initial_model(), range(10), 1)
    (line,) = tree.root.read_history()
    assert (line["accepted"], line["left_out"]) == (10, [])
    for name, site_indexes in {"all": range(10), "some": [1, 2, 4, 9]}.items():
        mean = np.average(
            site_indexes, weights=[get_weight(site_index) for site_index in site_indexes]
        )
        assert line["metrics"][name] == pytest.approx(mean, rel=1e-13)


def test_frozen_tensors_and_unchanged_warning_work_across_tiers(make_tree):
    tree = make_tree({"x": "ab", "y": "c"})
    brokers = tree.start({**SMALL_MODEL, "frozen": np.ones(1)}, rounds=2, trainable=["w"])

    def handle_task(site, task):
        step = 3 * (site == "b" and task.round == 2)
        task.reply({"w": task.params["w"].astype(np.float64) + step, "frozen": np.zeros(1)})

    wait_for_sites(tree.start_sites(handle_task))
    brokers["root"].wait()
    model = tree.root.load_model()
    assert (model["w"].tolist(), model["frozen"].tolist()) == ([1, 1, 1], [1])
    assert ["warning" in line for line in tree.root.read_history()] == [True, False]


def test_root_accumulates_changes_below_half_an_ulp(make_tree):
    tree = make_tree({"x": "ab", "y": "c"}, direct="d")
    brokers = tree.start({"w": np.ones(3, np.float16)}, rounds=8)
    wait_for_sites(
        tree.start_sites(lambda site, task: reply_with_step(task, 2**-10 * (site == "a")))
    )
    brokers["root"].wait()
    np.testing.assert_array_equal(tree.root.load_model()["w"], 1 + 2 * 2**-10)


def test_leaves_and_root_fold_early_under_small_memory_budget(make_tree):
    tree = make_tree({"x": "abcd", "y": "efgh"})
    tree.root.configure(stage_budget="5MiB")
    for leaf in tree.leaves.values():
        leaf.configure(stage_budget="3584KiB")
    ramp = np.arange(1 << 18, dtype=np.float32)
    brokers = tree.start({"w": ramp})
    for step, worker in enumerate([tree.connect(site) for site in tree.site_federations]):
        reply_with_step(worker.next_task(), step)
    brokers["root"].wait()
    np.testing.assert_array_equal(tree.root.load_model()["w"], ramp + 3.5)


def test_controller_without_aggregation_fails_with_site_below_leaf(make_tree):
    class Controller(fedmq.ModelController):
        def run(self):
            assert self.wait_for_sites(2) == ["x"]
            self.broadcast_model("train", self.load_model(str(tree.root.write_model(SMALL_MODEL))))

    tree = make_tree({"x": "ab"})
    tree.root.start_broker()
    tree.leaves["x"].start_broker()
    tree.start_sites(
        lambda site, task: reply_with_step(task, 1) if site == "b" else task.reply({}, weight=1)
    )
    with pytest.raises(fedmq.JobFailed, match="site b: tensors cross tiers only in a mean"):
        Controller(tree.root.admin_kit, job="job").start()


def test_quorum_counts_sites_and_root_names_excluded_sites(make_tree):
    tree = make_tree({"x": "abc", "y": "de"})
    brokers = tree.start(SMALL_MODEL, rounds=2, quorum=3)

    def handle_task(site, task):
        if site == "d" or (site == "e" and task.round == 2):
            task.fail("no data")
        else:
            reply_with_step(task, np.nan if site == "a" else 3 * (site == "b"), diff=site == "c")

    sites = tree.start_sites(handle_task)
    assert "; left out y/e: no data" in brokers["root"].wait(1).stderr
    first, second = tree.root.read_history()
    assert (first["accepted"], second["accepted"]) == (3, 2)
    causes = {entry["site"]: entry["cause"] for entry in first["left_out"]}
    assert list(causes) == ["x/a", "y/d"]
    assert "is NaN" in causes["x/a"] and causes["y/d"] == "no data"
    assert tree.root.load_model()["w"].tolist() == [1, 1, 1]
    for site in sites:
        with pytest.raises(fedmq.JobFailed, match=r"2 of 5 .* quorum of 3$"):
            site.result(timeout=60)


def test_timeout_excludes_only_straggler(make_tree):
    tree = make_tree({"x": "abc"})
    brokers = tree.start(SMALL_MODEL, round_timeout="6s")
    workers = [tree.connect(site) for site in "abc"]
    for worker, step in zip(workers[:2], (1, 3), strict=True):
        reply_with_step(worker.next_task(), step)
    wait_until(tree.root.read_history, "the round")
    assert tree.root.read_history()[0]["left_out"] == [{"site": "x/c", "cause": "it timed out"}]
    brokers["root"].wait()
    assert tree.root.load_model()["w"].tolist() == [2, 2, 2]


def test_evaluation_averages_metrics_by_weight(make_tree):
    tree = make_tree({"x": "ab", "y": "c"})
    brokers = tree.start(SMALL_MODEL, evaluate_every=1)

    def handle_task(site, task):
        weight = "abc".index(site) + 1
        if task.name == "train":
            reply_with_step(task, 1)
        else:
            task.reply(task.params if site == "a" else {}, weight=weight, metrics={"m": 6 * weight})

    wait_for_sites(tree.start_sites(handle_task, job=None))
    brokers["root"].wait()
    line = tree.root.read_history()[-1]
    assert (line["task"], line["accepted"], line["metrics"]) == ("evaluate", 3, {"m": 14})
    assert line["sites"]["x"] == {"weight": 3, "metrics": {"m": 10}}


def test_restarted_leaf_waits_for_sites_until_site_timeout(make_tree):
    tree = make_tree({"x": "abc"})
    brokers = tree.start(SMALL_MODEL, site_timeout="8s")
    a, b, c = (tree.connect(site) for site in "abc")
    reply_with_step(a.next_task(), 1)
    task = b.next_task()
    brokers["x"].kill()
    c.close()
    brokers["x"].restart()
    reply_with_step(task, 3)
    brokers["root"].wait()
    assert tree.root.load_model()["w"].tolist() == [2, 2, 2]
    (entry,) = tree.root.read_history()[0]["left_out"]
    assert entry["site"] == "x/*" and entry["cause"].startswith("1 of its sites did not reconnect")


def test_aborted_job_ends_at_sites_and_resumes(make_tree):
    tree = make_tree({"x": "a"})
    tree.root.write_model(SMALL_MODEL)
    tree.root.start_broker(tree.root.write_job(min_sites=1))
    tree.leaves["x"].start_broker()
    worker = tree.connect("a")
    worker.next_task()
    assert "is a leaf" in tree.leaves["x"].run_admin("abort", "job", code=1).stderr
    tree.root.run_admin("abort", "job")
    with pytest.raises(fedmq.JobFailed, match="aborted"):
        worker.next_task()
    tree.root.run_admin("resume", "job")
    wait_for_sites(tree.start_sites(lambda _, task: reply_with_step(task, 5)))
    assert tree.root.load_model()["w"].tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"workflow": "cyclic"}, "x is a leaf: a send or a relay cannot be combined with tiers"),
        ({"reproducible": True}, "reproducible cannot be combined with tiers"),
        ({"sites_per_round": 1}, "cannot sample 1 of 2 sites across tiers"),
    ],
)
def test_unsupported_setting_fails_job(make_tree, settings, cause):
    tree = make_tree({"x": "ab"})
    tree.start(SMALL_MODEL, **settings)
    for site in tree.start_sites(lambda *_: pytest.fail("the site received a task")):
        with pytest.raises(fedmq.JobFailed, match=cause):
            site.result(timeout=60)


def test_upstream_requires_leaf_kit(make_federation, processes):
    parent, leaf = make_federation(), make_federation()
    leaf.configure(upstream=str(parent.get_kit_path("a")))
    assert "enrolled as a leaf" in processes.run(FEDMQ, "broker", leaf.directory, code=1).stderr


def test_rejects_rule_that_needs_individual_updates_at_submission(make_tree):
    root = make_tree({"x": "ab"}, direct="c").root
    root.write_model(SMALL_MODEL)
    root.start_broker()
    stderr = root.run_admin("submit", root.write_job(aggregator="median"), code=1).stderr
    assert "median cannot be combined with tiers" in stderr and "x is a leaf" in stderr
    secure = root.write_job(secure_aggregation={"threshold": 2}, min_sites=3)
    error = root.run_admin("submit", secure, code=1).stderr
    assert "secure_aggregation cannot be combined with tiers" in error
    root.run_admin("submit", root.write_job(aggregator="median", sites=["c"], min_sites=1))


def test_optimizer_works_across_tiers(make_tree):
    tree = make_tree({"x": "ab"}, direct="c")
    brokers = tree.start(SMALL_MODEL, rounds=2, optimizer="momentum")
    wait_for_sites(tree.start_sites(lambda site, task: reply_with_step(task, "abc".index(site))))
    brokers["root"].wait()
    assert tree.root.load_model()["w"] == pytest.approx([2.9] * 3)


def test_leaf_survives_deletion_of_job_that_has_just_failed(processes, reserve_port, cleanup):
    # On tmpfs the job ends and is deleted within one tick of the leaf's event loop.
    directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    tree = Tree(processes, directory, reserve_port, cleanup, {"x": "a"}, "")
    tree.leaves["x"].configure(stage_budget="1KiB")
    brokers = tree.start({"w": np.zeros(1 << 15, np.float32)})
    worker = tree.connect("a")
    task = worker.next_task(20)

    def delete_job(admin):
        while True:
            with contextlib.suppress(fedmq.Invalid):
                return admin.delete("job")

    with fedmq.Admin(tree.leaves["x"].admin_kit) as admin:
        deletion = tree.threads.submit(delete_job, admin)
        resource.prlimit(brokers["x"].pid, resource.RLIMIT_FSIZE, (0, 0))
        reply_with_step(task, 1)
        with pytest.raises(fedmq.JobFailed, match="spool"):
            worker.next_task(20)
        deletion.result(timeout=20)
    brokers["x"].stop(code=0)
    brokers["root"].stop()
