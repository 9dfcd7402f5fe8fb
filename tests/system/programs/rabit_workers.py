"""usage: rabit_workers.py PORT COUNT [fail|die]

Real XGBoost workers, forked so that they share one import. Each prints a line of JSON, and the
parent prints their exit codes. Rank 1 signals an error ("fail") or exits ("die") while
the other ranks sleep.
"""

import hashlib
import json
import os
import sys
import time

sys.modules["sklearn"] = None  # XGBoost would take a second to import it

import numpy as np  # noqa: E402
import xgboost  # noqa: E402
from xgboost import collective  # noqa: E402


def run_worker(port, task, fault):
    with collective.CommunicatorContext(
        dmlc_tracker_uri="127.0.0.1", dmlc_tracker_port=port, dmlc_task_id=str(task)
    ):
        rank, world_size = collective.get_rank(), collective.get_world_size()
        total = collective.allreduce(np.array([task + 1]), collective.Op.SUM)
        if fault and rank == 1:
            time.sleep(0.2)  # until the others are past the reduction
            if fault == "fail":
                collective.signal_error()
            os._exit(9)
        time.sleep(60 if fault else 0)
        features = np.random.default_rng(0).normal(size=(1600, 4))
        labels = features[:, 0] * features[:, 1] > 0
        shard = xgboost.DMatrix(features[rank::world_size], labels[rank::world_size])
        model = xgboost.train({"objective": "binary:logistic", "max_depth": 4}, shard, 6)
        collective.communicator_print(f"hello from {task}")
    report = {
        "task": task,
        "rank": rank,
        "total": int(total[0]),
        "model": hashlib.sha256(model.save_raw()).hexdigest(),
        "accuracy": np.mean((model.inplace_predict(features) > 0.5) == labels),
    }
    os.write(1, f"{json.dumps(report)}\n".encode())
    os._exit(0)  # interpreter shutdown would take longer than the training


def main(port, worker_count, fault=None):
    children = []
    for task in range(int(worker_count)):
        if (child := os.fork()) == 0:
            run_worker(int(port), task, fault)
        children.append(child)
    print("codes", [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])


if __name__ == "__main__":
    main(*sys.argv[1:])
