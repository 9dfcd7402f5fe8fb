"""Checks of the Helm chart that need no cluster."""

import re
import shutil

import pytest
import yaml

from support import BUILD, ROOT

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on the PATH")

CHART = ROOT / "deploy" / "helm" / "fedmq"


@pytest.fixture
def helm(processes, tmp_path):
    env = {"KUBECONFIG": tmp_path / "none", "HOME": tmp_path}
    return lambda *arguments, **options: processes.run("helm", *arguments, env=env, **options)


def test_chart_passes_lint_and_names_current_version(helm):
    helm("lint", "--strict", CHART)
    version = re.search(r"fedmq VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert f'image: "fedmq:{version}"' in helm("template", CHART).stdout
    assert f"\nversion: {version}\n" in helm("show", "chart", CHART).stdout


def test_service_monitor_uses_token_from_secret(helm):
    values = "--set=serviceMonitor.enabled=true,keysSecret=mine"
    monitor = helm("template", CHART, values).stdout.partition("kind: ServiceMonitor")[2]
    assert "credentials: {name: mine, key: http.token}" in monitor


def render_chart(helm, values):
    documents = yaml.safe_load_all(helm("template", "fedmq", CHART, "--set", values).stdout)
    return {(each["kind"], each["metadata"]["name"]): each for each in documents if each}


@pytest.mark.parametrize(
    ("name", "host"), [("fedmq", "fed.example.org"), ("fedmq-west", "west.fed.example.org")]
)
def test_ingress_routes_to_tunnel_port(helm, name, host):
    manifests = render_chart(
        helm, "tunnel.enabled=true,tunnel.ingress.host=fed.example.org,leaves={west}"
    )
    (rule,) = manifests["Ingress", name]["spec"]["rules"]
    assert rule["host"] == host
    backend = rule["http"]["paths"][0]["backend"]["service"]
    service = manifests["Service", backend["name"]]["spec"]
    (port,) = service["ports"]
    assert port["name"] == backend["port"]["name"]
    pod = manifests["StatefulSet", name]["spec"]["template"]
    assert service["selector"].items() <= pod["metadata"]["labels"].items()
    container_ports = {
        each["name"]: each["containerPort"] for each in pod["spec"]["containers"][0]["ports"]
    }
    settings = yaml.safe_load(manifests["ConfigMap", name]["data"]["broker.yaml"])
    assert settings["tunnel"] == f"*:{container_ports[port['targetPort']]}"
    allowed = manifests["NetworkPolicy", name]["spec"]["ingress"]
    assert {"ports": [{"port": port["targetPort"]}]} in allowed


def test_generated_token_is_valid_header_value_without_trimming(fedmq, tmp_path):
    """The Prometheus Operator does not trim a Secret."""
    assert "openssl" not in (CHART / "templates" / "NOTES.txt").read_text()
    fedmq("init", "made", "--sites", "oslo")
    assert re.fullmatch("[0-9a-f]{48}", (tmp_path / "made" / "http.token").read_text())


def test_upgrade_replaces_unready_pod(helm):
    manifests = render_chart(helm, "leaves={west}")
    for name in "fedmq", "fedmq-west":
        assert manifests["StatefulSet", name]["spec"]["podManagementPolicy"] == "Parallel"


def test_init_container_prepares_volume_without_chmod(helm, processes, tmp_path):
    pod = render_chart(helm, "keysSecret=mine")["StatefulSet", "fedmq"]["spec"]["template"]["spec"]
    *shell, script = pod["initContainers"][0]["command"]
    for directory in "keys", "data":
        (tmp_path / directory).mkdir()
        script = script.replace(f"/{directory}", f"{tmp_path}/{directory}")
    (tmp_path / "keys" / "roster.json").write_text("{}")
    processes.run(*shell, script, env={"LD_PRELOAD": BUILD / "faults_fuse.so"})
    roster = tmp_path / "data" / "roster.json"
    assert (roster.read_text(), roster.stat().st_mode & 0o777) == ("{}", 0o600)


def test_leaf_stores_receipts_on_its_volume(helm):
    leaf = render_chart(helm, "leaves={west}")["StatefulSet", "fedmq-west"]
    [broker] = leaf["spec"]["template"]["spec"]["containers"]
    [volume] = [mount["mountPath"] for mount in broker["volumeMounts"] if mount["name"] == "data"]
    assert {"name": "FEDMQ_RECEIPTS", "value": f"{volume}/upstream.receipts"} in broker["env"]


def test_tunnel_is_disabled_by_default(helm):
    assert "tunnel" not in helm("template", CHART).stdout


def test_prometheus_rule_contains_alerts(helm):
    rule = render_chart(helm, "prometheusRule.enabled=true")["PrometheusRule", "fedmq"]
    assert rule["spec"] == yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())


@pytest.mark.parametrize(
    ("setting", "invalid_key"),
    [
        ("replicas=3", "replicas"),
        ("service.port=65535", "port"),
        ("storage.size=20GB", "size"),
        ("settings.listen=here", "listen"),
        ("tunnel.ingress.host=fed.example.org", "tunnel.enabled"),
    ],
)
def test_error_names_invalid_value(helm, setting, invalid_key):
    assert invalid_key in helm("template", CHART, "--set", setting, code=1).stderr
