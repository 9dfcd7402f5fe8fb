"""Flower in its fastest configuration: start_server over TLS, no evaluation, and TUNED_MALLOC."""

from dataclasses import replace

from perf.harness import (
    TUNED_MALLOC,
    Measurement,
    Trial,
    compute_measurement,
    parse_round_timestamps,
)
from perf.workload import Workload

CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost"
    " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
)


def run_workload(trial: Trial, workload: Workload) -> Measurement:
    trial.env |= TUNED_MALLOC | {
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_HOME": str(trial.directory / "flower"),
        "FLWR_LOG_LEVEL": "ERROR",
        "FLWR_TELEMETRY_ENABLED": "0",
    }
    if workload.rule == "secure":
        return _run_secure_workload(trial, workload)
    workload = workload.divide_rounds(3)
    trial.run_process("certificate", *CERTIFICATE_COMMAND.split())
    server = trial.start_module("server", "flower_node", "server", workload.to_json())
    sampler = trial.start_sampler(server)
    trial.wait_for_port()
    trial.start_module("sites", "flower_node", "sites", workload.to_json())
    trial.wait_for_exit(server)
    return compute_measurement(parse_round_timestamps(workload, server), sampler)


def _run_secure_workload(trial: Trial, workload: Workload) -> Measurement:
    workload = replace(workload, round_count=4)
    server = trial.start_module("server", "flower_secure", workload.to_json())
    sampler = trial.start_sampler(server)
    trial.wait_for_exit(server)
    return compute_measurement(parse_round_timestamps(workload, server), sampler)
