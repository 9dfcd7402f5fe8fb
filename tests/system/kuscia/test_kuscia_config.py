"""How `fedmq kuscia` parses a task config."""

import json

import pytest
import yaml
from task_configs import format_current_config, format_legacy_config, make_documents, make_party

CLUSTER, PORTS, SETTINGS = "task_cluster_def", "allocated_ports", "task_input_config"


@pytest.fixture
def documents():
    parties = [
        make_party("oslo", "f.oslo.svc"),
        make_party("lima", "[::1]:9"),
        make_party("hub", "f.hub.svc"),
    ]
    return make_documents(parties, self_index=0, port=20001, settings={"rounds": 4})


@pytest.fixture
def kuscia(fedmq, tmp_path):
    def run(text, *arguments, **options):
        (tmp_path / "task.conf").write_bytes(text.encode())
        return fedmq("kuscia", "task.conf", *arguments, **options)

    return run


@pytest.fixture
def print_config(kuscia):
    return lambda text, *arguments, **options: json.loads(
        kuscia(text, "--print", *arguments, **options).stdout
    )


@pytest.mark.parametrize(
    "format_config",
    [
        format_current_config,
        format_legacy_config,
        lambda documents: format_current_config(documents).replace(
            CLUSTER, "task_input_cluster_def"
        ),
        lambda documents: format_current_config(documents).replace(PORTS, "allocatedPorts"),
        lambda documents: format_current_config(documents).replace("20001", r"\"20001\""),
        lambda documents: "\ufeff" + format_current_config(documents).replace("\n", "\r\n"),
        lambda documents: "\ufeff" + format_legacy_config(documents).replace("\n", "\r\n"),
        lambda documents: yaml.safe_dump({"task_id": "task-1", **documents}),
    ],
)
def test_all_config_formats_resolve_identically(format_config, documents, print_config):
    assert print_config(format_config(documents)) == {
        "task_id": "task-1",
        "party": "oslo",
        "parties": ["hub", "lima", "oslo"],
        "ports": {"fed": 20001, "spu": 20999},
        "peers": {"hub": "f.hub.svc:80", "lima": "[::1]:9"},
        "broker": "hub",
        "address": "http://f.hub.svc",
        "min_reserved_members": 2,
        "job": {
            "name": "task-1",
            "workflow": "fedavg",
            "model": "initial.safetensors",
            "rounds": 4,
            "sites": ["hub", "lima", "oslo"],
            "min_sites": 3,
        },
    }


@pytest.mark.parametrize(
    ("roles", "settings", "broker", "sites"),
    [
        (["", "server", "client"], {}, "lima", ["hub", "oslo"]),
        (["Broker", "", ""], {}, "oslo", ["hub", "lima"]),
        (["", "", ""], {"broker": "lima"}, "lima", ["hub", "lima", "oslo"]),
        (["server", "server", ""], {"broker": "oslo"}, "oslo", ["hub"]),
        (["server", "", ""], {"sites": ["oslo", "hub"]}, "oslo", ["oslo", "hub"]),
    ],
)
def test_roles_and_settings_select_broker_and_sites(
    roles, settings, broker, sites, documents, print_config
):
    for entry, role in zip(documents[CLUSTER]["parties"], roles, strict=True):
        entry["role"] = role
    documents[SETTINGS].update(settings)
    resolved = print_config(format_current_config(documents), "--", "train")
    assert (resolved["broker"], resolved["job"]["sites"]) == (broker, sites)
    assert resolved["job"]["min_sites"] == len(sites)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"rounds": 1, "quorum": 1}, 1),
        ({"rounds": 1, "quorum": "all"}, 3),
        ({"rounds": 1, "sites": ["oslo", "lima"], "quorum": 1}, 2),
        ({"workflow": "collective"}, 3),
    ],
)
def test_min_reserved_members_follows_quorum(settings, expected, documents, print_config):
    documents[SETTINGS] = settings
    assert print_config(format_current_config(documents))["min_reserved_members"] == expected


def test_key_determines_value_type(documents, print_config):
    optimizer = {"name": "momentum", "learning_rate": "0.5"}
    documents[SETTINGS] = {"name": 7, "rounds": "4", "reproducible": "true", "optimizer": optimizer}
    job = print_config(format_current_config(documents))["job"]
    assert (job["name"], job["rounds"], job["reproducible"]) == ("7", 4, True)
    assert job["optimizer"]["learning_rate"] == 0.5


def test_broker_party_without_command_does_not_train(documents, print_config):
    documents[CLUSTER]["selfPartyIdx"] = 2
    assert print_config(format_current_config(documents))["job"]["sites"] == ["lima", "oslo"]


def test_port_identifies_pod_when_party_has_two_roles(kuscia, print_config):
    parties = [make_party("hub", "s.hub.svc", "server"), make_party("hub", "c.hub.svc", "client")]
    text = format_current_config(
        make_documents(parties, self_index=0, port=20001, settings={"rounds": 1})
    )
    env = {"KUSCIA_PORT_FED_NUMBER": 20002}
    assert print_config(text, env=env)["ports"]["fed"] == 20002
    assert "hub is a site" in kuscia(text, "--kit", ".", env=env, code=2).stderr
    assert "hub is the broker" in kuscia(text, "--kit", ".", "--state", "s", code=1).stderr


def set_field(documents, path, value):
    *parent_keys, last_key = path
    for key in parent_keys:
        documents = documents[key]
    documents[last_key] = value


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ((CLUSTER, "selfPartyIdx"), 3, "line 4: task_cluster_def: selfPartyIdx is out of range"),
        ((CLUSTER, "selfPartyIdx"), -1, "selfPartyIdx is out of range: it must be 0 to 2"),
        ((CLUSTER, "selfPartyIdx"), 0.5, "selfPartyIdx is out of range"),
        ((CLUSTER, "selfEndpointIdx"), 1, "selfEndpointIdx is out of range"),
        ((CLUSTER, "parties"), [], "task_cluster_def: parties must be a list"),
        ((CLUSTER, "parties", 1, "name"), "../x", "parties[1].name"),
        ((CLUSTER, "parties", 1, "name"), "hub", "parties has hub twice"),
        ((CLUSTER, "parties", 1, "services"), [], "parties[1].services[].endpoints, of lima"),
        (
            (CLUSTER, "parties", 2, "services", 1, "endpoints"),
            [""],
            "endpoints, of hub: no endpoint",
        ),
        ((CLUSTER, "parties", 2, "services", 1, "endpoints"), ["h:0"], "of hub: the port in"),
        ((CLUSTER,), '{"parties":[', "task_cluster_def: the embedded JSON is invalid"),
        (("task_input_cluster_def",), "{}", "task_cluster_def and task_input_cluster_def differ"),
        ((PORTS, "ports", 1, "name"), "other", "allocated_ports: ports has none named fed"),
        ((PORTS, "ports", 1, "port"), None, "allocated_ports: ports[1].port, of fed"),
        ((PORTS, "ports", 1, "port"), 65536, "allocated_ports: ports[1].port, of fed"),
        ((PORTS,), "[]", "allocated_ports: the value must be a JSON object"),
        ((SETTINGS,), "rounds=4", "task_input_config: the embedded JSON is invalid"),
        (("task_id",), "../../etc", "task_id: the id"),
    ],
)
def test_error_names_invalid_field(path, value, message, documents, kuscia):
    set_field(documents, path, value)
    result = kuscia(format_current_config(documents), "--print", code=1)
    assert message in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ((SETTINGS, "broker"), "rome", "task_input_config: broker must name a party"),
        ((SETTINGS, "sites"), ["rome"], "sites has rome, which is not a party"),
        ((SETTINGS, "kit"), "/keys/admin.kit", 'task_input_config: unknown key "kit"'),
        ((SETTINGS,), "", "task_input_config: rounds is missing"),
        ((CLUSTER, "parties", 0, "services", 1, "endpoints"), ["a", "b"], "set replicas to 1"),
        (
            (CLUSTER, "parties"),
            [make_party("a", "a", "server"), make_party("b", "b", "server")],
            "parties[].role makes both a and b the broker",
        ),
    ],
)
def test_unrunnable_task_is_rejected_but_printable(path, value, message, documents, kuscia):
    set_field(documents, path, value)
    assert message in kuscia(format_current_config(documents), "--", "true", code=1).stderr
    print_result = kuscia(format_current_config(documents), "--print")
    assert message in print_result.stderr
    assert "job" not in json.loads(print_result.stdout)
