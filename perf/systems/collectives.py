"""Collectives on fedmq's Python API, `fedmq xgboost`, XGBoost's federated server and gloo."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from perf.harness import (
    BUILD,
    FEDMQ,
    PORT,
    TUNED_MALLOC,
    ChildProcess,
    Measurement,
    Trial,
    compute_measurement,
    parse_round_timestamps,
)
from perf.systems.flower import CERTIFICATE_COMMAND
from perf.workload import Workload, get_site_name

XGBOOST_SERVER_SCRIPT = """
import sys, xgboost.federated
xgboost.federated.run_federated_server(
    int(sys.argv[1]), int(sys.argv[2]), server_key_path="key.pem",
    server_cert_path="certificate.pem", client_cert_path="certificate.pem"
)
"""


def _build_rank_command(workload: Workload, *arguments: object) -> list[object]:
    return [
        sys.executable,
        "-m",
        "perf.programs.rank",
        workload.to_json(),
        workload.operation,
        *arguments,
    ]


def _append_python_path(trial: Trial, directory: Path) -> None:
    trial.env["PYTHONPATH"] += f":{directory}"


def _configure_xgboost(trial: Trial) -> None:
    _append_python_path(trial, Path(os.environ["FEDMQ_XGBOOSTS"], "3.2.0"))
    trial.env |= TUNED_MALLOC | {"OMP_NUM_THREADS": "1", "no_grpc_proxy": "127.0.0.1"}


def _measure_ranks(
    trial: Trial, workload: Workload, server: ChildProcess, ranks: list[ChildProcess]
) -> Measurement:
    sampler = trial.start_sampler(server)
    trial.wait_for_exit(*ranks)
    return compute_measurement(parse_round_timestamps(workload, *ranks), sampler)


def _run_with_broker(
    trial: Trial, workload: Workload, build_command: Callable[[str], list[object]]
) -> Measurement:
    names = [get_site_name(index) for index in range(workload.site_count)]
    trial.run_process("init", FEDMQ, "init", "federation", "--sites", ",".join(names))
    job = {"name": "bench", "workflow": "collective", "min_sites": workload.site_count}
    (trial.directory / "job.yaml").write_text(json.dumps(job))
    broker = trial.start_process("broker", FEDMQ, "broker", "federation", "--job", "job.yaml")
    trial.wait_for_port()
    ranks = [
        trial.start_process(name, *build_command(f"federation/sites/{name}.kit")) for name in names
    ]
    return _measure_ranks(trial, workload, broker, ranks)


def run_python_api(trial: Trial, workload: Workload) -> Measurement:
    _append_python_path(trial, BUILD / "python")
    return _run_with_broker(
        trial, workload, lambda kit: _build_rank_command(workload, "fedmq", kit)
    )


def run_xgboost_bridge(trial: Trial, workload: Workload) -> Measurement:
    _configure_xgboost(trial)
    rank_command = _build_rank_command(workload, "xgboost")
    return _run_with_broker(
        trial, workload, lambda kit: [FEDMQ, "xgboost", "--kit", kit, "--", *rank_command]
    )


def run_xgboost_server(trial: Trial, workload: Workload) -> Measurement:
    """Uses mutual TLS."""
    _configure_xgboost(trial)
    trial.run_process("certificate", *CERTIFICATE_COMMAND.split())
    server = trial.start_process(
        "server", sys.executable, "-c", XGBOOST_SERVER_SCRIPT, workload.site_count, PORT
    )
    trial.wait_for_port()
    trial.env |= {
        "FEDERATED_SERVER_ADDRESS": f"127.0.0.1:{PORT}",
        "FEDERATED_WORLD_SIZE": str(workload.site_count),
        "FEDERATED_SERVER_CERT_PATH": "certificate.pem",
        "FEDERATED_CLIENT_CERT_PATH": "certificate.pem",
        "FEDERATED_CLIENT_KEY_PATH": "key.pem",
    }
    ranks = [
        trial.start_process(
            get_site_name(rank),
            "env",
            f"FEDERATED_RANK={rank}",
            *_build_rank_command(workload, "xgboost"),
        )
        for rank in range(workload.site_count)
    ]
    return _measure_ranks(trial, workload, server, ranks)


def run_gloo(trial: Trial, workload: Workload) -> Measurement:
    """Reduces in place, without encryption. gloo has no server, so rank 0 is sampled."""
    trial.env |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(PORT),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        trial.start_process(get_site_name(rank), *_build_rank_command(workload, "gloo", rank))
        for rank in range(workload.site_count)
    ]
    return _measure_ranks(trial, workload, ranks[0], ranks)
