"""Real XGBoost, in the versions that ./dev test installs, and a network namespace for it."""

import os
import sys
from pathlib import Path

OLDEST, FEDERATED, NEWEST = "2.1.4", "3.2.0", "3.5.0"


def get_python_command(version):
    """Returns a command prefix that runs Python with XGBoost `version`."""
    directory = Path(os.environ["FEDMQ_XGBOOSTS"], version)
    assert directory.is_dir()
    return ["env", f"PYTHONPATH={directory}", sys.executable]


def create_network_namespace(processes):
    """Returns a command prefix that enters a new network namespace with only loopback.

    XGBoost's workers and servers listen on every interface.
    """
    setup = "PATH=$PATH:/usr/sbin; ip link set lo up && echo up && exec sleep 600"
    namespace_owner = processes.start("unshare", "--net", "--map-root-user", "sh", "-c", setup)
    namespace_owner.wait_for_output("^up$")
    return [
        "nsenter",
        f"--target={namespace_owner.pid}",
        "--user",
        "--net",
        "--preserve-credentials",
    ]
