import contextlib

import pytest
from trees import Tree


@pytest.fixture
def make_tree(processes, tmp_path, reserve_port, cleanup):
    """Creates a root with leaves on loopback, as in make_tree({"x": "ab"}, direct="c")."""
    return lambda leaves, direct="": Tree(
        processes, tmp_path, reserve_port, cleanup, leaves, direct
    )


@pytest.fixture
def cleanup(processes):
    with contextlib.ExitStack() as stack:
        yield stack
