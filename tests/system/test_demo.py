"""A short run of the demo, on the real Fashion-MNIST."""

import re

import pytest

from support import BUILD, ROOT

DEMO = ROOT / "examples" / "fashion" / "run"


def test_federated_model_outperforms_every_local_model(processes, reserve_port):
    output = processes.run(DEMO, BUILD, 1, env={"DEMO_PORT": reserve_port()}, timeout=110).stdout
    rounds = re.findall(r"round +(\d+) +accuracy (0\.\d{3}) +[\d.]+ s", output)
    local_accuracies = [
        float(value) for value in re.findall(r"site \w +accuracy (0\.\d{3})", output)
    ]
    federated_accuracy = re.search(r"test accuracy (0\.\d{3})\n\Z", output)[1]
    assert [number for number, _ in rounds] == ["1"]
    assert federated_accuracy == rounds[-1][1]
    assert len(local_accuracies) == 4
    assert float(federated_accuracy) > max(0.75, *local_accuracies)


@pytest.mark.core
def test_reports_missing_dataset(processes, tmp_path):
    env = {"FASHION_MNIST": tmp_path}
    worker = processes.run(BUILD / "fashion_worker", "job", 0, env=env, code=1)
    assert "install dataset-fashion-mnist" in worker.stderr
