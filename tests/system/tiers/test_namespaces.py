"""A root, 3 leaves and 12 sites as 16 hosts, each of which can reach only its parent."""

import dataclasses
import subprocess
from pathlib import Path

import pytest
import safetensors.numpy
from exact_mean import assert_mean, make_initial_model

from support import FEDMQ, PYTHON, Federation, Process, wait_until

ROOT_ADDRESS, LEAF_ADDRESS = "10.77.0.1", "10.78.0.1"
SITES_SCRIPT = Path(__file__).with_name("tiered_sites.py")
LEAVES = ("x", "y", "z")
FEW_SITES, ALL_SITES = range(3), range(12)  # site n is at leaf n % 3


class Host:
    """A network namespace, which exists while its holder process runs."""

    def __init__(self, processes):
        holder = processes.start("unshare", "--net", "sh", "-c", "echo up; exec sleep 1h")
        holder.wait_for_output("up")
        self.pid = holder.pid
        self.command_prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def run_ip(self, *commands):
        text = "\n".join(commands)
        subprocess.run(
            [*self.command_prefix, "ip", "-batch", "-"], input=text, text=True, check=True
        )

    def connect_child(self, child, address, index):
        interface, child_address = f"down{index}", f"10.79.0.{index + 1}"
        self.run_ip(
            f"link add {interface} type veth peer name uplink netns {child.pid}",
            f"address add {address} peer {child_address} dev {interface}",
            f"link set {interface} up",
            "link set lo up",
        )
        child.run_ip(f"address add {child_address} peer {address} dev uplink", "link set uplink up")

    def read_traffic_bytes(self):
        rows = [line.split() for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()]
        return sum(int(row[1]) + int(row[9]) for row in rows if row[0].startswith("down"))


@dataclasses.dataclass
class SteppedJob:
    """A job named after its directory, whose sites reply when the test releases a round."""

    root: Federation
    root_host: Host
    directory: Path
    site_indexes: range
    broker: Process
    sites: Process

    def wait_for_round(self, round):
        def have_all_sites_received_task():
            return self.sites.stdout.count(f"round {round}\n") >= len(self.site_indexes)

        wait_until(have_all_sites_received_task, f"round {round}")

    def run_round(self, round):
        """Returns the root's byte count from this round's updates to the next round's tasks."""
        self.wait_for_round(round)
        before = self.root_host.read_traffic_bytes()
        (self.directory / f"go-{round}").touch()
        self.wait_for_round(round + 1)
        return self.root_host.read_traffic_bytes() - before

    def read_saved_round(self):
        path = self.root.directory / "jobs" / self.directory.name / "model.safetensors"
        with safetensors.safe_open(path, "np") as file:
            return int(file.metadata()["fedmq.round"])

    def finish_and_verify(self, round_count):
        """Asserts that each round gave the mean of all sites, and that no site trained twice."""
        (self.directory / f"go-{round_count}").touch()
        self.sites.wait()
        self.broker.wait()
        site_count, job = len(self.site_indexes), self.directory.name
        assert self.sites.stdout.count("round") == round_count * site_count
        assert [line["accepted"] for line in self.root.read_history(job)] == [
            site_count
        ] * round_count
        models = [
            safetensors.numpy.load_file(path) for path in sorted(self.directory.glob("sent-*"))
        ]
        models.append(self.root.load_model(job))
        for round in range(1, round_count + 1):
            assert_mean(models[round], models[round - 1], self.site_indexes, round, lambda n: n + 1)


@pytest.mark.timeout(300)
def test_root_traffic_is_independent_of_site_count_and_restarts_lose_no_round(processes, tmp_path):
    if subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        pytest.skip("this user may not make network namespaces")
    root_host, leaf_hosts = Host(processes), [Host(processes) for _ in LEAVES]
    site_hosts = [Host(processes) for _ in ALL_SITES]
    for index, host in enumerate(leaf_hosts):
        root_host.connect_child(host, ROOT_ADDRESS, 100 + index)
    for index, host in enumerate(site_hosts):
        leaf_hosts[index % 3].connect_child(host, LEAF_ADDRESS, index)

    root = Federation(processes, tmp_path / "root", [], 7700, leaves=LEAVES, host=ROOT_ADDRESS)
    root.write_model(make_initial_model())
    leaves, leaf_brokers = [], []
    for leaf_index, (name, host) in enumerate(zip(LEAVES, leaf_hosts, strict=True)):
        names = [f"s{index}" for index in ALL_SITES[leaf_index::3]]
        leaves.append(Federation(processes, tmp_path / name, names, 7700, host=LEAF_ADDRESS))
        leaves[-1].configure(upstream=str(root.get_kit_path(name)))
        leaf_brokers.append(
            processes.start(*host.command_prefix, FEDMQ, "broker", leaves[-1].directory)
        )

    def start_job(name, site_indexes, rounds):
        job = root.write_job(name=name, rounds=rounds, min_sites=len(site_indexes))
        command = FEDMQ, "broker", root.directory, "--job", job, "--exit-when-done"
        broker = processes.start(*root_host.command_prefix, *command)
        (tmp_path / name).mkdir()
        site_arguments = [
            f"{n}:{site_hosts[n].pid}:{leaves[n % 3].get_kit_path(f's{n}')}" for n in site_indexes
        ]
        sites = processes.start(PYTHON, SITES_SCRIPT, tmp_path / name, *site_arguments)
        return SteppedJob(root, root_host, tmp_path / name, site_indexes, broker, sites)

    small_job = start_job("few", FEW_SITES, rounds=2)
    small_job_bytes = small_job.run_round(1)
    small_job.finish_and_verify(2)

    large_job = start_job("all", ALL_SITES, rounds=4)
    large_job_bytes = large_job.run_round(1)
    print(f"root bytes per round: {small_job_bytes} with 3 sites, {large_job_bytes} with 12")
    assert 0.95 * small_job_bytes < large_job_bytes < 1.05 * small_job_bytes

    leaf_brokers[1].restart()
    large_job.run_round(2)
    wait_until(lambda: large_job.read_saved_round() == 2, "the checkpoint")
    large_job.broker.restart()
    large_job.run_round(3)
    large_job.finish_and_verify(4)
