"""Scripts written for NVIDIA FLARE's Client API."""

import numpy as np
import pytest
import torch

import fedmq.flare as flare
from fedmq.flare.tracking import SummaryWriter

MODEL = {"weight": np.zeros((1, 2), np.float32), "bias": np.zeros(1, np.float32)}


def test_torch_script_trains_evaluates_and_submits(harness, monkeypatch):
    def run_script():
        network, rounds = torch.nn.Linear(2, 1), []
        flare.init()
        assert flare.system_info()["site_name"] == "a"
        while flare.is_running():
            received = flare.receive()
            if flare.is_submit_model():
                flare.send(flare.FLModel(params=network.state_dict()))
                continue
            network.load_state_dict(received.params)
            if flare.is_evaluate():
                flare.send(flare.FLModel(metrics={"bias": network.bias, "note": "fine"}))
                continue
            rounds.append((flare.get_job_id(), received.current_round))
            network.bias.data += received.meta["step"]
            SummaryWriter().add_scalar("loss", 0.25, global_step=1)
            flare.send(
                flare.FLModel(params=network.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": 3})
            )
        return rounds

    monkeypatch.setenv("FEDMQ_KIT", str(harness.federation.get_kit_path("a")))
    harness.start_site("b")

    def run(controller):
        nonlocal site
        site = harness.threads.submit(run_script)
        controller.wait_for_sites(2)
        outcome = controller.broadcast_model("train", MODEL, aggregate="mean", config={"step": 5})
        assert (outcome.model.params["bias"], outcome.metrics) == (4, {"loss": 0.25})
        assert controller.send_model("submit_model", targets=["a"]).model.params["bias"] == 5
        assert controller.send_model("evaluate", outcome.model, targets=["a"]).metrics == {
            "bias": 4
        }

    site = None
    harness.run_controller(run)
    assert site.result() == [("job", 0)]


def test_numpy_script_sends_diff_and_reports_exception_type(harness):
    source = """
        import fedmq.flare as flare

        flare.init(job="job")
        assert flare.receive(timeout=0) is None
        print("waiting")
        params = flare.receive().params
        diff = {name: array.astype("f4") * 0 + 2 for name, array in params.items()}
        flare.send(flare.FLModel(params=diff, params_type=flare.ParamsType.DIFF))
        flare.receive()
        raise OSError("private")
    """
    site = harness.federation.start_site("a", source)

    def run(controller):
        site.wait_for_output("waiting")
        outcome = controller.send_model("train", {"w": np.float32([5])})
        assert (outcome.model.params, outcome.results[0].weight) == ({"w": 7}, 1)
        assert controller.send_model("train", outcome.model).results[0].error == "OSError"

    harness.run_controller(run, ignore_result_error=True)
    site.wait(1)


def test_only_rank_0_connects(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    flare.init()
    assert (flare.is_running(), flare.receive()) == (False, None)
    with pytest.raises(RuntimeError, match="rank 0"):
        flare.is_train()


def start_script(harness, handle_model):
    def run_script():
        flare.init(0, harness.federation.get_kit_path("a"), job="job")
        while flare.is_running():
            flare.send(handle_model(flare.receive()))

    return harness.threads.submit(run_script)


def test_invalid_step_count_gives_weight_1(harness):
    step_counts = [0, -3, float("nan"), float("inf"), None, "many", False, 10**400, "4", 2.5]
    remaining = iter(step_counts)
    site = start_script(
        harness,
        lambda _: flare.FLModel(params=MODEL, meta={"NUM_STEPS_CURRENT_ROUND": next(remaining)}),
    )

    def run(controller):
        controller.wait_for_sites(1)
        weights = [controller.send_model("train", MODEL).results[0].weight for _ in step_counts]
        assert weights == [1] * 8 + [4, 2.5]

    harness.run_controller(run)
    site.result()


def test_non_tensors_stay_local_and_merge_into_next_model(harness):
    received = []

    def train(model):
        received.append(model.params)
        local = {"layer._extra_state": {"calls": len(received)}, "epoch": 5}
        return flare.FLModel(params={"w": model.params["w"] + 1, **local})

    site = start_script(harness, train)
    harness.connect_admin().submit({"name": "job", "rounds": 2, "min_sites": 1}, {"w": np.zeros(1)})
    site.result()
    assert received[1] == {"w": 1, "layer._extra_state": {"calls": 1}, "epoch": 5}
    assert harness.connect_admin().fetch("job") == {"w": 2}


def test_keras_layers_arrive_as_lists_of_numpy_arrays(harness):
    def train(model):
        kernel, bias = model.params["dense"]
        assert type(kernel) is np.ndarray
        return flare.FLModel(params={"dense": [kernel + 1, bias - 1], "flatten": []})

    site = start_script(harness, train)
    layers = {"dense": [np.zeros((1, 2)), np.zeros(2)]}
    harness.connect_admin().submit({"name": "job", "rounds": 2, "min_sites": 1}, layers)
    site.result()
    assert [array.tolist() for array in harness.connect_admin().fetch("job")["dense"]] == [
        [[2, 2]],
        [-2, -2],
    ]
