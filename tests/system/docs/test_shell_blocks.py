"""Runs the docs' shell blocks, and the programs that they start."""

import json
import re
import shlex

import numpy as np
import pytest
import safetensors.numpy

from support import BUILD, ROOT, wait_until
from support.docs import get_blocks, save_blocks
from support.proxies import make_certificate
from support.xgboost import FEDERATED, get_python_command

XGBOOST_DATA = """
import sys
sys.modules["sklearn"] = None  # it is optional, and slow to import
import socket, numpy, xgboost
features = numpy.random.normal(size=(50, 2))
params, labels = {"nthread": 1}, features[:, 0]
"""


def test_tutorial_reduces_loss(isolated_host, tmp_path):
    """For speed, the second site returns the model unchanged instead of running PyTorch."""
    (script,) = get_blocks("tutorial.md#the-script")
    job, broker_commands = get_blocks("tutorial.md#the-broker")
    (site_commands,) = get_blocks("tutorial.md#the-sites")
    save_blocks(tmp_path, script, job)
    lima = """fedmq worker --kit lima.kit -- sh -c 'cp "$FEDMQ_MODEL" "$FEDMQ_RESULT"' &"""
    commands = f"{broker_commands}cp federation/sites/* .\n{lima}\n{site_commands}"
    isolated_host.run_all(commands)
    history = (tmp_path / "federation/jobs/first/history.jsonl").read_text().splitlines()
    first, *_, last = (json.loads(line)["metrics"]["loss"] for line in history)
    assert last < first


def test_command_overview_completes_job(workspace, isolated_host):
    workspace.write_job(min_sites=2)
    (commands,) = get_blocks("command.md#the-fedmq-command")
    assert "finished, 2 of 2 rounds" in isolated_host.run(commands).stdout
    assert workspace.read_model_value("model.safetensors") == 1


def test_worker_script_example_trains(workspace, isolated_host):
    (script,) = get_blocks("command.md#worker")
    workspace.write("train.sh", script)
    workspace.write("my-trainer", '#!/bin/sh\ncp trained "$4"\n')
    workspace.write_job()
    workspace.start_broker("a")
    isolated_host.run("PATH=$PWD:$PATH fedmq worker --kit a.kit -- ./train.sh")
    assert workspace.read_model_value() == 1
    assert "loss 0.31" in isolated_host.run("fedmq status --kit admin.kit").stdout


def test_aggregate_examples_compute_expected_values(workspace, isolated_host):
    values = {"a": 4, "b": 8, "sites/far": 1000} | {f"sites/{n}": n for n in range(9)}
    for name, value in values.items():
        workspace.write_model(f"{name}.safetensors", value)
    (commands,) = get_blocks("command.md#aggregate")
    isolated_host.run(commands)
    assert workspace.read_model_value("mean.safetensors") == 7
    assert workspace.read_model_value("robust.safetensors") == 4.5


def test_bench_example_runs(workspace, isolated_host):
    workspace.start_broker("a,b", job=None)
    (command,) = get_blocks("building.md#the-benchmark")
    assert "round" in isolated_host.run(command).stdout


def test_simulation_example_replays_seed(isolated_host):
    (command,) = get_blocks("building.md#replaying-a-seed")
    replay = isolated_host.run(f"mkdir build && ln -s {BUILD} build/sanitized\n{command}")
    assert "controller" in replay.stdout + replay.stderr


def test_tiers_example_trains(workspace, isolated_host):
    workspace.write_job()
    (commands,) = get_blocks("tiers.md#setting-up")
    isolated_host.run(commands)
    assert workspace.read_model_value("root/jobs/fashion/model.safetensors") == 1


def test_tunnel_example_trains_behind_nginx(workspace, isolated_host, processes, tmp_path):
    init, settings, invite, servers = get_blocks("networks.md#at-the-broker")
    isolated_host.run(f"{init}cp federation/admin.kit federation/sites/oslo.kit .")
    broker_yaml = (tmp_path / "federation/broker.yaml").read_text()
    assert all(line in broker_yaml for line in re.findall(r'(?m)^\w+: ".*?"', settings))

    certificate = make_certificate(processes, tmp_path, "fl.example.org")
    certificate.with_suffix(".key").rename(tmp_path / "fl.key")
    ca_env = {"REQUESTS_CA_BUNDLE": certificate.rename(tmp_path / "fl.pem")}
    kinds = "client_body", "proxy", "fastcgi", "scgi", "uwsgi"
    workspace.write(
        "nginx.conf",
        "daemon off; master_process off; user root; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {' '.join(f'{kind}_temp_path .;' for kind in kinds)} {servers}}}",
    )
    isolated_host.start("exec nginx -e stderr -p . -c nginx.conf")
    workspace.write_job()
    broker = isolated_host.start("exec fedmq broker federation --job job.yaml")
    broker.wait_for_output("listening on")
    wait_until((tmp_path / "nginx.pid").exists, "nginx")
    workspace.write("invitation", isolated_host.run(invite, **ca_env).stdout)
    isolated_host.run("fedmq join invitation -o lima.kit", **ca_env)

    workspace.compile(*get_blocks("c-api.md#a-worker"))
    (commands,) = get_blocks("networks.md#at-a-site")
    isolated_host.run(commands, **ca_env)
    assert workspace.read_model_value() == 2


def test_socks_example_trains(workspace, isolated_host):
    workspace.write_job()
    workspace.start_broker("oslo")
    proxy = isolated_host.start("exec microsocks -u oslo -P secret")
    (commands,) = get_blocks("networks.md#socks5")
    isolated_host.run(commands)
    assert workspace.read_model_value() == 1
    assert "broker.example.org:7700" in proxy.stderr


def test_collectives_examples_compute_mean(workspace, isolated_host):
    job, script = get_blocks("collectives.md#collectives")
    workspace.write("job.yaml", job)
    workspace.write("ages.py", f"import fedmq, numpy as np\nages = np.full(200, 51)\n{script}")
    workspace.compile(*get_blocks("collectives.md#c"))
    workspace.start_broker("a,b,oslo")
    ranks = isolated_host.run_all(
        "FEDMQ_KIT=a.kit ./site & FEDMQ_KIT=b.kit ./site & python ages.py"
    )
    assert ranks.stdout.count("the mean age is 46") == 3


@pytest.fixture
def write_xgboost_script(workspace):
    """Each call writes "train.py", and returns a shell line that selects XGBoost's `python`."""

    def write(snippet):
        workspace.write("train.py", f"{XGBOOST_DATA}{snippet}print(model.num_boosted_rounds())")
        workspace.write(
            "python", f'#!/bin/sh\nexec {shlex.join(get_python_command(FEDERATED))} "$@"\n'
        )
        return "PATH=$PWD:$PATH\n"

    return write


def test_xgboost_example_trains(workspace, isolated_host, write_xgboost_script):
    job, command, snippet = get_blocks("xgboost.md#training-through-the-broker")
    workspace.write("job.yaml", job)
    workspace.start_broker("oslo,lima")
    lima_command = command.replace("oslo", "lima").strip()
    sites = isolated_host.run_all(f"{write_xgboost_script(snippet)}{lima_command} &\n{command}")
    assert sites.stdout.count("20") == 2


def test_tracker_example_trains(isolated_host, write_xgboost_script):
    command, snippet = get_blocks("xgboost.md#the-tracker")
    tracker = isolated_host.start(f"exec {command}")
    tracker.wait_for_output("waiting for")
    workers = isolated_host.run_all(
        f"{write_xgboost_script(snippet)}python train.py & python train.py"
    )
    assert workers.stdout.split().count("20") == 2
    tracker.wait()


def test_kuscia_example_trains(workspace, isolated_host):
    party = {"name": "oslo", "services": [{"portName": "fed", "endpoints": ["127.0.0.1:7700"]}]}
    task = {
        "task_id": "task",
        "task_input_config": {"rounds": 1},
        "task_cluster_def": {"parties": [party]},
        "allocated_ports": {"ports": [{"name": "fed", "port": 7700}]},
    }
    workspace.write("task-config.conf", json.dumps(task))
    workspace.write_model("models/initial.safetensors", 0)
    (command,) = get_blocks("operating.md#the-kuscia-command")
    isolated_host.run(f"fedmq init keys --sites oslo && mkdir state\n{command}")
    assert workspace.read_model_value("state/task/jobs/task/model.safetensors") == 1


def test_extension_examples_work_as_single_files(workspace, isolated_host):
    """Links the documented examples into an out-of-tree command, with the build's own flags."""
    examples = {
        ("OPTIMIZER", "sign"): get_blocks("extending.md#adding-an-optimizer"),
        ("AGGREGATOR", "medoid"): get_blocks("extending.md#adding-an-aggregation-rule"),
        ("WORKFLOW", "warmup"): get_blocks("extending.md#adding-a-workflow"),
        ("CODEC", "onebit"): get_blocks("extending.md#adding-a-codec"),
    }
    steps = isolated_host.run(f"ninja -C {BUILD} -t commands fedmq").stdout.splitlines()
    step = next(step for step in steps if step.endswith("/rules/rules.c"))
    compiler = re.match(r"(.*) -MD ", step)[1] + f" -I{ROOT}/worker/include"
    directory = workspace.directory
    registries = ["broker/rules/rules.c", "broker/controllers/settings.c", "common/codec/codec.c"]
    sources = [ROOT / path for path in registries]
    for (macro, name), (source,) in examples.items():
        workspace.write(f"{name}.c", source)
        sources.append(directory / f"{name}.c")
        existing = re.search(rf"({macro}\(\w+\) ?)+", "".join(steps))[0]
        compiler += f" -UFEDMQ_{macro}S '-DFEDMQ_{macro}S={existing} {macro}({name})'"
    objects = " ".join(f"{directory}/{source.stem}.o" for source in sources)
    link = next(step for step in steps if " -o fedmq " in step)
    link = link.replace(" -o fedmq ", f" -o {directory}/fedmq {objects} ")
    isolated_host.run(f"{compiler} -O0 -c {' '.join(map(str, sources))}\ncd {BUILD}\n{link}")

    settings = "rounds: 2, min_sites: 1, optimizer: {name: sign, learning_rate: 0.25}"
    workspace.write("job.yaml", f"{{name: fashion, model: initial.safetensors, {settings}}}")
    isolated_host.run_all("""
        fedmq init federation --sites a
        ./fedmq broker federation --job job.yaml --exit-when-done &
        fedmq worker --kit federation/sites/a.kit -- ./train.sh
    """)
    assert workspace.read_model_value() == 0.5

    safetensors.numpy.save_file({"w": np.array([1, -3], np.float32)}, directory / "trained")
    settings = "rounds: 2, min_sites: 1, compression: onebit"
    workspace.write("job.yaml", f"{{name: onebit, model: initial.safetensors, {settings}}}")
    isolated_host.run_all("""
        fedmq init compressed --sites a
        ./fedmq broker compressed --job job.yaml --exit-when-done &
        ./fedmq worker --kit compressed/sites/a.kit -- ./train.sh
    """)
    # Round 1 sends [2, -2] for [1, -3]. Round 2 sends its difference [-1, -1] plus that residual.
    model = safetensors.numpy.load_file(directory / "compressed/jobs/onebit/model.safetensors")
    assert model["w"].tolist() == [0, -4]

    for site, value in zip("abc", (1, 2, 9), strict=True):
        workspace.write_model(site, value)
    settings = "workflow: warmup, warmup_rounds: 2, rounds: 3, min_sites: 3, aggregator: medoid"
    workspace.write("job.yaml", f"{{name: medoid, model: initial.safetensors, {settings}}}")
    workspace.write("site.sh", 'echo "$FEDMQ_TASK" >>"$1.tasks" && cp "$1" "$FEDMQ_RESULT"')
    isolated_host.run_all("""
        fedmq init extended --sites a,b,c
        ./fedmq broker extended --job job.yaml --exit-when-done &
        fedmq worker --kit extended/sites/a.kit -- sh site.sh a &
        fedmq worker --kit extended/sites/b.kit -- sh site.sh b &
        fedmq worker --kit extended/sites/c.kit -- sh site.sh c
    """)
    assert workspace.read_model_value("extended/jobs/medoid/model.safetensors") == 2
    assert (directory / "a.tasks").read_text().split() == ["warm_up", "warm_up", "train"]
