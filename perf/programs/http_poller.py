"""Requests /view and /metrics once per second each, and prints the latencies.

usage: python -m perf.programs.http_poller PORT TOKEN_FILE
"""

import contextlib
import http.client
import itertools
import sys
import time
from pathlib import Path


def main(port: int, token: str) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for path in itertools.cycle(["/view", "/metrics"]):
        start_time = time.monotonic()
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        response.read()
        if response.status != http.HTTPStatus.OK:
            sys.exit(f"GET {path} returned HTTP status {response.status}")
        print(f"request at {start_time:.6f} took {time.monotonic() - start_time:.6f}", flush=True)
        time.sleep(0.5)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # the broker has stopped
        main(int(sys.argv[1]), Path(sys.argv[2]).read_text())
