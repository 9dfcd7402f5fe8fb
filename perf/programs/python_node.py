"""A Python site or, without SITE_INDEX, the controller.

usage: python -m perf.programs.python_node WORKLOAD KIT JOB [SITE_INDEX]
"""

import sys

import fedmq
from perf.workload import Workload, get_site_update, print_round_timestamp


def run_site(workload: Workload, kit: str, job: str, index: int) -> None:
    constant, weight = get_site_update(index, workload.site_count)
    with fedmq.Worker(kit, job=job) as worker:
        print("connected", flush=True)
        for task in worker:
            params = task.params
            for values in params.values():
                values += constant
            task.reply(params, weight=weight)
            print_round_timestamp(task.round)


def run_controller(workload: Workload, kit: str, job: str) -> None:
    class AveragingController(fedmq.ModelController):
        def run(self) -> None:
            self.wait_for_sites(workload.site_count)
            model = self.load_model("initial.safetensors")
            for _ in range(workload.round_count):
                outcome = self.broadcast_model("train", model, aggregate="mean")
                assert outcome.model is not None
                model = outcome.model
            self.save_model(model)

    AveragingController(kit, job=job).start()


if __name__ == "__main__":
    common_arguments = Workload.from_json(sys.argv[1]), sys.argv[2], sys.argv[3]
    if len(sys.argv) > 4:
        run_site(*common_arguments, int(sys.argv[4]))
    else:
        run_controller(*common_arguments)
