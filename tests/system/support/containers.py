"""The image built by tests/system/deploy/build-image, run by buildah in a chroot."""

import json
import shutil
from pathlib import Path

import psutil

IMAGE = "localhost/fedmq"
USER_ID = 7700


class Image:
    def __init__(self, processes):
        self._processes = processes
        self._container = self._run_buildah("from", "--pull=false", IMAGE)
        self.root = Path(self._run_buildah("mount", self._container))
        self.config = json.loads(self._run_buildah("inspect", "--type=image", IMAGE))["OCIv1"][
            "config"
        ]
        # Otherwise buildah mounts its own volume over the test's volume.
        self._run_buildah("config", "--volume=/data-", self._container)
        # Emulate a read-only root file system: the image's user has no writable directory.
        for directory in "tmp", "var/tmp", "run/lock":
            (self.root / directory).chmod(0o555)

    def _run_buildah(self, *arguments):
        return self._processes.run("buildah", *arguments, timeout=300).stdout.strip()

    def start(self, arguments=None, *, volumes, command=None, env=None):
        """`volumes` maps paths in the container to host directories."""
        options = [f"--volume={directory}:{path}" for path, directory in volumes.items()]
        options += [f"--env={name}={value}" for name, value in (env or {}).items()]
        arguments = arguments or ([] if command else self.config["Cmd"])
        command_line = [*(command or self.config["Entrypoint"]), *arguments]
        return self._processes.start(
            "buildah", "run", "--cap-drop=ALL", *options, self._container, "--", *command_line
        )

    def remove(self):
        self._run_buildah("rm", self._container)


def create_volume(directory):
    directory.mkdir()
    shutil.chown(directory, USER_ID, USER_ID)
    return directory


def find_broker_process(container):
    """Returns the fedmq process among the descendants of the buildah process."""
    descendants = psutil.Process(container.pid).children(recursive=True)
    return next(process for process in descendants if process.name() == "fedmq")
