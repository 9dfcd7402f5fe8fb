"""The installed man page and completions, in the real man and shells."""

import os
import pty
import re
import shlex
import subprocess

import pytest

from support import BUILD, FEDMQ


def get_output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def share_directory(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    get_output("cmake", "--install", BUILD, "--prefix", prefix)
    return prefix / "share"


@pytest.fixture(scope="module")
def help_texts():
    names = re.findall(r"^  (\S+) +[A-Z]", get_output(FEDMQ, "--help"), re.MULTILINE)
    assert {"init", "kuscia", "completion"} <= set(names)
    return {name: get_output(FEDMQ, name, "--help") for name in names}


def test_man_page_contains_all_help_text(share_directory, help_texts, processes, fedmq):
    env = {"MANPATH": share_directory / "man", "MANWIDTH": 100, "LC_ALL": "C.UTF-8"}
    result = processes.run("man", "--warnings", "fedmq", env=env)
    assert result.stderr == ""
    page = " ".join(result.stdout.split())
    assert fedmq("--version").stdout.strip() in page
    for text in help_texts.values():
        for line in text.replace("Usage: ", "").splitlines():
            if line != "Options:" and "show this text" not in line:
                assert " ".join(line.split()) in page


def type_at_terminal(shell, setup, lines, processes):
    """Types each line at a terminal, and records the arguments of each `fedmq` call in "ran"."""
    master_fd, slave_fd = pty.openpty()
    script = [setup, 'fedmq() { echo "$*" >>ran; }', *(f"fedmq {line}" for line in lines), "exit"]
    env = {"TERM": "dumb", "HISTFILE": "/dev/null", "INPUTRC": "/dev/null", "PS1": "READY>"}
    child = processes.start(*shell, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd, env=env)
    os.close(slave_fd)
    with open(master_fd, "r+b", buffering=0) as master:
        for line in script:
            output = b""
            while b"READY>" not in output:
                output += master.read(4096)
            master.write(f"{line}\n".encode())
        child.wait(code=None)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_shell_completes_commands_options_and_files(
    shell, share_directory, help_texts, processes, tmp_path
):
    (tmp_path / "only.kit").touch()
    expected = {
        "kus": "kuscia",
        "site rev": "site revoke",
        "aggregate --method trim": "aggregate --method trimmed_mean",
        "aggregate --method=med": "aggregate --method=median",
        "status --kit onl": "status --kit only.kit",
        "submit --wait onl": "submit --wait only.kit",
    }
    for name, text in help_texts.items():
        options = re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
        for option in options:
            if sum(other.startswith(option[:-1]) for other in options) == 1:
                expected[f"{name} {option[:-1]}"] = f"{name} {option}"

    if shell == "fish":
        script = (
            f"source {shlex.quote(str(share_directory))}/fish/vendor_completions.d/fedmq.fish\n"
        )
        script += "".join(f"echo (complete -C 'fedmq {line}')[1]\n" for line in expected)
        lines = processes.run("fish", "--no-config", "-c", script, env={"HOME": tmp_path}).stdout
        assert [line.split("\t")[0] for line in lines.splitlines()] == [
            line.split()[-1] for line in expected.values()
        ]
        return
    command, setup = {
        "bash": (
            ["bash", "--norc", "-i"],
            f". {share_directory}/bash-completion/completions/fedmq",
        ),
        "zsh": (
            ["zsh", "-fi"],
            f"fpath+={share_directory}/zsh/site-functions; autoload compinit; compinit -uD",
        ),
    }[shell]
    type_at_terminal(command, setup, [f"{line}\t" for line in expected], processes)
    completed_lines = (tmp_path / "ran").read_text().splitlines()
    assert [line.rstrip("=") for line in completed_lines] == list(expected.values())
