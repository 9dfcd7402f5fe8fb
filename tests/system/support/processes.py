"""Child processes whose output is readable while they run, and which stop at test teardown."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import textwrap
import time
from pathlib import Path

import pytest

from .paths import PYTHON

DEFAULT_TIMEOUT_S = 60
SANITIZER_REPORT = re.compile(r"(ERROR|WARNING): \w+Sanitizer|:\d+:\d+: runtime error: ")
ENVIRONMENT = {
    "FEDMQ_ADDRESS": None,
    "FEDMQ_KIT": None,
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


def wait_until(condition, description="the condition", timeout=DEFAULT_TIMEOUT_S):
    """Polls until condition() returns a true value, and returns that value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"timed out after {timeout} s waiting for {description}")
        time.sleep(0.01)
    return result


def require_command(*command):
    """Skips the test unless the command succeeds."""
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip(f"`{' '.join(command)}` fails on this host")


class Process:
    """A child process in its own process group. A value of None in `env` unsets a variable."""

    def __init__(self, arguments, log_stem, cwd, env=None, **popen_options):
        self.arguments = [str(argument) for argument in arguments]
        self._popen_arguments = (cwd, env, popen_options)
        self._stdout = log_stem.with_suffix(".out")
        self._stderr = log_stem.with_suffix(".err")
        self._launch()

    def _launch(self):
        cwd, env, options = self._popen_arguments
        environment = {**os.environ, **ENVIRONMENT, **(env or {})}
        with self._stdout.open("ab") as stdout, self._stderr.open("ab") as stderr:
            self.popen = subprocess.Popen(
                self.arguments,
                cwd=cwd,
                env={name: str(value) for name, value in environment.items() if value is not None},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **options},
            )

    def __str__(self):
        state = "running" if self.is_running else f"exit code {self.returncode}"
        command = shlex.join(self.arguments)
        return f"$ {command} ({state})\n{self.stdout[-4000:]}{self.stderr[-12000:]}"

    @property
    def pid(self):
        return self.popen.pid

    @property
    def returncode(self):
        return self.popen.poll()

    @property
    def is_running(self):
        return self.returncode is None

    @property
    def stdout(self):
        """The standard output so far, including that of runs before a restart."""
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def wait(self, code=0, timeout=DEFAULT_TIMEOUT_S):
        """Waits for the process to exit, and checks the exit code unless `code` is None."""
        wait_until(lambda: not self.is_running, f"the exit of {self.arguments}", timeout)
        if code is not None and self.returncode != code:
            pytest.fail(f"expected exit code {code}:\n{self}")
        return self

    def wait_for_output(self, pattern, timeout=DEFAULT_TIMEOUT_S):
        """Waits for a regular expression on stdout or stderr, and returns the match."""

        def find_match():
            had_exited = not self.is_running
            match = re.search(pattern, self.stdout + self.stderr, re.MULTILINE)
            if had_exited and not match:
                pytest.fail(f"exited without printing {pattern!r}:\n{self}")
            return match

        return wait_until(find_match, f"{pattern!r} from {self.arguments}", timeout)

    def signal(self, signal_number):
        self.popen.send_signal(signal_number)

    def stop(self, code=None):
        """Sends SIGTERM, and waits for the process to exit."""
        self.signal(signal.SIGTERM)
        return self.wait(code)

    def kill(self):
        """Sends SIGKILL to the process group, and reaps the process."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()

    def restart(self):
        """Kills the process if it is running, and starts the same command again."""
        self.kill()
        self._launch()
        return self


class Processes:
    """The child processes of one test."""

    def __init__(self, directory):
        self._directory = directory
        self._log_directory = directory / "process-logs"
        self._log_directory.mkdir()
        self._children = []

    def _get_next_log_stem(self, program):
        return self._log_directory / f"{len(self._children) + 1}-{Path(program).stem}"

    def start(self, *arguments, cwd=None, **options):
        """Takes `env` and the options of subprocess.Popen."""
        child = Process(
            arguments, self._get_next_log_stem(arguments[0]), cwd or self._directory, **options
        )
        self._children.append(child)
        return child

    def run(self, *arguments, code=0, timeout=DEFAULT_TIMEOUT_S, **options):
        return self.start(*arguments, **options).wait(code, timeout)

    def start_python(self, source, *arguments, **options):
        """Runs source text, which may be indented, as a script."""
        script = self._get_next_log_stem("python").with_suffix(".py")
        script.write_text(textwrap.dedent(source))
        return self.start(PYTHON, script, *arguments, **options)

    def close(self):
        # SIGTERM lets LeakSanitizer run at exit. Reverse order stops sites before their broker.
        for child in reversed(self._children):
            child.signal(signal.SIGCONT)  # a later SIGCONT could undo LeakSanitizer's SIGSTOP
            child.signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.popen.wait(timeout=10)
            child.kill()
        for child in self._children:
            print(child)  # pytest shows this if the test failed
        for child in self._children:
            if report := SANITIZER_REPORT.search(child.stderr):
                text = child.stderr[child.stderr.rfind("\n", 0, report.start()) + 1 :]
                pytest.fail(f"sanitizer report from {child.arguments}:\n{text[:8000]}")
