"""The baseline: transfers the same bytes over plain TCP, without encryption or aggregation."""

from perf import links
from perf.harness import (
    BUILD,
    PORT,
    Measurement,
    Trial,
    compute_measurement,
    parse_round_timestamps,
)
from perf.workload import Workload, get_site_name


def run_workload(trial: Trial, workload: Workload) -> Measurement:
    prefixes = [
        links.create_site_link(trial, workload.link, index) for index in range(workload.site_count)
    ]
    host = links.get_server_host(workload)
    command = [BUILD / "perf_tcp", host, PORT, workload.model_bytes, workload.round_count]
    server = trial.start_process("server", *command, workload.site_count)
    sampler = trial.start_sampler(server)
    trial.wait_for_port()
    for index, prefix in enumerate(prefixes):
        trial.start_process(get_site_name(index), *prefix, *command)
    trial.wait_for_exit(server)
    return compute_measurement(parse_round_timestamps(workload, server), sampler)
