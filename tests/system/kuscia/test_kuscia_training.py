"""Federations in which each party is started from its own task config."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
import safetensors.numpy
import yaml
from task_configs import format_current_config, format_legacy_config, make_documents, make_party

from support import FEDMQ, PYTHON, ROOT, require_command, wait_until

VALUE_COUNT = 700_000  # exceeds the gateway's body size limit
STEP = {"hub": 1, "lima": 3, "oslo": 8, "pune": 4}
TRAINER = f"""
import os
from safetensors.numpy import load_file, save_file
model, step = load_file(os.environ["FEDMQ_MODEL"]), {STEP}[os.environ["FEDMQ_SITE"]]
save_file({{"w": model["w"] + step}}, os.environ["FEDMQ_RESULT"])
"""
TRAIN = "--", sys.executable, "-c", TRAINER
NGINX = """
daemon off; master_process off; user root; pid nginx.pid; events {{}}
http {{
    access_log access.log;
    client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; scgi_temp_path .; uwsgi_temp_path .;
    client_max_body_size 2m; proxy_http_version 1.1; proxy_buffering off;
    server {{ listen 80 default_server; return 404; }}
    {routes}
}}
"""


class Task:
    """Each party has its own directory, which contains only its keys."""

    def __init__(self, processes, directory, reserve_port, roles, broker):
        self._processes, self.directory, self.roles = processes, directory, roles
        self.ports = {name: reserve_port() for name in roles}
        self.endpoints = {name: f"127.0.0.1:{port}" for name, port in self.ports.items()}
        self.launcher = []
        init_directory = directory / "made"
        processes.run(FEDMQ, "init", init_directory, "--sites", ",".join(roles))
        for name in roles:
            (directory / name / "keys").mkdir(parents=True)
            shutil.copy(init_directory / "sites" / f"{name}.kit", directory / name / "keys")
        self.broker_directory = directory / broker
        for secret in "broker.key", "roster.json":
            shutil.copy(init_directory / secret, self.broker_directory / "keys")
        (self.broker_directory / "models").mkdir()
        zeros = {"w": np.zeros(VALUE_COUNT, np.float32)}
        safetensors.numpy.save_file(zeros, self.broker_directory / "models" / "initial.safetensors")

    def start_gateway(self):
        """As in Kuscia, every party's name resolves to port 80 of one proxy, which routes by Host.
        The keys are on read-only mounts."""
        unshare = "unshare", "--map-root-user", "--net", "--mount"
        require_command(*unshare, "true")
        self.endpoints = {name: f"task-1-0-fed.{name}.svc" for name in self.roles}
        routes = [
            f"server {{ listen 80; server_name {host};"
            f" location / {{ proxy_pass http://127.0.0.1:{self.ports[name]}; }} }}"
            for name, host in self.endpoints.items()
        ]
        (self.directory / "nginx.conf").write_text(NGINX.format(routes="\n".join(routes)))
        (self.directory / "hosts").write_text(f"127.0.0.1 {' '.join(self.endpoints.values())}\n")
        script = """PATH=$PATH:/usr/sbin; ip link set lo up; mount --bind hosts /etc/hosts
            for keys in */keys; do mount --bind -o ro $keys $keys; done
            exec nginx -p . -c nginx.conf -e stderr"""
        nginx = self._processes.start(*unshare, "sh", "-ec", script)
        wait_until(lambda: (self.directory / "nginx.pid").exists() or not nginx.is_running, "nginx")
        self.launcher = ["nsenter", f"--target={nginx.pid}", "--user", "--net", "--mount"]
        self.launcher += ["--preserve-credentials", f"--wd={self.directory}"]

    def make_party_documents(self, name, settings):
        """Returns the documents of party `name`. The order of `parties` differs per party."""
        names = list(self.roles)
        order = names[names.index(name) :] + names[: names.index(name)]
        order = order[::-1] if len(name) % 2 else order
        parties = [make_party(each, self.endpoints[each], self.roles[each]) for each in order]
        return make_documents(parties, order.index(name), self.ports[name], settings)

    def launch(self, *arguments, **env):
        return self._processes.start(
            *self.launcher, FEDMQ, *arguments, env={"no_proxy": "*", **env}
        )

    def start(self, name, *arguments, format_config=format_current_config, **settings):
        party_directory = self.directory / name
        (party_directory / "task.conf").write_text(
            format_config(self.make_party_documents(name, {"rounds": 2, **settings}))
        )
        directories = [
            f"--kit={party_directory}/keys",
            f"--state={party_directory}/state",
            f"--models={party_directory}/models",
        ]
        return self.launch("kuscia", party_directory / "task.conf", *directories, *arguments)

    def read_model_value(self, task_id="task-1"):
        path = self.broker_directory / "state" / task_id / "jobs" / task_id / "model.safetensors"
        (value,) = np.unique(safetensors.numpy.load_file(path)["w"])
        return value


@pytest.fixture
def make_task(processes, tmp_path, reserve_port):
    return lambda broker="hub", **roles: Task(processes, tmp_path, reserve_port, roles, broker)


@pytest.mark.parametrize("route", ["direct", "gateway"])
@pytest.mark.parametrize(
    ("roles", "broker", "format_config", "mean_step"),
    [
        ({"oslo": "", "lima": ""}, "lima", format_legacy_config, (3 + 8) / 2),
        ({"oslo": "", "lima": "", "hub": ""}, "hub", format_current_config, (1 + 3 + 8) / 3),
        (
            {"oslo": "server", "lima": "client", "hub": "client"},
            "oslo",
            format_current_config,
            (1 + 3) / 2,
        ),
    ],
    ids=["two", "three", "three-with-roles"],
)
def test_parties_train(route, roles, broker, format_config, mean_step, make_task):
    task = make_task(broker, **roles)
    if route == "gateway":
        task.start_gateway()
    sites_first = sorted(roles, key=lambda name: name == broker)
    for process in [task.start(name, *TRAIN, format_config=format_config) for name in sites_first]:
        assert "bulk port" not in process.wait().stderr
    assert task.read_model_value() == 2 * mean_step
    if route == "gateway":
        assert re.search(r'"POST [^"]*" 20\d', (task.directory / "access.log").read_text())


def test_app_image_runs_example_job(make_task, tmp_path):
    """Fills in the template and the container's paths as Kuscia's agent would."""
    image, job = (
        yaml.safe_load((ROOT / "deploy" / "kuscia" / name).read_text())
        for name in ("app-image.yaml", "job.yaml")
    )
    (task_spec,) = job["spec"]["tasks"]
    assert task_spec["appImage"] == image["metadata"]["name"]
    (container,) = image["spec"]["deployTemplates"][0]["spec"]["containers"]
    assert container["ports"] == [{"name": "fed", "protocol": "HTTP", "scope": "Cluster"}]
    task = make_task(**{each["domainID"]: each["role"] for each in task_spec["parties"]})
    task.start_gateway()
    (tmp_path / "train").write_text(f"#!{sys.executable}{TRAINER}")
    (tmp_path / "train").chmod(0o755)

    def start(name, *options):
        documents = task.make_party_documents(name, None)
        variables = {
            "TASK_ID": task_spec["taskID"],
            "TASK_INPUT_CONFIG": task_spec["taskInputConfig"],
            "TASK_CLUSTER_DEFINE": json.dumps(documents["task_cluster_def"]),
            "ALLOCATED_PORTS": json.dumps(documents["allocated_ports"]),
        }
        files = {f"{name}.kit": "FEDMQ_SITE_KIT"} if name != "hub" else {}
        files |= {"broker.key": "FEDMQ_BROKER_KEY", "roster.json": "FEDMQ_ROSTER"}
        for path in (tmp_path / name / "keys").iterdir():
            variables[files.get(path.name)] = path.read_text()
        for mount in container["configVolumeMounts"]:
            text = image["spec"]["configTemplates"][mount["subPath"]]
            text = re.sub(r"{{{\.(\w+)}}}", lambda m: variables.get(m[1], ""), text)
            text = re.sub(r"{{\.(\w+)}}", lambda m: json.dumps(variables[m[1]])[1:-1], text)
            path = tmp_path / f"{name}{mount['mountPath']}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        arguments = [re.sub(r"/(etc|home)/", rf"{name}/\1/", each) for each in container["args"]]
        env = {each["name"]: name + each["value"] for each in container["env"]}
        (tmp_path / name / storage / "state").mkdir(parents=True, exist_ok=True)
        return task.launch(*arguments[:2], *options, *arguments[2:-1], "./train", **env)

    storage = "home/kuscia/var/storage/data/fedmq"
    persistent = task.broker_directory / storage
    persistent.mkdir(parents=True)
    (task.broker_directory / "models").rename(persistent / "models")
    task.broker_directory = persistent
    printed = json.loads(start("hub", "--print").wait().stdout)
    assert task_spec["scheduleConfig"] == {"minReservedMembers": printed["min_reserved_members"]}
    for process in [start(name) for name in task.roles]:
        process.wait()
    assert task.read_model_value(task_spec["taskID"]) == 3 * (3 + 8 + 4) / 3
    assert (tmp_path / "oslo" / storage / "state" / "sent.jsonl").stat().st_size > 0
    stored = [path for path in persistent.rglob("*") if path.is_file() and not path.is_symlink()]
    assert not [path for path in stored if b"secret-key" in path.read_bytes()]


@pytest.mark.parametrize(
    ("option", "directory", "message"),
    [
        ("--kit", "data/keys", "every task on the node can read"),
        ("--state", "fedmq/state", "deleted by an upgrade"),
    ],
)
def test_rejects_shared_keys_and_ephemeral_state(option, directory, message, make_task, tmp_path):
    task = make_task(hub="server", oslo="")
    path = tmp_path / "home/kuscia/var/storage" / directory
    shutil.copytree(task.broker_directory / "keys", path)
    (tmp_path / "task.conf").write_text(
        format_current_config(task.make_party_documents("hub", {"rounds": 1}))
    )
    options = {"--kit": task.broker_directory / "keys", "--state": "state", option: path}
    hub = task.launch("kuscia", "task.conf", *(f"{k}={v}" for k, v in options.items()))
    assert message in hub.wait(code=1).stderr


def test_once_option_runs_python_site(make_task):
    task = make_task(hub="", oslo="")
    source = """
import fedmq, os
with fedmq.Worker(job=os.environ["FEDMQ_JOB"]) as worker:
    for task in worker:
        task.reply({"w": task.params["w"] + 5}, weight=1)
"""
    for process in [task.start(name, "--once", "--", PYTHON, "-c", source) for name in task.roles]:
        process.wait()
    assert task.read_model_value() == 10


def test_stopped_task_exits_with_failure_and_resumes(make_task):
    task = make_task(hub="", oslo="")
    hub = task.start("hub", *TRAIN)
    hub.wait_for_output("listening on")
    assert "stopped before the job had ended" in hub.stop(code=1).stderr
    for process in hub.restart(), task.start("oslo", *TRAIN):
        process.wait()
    assert task.read_model_value() == 1 + 8


def test_broker_exits_when_its_own_site_fails(make_task):
    hub = make_task(hub="", oslo="").start("hub", "--once", "--", "/no/such/trainer")
    assert "cannot run /no/such/trainer" in hub.wait(code=1).stderr


def test_failed_job_fails_every_party(make_task):
    task = make_task(hub="", oslo="")
    hub, oslo = (task.start(name, "--", "false") for name in task.roles)
    assert "quorum" in hub.wait(code=1).stderr
    oslo.wait(code=1)


@pytest.mark.parametrize("model", ["../../private.safetensors", "{}/private.safetensors"])
def test_rejects_model_outside_models_directory(model, make_task, tmp_path):
    task = make_task(hub="server", oslo="")
    shutil.copy(
        task.broker_directory / "models" / "initial.safetensors", tmp_path / "private.safetensors"
    )
    assert "is outside" in task.start("hub", model=model.format(tmp_path)).wait(code=1).stderr


def test_reports_missing_and_mismatched_keys(make_task, tmp_path):
    task = make_task(hub="server", oslo="")
    (task.broker_directory / "keys" / "roster.json").unlink()
    assert re.search("hub is the broker: .*roster.json", task.start("hub").wait(code=1).stderr)
    kit = tmp_path / "oslo" / "keys" / "oslo.kit"
    shutil.copy(task.broker_directory / "keys" / "hub.kit", kit)
    assert "the kit of hub, but this party is oslo" in task.start("oslo", *TRAIN).wait(1).stderr
    kit.unlink()
    assert "neither oslo.kit nor sites/oslo.kit" in task.start("oslo", *TRAIN).wait(1).stderr
