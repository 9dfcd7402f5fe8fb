"""Common usage errors. Each message names the cause and the fix."""

import re
import zipfile

import numpy as np
import pytest

import fedmq as package
from support import FEDMQ

MODEL = {"fc.weight": np.zeros((200, 200), np.float32), "fc.bias": np.zeros(3, np.float32)}


@pytest.fixture
def broker(federation):
    """A broker with a job of one round for one site."""
    federation.write_model(MODEL)
    return federation.start_broker(federation.write_job(min_sites=1))


def start_worker(federation, processes, *options):
    return processes.start(
        FEDMQ, "worker", "--kit", federation.get_kit_path("a"), *options, "--", "true"
    )


def test_explains_loopback_kit_on_remote_host(isolated_host):
    assert "For remote sites, give --address" in isolated_host.run("fedmq init f --sites a").stdout
    site = isolated_host.start("fedmq worker --kit f/sites/a.kit -- true")
    site.wait_for_output("127.0.0.1:7700: nothing is listening.* another machine.* FEDMQ_ADDRESS")


def test_explains_broker_listening_on_loopback(isolated_host):
    broker = isolated_host.start("fedmq init f --sites a; fedmq broker f")
    broker.wait_for_output("listening on 127.0.0.1")
    address = "broker.example.org:7700"
    site = isolated_host.start("fedmq worker --kit f/sites/a.kit -- true", FEDMQ_ADDRESS=address)
    site.wait_for_output(r'nothing is listening.* `listen: "\*:PORT"` in its broker.yaml')


def test_explains_wrong_kit(federation, broker, make_federation, fedmq):
    def get_error(command, kit, *arguments):
        env = {"FEDMQ_ADDRESS": federation.address}
        return fedmq(*command.split(), "--kit", kit, *arguments, code=1, env=env).stderr

    assert "use a kit from the directory sites/" in get_error(
        "worker", federation.admin_kit, "--", "true"
    )
    assert "use the admin.kit" in get_error("abort job", federation.get_kit_path("a"))
    assert "get a kit from this broker's admin" in get_error(
        "status", make_federation().get_kit_path("a")
    )


def test_explains_port_in_use(federation, broker, make_federation, fedmq):
    second = fedmq("broker", make_federation().directory, "--listen", federation.address, code=1)
    assert "in use. Stop the process that uses the port, or change `listen`" in second.stderr


def test_explains_blocked_bulk_port(isolated_host, tmp_path):
    package.save(MODEL, tmp_path / "m")
    (tmp_path / "job.yaml").write_text("{name: j, model: m, rounds: 1, min_sites: 1}")
    (tmp_path / "train.py").write_text(
        "import fedmq\nfor task in fedmq.Worker('f/sites/a.kit'): task.reply(task.params)"
    )
    shell = isolated_host.run_all("""
        PATH=$PATH:/usr/sbin
        ip rule add dport 7701 prohibit priority 1
        ip rule add table local priority 2 && ip rule delete priority 0
        fedmq init f --sites a
        fedmq broker f --job job.yaml --exit-when-done &
        python train.py
    """)
    assert re.search("bulk port 7701 is unreachable.* open it in the firewall", shell.stderr)


def test_explains_pickle_model(federation, fedmq):
    with zipfile.ZipFile(federation.directory / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", "")
    job = federation.write_job(model="model.pt")
    stderr = fedmq("broker", federation.directory, "--job", job, code=1).stderr
    assert "convert it in Python: fedmq.save(torch.load(" in stderr


@pytest.mark.parametrize(
    ("params", "difference"),
    [
        (
            {f"module.{name}": values for name, values in MODEL.items()},
            'unexpected ("module.fc.bias"',
        ),
        (
            {name: values.astype(int) for name, values in MODEL.items()},
            "I64 [3] instead of F32 [3]",
        ),
    ],
    ids=["names", "types"],
)
def test_explains_layout_mismatch(federation, broker, params, difference):
    with (
        package.Worker(federation.get_kit_path("a")) as worker,
        pytest.raises(package.Refused) as raised,
    ):
        worker.next_task().reply(params)
    assert difference in str(raised.value)
    assert "Reply with the task's names, types and shapes" in str(raised.value)


def test_explains_missing_reply(federation, broker, caplog):
    with package.Worker(federation.get_kit_path("a")) as worker, pytest.raises(package.JobFailed):
        list(worker)
    assert "call reply before taking the next" in caplog.text


def test_explains_unknown_job_name(federation, broker, processes):
    for process in start_worker(federation, processes, "--job", "jbo"), broker:
        process.wait_for_output("a waits, since the broker has no job named jbo.* `fedmq status`")


def test_explains_unreached_min_sites(federation, processes):
    federation.write_model(MODEL)
    broker = federation.start_broker()
    job = federation.write_job(min_sites=4)
    submit = processes.start(FEDMQ, "submit", job, "--wait", "--kit", federation.admin_kit)
    submit.wait_for_output(r"starts when min_sites \(4\) are connected; see `fedmq status`")
    start_worker(federation, processes)
    broker.wait_for_output("a has joined")
    status = federation.run_admin("status").stdout
    assert "min_sites (4) are connected: start the missing sites" in status
