"""The files that the documentation assumes its reader has."""

import numpy as np
import pytest
import safetensors.numpy

from support import BUILD, ROOT
from support.paths import SANITIZER_FLAG


class Workspace:
    """A directory with "initial.safetensors", all zeros, and "./train.sh", which returns ones."""

    def __init__(self, isolated_host):
        self._isolated_host = isolated_host
        self.directory = isolated_host.directory
        self.write_model("initial.safetensors", 0)
        self.write_model("trained", 1)
        self.write("train.sh", f'#!/bin/sh\ncp {self.directory}/trained "$FEDMQ_RESULT"\n')

    def write(self, name, text):
        (self.directory / name).write_text(text)
        (self.directory / name).chmod(0o755)

    def write_model(self, name, value):
        (self.directory / name).parent.mkdir(exist_ok=True)
        safetensors.numpy.save_file({"w": np.full(2, value, np.float32)}, self.directory / name)

    def write_job(self, min_sites=1):
        settings = f"name: fashion, model: initial.safetensors, rounds: 2, min_sites: {min_sites}"
        self.write("job.yaml", f"{{{settings}}}")

    def start_broker(self, sites, job="job.yaml"):
        """Starts a broker on "federation", and copies its kits to the working directory."""
        broker = self._isolated_host.start(f"""
            fedmq init federation --sites {sites} --address broker.example.org:7700
            cp federation/admin.kit federation/sites/*.kit .
            exec fedmq broker federation {f"--job {job}" if job else ""}
        """)
        broker.wait_for_output("listening on")
        return broker

    def compile(self, source):
        """Compiles `source` to "./site"."""
        self.write("site.c", source)
        self._isolated_host.run(
            f"cc site.c -o site -Wall -Wextra -Werror {SANITIZER_FLAG} -I{ROOT}/worker/include "
            f"-I{ROOT}/common/include -L{BUILD}/worker -Wl,-rpath,{BUILD}/worker -lfedmq"
        )

    def read_model_value(self, path="federation/jobs/fashion/model.safetensors"):
        """Returns the single value that all elements of the model must have."""
        (value,) = set(safetensors.numpy.load_file(self.directory / path)["w"].tolist())
        return value


@pytest.fixture
def workspace(isolated_host):
    return Workspace(isolated_host)
