from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from support import BUILD, FEDMQ
from support.containers import Image

ADDRESS = "127.0.0.1:7700"
VALUE_COUNT = 500_000  # large enough to use the bulk channel


@pytest.fixture(scope="session")
def require_network_namespace():
    """The image and the cluster use fixed ports, on which a real server might be listening."""
    if Path("/proc/net/route").read_text().count("\n") > 1:
        pytest.fail("a private network namespace is required: run ./dev test-deploy")


@pytest.fixture
def image(require_network_namespace, processes):
    image = Image(processes)
    yield image
    image.remove()


@pytest.fixture
def fetch_model_value(processes, tmp_path):
    """Fetches a job's model, and returns the single value that all its elements must have."""

    def fetch(directory, job, address=ADDRESS):
        options = ["--kit", directory / "admin.kit", "-o", "fetched"]
        processes.run(FEDMQ, "fetch", job, *options, env={"FEDMQ_ADDRESS": address})
        (value,) = set(safetensors.numpy.load_file(tmp_path / "fetched")["w"].tolist())
        return value

    return fetch


@pytest.fixture
def run_training(processes, tmp_path):
    """Runs two rounds with two sites, by default oslo and lima. Each round's mean adds 1."""

    def run(directory, job, kits=None, root_address=ADDRESS):
        kits = kits or [directory / "sites" / f"{site}.kit" for site in ("oslo", "lima")]
        safetensors.numpy.save_file({"w": np.zeros(VALUE_COUNT, np.float32)}, tmp_path / "zeros")
        settings = f"{{name: {job}, workflow: fedavg, model: zeros, rounds: 2, min_sites: 2}}"
        (tmp_path / "job.yaml").write_text(settings)
        processes.start(BUILD / "perf_sites", job, 2, 0, *kits, env={"FEDMQ_ADDRESS": ADDRESS})
        env = {"FEDMQ_ADDRESS": root_address}
        processes.run(
            FEDMQ, "submit", "job.yaml", "--wait", "--kit", directory / "admin.kit", env=env
        )

    return run
