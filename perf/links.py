"""Shaped links: one network namespace per site, with a token bucket filter in each direction."""

import subprocess

import psutil

from perf.harness import BUILD, Trial
from perf.workload import Link, Workload

SERVER_LINK_ADDRESS = "10.77.0.1"
SERVER_DEVICE_PREFIX = "server"


def get_server_host(workload: Workload) -> str:
    return SERVER_LINK_ADDRESS if workload.link else "127.0.0.1"


def create_site_link(trial: Trial, link: Link | None, site_index: int) -> list[str]:
    """Returns the command prefix that enters the site's namespace; empty if link is None."""
    if not link:
        return []
    owner = trial.start_process(
        f"namespace-{site_index}", "unshare", "--net", "sh", "-c", "echo ready; sleep 1h"
    )
    trial.wait_for_output("ready", owner)
    command_prefix = ["nsenter", f"--net=/proc/{owner.pid}/ns/net"]

    # The pid makes the names unique: the kernel removes an earlier trial's devices asynchronously.
    server_device, site_device = f"{SERVER_DEVICE_PREFIX}{owner.pid}", f"site{owner.pid}"
    if link.round_trip_ms:
        delay = trial.start_process(
            "delay", BUILD / "perf_delay", server_device, site_device, link.round_trip_ms // 2
        )
        trial.wait_for_output("ready", delay)
    else:
        _run_command(f"ip link add {server_device} type veth peer name {site_device}".split())
        trial.callback(_run_command, f"ip link delete {server_device}".split())
    _run_command(f"ip link set {site_device} netns {owner.pid}".split())

    site_address = f"10.77.1.{site_index + 1}"
    _configure_device([], server_device, SERVER_LINK_ADDRESS, site_address, link)
    _configure_device(command_prefix, site_device, site_address, SERVER_LINK_ADDRESS, link)
    return command_prefix


def get_uploaded_bytes() -> int:
    """Returns the total bytes that the server has received on all existing links."""
    counters = psutil.net_io_counters(pernic=True, nowrap=False)
    return sum(
        counter.bytes_recv
        for device, counter in counters.items()
        if device.startswith(SERVER_DEVICE_PREFIX)
    )


def _configure_device(
    command_prefix: list[str], device: str, address: str, peer_address: str, link: Link
) -> None:
    rate = f"{link.megabits_per_second}mbit"
    for command in (
        f"ip address add {address} peer {peer_address} dev {device}",
        f"tc qdisc add dev {device} root tbf rate {rate} burst 128kb latency 100ms",
        f"ip link set {device} up",
    ):
        _run_command(command_prefix + command.split())


def _run_command(arguments: list[str]) -> None:
    subprocess.run(arguments, check=True)
