"""The Helm chart, against a real API server, StatefulSet controller and etcd."""

import contextlib
import http.client
import json
import re
import shlex

import pytest

from support import FEDMQ, ROOT, Processes
from support.cluster import Cluster
from support.containers import find_broker_process
from support.docs import get_blocks

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]

CHART = ROOT / "deploy" / "helm" / "fedmq"
ALL_VALUES = {
    "image": {"repository": "example.org/fedmq", "tag": "1", "pullSecrets": [{"name": "pull"}]},
    "leaves": ["l" * 15],
    "keysSecret": "other",
    "storage": {"size": "1Ti", "className": "fast"},
    "service": {"type": "NodePort", "port": 30700, "annotations": {"a": "b"}},
    "networkPolicy": {"sites": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]},
    "tunnel": {
        "enabled": True,
        "ingress": {"host": "fed.example.org", "className": "nginx", "tlsSecret": "tls"},
    },
    "podAnnotations": {"c": "d"},
    "nodeSelector": {"disk": "ssd"},
    "tolerations": [{"operator": "Exists"}],
}


@pytest.fixture(scope="module")
def cluster(require_network_namespace, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    processes = Processes(directory)
    try:
        yield Cluster(processes, directory)
    finally:
        processes.close()


def run_notes_commands(notes, cluster, processes):
    """Runs the commands in the chart's notes that create the keys."""
    for line in re.findall(r"^ +((?:fedmq init|kubectl .* create secret) .*)", notes, re.MULTILINE):
        program, *arguments = shlex.split(line)
        processes.run(FEDMQ if program == "fedmq" else program, *arguments, env=cluster.env)


def get_http_status(port, path, **headers):
    """Connects to an address other than 127.0.0.1, as a kubelet does."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.2", port)) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def test_installed_chart_trains_and_keeps_model_across_upgrade(
    cluster, image, processes, tmp_path, run_training, fetch_model_value
):
    run_notes_commands(cluster.helm("install", "fedmq", CHART).stdout, cluster, processes)
    container = cluster.run_pod("fedmq-0", image)
    container.wait_for_output("listening on")
    run_training(tmp_path / "federation", "first")
    (broker,) = cluster.get("pod", "fedmq-0")["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in broker["ports"]}
    for kind in "startup", "readiness", "liveness":
        probe = broker[f"{kind}Probe"]["httpGet"]
        assert get_http_status(ports[probe["port"]], probe["path"]) == 200
    token = (tmp_path / "federation" / "http.token").read_text()
    assert get_http_status(ports["http"], "/metrics") == 401
    assert get_http_status(ports["http"], "/metrics", Authorization=f"Bearer {token}") == 200
    find_broker_process(container).terminate()
    container.wait()

    before = cluster.get("statefulset", "fedmq")["spec"]["template"]
    cluster.helm("upgrade", "fedmq", CHART, "--set=settings.threads=3,settings.stage_budget=1GiB")
    assert cluster.get("statefulset", "fedmq")["spec"]["template"] != before
    cluster.run_pod("fedmq-0", image).wait_for_output("threads: 3")
    assert fetch_model_value(tmp_path / "federation", "first") == 2

    cluster.helm("uninstall", "fedmq")
    assert "deletionTimestamp" not in cluster.get("pvc", "data-fedmq-0")["metadata"]


def test_leaf_aggregates_its_sites(
    cluster, image, processes, tmp_path, run_training, fetch_model_value
):
    notes = cluster.helm("install", "tree", CHART, "--set=leaves={west,east}").stdout
    run_notes_commands(notes, cluster, processes)
    cluster.get("pod", "tree-fedmq-east-0")
    # All pods bind the same ports and share one network here, so the root runs outside its pod.
    root = "127.0.0.1:7900"
    processes.start(FEDMQ, "broker", "federation", "--listen", root)
    port = cluster.get("service", "tree-fedmq")["spec"]["ports"][0]["port"]
    leaf = cluster.run_pod("tree-fedmq-west-0", image, {f"tree-fedmq:{port}": root})
    leaf.wait_for_output("listening")
    run_training(tmp_path / "federation", "tiered", sorted(tmp_path.glob("west/sites/*")), root)
    assert fetch_model_value(tmp_path / "federation", "tiered", root) == 2


def test_accepts_all_values_with_longest_release_name(cluster, tmp_path):
    (tmp_path / "values.json").write_text(json.dumps(ALL_VALUES))
    cluster.helm("install", "x" * 53, CHART, "--values", tmp_path / "values.json")
    name = "x" * 36
    pod = cluster.get("pod", f"{name}-0")["spec"]
    assert pod["containers"][0]["image"] == "example.org/fedmq:1"
    assert pod["nodeSelector"] == {"disk": "ssd"}
    ports = cluster.get("service", name)["spec"]["ports"]
    assert [port["nodePort"] for port in ports] == [30700, 30701]
    leaf = f"{name}-{'l' * 15}"
    cluster.get("pod", f"{leaf}-0")
    assert cluster.get("ingress", leaf)["spec"]["tls"][0]["secretName"] == "tls"
    assert cluster.get("service", leaf)["spec"]["ports"][0]["nodePort"] == 30702


def test_documented_command_installs_chart(cluster, processes):
    (command,) = get_blocks("operating.md#kubernetes")
    processes.run("sh", "-c", command, cwd=ROOT, env=cluster.env)
    assert "LoadBalancer" in cluster.kubectl("get", "service/fedmq", "--namespace=fedmq").stdout


def test_namespace_rejects_unrestricted_pod(cluster):
    cluster.get("serviceaccount", "default")
    assert "violates PodSecurity" in cluster.kubectl("run", "plain", "--image=fedmq", code=1).stderr
