"""Jobs with secure aggregation: memory budgets, dropouts and pinned rosters."""

import json
import re

import numpy as np
import pytest
import reference_secure_client

import fedmq
from support import FEDMQ, wire
from support.sites import compute_mean_step, get_task_rounds, start_sites

SECURE = {"threshold": 2}
LARGE_VALUE_COUNT = 150_001


def start_job(federation, value_count=5, **settings):
    federation.write_model({"w": np.zeros(value_count, "f4")})
    job = federation.write_job(**{"secure_aggregation": SECURE} | settings)
    return federation.start_broker(job, exit_when_done=True)


def assert_model_equals(federation, expected):
    np.testing.assert_allclose(federation.load_model()["w"], expected, 1e-6)


@pytest.mark.parametrize("budget_models", [1, 2, 100])
def test_trains_and_evaluates_within_any_memory_budget(federation, budget_models):
    federation.configure(stage_budget=budget_models * 4 * LARGE_VALUE_COUNT)
    broker = start_job(federation, LARGE_VALUE_COUNT, rounds=2, evaluate_every=2)
    start_sites(federation, "abc")
    broker.wait()
    assert_model_equals(federation, 2 * compute_mean_step("abc"))
    train, _, evaluate = federation.read_history()
    assert train["metrics"] == {"loss": compute_mean_step("abc")}
    assert evaluate["metrics"]["score"] == compute_mean_step("abc") and "sites" not in evaluate


def test_evaluates_several_models(federation):
    models = {name: f"{name}.safetensors" for name in ("old", "new")}
    for path in models.values():
        federation.write_model({"w": np.zeros(5, "f4")}, path)
    broker = start_job(federation, workflow="evaluate", rounds=None, model=None, models=models)
    start_sites(federation, "abc")
    header, *rows = (row.split() for row in broker.wait().stdout.splitlines())
    means = [(row[0], row[1], float(dict(zip(header, row, strict=True))["score"])) for row in rows]
    expected = pytest.approx(compute_mean_step("abc"), 1e-5)
    assert means == [(name, "(mean)", expected) for name in models]
    lines = federation.read_history()
    assert [line["metrics"]["score"] for line in lines] == [compute_mean_step("abc")] * 2
    assert not any("sites" in line for line in lines)


def test_upload_overhead_is_small_and_upload_resumes(federation, make_proxy):
    broker = start_job(federation, 10**6, rounds=2)
    start_sites(federation, "ab")
    proxy = make_proxy(federation)
    with fedmq.Worker(federation.get_kit_path("c"), address=proxy.address) as worker:
        worker.next_task().reply({"w": np.full(10**6, 4, "f4")}, weight=2, diff=True)
        assert 4e6 < sum(port.up.byte_count for port in proxy.ports) < 4.01e6
        proxy.bulk.up.add_trigger(1_500_000, lambda _: proxy.disconnect())
        worker.next_task().reply({"w": np.full(10**6, 4, "f4")}, weight=2, diff=True)
    broker.wait()
    assert proxy.control.connection_count > 1
    assert_model_equals(federation, 2 * compute_mean_step("abc"))


def test_worker_command_joins_secure_sum(federation, processes):
    broker = start_job(federation)
    start_sites(federation, "ab")
    command = 'cp "$FEDMQ_MODEL" "$FEDMQ_RESULT"; echo \'{"weight": 2}\' > "$FEDMQ_REPORT"'
    kit = federation.get_kit_path("c")
    processes.run(FEDMQ, "worker", "--kit", kit, "--", "sh", "-c", command)
    broker.wait()
    assert_model_equals(federation, 3 / 4)


@pytest.mark.core
@pytest.mark.parametrize(
    "step",
    [
        None,
        reference_secure_client.KEYS,
        reference_secure_client.SHARES,
        reference_secure_client.MASK,
        reference_secure_client.UNMASK,
    ],
)
def test_reference_site_completes_or_drops_out_at_each_step(federation, step):
    broker = start_job(federation, 5000, site_timeout=0.2)
    reference_site = reference_secure_client.Site(federation.get_kit_path("c"))
    start_sites(federation, "ab")
    assert "code" not in reference_site.run_task(stop_at=step)
    reference_site.client.close()
    broker.wait()
    is_counted = step in (None, reference_secure_client.UNMASK)
    assert_model_equals(federation, 4 / 3 if is_counted else 3 / 2)
    [line] = federation.read_history()
    assert [site["site"] for site in line["left_out"]] == ([] if is_counted else ["c"])
    assert line["accepted"] == 2 + is_counted


def get_unmask_log_path(federation, site):
    return federation.get_kit_path(site).with_suffix(".kit.unmasked") / "job.json"


def test_does_not_unmask_below_threshold(federation):
    broker = start_job(federation, secure_aggregation={"threshold": 3})
    reference_site = reference_secure_client.Site(federation.get_kit_path("c"))
    start_sites(federation, "ab")
    reference_site.run_task(stop_at=reference_secure_client.MASK)
    reference_site.client.send("bye")
    assert "(2) are fewer than the threshold (3); left out c: it left" in broker.wait(1).stderr
    assert not any(get_unmask_log_path(federation, site).exists() for site in "ab")
    assert_model_equals(federation, 0)


def test_rejects_unmasked_update(federation):
    broker = start_job(federation)
    client = wire.Client(wire.read_kit(federation.get_kit_path("c"))).send_hello(job="job")
    start_sites(federation, "ab")
    ack = client.send_result(client.receive_task(), bytes(20))
    assert ack["code"] == wire.REFUSED and "not masked" in ack["text"]
    client.close()
    broker.wait()
    assert_model_equals(federation, 3 / 2)


def test_rejects_site_with_older_secure_protocol(federation):
    broker = start_job(federation)
    reference_site = reference_secure_client.Site(federation.get_kit_path("c"), version=None)
    start_sites(federation, "ab")
    ack = reference_site.run_task()
    assert ack["code"] == wire.REFUSED and "upgrade fedmq at the site" in ack["text"]
    reference_site.client.close()
    broker.wait()
    assert_model_equals(federation, 3 / 2)


def test_nan_metric_is_omitted_with_warning(federation):
    broker = start_job(federation, rounds=2, evaluate_every=1, minimize="score")
    start_sites(federation, "abc", score='float("nan") if site == "b" and task.round == 1 else 7')
    assert re.search(r'round 1: the metric "score" is omitted.*: b has no', broker.wait().stderr)
    _, first, _, second = federation.read_history()
    assert first["metrics"].keys() == {"level"} and second["metrics"]["score"] == 7
    np.testing.assert_allclose(
        federation.load_model(name="best")["w"], 2 * compute_mean_step("abc"), 1e-6
    )
    assert_model_equals(federation, 2 * compute_mean_step("abc"))


def test_new_job_with_same_name_has_separate_unmask_log(federation):
    federation.write_model({"w": np.zeros(5, "f4")})
    federation.start_broker()
    for names in "abc", "ab":
        job = federation.write_job(secure_aggregation=SECURE, min_sites=len(names))
        federation.run_admin("submit", job)
        for site in start_sites(federation, names).values():
            site.wait()
        assert_model_equals(federation, compute_mean_step(names))
        federation.run_admin("delete", "job")


def test_site_with_corrupt_unmask_log_does_not_train(federation):
    broker = start_job(federation)
    get_unmask_log_path(federation, "c").parent.mkdir()
    get_unmask_log_path(federation, "c").write_text("{")
    sites = start_sites(federation, "abc")
    broker.wait()
    assert "cannot keep its record" in federation.read_history()[0]["left_out"][0]["cause"]
    assert get_task_rounds(sites["c"]) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aggregator": "median"}, "cannot be combined with median"),
        ({"compression": "int8"}, "cannot be combined with compression"),
        ({"reproducible": True}, "cannot be combined with reproducible"),
        ({"checkpoint_every": 5}, "checkpoint_every other than 1"),
        ({"workflow": "cyclic"}, "cyclic"),
        ({"secure_aggregation": True}, "as in {threshold: 3}"),
        ({"secure_aggregation": {"threshold": 4}}, "above the number of sites"),
        ({"secure_aggregation": {"threshold": 1}}, "threshold"),
        ({"secure_aggregation": {"threshold": 2, "range": 1}}, "needs max_weight"),
    ],
)
def test_rejects_invalid_secure_settings_at_submission(federation, settings, message):
    federation.write_model({"w": np.zeros(5, "f4")})
    job = federation.write_job(**{"secure_aggregation": SECURE} | settings)
    assert message in federation.run_admin("submit", job, code=1).stderr


# ---- Sites with a pinned roster -----------------------------------------------------------------


def pin_roster(federation, processes, sites="abc"):
    """Pins a roster of `sites` in each kit. The file has a BOM and CRLF, as on Windows."""
    kits = [federation.get_kit_path(site) for site in sites]
    lines = [processes.run(FEDMQ, "secure", "key", "--kit", kit).stdout for kit in kits]
    roster = federation.directory / "roster.txt"
    roster.write_text("\ufeff# Our sites\n\n" + "".join(lines), newline="\r\n")
    for kit in kits:
        processes.run(FEDMQ, "secure", "pin", roster, "--kit", kit)
    return roster


@pytest.mark.core
def test_trains_with_pinned_rosters(federation, processes):
    pin_roster(federation, processes)
    broker = start_job(federation, LARGE_VALUE_COUNT, rounds=2, secure_aggregation={"threshold": 3})
    start_sites(federation, "abc")
    broker.wait()
    assert_model_equals(federation, 2 * compute_mean_step("abc"))


@pytest.mark.parametrize(
    ("secure_options", "cause"),
    [(None, "this task does not have it"), (SECURE, "at least 3, not 2")],
)
def test_pinned_sites_reject_plain_task_and_lower_threshold(
    federation, processes, secure_options, cause
):
    pin_roster(federation, processes)
    broker = start_job(federation, secure_aggregation=secure_options)
    sites = start_sites(federation, "abc")
    assert cause in broker.wait(1).stderr
    assert [get_task_rounds(site) for site in sites.values()] == [[]] * 3


def test_pinned_sites_reject_unknown_peer(make_federation, processes):
    federation = make_federation("abcd")
    pin_roster(federation, processes)
    broker = start_job(federation, secure_aggregation={"threshold": 3})
    start_sites(federation, "abcd")
    assert "left out a: d is not on its roster" in broker.wait(1).stderr
    assert_model_equals(federation, 0)


def test_pinned_kit_requires_roster_and_rejects_collective_job(federation, processes):
    roster = pin_roster(federation, processes)
    kit = federation.get_kit_path("a")
    assert processes.run(FEDMQ, "secure", "key", "--kit", kit).stdout in roster.read_text()
    job = federation.write_job(workflow="collective", model=None, rounds=None, min_sites=1)
    federation.start_broker(job)
    with pytest.raises(fedmq.Denied, match="collective job"), fedmq.Worker(kit) as worker:
        worker.all_reduce(np.ones(1))
    assert json.loads(kit.with_suffix(".kit.roster").read_text())["sites"].keys() == set("abc")
    kit.with_suffix(".kit.roster").unlink()
    with pytest.raises(fedmq.Invalid, match="needs its roster"):
        fedmq.Worker(kit)
    kit.with_suffix(".kit.roster").mkdir()  # a read error, which pinning again would not fix
    with pytest.raises(fedmq.Error, match=r"^cannot read .*: Is a directory"):
        fedmq.Worker(kit)


def test_rejects_roster_without_signing_key(federation, processes):
    kit = federation.get_kit_path("a")
    kit_without_key = kit.read_bytes()
    pin_roster(federation, processes)
    kit.write_bytes(kit_without_key)
    start_job(federation, secure_aggregation=None)
    with pytest.raises(fedmq.Invalid, match=r"a\.kit\.roster requires .* no signing key"):
        fedmq.Worker(kit)
    worker = processes.run(FEDMQ, "worker", "--kit", kit, "--", "true", code=1)
    assert "no signing key" in worker.stderr


@pytest.mark.parametrize("is_masked", [False, True])
def test_task_and_sent_log_report_masking(federation, processes, is_masked):
    broker = start_job(federation, secure_aggregation=SECURE if is_masked else None)
    start_sites(federation, "a")
    script = f'test "$FEDMQ_MASKED" = {is_masked:d} && cp "$FEDMQ_MODEL" "$FEDMQ_RESULT"'
    processes.start(
        FEDMQ, "worker", "--kit", federation.get_kit_path("b"), "--", "sh", "-c", script
    )
    with fedmq.Worker(federation.get_kit_path("c")) as worker:
        task = worker.next_task()
        assert task.masked is is_masked
        task.reply(task.params)
    broker.wait()
    for site in "abc":
        entry = json.loads(federation.get_kit_path(site).with_suffix(".kit.sent.jsonl").read_text())
        assert entry["masked"] is is_masked


def test_pin_rejects_invalid_roster(federation, processes):
    roster = pin_roster(federation, processes)
    _, _, a, b, c = roster.read_text().splitlines()
    for lines, message in [
        ([a, b, c[:-1]], "line 3: expected a name and a key"),
        ([a, b, "d" + b[1:]], "d has the key of b"),
        (["a" + c[1:]], "a has two keys"),
        ([a, b], "fewer sites (2) than --min-threshold (3)"),
    ]:
        roster.write_text("\n".join(lines))
        pin = processes.run(
            FEDMQ, "secure", "pin", roster, "--kit", federation.get_kit_path("a"), code=1
        )
        assert message in pin.stderr
