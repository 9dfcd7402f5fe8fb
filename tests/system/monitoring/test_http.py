"""Probes, metrics, the token and JSON logs."""

import json
import signal
import socket
import stat

import numpy as np
import pytest

from support import FEDMQ, wait_until
from support.sites import start_sites
from support.web import http_get, scrape_metrics, start_ready_broker

MODEL = {"w": np.zeros(3, np.float32)}
TOKEN = "correct-horse-battery-staple"


def format_job_series(name, **labels):
    extra_labels = "".join(f',{label}="{value}"' for label, value in labels.items())
    return f'fedmq_job_{name}{{job_name="job"{extra_labels}}}'


def test_metrics_track_job_and_omit_site_data(federation, tmp_path):
    federation.write_model(MODEL)
    start_ready_broker(federation, federation.write_job(rounds=3))
    before = """
        if (site, task.round) == ("b", 1):
            task.fail("private cause")
            continue
        if (site, task.round) == ("c", 3):
            wait_for_file("go")
    """
    start_sites(federation, "abc", before)
    expected_in_round_3 = {
        format_job_series("state", state="running"): 1,
        format_job_series("round"): 2,
        format_job_series("planned_rounds"): 3,
        format_job_series("sites", phase="training"): 1,
        format_job_series("sites", phase="idle"): 2,
        format_job_series("results_total", result="accepted"): 7,
        format_job_series("results_total", result="failed"): 1,
        format_job_series("task_duration_seconds_count"): 2,
        format_job_series("task_duration_seconds_bucket", le="+Inf"): 2,
    }
    wait_until(lambda: expected_in_round_3.items() <= scrape_metrics(federation).items(), "round 3")
    wait_until(lambda: scrape_metrics(federation)[format_job_series("open_task_seconds")] > 0.2)
    text = http_get(federation, "/metrics").text
    assert not any(secret in text for secret in ('"b"', "private", "loss"))

    (tmp_path / "go").touch()
    wait_until(
        lambda: format_job_series("state", state="finished") in scrape_metrics(federation),
        "the finished state",
    )
    final_metrics = scrape_metrics(federation)
    assert (
        final_metrics[format_job_series("saved_round")]
        == final_metrics[format_job_series("sites", phase="gone")]
        == 3
    )
    assert final_metrics[format_job_series("site_seconds_total", phase="training")] > 0.2
    history_seconds = sum(line["seconds"] for line in federation.read_history())
    assert final_metrics[format_job_series("task_duration_seconds_sum")] == pytest.approx(
        history_seconds, abs=0.5
    )

    federation.run_admin("delete", "job")
    wait_until(
        lambda: "job_name" not in http_get(federation, "/metrics").text,
        "the removal of the job's series",
    )


def test_data_endpoints_require_token_and_probes_do_not(federation):
    start_ready_broker(federation)
    for path, status in {"/view": 401, "/metrics": 401, "/healthz": 200, "/readyz": 200}.items():
        assert http_get(federation, path, Authorization=None, Host="localhost").status == status
        assert http_get(federation, path).status == 200
    assert http_get(federation, "/metrics", "POST").status == 405
    assert http_get(federation, "/../broker.key").status == 404
    assert http_get(federation, "/healthz", "HEAD").status == 200


def test_http_port_defaults_to_loopback(federation):
    (federation.directory / "broker.yaml").write_text(f'listen: "*:{federation.port}"\n')
    start_ready_broker(federation)
    with pytest.raises(ConnectionRefusedError):
        http_get(federation, "/healthz", host="127.0.0.2")


@pytest.mark.parametrize("public", [False, True])
def test_creates_missing_token_with_mode_0600_and_no_newline(federation, public):
    federation.configure(http=f"*:{federation.port + 2}", public_metrics=public)
    path = federation.directory / "http.token"
    path.unlink()
    broker = start_ready_broker(federation)
    token = path.read_text()
    assert token.isalnum() and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert http_get(federation, "/healthz", host="127.0.0.2", Authorization=None).status == 200
    assert http_get(federation, "/metrics", Authorization=None).status == (200 if public else 401)
    broker.stop(0)
    assert token not in broker.stderr + broker.stdout
    start_ready_broker(federation)
    assert http_get(federation, "/metrics", Authorization=f"Bearer {token}").status == 200


def test_page_command_and_broker_on_terminal_print_url(federation, fedmq, processes):
    (federation.directory / "http.token").write_text("0123456789abcdef+&%")
    url = f"http://127.0.0.1:{federation.port + 2}/#token=0123456789abcdef%2B%26%25"
    assert fedmq("page", federation.directory).stdout == f"{url}\n"
    pty_script = "import pty, sys; pty.spawn(sys.argv[1:])"
    broker = processes.start_python(pty_script, FEDMQ, "broker", federation.directory)
    wait_until(lambda: url in broker.stdout, "the URL")


def test_existing_token_is_required_on_loopback(federation):
    (federation.directory / "http.token").write_text(f"\ufeff{TOKEN}\r\n")
    start_ready_broker(federation)
    for invalid_header in "", "Bearer ", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", TOKEN:
        assert http_get(federation, "/metrics", Authorization=invalid_header).status == 401
    valid_headers = {"Authorization": f"Bearer {TOKEN}", "Host": "proxy.example"}
    assert http_get(federation, "/metrics", **valid_headers).status == 200


@pytest.mark.parametrize("text", ["", "short\n", f"{TOKEN} {TOKEN}", "x" * 5000, None])
def test_invalid_token_file_stops_broker(federation, fedmq, text):
    path = federation.directory / "http.token"
    path.unlink()
    path.symlink_to("nowhere") if text is None else path.write_text(text)
    assert "http.token" in fedmq("broker", federation.directory, code=1).stderr


def test_reports_http_port_in_use_and_starts_with_http_off(federation, fedmq):
    with socket.create_server(("127.0.0.1", federation.port + 2)):
        message = fedmq("broker", federation.directory, code=1).stderr
        assert f":{federation.port + 2}" in message and "in use" in message
        with (federation.directory / "broker.yaml").open("a") as file:
            file.write("http: off\n")
        federation.start_broker()
        assert federation.get_status() == {"jobs": []}


@pytest.mark.parametrize(("key", "value"), [("http", 7702), ("http", "*"), ("log_format", "xml")])
def test_error_names_invalid_setting(federation, fedmq, key, value):
    federation.configure(**{key: value})
    assert f"{key} must be" in fedmq("broker", federation.directory, code=1).stderr


def test_stopping_broker_is_live_but_not_ready(federation):
    federation.write_model(MODEL)
    broker = start_ready_broker(federation, federation.write_job(min_sites=2))
    start_sites(federation, "a")["a"].signal(signal.SIGSTOP)
    federation.run_admin("abort", "job")
    broker.signal(signal.SIGTERM)  # shutdown waits for the suspended site to disconnect
    wait_until(lambda: http_get(federation, "/readyz").text == "stopping\n")
    assert http_get(federation, "/readyz").status == 503
    assert http_get(federation, "/healthz").status == 200


def test_every_log_line_is_json(federation):
    federation.write_model(MODEL)
    federation.configure(log_format="json")
    broker = federation.start_broker(federation.write_job(min_sites=1), exit_when_done=True)
    start_sites(federation, "a", r"""task.fail('a "quoted"\n\\ é'); continue""")
    lines = [json.loads(line) for line in broker.wait(1).stderr.splitlines()]
    assert all(list(line) == ["time", "level", "message"] for line in lines)
    warning = next(line["message"] for line in lines if line["level"] == "warning")
    assert warning.endswith('a "quoted"?\\ é')
    assert lines[-1]["level"] == "error" and "job job failed" in lines[-1]["message"]
