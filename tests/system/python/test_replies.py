"""The params that Task.reply accepts besides the task's own tensors, and its return value."""

import io
import signal

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import fedmq
from support import wait_until

SECURE = {"secure_aggregation": {"threshold": 3}, "min_sites": 3}
WORKFLOWS = {
    "fedavg": {},
    "cyclic": {"workflow": "cyclic"},
    "fedbuff": {"workflow": "fedbuff", "buffer_size": 1},
    "compressed": {"compression": "bf16"},
    "secure": SECURE,
}


def run_job(harness, model, handle_task, **settings):
    """Runs a job to completion with min_sites sites, and returns the final model."""
    settings = {"name": "job", "rounds": 2, "min_sites": 1, **settings}
    sites = [harness.start_site(site, handle_task) for site in "abc"[: settings["min_sites"]]]
    admin = harness.connect_admin()
    admin.submit(settings, model)
    for site in sites:
        site.result()
    return admin.fetch("job")


def to_lists(params):
    return {name: values.tolist() for name, values in params.items()}


def start_mean(controller, model, **options):
    controller.wait_for_sites(1)
    return controller.broadcast_model(
        "train", model, aggregate="mean", blocking=False, callback=id, **options
    )


def test_late_reply_returns_false_and_next_reply_is_accepted(harness, caplog):
    worker = harness.connect_worker("a")

    def run(controller):
        pending = start_mean(controller, {"w": np.zeros(1)})
        task = worker.next_task()
        pending.cancel()
        pending.wait()
        assert task.reply({"w": np.ones(1)}) is False
        assert "round 1: the result of train was not counted: late" in caplog.text

        pending = start_mean(controller, {"w": np.zeros(1)})
        assert worker.next_task().reply({"w": np.full(1, 2.0)}) is True
        assert pending.wait().model.params["w"] == 2

    harness.run_controller(run)


def test_site_continues_after_timeout_in_secure_sum(harness):
    source = """
        import fedmq
        for task in fedmq.Worker(job="job"):
            print(task.reply({"w": task.params["w"] + 1}), flush=True)
    """
    site, workers, admin = (
        harness.federation.start_site("c", source),
        harness.connect_workers("ab"),
        harness.connect_admin(),
    )
    settings = {"secure_aggregation": {"threshold": 2}, "round_timeout": 3}
    admin.submit({"name": "job", "rounds": 2, "min_sites": 3, **settings}, {"w": np.zeros(1)})

    def is_site_ready():
        sites = admin.status("job")["jobs"][0]["sites"]
        return any((entry["name"], entry["phase"]) == ("c", "upload") for entry in sites)

    def run_round():
        tasks = [worker.next_task() for worker in workers]
        assert all(harness.threads.map(lambda task: task.reply({"w": task.params["w"] + 1}), tasks))

    wait_until(is_site_ready)
    site.signal(signal.SIGSTOP)
    run_round()
    site.signal(signal.SIGCONT)
    run_round()
    assert site.wait().stdout.split() == ["False", "True"]
    assert "was not counted: it timed out" in site.stderr


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_omits_aliases_and_converts_floats_in_every_workflow(harness, workflow):
    def train(task):
        embedding = task.params["embedding"].astype(np.float32) + 1
        task.reply({"head": embedding.copy(), "embedding": embedding, "view": embedding[:]})

    model = run_job(harness, {"embedding": np.arange(600.0)}, train, **WORKFLOWS[workflow])
    assert model.keys() == {"embedding"} and model["embedding"].dtype == np.float64
    np.testing.assert_allclose(model["embedding"], np.arange(600.0) + 2, rtol=1e-6)


class TiedNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(2, 2)
        self.adapter = torch.nn.Linear(2, 2, bias=False)
        self.head = torch.nn.Linear(2, 2, bias=False)
        self.head.weight = self.embedding.weight

    def get_extra_state(self):
        return {"scale": torch.ones(1)}

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize("trainable", ["adapter.weight", "embedding.weight"])
def test_accepts_full_state_dict_in_job_with_trainable(harness, trainable):
    network = TiedNetwork()

    def train(task):
        assert task.params.keys() == {trainable}
        network.load_state_dict(fedmq.to_torch(task.params), strict=False)
        for parameter in network.parameters():
            parameter.data += 1
        task.reply(network.state_dict())

    zeros = np.zeros((2, 2), np.float32)
    initial = {"embedding.weight": zeros, "adapter.weight": zeros}
    model = run_job(harness, initial, train, trainable=[trainable])
    assert to_lists(model) == to_lists({**initial, trainable: zeros + 2})


def test_rejects_frozen_tensor_tied_to_trainable_tensor(harness):
    def train(task):
        trained = task.params["head"] + 1
        with pytest.raises(fedmq.Refused, match=r'"embedding": .* tied to the trainable "head"'):
            task.reply({"head": trained, "embedding": trained})

    with pytest.raises(fedmq.JobFailed):
        run_job(harness, {"head": np.zeros(2), "embedding": np.zeros(2)}, train, trainable=["head"])
    assert (
        "make both trainable" in harness.connect_admin().history("job")[0]["left_out"][0]["cause"]
    )


def test_rejection_names_only_unknown_tensor(harness):
    worker = harness.connect_worker("a")

    def run(controller):
        full_model = controller.put_model({"w": np.zeros(2), "frozen": np.zeros(2)})
        pending = start_mean(controller, full_model.select("w"))
        params = {"w": np.ones(2, "f4"), "frozen": np.zeros(2), "untied": np.float32([1, 2])}
        with pytest.raises(fedmq.Refused, match=r'differ: 1 unexpected \("untied"\)\.'):
            worker.next_task().reply(params)
        assert pending.wait().model is None

    harness.run_controller(run, ignore_result_error=True)


def test_sends_reply_unchanged_if_any_layout_is_allowed(harness):
    harness.start_site(
        "a", lambda task: task.reply({"w": np.full(1, 0.1), "copy": np.full(1, 0.1)})
    )

    def run(controller):
        controller.wait_for_sites(1)
        result_model = controller.send_model("statistics", {"w": np.zeros(1, np.float16)}).model
        assert to_lists(result_model.params) == {"w": [0.1], "copy": [0.1]}

    harness.run_controller(run)


def test_float_conversions_round_to_nearest(harness):
    types = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
    values = np.random.default_rng(0).normal(size=1100).astype(np.float32)
    pairs = {f"{i}-{j}": (a, b) for i, a in enumerate(types) for j, b in enumerate(types)}
    update = {name: values.astype(source) for name, (source, _) in pairs.items()}
    initial = {name: np.zeros(len(values), target) for name, (_, target) in pairs.items()}
    model = run_job(harness, initial, lambda task: task.reply(update), rounds=1)
    for name, (_, target) in pairs.items():
        expected = update[name].astype(np.float32).astype(target)
        assert (model[name].dtype, model[name].tolist()) == (target, expected.tolist()), name


@pytest.mark.parametrize(("dtype", "ulp"), [(ml_dtypes.bfloat16, 2**-7), (np.float16, 2**-10)])
def test_accumulates_changes_below_half_ulp_and_preserves_other_values(harness, dtype, ulp):
    def train(task):
        trained = task.params["w"].astype(np.float32) + np.float32([ulp / 8, 0, ulp / 8])
        if task.round == 24:
            trained[2] = 0
        task.reply({"w": trained})

    model = run_job(harness, {"w": np.ones(3, dtype)}, train, rounds=24)
    assert model["w"].tolist() == [1 + 3 * ulp, 1, 0]


def test_rejects_overflow_without_sending_value(harness):
    worker = harness.connect_worker("a")

    def run(controller):
        pending = start_mean(controller, {"w": np.zeros(700, np.float16)})
        update = np.zeros(700, np.float32)
        update[600] = 70001
        with pytest.raises(fedmq.Refused, match=r'"w": value 600 is 70001, which overflows .* F16'):
            worker.next_task().reply({"w": update})
        error = pending.wait().results[0].error
        assert "overflows" in error and "70001" not in error

    harness.run_controller(run, ignore_result_error=True)


def test_flattens_and_restores_lists_of_arrays(harness, tmp_path):
    layers = {
        "dense": [np.zeros((2, 3), "f4"), np.ones(3, "f4")],
        "dropout": [],
        "twelve": [np.full(2, index, ["f4", "f8"][index % 2]) for index in range(12)],
    }
    fedmq.save(layers, tmp_path / "layers.safetensors")
    assert safetensors.numpy.load_file(tmp_path / "layers.safetensors")["dense#1"].sum() == 3

    def train(task):
        trained = {name: [array + 1 for array in arrays] for name, arrays in task.params.items()}
        task.reply({**trained, "dropout": []})

    model = run_job(harness, tmp_path / "layers.safetensors", train)
    assert model.keys() == {"dense", "twelve"}
    for name, arrays in model.items():
        assert [array.tolist() for array in arrays] == [(a + 2).tolist() for a in layers[name]]


def test_omits_non_tensors_and_rejects_nested_weights(tmp_path, caplog):
    path = tmp_path / "model.safetensors"
    local = {"a._extra_state": 3, "none": None, "text": "x", "type": torch.qint8}
    local |= {"stream": io.BytesIO(b"x"), "options": {"depth": 3}}
    fedmq.save({"w": [1.0, 2.0], "steps": 7, **local}, path)
    assert to_lists(fedmq.load(path)) == {"w": [1, 2], "steps": 7}
    assert all(repr(name) in caplog.text for name in local)
    for nested in {"w": np.zeros(1)}, torch.nn.Linear(1, 1):
        with pytest.raises(TypeError, match=r"params\['model'\]"):
            fedmq.save({"model": nested, "epoch": 3}, path)


def test_dtensor_error_suggests_full_state_dict(processes, tmp_path):
    source = """
        import sys, torch, fedmq
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        shard = DTensor.from_local(torch.zeros(2), init_device_mesh("cpu", (2,)), [Shard(0)])
        try:
            fedmq.save({"w": shard}, sys.argv[1])
        except TypeError as error:
            print(error)
    """
    message = processes.start_python(source, tmp_path / "model.safetensors").wait().stdout
    assert "params['w']" in message and "DTensor" in message and "full_state_dict" in message


UNCHANGED_WARNING = "no site changed any value of the model"


@pytest.mark.parametrize("diff", [False, True])
@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_warns_of_round_without_change(harness, caplog, workflow, diff):
    def train(task):
        values = np.zeros(30_000) if diff else task.params["w"]
        values[-1] += task.round == 3
        task.reply({"w": values}, diff=diff)

    run_job(harness, {"w": np.arange(30_000.0)}, train, rounds=4, **WORKFLOWS[workflow])
    warnings = [line.get("warning") for line in harness.connect_admin().history("job")]
    assert warnings == [UNCHANGED_WARNING, UNCHANGED_WARNING, None, UNCHANGED_WARNING]
    rounds = {text[:7] for text in caplog.messages if "has not changed any value" in text}
    assert rounds == {"round 1", "round 4"}


def test_detects_change_in_any_tensor_of_large_model(harness):
    def train(task):
        task.params["large"][1_234_567] += task.round == 1
        task.params["small"][0] += task.round == 4
        task.reply(task.params)

    run_job(
        harness, {"large": np.zeros(1_500_001, "f4"), "small": np.zeros(1, "f4")}, train, rounds=4
    )
    warnings = [line.get("warning") for line in harness.connect_admin().history("job")]
    assert warnings == [None, UNCHANGED_WARNING, UNCHANGED_WARNING, None]


def test_history_has_no_warning_if_one_site_changes_model(harness, caplog):
    harness.start_site("b", lambda task: task.reply(task.params))
    harness.start_site("a")
    harness.connect_admin().submit({"name": "job", "rounds": 1, "min_sites": 2}, {"w": np.zeros(1)})
    harness.connect_admin().wait("job")
    assert "warning" not in harness.connect_admin().history("job")[0]
    wait_until(lambda: "has not changed any value" in caplog.text)


def test_private_job_omits_unchanged_warning_from_history(harness, caplog):
    privacy = {"clip_norm": 1, "noise_multiplier": 1}
    run_job(harness, {"w": np.zeros(2)}, lambda task: task.reply(task.params), privacy=privacy)
    assert ["warning" in line for line in harness.connect_admin().history("job")] == [False, False]
    assert "has not changed any value" in caplog.text
