"""Runs each site in its own process and network namespace. Usage: DIRECTORY INDEX:PID:KIT...

DIRECTORY has the job's name. Site 0 saves its tasks there, and all reply once go-ROUND exists.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

import safetensors.numpy
from exact_mean import train_model

import fedmq

CLONE_NEWNET = 0x40000000


def run_site(directory, site_index, holder_pid, kit):
    with open(f"/proc/{holder_pid}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    with fedmq.Worker(kit, directory.name) as worker:
        for task in worker:
            if site_index == 0:
                safetensors.numpy.save_file(dict(task.params), directory / f"sent-{task.round}")
            os.write(1, f"round {task.round}\n".encode())
            while not (directory / f"go-{task.round}").exists():
                time.sleep(0.02)
            task.reply(train_model(task.params, site_index, task.round), weight=site_index + 1)


def start_site(directory, argument):
    site_index, holder_pid, kit = argument.split(":", 2)
    if child := os.fork():
        return child
    run_site(directory, int(site_index), holder_pid, kit)
    os._exit(0)


if __name__ == "__main__":
    children = [start_site(Path(sys.argv[1]), argument) for argument in sys.argv[2:]]
    sys.exit(any(os.waitpid(child, 0)[1] for child in children))
