import os

import pytest


@pytest.fixture(autouse=True)
def _clear_proxy_environment(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def tunnel_federation(make_federation, reserve_port):
    """A federation of the sites a and b, whose broker will serve a tunnel at its `url`."""
    federation = make_federation(["a", "b"])
    federation.tunnel_port = reserve_port()
    federation.url = f"http://127.0.0.1:{federation.tunnel_port}"
    federation.configure(tunnel=f"127.0.0.1:{federation.tunnel_port}")
    return federation
