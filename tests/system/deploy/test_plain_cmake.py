"""The build without ./dev, which is too slow for the default test run."""

import pytest

from support.docs import get_blocks
from support.paths import ROOT

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]


def test_documented_commands_install_command(processes, tmp_path):
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    for entry in set(ROOT.iterdir()) - {ROOT / "build"}:
        (checkout / entry.name).symlink_to(entry)
    (commands,) = get_blocks("building.md#cmake")
    # Replace `~` instead of setting HOME, so that the caches are still used.
    commands = commands.replace("~", str(tmp_path))
    processes.run("sh", "-ec", commands, cwd=checkout, timeout=900)
    assert processes.run(tmp_path / ".local/bin/fedmq", "--version").stdout.startswith("fedmq")
