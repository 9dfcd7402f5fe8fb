"""pip installs the package and the command, and the README's example runs without a checkout."""

import re
import shutil
import sys

import pytest

from support import ROOT
from support.docs import get_blocks, save_blocks

PIP_TIMEOUT_S = 600
pytestmark = pytest.mark.timeout(2 * PIP_TIMEOUT_S)

# In either import order, each package must use its own libzmq and libsodium.
COEXISTENCE_SOURCE = """
import {}
import nacl.public, pathlib
assert zmq.curve_keypair() and nacl.public.PrivateKey.generate()
assert fedmq.Admin("demo/admin.kit").status("line")
lines = pathlib.Path("/proc/self/maps").read_text().splitlines()
print(*{{line.split()[-1] for line in lines if "libzmq" in line or "libsodium" in line}})
"""


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)


@pytest.fixture
def venv(tmp_path, processes):
    processes.run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    return tmp_path / "venv"


def run_pip(processes, venv, *arguments):
    command = [sys.executable, "-m", "pip", "--python", venv, *arguments]
    processes.run(*command, timeout=PIP_TIMEOUT_S)


def run_readme(processes, venv, directory, port):
    *scripts, commands = get_blocks("README.md#an-example")
    save_blocks(directory, *scripts)
    # The only change to the documented commands: the default port may be in use.
    commands = re.sub(r"fedmq init .*", rf"\g<0> --address 127.0.0.1:{port}", commands)
    wait_for_jobs = 'for job in $(jobs -p); do wait "$job"; done'
    path = f"{venv / 'bin'}:/usr/bin:/bin"
    shell = processes.run("bash", "-ec", commands + wait_for_jobs, env={"PATH": path})
    assert re.search(r"# prints (.*)", commands)[1] in shell.stdout.splitlines()


def test_wheel_from_git_url_installs_and_runs_readme(
    processes, checkout, venv, tmp_path, reserve_port
):
    """These are the two steps of `pip install git+URL`, so one build covers both methods."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", checkout]
    for arguments in ["init"], ["add", "."], ["commit", "--message=all"]:
        processes.run(*git, *arguments)
    run_pip(processes, venv, "wheel", "--no-deps", "--wheel-dir=dist", f"git+file://{checkout}")
    shutil.rmtree(checkout)
    (wheel,) = (tmp_path / "dist").glob("fedmq-*-abi3-manylinux*.whl")
    run_pip(processes, venv, "install", "--no-compile", wheel, "pyzmq", "PyNaCl")
    run_readme(processes, venv, tmp_path, reserve_port())

    (package,) = venv.glob("lib/*/site-packages/fedmq")
    libraries = package.with_suffix(".libs")
    (sodium,) = libraries.glob("libsodium*")
    if any(map(shutil.which, ["micromamba", "mamba", "conda"])):
        assert b"crypto_aead_aegis128l_encrypt" in sodium.read_bytes()
    assert (package / "py.typed").exists()
    ldd_output = processes.run("ldd", package / "bin/fedmq", package / "_native.abi3.so").stdout
    external_libraries = set(
        re.findall(rf"(lib[\w+]+)\S* => (?!{re.escape(str(venv))})", ldd_output)
    )
    assert external_libraries <= {
        f"lib{name}" for name in ["c", "dl", "gcc_s", "m", "pthread", "resolv", "rt", "stdc++", "z"]
    }

    processes.start(venv / "bin/fedmq", "broker", "demo")
    for order in "fedmq, zmq", "zmq, fedmq":
        source = COEXISTENCE_SOURCE.format(order)
        loaded = processes.run(venv / "bin/python", "-c", source).stdout.split()
        assert sum(path.startswith(str(libraries)) for path in loaded) == 2 and len(loaded) > 2
