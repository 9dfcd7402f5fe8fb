"""Sites, admins and leaves that connect directly to the URL of the broker's tunnel."""

import re
import socket

import numpy as np
import pytest
import safetensors.numpy
import transfer_job

import fedmq
from support import BUILD, FEDMQ, Federation, wait_until


@pytest.mark.core
def test_tunnelled_and_direct_sites_train_together(tunnel_federation):
    job = transfer_job.write_job(tunnel_federation, 6_000_000, rounds=3)
    broker = transfer_job.start_broker(tunnel_federation, job, exit_when_done=True)
    sites = [
        transfer_job.start_site(tunnel_federation, "a", 1, tunnel_federation.url + "/any/prefix/"),
        transfer_job.start_site(tunnel_federation, "b", 3, tunnel_federation.address),
    ]
    broker.wait()
    for site in sites:
        assert "WARNING" not in site.wait().stderr
        assert "bulk" not in site.stderr
    transfer_job.assert_added(tunnel_federation, 6_000_000, 3 * 2)


def test_federation_initialized_with_url_needs_no_other_address(
    fedmq, processes, reserve_port, tmp_path
):
    url, control = f"http://127.0.0.1:{reserve_port()}", f"127.0.0.1:{reserve_port()}"
    fedmq("init", "state", "--sites", "a", "--address", url)
    processes.start(FEDMQ, "broker", "state", "--listen", control).wait_for_output("listening")
    admin = "--kit", "state/admin.kit"
    invitation = fedmq("site", "invite", "late", *admin).stdout.strip()
    fedmq("join", invitation, "-o", "late.kit")
    assert f'address = "{url}"' in (tmp_path / "late.kit").read_text()

    model = {"w": transfer_job.make_values(3_000_000)}
    safetensors.numpy.save_file(model, tmp_path / "initial.safetensors")
    (tmp_path / "job.yaml").write_text(
        "{name: job, workflow: fedavg, model: initial.safetensors, rounds: 2, min_sites: 1}"
    )
    site = processes.start_python(transfer_job.SITE, 4, env={"FEDMQ_KIT": "late.kit"})
    fedmq("submit", "job.yaml", "--wait", *admin)
    fedmq("fetch", "job", "-o", "out.safetensors", *admin)
    site.wait()
    fetched = safetensors.numpy.load_file(tmp_path / "out.safetensors")
    assert np.array_equal(fetched["w"], model["w"] + 8)


@pytest.mark.parametrize(
    ("url", "listen", "tunnel"),
    [
        ("https://fl.example.org", "127.0.0.1:7700", "*:7703"),
        ("http://fl.example.org:8080/fedmq", "127.0.0.1:7700", "*:7703"),
        ("http://fl.example.org:8080", "127.0.0.1:7700", "*:8080"),
        ("http://localhost:7700", "127.0.0.1:7701", "localhost:7700"),
    ],
)
def test_init_opens_only_the_tunnel_for_a_url(fedmq, tmp_path, url, listen, tunnel):
    fedmq("init", "state", "--sites", "a", "--address", url)
    lines = (tmp_path / "state/broker.yaml").read_text().splitlines()
    assert {f'listen: "{listen}"', f'tunnel: "{tunnel}"'} <= set(lines)


def test_python_controller_and_admin_connect_by_url(tunnel_federation, processes):
    tunnel_federation.write_model({"w": transfer_job.make_values(400_000)})
    transfer_job.start_broker(tunnel_federation)
    transfer_job.start_site(tunnel_federation, "a", 5, tunnel_federation.url)
    source = """
        import os, fedmq

        class Controller(fedmq.ModelController):
            def run(self):
                self.wait_for_sites(1)
                model = self.load_model("initial.safetensors")
                self.save_model(self.broadcast_model("train", model, aggregate="mean").model)

        Controller("admin.kit", job="job").start()
        with fedmq.Admin("admin.kit") as admin:
            print(admin.status())
    """
    env = {"FEDMQ_ADDRESS": tunnel_federation.url}
    assert (
        "finished"
        in processes.start_python(source, cwd=tunnel_federation.directory, env=env).wait().stdout
    )
    transfer_job.assert_added(tunnel_federation, 400_000, 5)


def test_leaf_connects_to_parent_by_url(processes, tmp_path, reserve_port):
    root = Federation(processes, tmp_path / "root", [], reserve_port(), leaves=["leaf"])
    root.tunnel_port = reserve_port()
    root.configure(tunnel=f"127.0.0.1:{root.tunnel_port}")
    leaf = Federation(processes, tmp_path / "leaf", ["a"], reserve_port())
    leaf.configure(upstream=str(root.get_kit_path("leaf")))
    kit = root.get_kit_path("leaf").read_text()
    root.get_kit_path("leaf").write_text(
        kit.replace(root.address, f"http://127.0.0.1:{root.tunnel_port}")
    )
    job = transfer_job.write_job(root, 1_000_000, min_sites=1)
    broker = transfer_job.start_broker(root, job, exit_when_done=True)
    leaf.start_broker()
    transfer_job.start_site(leaf, "a", 7, leaf.address)
    broker.wait()
    transfer_job.assert_added(root, 1_000_000, 7)


def test_c_program_connects_through_tunnel_command(tunnel_federation, processes):
    tunnel_federation.write_model({"w": np.zeros(200_000)})
    broker = transfer_job.start_broker(
        tunnel_federation, tunnel_federation.write_job(), exit_when_done=True
    )
    command = (
        BUILD / "faults_sites",
        tunnel_federation.get_kit_path("a"),
        tunnel_federation.get_kit_path("b"),
    )
    without_tunnel = processes.run(*command, env={"FEDMQ_ADDRESS": tunnel_federation.url}, code=1)
    assert "run `fedmq tunnel` beside this program" in without_tunnel.stderr

    tunnel_process = processes.start(FEDMQ, "tunnel", tunnel_federation.url)
    address = tunnel_process.wait_for_output("^FEDMQ_ADDRESS=(.+)\n")[1]
    assert "bulk" not in processes.run(*command, env={"FEDMQ_ADDRESS": address}).stderr
    broker.wait()
    tunnel_process.stop(code=0)
    pattern = (np.arange(200_000) + 1) % 61
    assert np.allclose(tunnel_federation.load_model()["w"], (pattern / 3 + 2 * pattern / 4) / 3)


def test_site_survives_broker_restart(tunnel_federation):
    broker = transfer_job.start_broker(
        tunnel_federation, transfer_job.write_job(tunnel_federation, 400_000)
    )
    first = transfer_job.start_site(tunnel_federation, "a", 1, tunnel_federation.url)
    broker.wait_for_output("a has joined")
    broker.restart()
    second = transfer_job.start_site(tunnel_federation, "b", 3, tunnel_federation.url)
    first.wait(), second.wait()
    transfer_job.assert_added(tunnel_federation, 400_000, 2)


def test_detects_disconnection_without_heartbeat(tunnel_federation):
    tunnel_federation.configure(heartbeat="1h")
    transfer_job.start_broker(tunnel_federation)
    with fedmq.Admin(tunnel_federation.get_kit_path("a"), address=tunnel_federation.url):
        assert re.search("a +site +connected", tunnel_federation.run_admin("site", "list").stdout)
    wait_until(
        lambda: re.search("a +site +enrolled", tunnel_federation.run_admin("site", "list").stdout)
    )


def test_verifies_keys_end_to_end(tunnel_federation, make_federation, fedmq):
    transfer_job.start_broker(tunnel_federation)
    env = {"FEDMQ_ADDRESS": tunnel_federation.url}
    tunnel_federation.run_admin("site", "revoke", "b")
    revoked = fedmq("status", "--kit", tunnel_federation.get_kit_path("b"), env=env, code=1)
    assert "refused this kit's key" in revoked.stderr
    other_federation_site = transfer_job.start_site(
        make_federation(["a"]), "a", 1, tunnel_federation.url
    )
    assert "wrong broker key" in other_federation_site.wait(code=1).stderr


def test_reports_tunnel_port_in_use(tunnel_federation):
    with socket.create_server(("127.0.0.1", tunnel_federation.tunnel_port)):
        stderr = tunnel_federation.start_broker().wait(code=1).stderr
    assert (
        f'the tunnel on 127.0.0.1:{tunnel_federation.tunnel_port} ("tunnel" in broker.yaml)'
        in stderr
    )
