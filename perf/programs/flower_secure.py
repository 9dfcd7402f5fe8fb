"""Flower's SecAgg+ on a complete graph: python -m perf.programs.flower_secure WORKLOAD.

The workflow and the client mod are Flower's. They normally communicate through a SuperLink, which
is many times slower than start_server. Unencrypted pipes replace it here, which favors Flower.
"""

import multiprocessing
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import flwr
import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.supercore.task_identity import TaskIdentity

from perf.programs.flower_node import Site, create_strategy, verify_arrays
from perf.workload import SECURE_THRESHOLD, Array, Workload


def create_context(node_id: int) -> Context:
    return Context(run_id=1, node_id=node_id, node_config={}, state=RecordDict(), run_config={})


def run_site(index: int, workload: Workload, pipe: Connection) -> None:
    app = ClientApp(
        client_fn=lambda context: Site(index, workload).to_client(), mods=[secaggplus_mod]
    )
    context = create_context(index)
    while True:
        pipe.send(app(pipe.recv(), context))


class PipeGrid:
    run = SimpleNamespace(run_id=1)

    def __init__(self, workload: Workload) -> None:
        fork = multiprocessing.get_context("fork")
        self.pipes = []
        for index in range(workload.site_count):
            server_end, site_end = fork.Pipe()
            fork.Process(target=run_site, args=(index, workload, site_end), daemon=True).start()
            self.pipes.append(server_end)
        self.executor = ThreadPoolExecutor(workload.site_count)

    def get_node_ids(self) -> Iterable[int]:
        return range(len(self.pipes))

    def send_and_receive(self, messages: Iterable[Message], timeout: Any = None) -> list[Message]:
        def send_request(message: Message) -> Any:
            pipe = self.pipes[message.metadata.dst_node_id]
            pipe.send(message)
            return pipe.recv()

        return list(self.executor.map(send_request, messages))


def main(workload: Workload) -> None:
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    grid: Any = PipeGrid(workload)
    strategy = create_strategy(workload)
    final_arrays: list[Array] = []

    def cast_mean_to_float32(_: int, results: Any, failures: Any) -> Any:
        """Each result is the mean in float64, which would double the model's size."""
        arrays = flwr.common.parameters_to_ndarrays(results[0][1].parameters)
        final_arrays[:] = [values.astype(np.float32) for values in arrays]
        return flwr.common.ndarrays_to_parameters(final_arrays), {}

    strategy.aggregate_fit = cast_mean_to_float32
    fit_workflow = SecAggPlusWorkflow(
        workload.site_count, SECURE_THRESHOLD, max_weight=3.0, clipping_range=128.0
    )
    config = flwr.server.ServerConfig(num_rounds=workload.round_count)
    context = flwr.server.LegacyContext(create_context(workload.site_count), config, strategy)
    DefaultWorkflow(fit_workflow=fit_workflow)(grid, context)
    verify_arrays(final_arrays, workload)


if __name__ == "__main__":
    main(Workload.from_json(sys.argv[1]))
