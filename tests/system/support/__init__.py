"""The implementation of the fixtures in conftest.py."""

from .federation import Federation
from .paths import BUILD, FEDMQ, PYTHON, ROOT
from .ports import reserve_ports
from .processes import Process, Processes, require_command, wait_until

__all__ = [
    "BUILD",
    "FEDMQ",
    "PYTHON",
    "ROOT",
    "Federation",
    "Process",
    "Processes",
    "require_command",
    "reserve_ports",
    "wait_until",
]
