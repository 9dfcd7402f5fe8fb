"""Connections through real gateways and proxies: nginx, tinyproxy and microsocks."""

import re
import shutil

import pytest
import transfer_job

import fedmq
from support import FEDMQ, proxies, wait_until
from support.fault_proxy import ProxyPort
from support.processes import require_command

MB = 1_000_000
PASSWORD = "Hunter2-secret"


def train_with_proxy_restart(federation, counting_proxy, proxy, url, **env):
    """Runs one round of 100 MB, and restarts `proxy` while the upload is stalled at 40 MB."""
    broker = transfer_job.start_broker(
        federation, transfer_job.write_job(federation, 100 * MB, min_sites=1), exit_when_done=True
    )
    counting_proxy.up.add_trigger(40 * MB, lambda port: port.up.stall())
    site = transfer_job.start_site(federation, "a", 2, url, **env)
    wait_until(lambda: counting_proxy.up.byte_count >= 40 * MB or not site.is_running, "the upload")
    assert broker.is_running
    proxy.kill()
    counting_proxy.disconnect()
    counting_proxy.up.resume()
    proxy.restart()
    broker.wait()
    transfer_job.assert_added(federation, 100 * MB, 2)
    assert counting_proxy.up.byte_count < 120 * MB  # the upload resumed, and did not restart
    return site.wait()


@pytest.fixture
def counting_proxy(tunnel_federation, reserve_port):
    """A fault proxy at `port` that counts the bytes that reach the tunnel."""
    port = reserve_port()
    proxy = ProxyPort(port, tunnel_federation.tunnel_port)
    proxy.port = port
    yield proxy
    proxy.stop_listening()
    proxy.up.resume()
    proxy.disconnect()


def test_upload_of_100_mb_survives_gateway_restart(
    tunnel_federation, counting_proxy, processes, tmp_path, reserve_port
):
    port = reserve_port()
    nginx = proxies.start_nginx(processes, tmp_path, port, counting_proxy.port)
    train_with_proxy_restart(tunnel_federation, counting_proxy, nginx, f"http://localhost:{port}")


def test_upload_of_100_mb_survives_tls_proxy_restart(
    tunnel_federation, counting_proxy, processes, tmp_path, reserve_port
):
    port, proxy_port = reserve_port(), reserve_port()
    certificate = proxies.make_certificate(processes, tmp_path)
    proxies.start_nginx(
        processes,
        tmp_path,
        port,
        counting_proxy.port,
        path="/fl",
        max_body="1m",
        certificate=certificate,
    )
    proxy = proxies.start_tinyproxy(processes, tmp_path, proxy_port, "site", PASSWORD)
    env = {"HTTPS_PROXY": f"http://site:{PASSWORD}@127.0.0.1:{proxy_port}"}
    url = f"https://localhost:{port}/fl"
    site = train_with_proxy_restart(
        tunnel_federation, counting_proxy, proxy, url, SSL_CERT_FILE=certificate, **env
    )
    assert f"CONNECT localhost:{port}" in proxy.stdout + proxy.stderr
    assert PASSWORD not in site.stderr


@pytest.fixture
def get_connection_error(tunnel_federation, monkeypatch):
    """Returns a function that gives the error message of an admin's failed connection."""

    def connect(address, expected_type=fedmq.Unreachable, **env):
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, str(value))
            with pytest.raises(expected_type) as raised:
                fedmq.Admin(tunnel_federation.admin_kit, address=address, connect_timeout=1)
        assert PASSWORD not in str(raised.value)
        return str(raised.value)

    return connect


def test_errors_explain_wrong_url(
    tunnel_federation, get_connection_error, processes, tmp_path, reserve_port
):
    port = reserve_port()
    proxies.start_nginx(processes, tmp_path, port, tunnel_federation.tunnel_port, path="/fl")
    url = f"http://localhost:{port}"
    assert re.search("HTTP 502.*is the broker running", get_connection_error(f"{url}/fl"))
    assert "nothing is listening" in get_connection_error(tunnel_federation.url)
    transfer_job.start_broker(tunnel_federation)
    assert re.search("HTTP 404.*host name", get_connection_error(f"http://127.0.0.1:{port}/fl"))
    assert re.search("HTTP 302.*redirects", get_connection_error(f"{url}/moved"))
    assert "a page that is not a fedmq tunnel" in get_connection_error(f"{url}/page")
    assert "does the server speak https?" in get_connection_error(f"https://localhost:{port}/fl")
    assert "does not speak HTTP" in get_connection_error(f"http://{tunnel_federation.address}")
    assert "no tunnel is there" in get_connection_error(
        f"http://127.0.0.1:{tunnel_federation.port + 2}"
    )
    assert "without a user" in get_connection_error(
        f"https://site:{PASSWORD}@localhost:{port}", fedmq.Invalid
    )


def test_error_explains_small_body_limit(tunnel_federation, processes, tmp_path, reserve_port):
    port = reserve_port()
    proxies.start_nginx(processes, tmp_path, port, tunnel_federation.tunnel_port, max_body="16k")
    transfer_job.start_broker(
        tunnel_federation, transfer_job.write_job(tunnel_federation, MB, min_sites=1)
    )
    site = transfer_job.start_site(tunnel_federation, "a", 1, f"http://localhost:{port}")
    site.wait_for_output("HTTP 413.*must allow bodies of 1 MB")


def test_verifies_certificates_and_proxy_credentials(
    tunnel_federation, get_connection_error, processes, tmp_path, reserve_port
):
    port, proxy_port = reserve_port(), reserve_port()
    certificate, other_certificate = (
        proxies.make_certificate(processes, tmp_path, n) for n in ("localhost", "other")
    )
    proxies.start_nginx(
        processes, tmp_path, port, tunnel_federation.tunnel_port, certificate=certificate
    )
    proxies.start_tinyproxy(processes, tmp_path, proxy_port, "site", "right")
    transfer_job.start_broker(tunnel_federation)
    url, proxy = f"https://localhost:{port}", f"127.0.0.1:{proxy_port}"

    assert re.search("cannot trust.*self.signed.*SSL_CERT_FILE", get_connection_error(url))
    assert "cannot trust" in get_connection_error(url, SSL_CERT_FILE=other_certificate)
    assert "cannot trust" in get_connection_error(
        f"https://127.0.0.1:{port}", SSL_CERT_FILE=certificate
    )
    assert "the proxy answered HTTP 407" in get_connection_error(url, HTTPS_PROXY=proxy)
    assert "login" in get_connection_error(url, https_proxy=f"http://site:{PASSWORD}@{proxy}")
    assert "proxy" in get_connection_error(url, https_proxy=f"http://site:{PASSWORD}@[{proxy}")
    assert "proxy" in get_connection_error(url, https_proxy=f"gopher://site:{PASSWORD}@{proxy}")
    assert "HTTP 407" in get_connection_error(tunnel_federation.url, http_proxy=proxy)
    # A worker must not retry forever, or the proxy may lock its account.
    transfer_job.start_site(tunnel_federation, "a", 1, url, HTTPS_PROXY=proxy).wait(code=1)

    for env in (
        {"FEDMQ_ADDRESS": url, "CURL_CA_BUNDLE": certificate},
        {
            "FEDMQ_ADDRESS": url,
            "REQUESTS_CA_BUNDLE": certificate,
            "SSL_CERT_FILE": other_certificate,
        },
        {
            "FEDMQ_ADDRESS": url,
            "SSL_CERT_FILE": certificate,
            "HTTPS_PROXY": proxy,
            "NO_PROXY": "localhost",
        },
        {"FEDMQ_ADDRESS": tunnel_federation.url, "http_proxy": f"http://site:right@{proxy}"},
    ):
        assert tunnel_federation.run_admin("site", "list", env=env).stdout.startswith("NAME")


@pytest.mark.parametrize("bundle", ["pki/tls/certs/ca-bundle.crt", "ssl/ca-bundle.pem"])
def test_trusts_the_ca_store_of_another_distribution(
    tunnel_federation, processes, tmp_path, reserve_port, bundle
):
    unshare = "unshare", "--map-root-user", "--mount"
    require_command(*unshare, "true")
    port, certificate = reserve_port(), proxies.make_certificate(processes, tmp_path)
    proxies.start_nginx(
        processes, tmp_path, port, tunnel_federation.tunnel_port, certificate=certificate
    )
    transfer_job.start_broker(tunnel_federation)
    (tmp_path / "etc" / bundle).parent.mkdir(parents=True)
    shutil.copy(certificate, tmp_path / "etc" / bundle)
    shutil.copy("/etc/ld.so.cache", tmp_path / "etc")
    command_prefix = *unshare, "sh", "-ec", 'mount --bind etc /etc; exec "$@"', "-"
    command = FEDMQ, "site", "list", "--kit", tunnel_federation.admin_kit
    env = {"FEDMQ_ADDRESS": f"https://localhost:{port}"}
    assert processes.run(*command_prefix, *command, env=env).stdout.startswith("NAME")


@pytest.mark.parametrize("no_proxy", ["*", "127.0.0.1"])
def test_no_proxy_does_not_bypass_the_socks_proxy(
    tunnel_federation, processes, reserve_port, no_proxy
):
    port = reserve_port()
    proxy = proxies.start_microsocks(processes, port)
    transfer_job.start_broker(tunnel_federation)
    env = {"FEDMQ_ADDRESS": tunnel_federation.url, "FEDMQ_SOCKS_PROXY": f"127.0.0.1:{port}"}
    tunnel_federation.run_admin("status", env={"NO_PROXY": no_proxy, **env})
    assert f":{tunnel_federation.tunnel_port}\n" in proxy.stderr


def test_both_channels_and_tunnel_use_socks_proxy(tunnel_federation, processes, reserve_port):
    open_port, authenticated_port, password = reserve_port(), reserve_port(), f"{PASSWORD}@:/%41"
    servers = [
        proxies.start_microsocks(processes, open_port),
        proxies.start_microsocks(processes, authenticated_port, "site", password),
    ]
    authenticated_proxy = f"socks5h://site:{password}@127.0.0.1:{authenticated_port}"
    broker = transfer_job.start_broker(
        tunnel_federation, transfer_job.write_job(tunnel_federation, 2 * MB)
    )
    host_name_address = f"localhost:{tunnel_federation.port}"
    sites = [
        transfer_job.start_site(
            tunnel_federation, "a", 1, host_name_address, FEDMQ_SOCKS_PROXY=f"127.0.0.1:{open_port}"
        ),
        transfer_job.start_site(
            tunnel_federation,
            "b",
            3,
            tunnel_federation.address,
            FEDMQ_SOCKS_PROXY=authenticated_proxy,
        ),
    ]
    assert not any("bulk" in site.wait().stderr for site in sites)
    broker.wait_for_output("finished")
    transfer_job.assert_added(tunnel_federation, 2 * MB, 2)
    for server, host in zip(servers, ["localhost", "127.0.0.1"], strict=True):
        assert f"{host}:{tunnel_federation.port}\n" in server.stderr
        assert f"{host}:{tunnel_federation.port + 1}\n" in server.stderr

    tunnel_federation.run_admin(
        "status",
        env={"FEDMQ_ADDRESS": tunnel_federation.url, "FEDMQ_SOCKS_PROXY": authenticated_proxy},
    )
    assert f":{tunnel_federation.tunnel_port}\n" in servers[1].stderr


def test_errors_explain_socks_proxy_failures(
    tunnel_federation, get_connection_error, processes, reserve_port
):
    port = reserve_port()
    proxies.start_microsocks(processes, port, "site", "right")
    wrong_login, valid_login = (
        f"site:{password}@127.0.0.1:{port}" for password in (PASSWORD, "right")
    )
    direct, unused_address = tunnel_federation.address, f"127.0.0.1:{port + 1}"
    assert "proxy: Connection refused" in get_connection_error(
        direct, FEDMQ_SOCKS_PROXY=unused_address
    )
    assert "broker: nothing is listening" in get_connection_error(
        direct, FEDMQ_SOCKS_PROXY=valid_login
    )
    transfer_job.start_broker(tunnel_federation)
    assert "speak SOCKS5" in get_connection_error(direct, FEDMQ_SOCKS_PROXY=direct)
    assert "refused the user or the password" in get_connection_error(
        direct, FEDMQ_SOCKS_PROXY=wrong_login
    )
    assert "rejected the login" in get_connection_error(
        tunnel_federation.url, FEDMQ_SOCKS_PROXY=wrong_login
    )
    assert "requires a login" in get_connection_error(direct, FEDMQ_SOCKS_PROXY=f"127.0.0.1:{port}")
    assert "must be HOST:PORT" in get_connection_error(
        tunnel_federation.url, fedmq.Invalid, FEDMQ_SOCKS_PROXY=f"http://{wrong_login}"
    )


def test_upload_survives_socks_proxy_restart(
    tunnel_federation, processes, reserve_port, make_proxy
):
    port, fault_proxy = reserve_port(), make_proxy(tunnel_federation)
    proxy = proxies.start_microsocks(processes, port)
    job = transfer_job.write_job(tunnel_federation, 8 * MB, min_sites=1)
    broker = transfer_job.start_broker(tunnel_federation, job, exit_when_done=True)
    fault_proxy.bulk.up.add_trigger(3 * MB, lambda _: proxy.kill())
    site = transfer_job.start_site(
        tunnel_federation, "a", 2, fault_proxy.address, FEDMQ_SOCKS_PROXY=f"localhost:{port}"
    )
    site.wait_for_output("the SOCKS proxy: .*; trying again")
    proxy.restart()
    broker.wait()
    transfer_job.assert_added(tunnel_federation, 8 * MB, 2)
