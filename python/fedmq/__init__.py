"""Federated learning through a fedmq broker: Worker at a site, ModelController for control flow."""

from ._calls import read_string as _read_string
from ._native import lib as _lib
from .admin import Admin
from .collective import Operation
from .controller import ModelController
from .errors import (
    BudgetSpent,
    Denied,
    Error,
    Exists,
    Interrupted,
    Invalid,
    InvalidRank,
    JobFailed,
    NoSuchRank,
    NotFound,
    RanksDisagree,
    Refused,
    Restarted,
    SiteFailed,
    TimedOut,
    Unreachable,
)
from .model import Model
from .outcome import Event, Outcome, Pending, Result, wait_any
from .tensors import Params, load, save, to_torch
from .worker import Task, Worker

__version__ = _read_string(_lib.fedmq_version())

__all__ = [
    "Admin",
    "BudgetSpent",
    "Denied",
    "Error",
    "Event",
    "Exists",
    "Interrupted",
    "Invalid",
    "InvalidRank",
    "JobFailed",
    "Model",
    "ModelController",
    "NoSuchRank",
    "NotFound",
    "Operation",
    "Outcome",
    "Params",
    "Pending",
    "RanksDisagree",
    "Refused",
    "Restarted",
    "Result",
    "SiteFailed",
    "Task",
    "TimedOut",
    "Unreachable",
    "Worker",
    "load",
    "save",
    "to_torch",
    "wait_any",
]
