"""Exclusive loopback port reservations, also across concurrent test runs."""

import contextlib
import socket

# Below Linux's ephemeral port range.
BASE_PORTS = range(21000, 32000, 3)


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


@contextlib.contextmanager
def reserve_ports():
    """Yields the first of three consecutive free ports: control, bulk and HTTP."""
    for base_port in BASE_PORTS:
        # An abstract socket is a lock that the kernel releases when its owner exits.
        with socket.socket(socket.AF_UNIX) as lock:
            try:
                lock.bind(f"\0fedmq-test-port-{base_port}")
            except OSError:
                continue
            if all(_is_free(port) for port in range(base_port, base_port + 3)):
                yield base_port
                return
    raise RuntimeError(f"no three consecutive ports are free in {BASE_PORTS}")
