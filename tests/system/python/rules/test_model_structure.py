"""Rules preserve a model's statistics, masks and ties, or are rejected."""

import ml_dtypes
import numpy as np
import pytest

import fedmq

PRIVACY = {"clip_norm": 100, "noise_multiplier": 1e-3}
BATCH_NORM = {"w": np.zeros(3), "bn.running_mean": np.zeros(2), "bn.running_var": np.ones(2)}


def submit_job(harness, model, **settings):
    harness.connect_admin().submit({"name": "job", "rounds": 2, "min_sites": 1, **settings}, model)


def run_job(harness, model, handle_task=None, **settings):
    harness.start_site("a", handle_task or (lambda task: task.reply(task.params)))
    submit_job(harness, model, **settings)
    harness.connect_admin().wait("job")
    return harness.federation.load_model()


def make_random_array(seed):
    return np.random.default_rng(seed).normal(size=(4, 5)).astype("f4")


def test_rejects_positional_names_without_buffers(harness):
    for name in "1", "arr_1", "norm#3", "layers/norm/vars/3":
        for settings in (
            {"optimizer": "momentum"},
            {"privacy": PRIVACY},
            {"workflow": "fedbuff"},
            {"workflow": "scaffold", "learning_rate": 2},
        ):
            with pytest.raises(fedmq.Invalid, match=r"needs buffers.*state_dict.*\[\]"):
                submit_job(harness, {"0": np.zeros(2), name: np.ones(2)}, **settings)
    assert harness.connect_admin().status() == {"jobs": []}


@pytest.mark.parametrize(
    ("name", "buffers", "expected"),
    [
        ("0", ["0"], 0.01),
        ("layer.0", None, -0.8),
        ("0", [], -0.8),
        ("bn/moving_variance:0", None, 0.01),
        ("fc.weight_fake_quant.scale", None, 0.01),
        ("fc.activation_post_process.scale", None, 0.01),
        ("observer.min_val", None, 0.01),
        ("observer.max_val", None, 0.01),
    ],
)
def test_optimizer_skips_only_buffers(harness, name, buffers, expected):
    def handle_task(task):
        task.reply({name: task.params[name] / 10})

    model = run_job(harness, {name: np.ones(1)}, handle_task, optimizer="momentum", buffers=buffers)
    assert model[name] == pytest.approx([expected])


@pytest.mark.parametrize("workflow", ["fedavg", "scaffold"])
def test_compression_keeps_a_positional_variance_positive(harness, workflow):
    variance = np.resize(np.float32([1e-3, 900]), 256)

    def handle_task(task):
        task.reply(task.params | {"0": variance})

    initial = {"0": np.full(256, 5, "f4")}
    model = run_job(harness, initial, handle_task, compression="int8", rounds=1, workflow=workflow)
    assert model["0"] == pytest.approx(variance)


def test_rejects_controller_rules_that_need_buffers(harness):
    harness.start_site("a")

    def run(self):
        self.wait_for_sites(1)
        model = self.load_model({"0": np.ones(1)})
        with pytest.raises(fedmq.Invalid, match="optimizer needs buffers"):
            self.broadcast_model("train", model, aggregate="mean", optimizer="momentum")
        with pytest.raises(fedmq.Invalid, match="optimizer needs buffers"):
            model.apply([(model, model, 1)], optimizer="momentum")
        scaffold = {"name": "scaffold", "learning_rate": 2}
        with pytest.raises(fedmq.Invalid, match="learning_rate above 1 needs buffers"):
            self.broadcast_model("train", model.with_control(), aggregate=scaffold)
        with pytest.raises(fedmq.Invalid, match=r"bn\.running_var"):
            self.broadcast_model("train", BATCH_NORM, aggregate="mean", privacy=PRIVACY)
        rules = {"aggregate": "mean", "optimizer": "momentum", "buffers": []}
        assert self.broadcast_model("train", model, **rules).model.params["0"] == 2

    harness.run_controller(run)


def test_privacy_rejects_buffers_and_ambiguous_ties(harness):
    copies = {f"layer{i}.{name}": make_random_array(ord(name)) for i in range(2) for name in "qk"}
    for model, settings, message in [
        (BATCH_NORM, {}, r'"bn.running_mean", "bn.running_var"\. Replace BatchNorm with GroupNorm'),
        ({"0": np.zeros(2), "1": np.ones(2)}, {"buffers": ["1"]}, 'has 1: "1"'),
        ({"w": np.zeros(2), "min_val": np.array(np.inf)}, {}, '"min_val"'),
        (copies, {}, "2 groups of identical tensors"),
    ]:
        with pytest.raises(fedmq.Invalid, match=message):
            submit_job(harness, model, privacy=PRIVACY, **settings)


@pytest.mark.parametrize(
    "settings", [{"privacy": PRIVACY | {"frozen": "bn.*"}}, {"privacy": PRIVACY, "trainable": "w"}]
)
def test_privacy_keeps_buffers_that_are_declared_constant(harness, settings):
    model = run_job(harness, BATCH_NORM, **settings)
    assert model["bn.running_var"].tolist() == [1, 1]
    assert model["w"].all()


@pytest.mark.parametrize(
    "settings",
    [{}, {"optimizer": "momentum"}, {"secure_aggregation": {"threshold": 2}, "min_sites": 2}],
)
def test_privacy_preserves_masks_and_ties(harness, settings):
    lower = np.tril(np.ones((4, 4), "f4"))
    masks = {
        "attn.bias": lower,
        "causal": np.where(lower, 0, -np.inf).astype("f4"),
        "padding": np.array([0, -1e4]).astype(ml_dtypes.bfloat16),
        "fc.weight_mask": np.array([1.0, 0]),
    }
    parameters = {"eye": np.eye(4), "bias1": np.zeros(4), "bias2": np.zeros(4)}
    tied = dict.fromkeys(["embed", "head", "decoder"], make_random_array(0))
    if "min_sites" in settings:
        harness.start_site("b", lambda task: task.reply(task.params))
    model = run_job(harness, masks | parameters | tied, privacy=PRIVACY, **settings)
    for name, values in masks.items():
        assert model[name].tobytes() == values.tobytes()
    for name, values in (parameters | tied).items():
        assert (model[name] != values).mean() > 0.7
    assert model["embed"].tobytes() == model["head"].tobytes() == model["decoder"].tobytes()
    assert (model["bias1"] != model["bias2"]).all()


def test_privacy_ties_only_the_listed_tensors(harness):
    initial = {f"{name}{i}": make_random_array(ord(name)) for i in range(2) for name in "qk"}
    model = run_job(harness, initial, privacy=PRIVACY | {"tied": "q*"})
    assert (model["q0"] == model["q1"]).all()
    assert (model["k0"] != model["k1"]).mean() > 0.7


def test_privacy_separates_copies_that_train_differently(harness):
    def handle_task(task):
        task.reply({"x": task.params["x"] + 5, "y": task.params["y"] - 5})

    model = run_job(
        harness, dict.fromkeys("xy", make_random_array(0)), handle_task, privacy=PRIVACY
    )
    np.testing.assert_allclose(model["x"] - model["y"], 20, atol=2)


def test_compression_keeps_scaffold_variates_exact(harness):
    received = []

    def handle_task(task):
        received.append(task.params["control/w"][0])
        task.reply({**task.params, "control/w": np.full(3, 1.001, "f4")})

    run_job(harness, {"w": np.zeros(3, "f4")}, handle_task, workflow="scaffold", compression="bf16")
    assert received == [0, np.float32(1.001)]
