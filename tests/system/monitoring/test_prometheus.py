"""The metrics, and the alert rules and dashboard that use them."""

import json
import re
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import yaml

from support import ROOT, wait_until
from support.docs import get_blocks
from support.sites import start_sites
from support.web import http_get, scrape_metrics, start_ready_broker

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
DASHBOARD = ROOT / "deploy/monitoring/dashboard.json"


@pytest.fixture
def finished_federation(federation):
    federation.write_model({"w": np.zeros(3, np.float32)})
    federation.configure(http=f"*:{federation.port + 2}", public_metrics=True)
    start_ready_broker(federation, federation.write_job(min_sites=1))
    start_sites(federation, "a")
    wait_until(lambda: 'state="finished"' in http_get(federation, "/metrics").text, "the job's end")
    return federation


def find_metric_names(text):
    return set(re.findall(r"\b(?:fedmq|process)_\w+", text))


def test_referenced_metrics_exist_and_all_metrics_are_documented(finished_federation):
    served = find_metric_names(" ".join(scrape_metrics(finished_federation)))
    for path in ALERTS, DASHBOARD:
        used = find_metric_names(path.read_text())
        assert used and used <= served
    families = set(re.findall(r"# TYPE (\w+)", http_get(finished_federation, "/metrics").text))
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert find_metric_names(manual) == families
    assert all(alert in manual for alert in re.findall(r"alert: (\w+)", ALERTS.read_text()))


@pytest.mark.deploy
def test_promtool_accepts_metrics_and_rules(finished_federation, processes):
    text = http_get(finished_federation, "/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    processes.run("promtool", "check", "rules", ALERTS)
    processes.run("promtool", "test", "rules", Path(__file__).with_name("alert_cases.yaml"))


@pytest.mark.deploy
def test_prometheus_scrapes_with_token_and_fills_dashboard(
    federation, processes, reserve_port, tmp_path
):
    federation.write_model({"w": np.zeros(3, np.float32)})
    federation.configure(http=f"*:{federation.port + 2}")
    start_ready_broker(federation, federation.write_job(min_sites=1, rounds=100_000))
    start_sites(federation, "a", "time.sleep(0.1)")
    (documented_config,) = get_blocks("monitoring.md#metrics")
    (target,) = yaml.safe_load(documented_config)["scrape_configs"]
    target["authorization"]["credentials_file"] = str(federation.directory / "http.token")
    target["static_configs"][0]["targets"] = [f"127.0.0.1:{federation.port + 2}"]
    target["scrape_interval"] = "1s"
    settings = tmp_path / "prometheus.yaml"
    settings.write_text(json.dumps({"scrape_configs": [target], "rule_files": [str(ALERTS)]}))
    address = f"127.0.0.1:{reserve_port()}"
    options = [f"--config.file={settings}", f"--web.listen-address={address}"]
    processes.start("prometheus", *options, "--storage.tsdb.path=data").wait_for_output("is ready")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query_values(expression):
        expression = re.sub(r"\$\w+", ".+", expression.replace("$__rate_interval", "1m"))
        query = urllib.parse.urlencode({"query": expression})
        with opener.open(f"http://{address}/api/v1/query?{query}") as response:
            return [float(sample["value"][1]) for sample in json.load(response)["data"]["result"]]

    wait_until(lambda: query_values("increase(fedmq_job_round[1m]) > 0"), "two scrapes")
    assert query_values("fedmq_job_planned_rounds") == [100_000]
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        for query in panel["targets"]:
            wait_until(lambda query=query: query_values(query["expr"]), query["expr"])
