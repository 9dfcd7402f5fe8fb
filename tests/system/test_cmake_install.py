"""`cmake --install`, and a user's program built against the installed tree."""

import re
from pathlib import Path

import numpy as np
import pytest

from support import BUILD
from support.docs import get_blocks
from support.paths import SANITIZER_FLAG

pytestmark = pytest.mark.core

WITH_PKG_CONFIG, CMAKE_LISTS = get_blocks("building.md#linking-a-program")
(SITE,) = get_blocks("c-api.md#a-worker")


@pytest.fixture
def prefix(processes, tmp_path):
    processes.run("cmake", "--install", BUILD, "--prefix", tmp_path / "staged")
    return (tmp_path / "staged").rename(tmp_path / "moved")


def build_with_pkg_config(processes, prefix):
    """Returns the environment that the program needs."""
    libdir = next(prefix.rglob("libfedmq.so")).parent
    command = f"{WITH_PKG_CONFIG.strip()} {SANITIZER_FLAG}"
    processes.run("sh", "-c", command, cwd=prefix, env={"PKG_CONFIG_PATH": libdir / "pkgconfig"})
    return {"LD_LIBRARY_PATH": libdir}


def build_with_cmake(processes, prefix):
    (prefix / "CMakeLists.txt").write_text(CMAKE_LISTS)
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={SANITIZER_FLAG}"]
    processes.run("cmake", "-S", prefix, "-B", prefix, "-G", "Ninja", *options)
    processes.run("cmake", "--build", prefix)
    return {}


@pytest.mark.parametrize("build", [build_with_pkg_config, build_with_cmake])
def test_site_built_against_installed_tree_trains(build, prefix, processes, federation):
    (prefix / "site.c").write_text(SITE)
    env = build(processes, prefix)
    federation.write_model({"w": np.array([5, 7], np.float32)})
    job = federation.write_job(min_sites=1, rounds=2, config={"step": 3})
    command = [prefix / "bin" / "fedmq", "broker", federation.directory, "--job", job]
    broker = processes.start(*command, "--exit-when-done")
    federation.start_site("a", prefix / "site", env=env).wait()
    broker.wait()
    assert federation.load_model()["w"].tolist() == [11, 13]


@pytest.mark.parametrize("name", ["bin/fedmq", "lib*/libfedmq.so"])
def test_loads_one_libsodium_from_outside_build_cache(name, prefix, processes):
    libraries = processes.run("ldd", next(prefix.glob(name))).stdout
    (sodium,) = re.findall(r"libsodium\S* => (\S+)", libraries)
    assert Path(sodium).is_file()
    assert "/fedmq/conda/" not in libraries
