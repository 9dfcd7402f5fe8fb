"""The custom code of the NVIDIA FLARE job."""

from typing import Any

from nvflare.apis.dxo import MetaKey, from_shareable
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.workflows.fedavg import FedAvg

from perf.workload import (
    FLOAT32_TOLERANCE,
    Workload,
    create_initial_model,
    get_site_update,
    print_round_timestamp,
    verify_model,
)

POLL_SECONDS = 0.01


class Controller(FedAvg):
    """NVIDIA FLARE's FedAvg, without checkpoints."""

    def __init__(self, workload: dict[str, Any]) -> None:
        self.workload = Workload(**workload)
        super().__init__(
            num_clients=self.workload.site_count,
            num_rounds=self.workload.round_count,
            persistor_id="",
            task_check_period=POLL_SECONDS,
        )

    def set_communicator(self, communicator: Any) -> None:
        super().set_communicator(communicator)
        # task_check_period does not apply to this poll, whose default quantizes rounds to 0.2 s.
        communicator._task_check_period = POLL_SECONDS

    def load_model(self) -> FLModel:
        return FLModel(params=create_initial_model(self.workload))

    def save_model(self, model: FLModel) -> None:
        round_number = self.current_round + 1
        print_round_timestamp(round_number)
        if round_number == self.workload.round_count:
            verify_model(model.params, self.workload, FLOAT32_TOLERANCE)
            print("final model verified", flush=True)


class Site(Executor):
    """An Executor, because the Client API polls every 0.5 s."""

    def __init__(self, workload: dict[str, Any]) -> None:
        super().__init__()
        self.workload = Workload(**workload)

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        index = int(fl_ctx.get_identity_name().rpartition("-")[2])
        constant, weight = get_site_update(index, self.workload.site_count)
        model = from_shareable(shareable)
        for values in model.data.values():
            values += constant
        model.set_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND, weight)
        return model.to_shareable()
