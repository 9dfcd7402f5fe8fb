"""Real gateways and proxies on loopback. Each function returns its process once that listens."""

import socket

from .processes import wait_until

# Matches Kuscia's gateways: routing by Host, HTTP/1.1 only, 2 MB bodies and a 60 s idle timeout.
# Other settings are nginx's defaults, so each request is buffered completely.
NGINX = """
daemon off;
master_process off;
pid {directory}/nginx.pid;
events {{}}
http {{
    access_log {directory}/access.log;
    client_body_temp_path {directory}/body;
    proxy_temp_path {directory}/proxy;
    fastcgi_temp_path {directory}/fastcgi;
    scgi_temp_path {directory}/scgi;
    uwsgi_temp_path {directory}/uwsgi;
    client_max_body_size {max_body};
    keepalive_timeout 60s;
    proxy_read_timeout 60s;
    proxy_http_version 1.1;
    proxy_set_header Connection "";
    {certificate}
    upstream tunnel {{ server 127.0.0.1:{upstream}; keepalive 32; }}
    server {{ listen 127.0.0.1:{port} default_server {ssl}; return 404; }}
    server {{
        listen 127.0.0.1:{port} {ssl};
        server_name {name};
        location {path}/ {{ proxy_pass http://tunnel; }}
        location /page/ {{ return 200 "<html>Welcome to the hospital's guest network</html>"; }}
        location /moved/ {{ return 302 /page/; }}
    }}
}}
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _start_server(processes, port, *command):
    server = processes.start(*command)
    wait_until(lambda: is_listening(port) or not server.is_running, f"{command[0]}'s port")
    assert server.is_running, server
    return server


def make_certificate(processes, directory, name="localhost"):
    """Returns the path of a new self-signed certificate. Its key has the suffix .key."""
    path = directory / f"{name}.pem"
    processes.run(
        *("openssl", "req", "-x509", "-nodes", "-days", "1"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"),
        *("-out", path, "-keyout", path.with_suffix(".key")),
    )
    return path


def start_nginx(
    processes,
    directory,
    port,
    upstream,
    *,
    name="localhost",
    path="",
    max_body="2m",
    certificate=None,
):
    directory = directory / f"nginx-{port}"
    directory.mkdir()
    tls = certificate and (
        f"ssl_certificate {certificate}; ssl_certificate_key {certificate.with_suffix('.key')};"
    )
    settings = {"port": port, "upstream": upstream, "name": name, "path": path}
    settings |= {"max_body": max_body, "certificate": tls or "", "ssl": "ssl" if tls else ""}
    (directory / "nginx.conf").write_text(NGINX.format(directory=directory, **settings))
    return _start_server(processes, port, "nginx", "-e", "stderr", "-c", directory / "nginx.conf")


def start_tinyproxy(processes, directory, port, user, password):
    path = directory / f"tinyproxy-{port}.conf"
    path.write_text(
        f"Listen 127.0.0.1\nPort {port}\nLogLevel Connect\nBasicAuth {user} {password}\n"
    )
    return _start_server(processes, port, "tinyproxy", "-d", "-c", path)


def start_microsocks(processes, port, user=None, password=None):
    credentials = ("-u", user, "-P", password) if user else ()
    return _start_server(processes, port, "microsocks", "-i", "127.0.0.1", "-p", port, *credentials)
