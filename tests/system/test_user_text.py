"""Settings as templates and programs write them, and users' text on its way to a terminal."""

import json

import numpy as np
import pytest
from safetensors import safe_open

from support.sites import start_sites

MODEL = {"w": np.zeros(3, np.float32), "007": np.zeros(1, np.float32)}
TEXT = '\N{GRINNING FACE} \\ud83d\\ude00 " \x7f \x85 \x9b \u2028 \uffff é'


def run_job(federation, text, before=""):
    federation.write_model(MODEL)
    (federation.directory / "job.yaml").write_text(text)
    broker = federation.start_broker(federation.directory / "job.yaml")
    start_sites(federation, "a", before)["a"].wait()
    return broker


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ('optimizer: {name: momentum, learning_rate: "0.5"}', 0.5),
        ("aggregator: {name: norm_clip, clip_norm: '1e-1'}", 0.05),
        ('privacy: {clip_norm: "1", noise_multiplier: "1e-20", sites: "2"}', 0.25),
    ],
)
def test_a_quoted_number_in_a_rule_is_a_number(federation, rule, expected):
    job = '{name: job, model: initial.safetensors, rounds: "1", min_sites: "1", %s}'
    ones = "task.reply({name: value + 1 for name, value in task.params.items()}); continue"
    run_job(federation, job % rule, ones)
    assert federation.load_model()["w"] == pytest.approx(expected)


def test_a_buffer_keeps_a_name_that_looks_like_a_number(federation):
    job = "name: job\nmodel: initial.safetensors\nrounds: 1\nmin_sites: 1\nbuffers: [007]\n"
    ones = "task.reply({name: value + 1 for name, value in task.params.items()}); continue"
    run_job(federation, job + "optimizer: {name: momentum, learning_rate: 0.5}", ones)
    assert federation.load_model()["007"] == 1


@pytest.mark.parametrize(
    "options", [{}, {"ensure_ascii": False, "indent": "\t"}, {"separators": (",", ":")}], ids=str
)
def test_a_job_file_may_be_any_json(federation, tmp_path, options):
    config = {TEXT: [TEXT, 1e-07, None], "": {}}
    job = {"name": "job", "model": "initial.safetensors", "rounds": 1, "min_sites": 1}
    keep = "import json; open('config.json', 'w').write(json.dumps(dict(task.config)))"
    run_job(federation, json.dumps(job | {"config": config}, **options), keep)
    assert json.loads((tmp_path / "config.json").read_text()).items() >= config.items()


def test_a_number_that_is_not_finite_does_not_become_text(federation):
    job = federation.write_job(config={"limit": float("inf")})
    assert "Infinity is not a finite" in federation.run_admin("submit", job, code=1).stderr


def test_control_characters_reach_no_terminal(federation):
    name = "\x9b2J\x7f"
    job = "{name: job, model: initial.safetensors, rounds: 1, min_sites: 1}"
    broker = run_job(federation, job, f"task.reply(task.params, 1, {{{name!r}: 2}}); continue")
    commands = ["history", "job"], ["status", "--json"], ["status"]
    history, *others = (federation.run_admin(*command).stdout for command in commands)
    assert json.loads(history)["metrics"] == {name: 2}
    for output in history, *others, broker.stderr:
        assert "\x9b" not in output and "\x7f" not in output


def test_a_checkpoint_has_the_format_that_accelerate_requires(federation):
    run_job(federation, "{name: job, model: initial.safetensors, rounds: 1, min_sites: 1}")
    with safe_open(federation.directory / "jobs/job/model.safetensors", "np") as checkpoint:
        assert checkpoint.metadata()["format"] == "pt"
