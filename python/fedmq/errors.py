"""One exception for each of the library's error codes."""

from ._native import lib


class Error(Exception):
    """The base of fedmq's exceptions. Invalid arguments raise TypeError or ValueError."""


class Invalid(Error, ValueError):
    """An invalid argument, file or message."""


class Unreachable(Error):
    """No broker responded before the timeout."""


class Denied(Error):
    """The kit is unknown, in use, or lacks the role."""


class NotFound(Error):
    """No such job or saved model."""


class Exists(Error):
    """The name is already in use."""


class Refused(Error):
    """The result was rejected. The worker can continue with its next task."""


class JobFailed(Error):
    """The job failed or was aborted."""


class RanksDisagree(JobFailed):
    """The ranks of a collective job made different calls."""


class InvalidRank(JobFailed):
    """A site claimed another site's rank."""


class NoSuchRank(JobFailed):
    """No site holds the rank that a call named as root."""


class SiteFailed(JobFailed):
    """A rank failed, left, disconnected or timed out."""


class TimedOut(Error, TimeoutError):
    """The caller's timeout expired."""


class Interrupted(Error):
    """The object was closed during the call, or the broker is stopping."""


class Restarted(Error):
    """A controller lost its connection. Let this propagate out of run(), which then restarts."""


class BudgetSpent(Error):
    """Another private task would exceed the job's max_epsilon."""


EXCEPTIONS_BY_CODE: dict[int, type[Error]] = {
    lib.FEDMQ_INVALID: Invalid,
    lib.FEDMQ_UNREACHABLE: Unreachable,
    lib.FEDMQ_DENIED: Denied,
    lib.FEDMQ_NOT_FOUND: NotFound,
    lib.FEDMQ_EXISTS: Exists,
    lib.FEDMQ_REFUSED: Refused,
    lib.FEDMQ_JOB_FAILED: JobFailed,
    lib.FEDMQ_TIMED_OUT: TimedOut,
    lib.FEDMQ_INTERRUPTED: Interrupted,
    lib.FEDMQ_RESTARTED: Restarted,
    lib.FEDMQ_RANKS_DISAGREE: RanksDisagree,
    lib.FEDMQ_INVALID_RANK: InvalidRank,
    lib.FEDMQ_NO_SUCH_RANK: NoSuchRank,
    lib.FEDMQ_SITE_FAILED: SiteFailed,
    lib.FEDMQ_BUDGET_SPENT: BudgetSpent,
}
