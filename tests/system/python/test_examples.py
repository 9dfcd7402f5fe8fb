"""Runs each example from the files in its directory."""

import importlib.util
import re
import runpy
from pathlib import Path

import pytest

import fedmq
from support import BUILD, PYTHON, ROOT

EXAMPLES = ROOT / "examples"


def run_job(federation, example, sites, timeout=240):
    """Runs the example's job file on the model that its `init` command wrote."""
    job = federation.directory / "job.yaml"
    job.write_text((EXAMPLES / example / "job.yaml").read_text())
    broker = federation.start_broker(job, exit_when_done=True)
    children = [federation.start_site(site, Path(PYTHON), *argv) for site, argv in sites.items()]
    broker.wait(timeout=timeout)
    return [child.wait() for child in children]


@pytest.mark.timeout(300)
def test_pytorch_learns_fashion_mnist(federation, monkeypatch, capsys):
    script = EXAMPLES / "pytorch/train.py"

    def run_in_process(command, model):  # avoids importing torch in another process
        monkeypatch.setattr("sys.argv", [str(script), command, str(federation.directory / model)])
        runpy.run_path(str(script), run_name="__main__")

    run_in_process("init", "initial.safetensors")
    sites = {site: [script, "site", "--shards=60", f"--shard={i}"] for i, site in enumerate("ab")}
    run_job(federation, "pytorch", sites)
    run_in_process("test", "jobs/fashion/model.safetensors")
    assert float(capsys.readouterr().out.removeprefix("test accuracy")) > 0.7


@pytest.mark.parametrize(
    "command",
    [[PYTHON, EXAMPLES / "controller/flow.py"], [BUILD / "example_flow"]],
    ids=["py", "c"],
)
def test_custom_controller_fits_linear_model(federation, processes, command):
    broker = federation.start_broker(exit_when_done=True)
    script = EXAMPLES / "controller/train.py"
    sites = [
        processes.start(PYTHON, script, federation.get_kit_path(site)) for site in federation.sites
    ]
    assert "round 2: loss" in processes.run(*command, federation.admin_kit).stdout
    for child in broker, *sites:
        child.wait()
    assert federation.load_model("line")["w"] == pytest.approx([1, 2, 3], abs=0.1)


@pytest.mark.skipif(
    not importlib.util.find_spec("peft"), reason="needs examples/lora/requirements.txt"
)
@pytest.mark.timeout(900)
def test_lora_changes_only_adapters(federation, processes):
    script, text_directory = EXAMPLES / "lora/train.py", Path("/usr/share/common-licenses")
    initial = federation.directory / "initial.safetensors"
    saved = federation.directory / "jobs/lora/model.safetensors"
    processes.run(PYTHON, script, "init", initial, timeout=600)
    text_names = {"a": "GPL-3", "b": "Apache-2.0"}
    sites = {
        site: [script, "site", text_directory / text, federation.get_kit_path(site)]
        for site, text in text_names.items()
    }
    for site in run_job(federation, "lora", sites, timeout=600):
        assert "round 3: 12 tensors, 589824 bytes each way" in site.stdout

    before, after = fedmq.load(initial), fedmq.load(saved)
    changed = {name for name in before if before[name].tobytes() != after[name].tobytes()}
    assert changed == {name for name in before if "lora_" in name}
    evaluation = processes.run(
        PYTHON, script, "test", text_directory / "MPL-2.0", saved, timeout=600
    )
    loss_before, loss_after = map(float, re.findall(r"\d+\.\d+", evaluation.stdout))
    assert loss_after < loss_before
