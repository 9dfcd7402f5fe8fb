"""Each job is submitted, and each broker.yaml starts a broker."""

import re

import pytest

from support.docs import BLOCKS


def test_broker_accepts_every_job_file(workspace, isolated_host):
    workspace.start_broker("a", job=None)
    jobs = [block for block in BLOCKS if block.is_job]
    assert jobs
    for index, block in enumerate(jobs):
        for model in re.findall(r"\w+\.safetensors", block.text):
            workspace.write_model(model, 0)
        path = f"{block.section}-{index}"  # error messages then name the section
        workspace.write(path, re.sub(r"(?m)^name: .*", f"name: job-{index}", block.text))
        assert "submitted" in isolated_host.run(f"fedmq submit '{path}' --kit admin.kit").stdout


@pytest.mark.parametrize(
    "block", [block for block in BLOCKS if block.is_broker_file], ids=lambda block: block.section
)
def test_broker_starts_with_every_broker_file(block, isolated_host, tmp_path):
    isolated_host.run("fedmq init federation --sites a")
    (tmp_path / "federation/broker.yaml").write_text(block.text)
    isolated_host.start("exec fedmq broker federation").wait_for_output("listening on")
