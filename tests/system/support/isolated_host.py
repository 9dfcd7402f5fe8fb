"""A host for shell commands, where the default ports are free and the docs' hostnames resolve."""

from .paths import BUILD, PYTHON
from .processes import require_command

ADDRESS = "10.0.0.1"
HOSTNAMES = [f"{name}.example.org" for name in ("broker", "fl", "proxy", "root", "west")]
_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]


class IsolatedHost:
    """A network namespace with only loopback, which also has ADDRESS. HOSTNAMES resolve to it."""

    def __init__(self, processes, directory):
        require_command(*_UNSHARE, "true")
        self._processes = processes
        self.directory = directory
        (directory / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} {' '.join(HOSTNAMES)}\n")
        setup = f"""
            PATH=$PATH:/usr/sbin
            ip link set lo up && ip address add {ADDRESS} dev lo
            mount --bind hosts /etc/hosts
            echo up && exec sleep 1h
        """
        namespace_owner = processes.start(*_UNSHARE, "sh", "-ec", setup, cwd=directory)
        namespace_owner.wait_for_output("^up$")
        namespaces = "--user", "--net", "--mount", "--preserve-credentials"
        self._nsenter = ["nsenter", f"--target={namespace_owner.pid}", *namespaces, "--wd"]

    def start(self, commands, **env):
        """Starts `commands` in `bash -e`, with this build's `fedmq` and `python` on PATH."""
        script = f'PATH="{BUILD}:{PYTHON.parent}:$PATH"\n{commands}'
        return self._processes.start(*self._nsenter, "bash", "-ec", script, env=env)

    def run(self, commands, code=0, **env):
        """Waits for the shell. Its background jobs keep running until the test ends."""
        return self.start(commands, **env).wait(code)

    def run_all(self, commands, **env):
        """Waits for the shell and its background jobs, all of which must succeed."""
        return self.run(f'{commands}\nfor job in $(jobs -p); do wait "$job"; done', **env)
