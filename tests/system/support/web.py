"""Requests to a broker's HTTP port."""

import contextlib
import http.client
import json
from types import SimpleNamespace

from .processes import wait_until


def read_token(federation):
    return (federation.directory / "http.token").read_text()


def http_get(federation, path, method="GET", host="127.0.0.1", **headers):
    """Sends the token, unless `Authorization` is given. A value of None omits the header."""
    if "Authorization" not in headers:
        headers["Authorization"] = f"Bearer {read_token(federation)}"
    headers = {name: value for name, value in headers.items() if value is not None}
    connection = http.client.HTTPConnection(host, federation.port + 2, timeout=30)
    with contextlib.closing(connection):
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        text = response.read().decode()
    return SimpleNamespace(status=response.status, text=text, headers=response.headers)


def start_ready_broker(federation, *arguments, **options):
    """Starts the broker, and returns it once /readyz reports 200."""
    broker = federation.start_broker(*arguments, **options)

    def is_ready():
        assert broker.is_running, broker
        with contextlib.suppress(ConnectionRefusedError):
            return http_get(federation, "/readyz", Authorization=None).status == 200

    wait_until(is_ready, "readiness")
    return broker


def scrape_metrics(federation):
    """Returns the value of each series, keyed by its name and labels in exposition format."""
    lines = http_get(federation, "/metrics").text.splitlines()
    return {s: float(value) for s, value in (x.split() for x in lines if not x.startswith("#"))}


def get_view(federation, query="job=job"):
    """Returns the JSON that the monitoring page polls."""
    return json.loads(http_get(federation, f"/view?{query}").text)
