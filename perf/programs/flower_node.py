"""Flower's server or all its sites: python -m perf.programs.flower_node server|sites WORKLOAD."""

import multiprocessing
import sys
from pathlib import Path
from typing import Any

import flwr

from perf.harness import PORT
from perf.workload import (
    FLOAT32_TOLERANCE,
    Array,
    Workload,
    generate_tensors,
    get_site_update,
    print_round_timestamp,
    verify_model,
)

ADDRESS = f"127.0.0.1:{PORT}"
CERTIFICATE_PATH = Path("certificate.pem")


class Site(flwr.client.NumPyClient):
    def __init__(self, index: int, workload: Workload) -> None:
        self.constant, self.weight = get_site_update(index, workload.site_count)

    def fit(self, parameters: list[Array], config: Any) -> tuple[list[Array], int, dict[str, Any]]:
        for values in parameters:
            values += self.constant
        return parameters, self.weight, {}


def run_site(index: int, workload: Workload) -> None:
    flwr.client.start_client(
        server_address=ADDRESS,
        client=Site(index, workload).to_client(),
        root_certificates=CERTIFICATE_PATH.read_bytes(),
    )


def run_sites(workload: Workload) -> None:
    # Forking avoids importing Flower once per site.
    fork = multiprocessing.get_context("fork")
    sites = [
        fork.Process(target=run_site, args=(index, workload))
        for index in range(workload.site_count)
    ]
    for site in sites:
        site.start()
    for site in sites:
        site.join()
    sys.exit(any(site.exitcode for site in sites))


def create_strategy(workload: Workload) -> Any:
    arrays = [values for _, values in generate_tensors(workload, 0)]

    def configure_round(round_number: int) -> dict[str, Any]:
        print_round_timestamp(round_number)
        return {}

    return flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=workload.site_count,
        min_available_clients=workload.site_count,
        initial_parameters=flwr.common.ndarrays_to_parameters(arrays),
        on_fit_config_fn=configure_round,
    )


def run_server(workload: Workload) -> None:
    strategy = create_strategy(workload)
    server = flwr.server.Server(client_manager=flwr.server.SimpleClientManager(), strategy=strategy)
    server.set_max_workers(workload.site_count)
    certificate = CERTIFICATE_PATH.read_bytes()
    flwr.server.start_server(
        server_address=ADDRESS,
        server=server,
        config=flwr.server.ServerConfig(num_rounds=workload.round_count),
        certificates=(certificate, certificate, Path("key.pem").read_bytes()),
    )
    verify_arrays(flwr.common.parameters_to_ndarrays(server.parameters), workload)


def verify_arrays(arrays: list[Array], workload: Workload) -> None:
    names = [name for name, _ in generate_tensors(workload, 0)]
    verify_model(dict(zip(names, arrays, strict=True)), workload, FLOAT32_TOLERANCE)


if __name__ == "__main__":
    {"server": run_server, "sites": run_sites}[sys.argv[1]](Workload.from_json(sys.argv[2]))
