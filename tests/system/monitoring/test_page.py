"""The page in a real browser. Its screenshots are saved in tmp_path."""

import contextlib

import numpy as np
import pytest

from support.browser import Browser
from support.sites import start_sites
from support.web import start_ready_broker

pytestmark = pytest.mark.deploy

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


@pytest.fixture
def browser(processes, reserve_port):
    with contextlib.closing(Browser(processes, reserve_port())) as opened:
        yield opened


def test_page_tracks_job_and_escapes_markup(federation, browser, fedmq, tmp_path):
    broker = start_ready_broker(federation)
    browser.open(fedmq("page", federation.directory).stdout.strip())
    browser.wait_for_text("#empty", "No jobs")

    federation.write_model({"w": np.zeros(3, np.float32)})
    federation.run_admin("submit", federation.write_job(rounds=3))
    before = f"""
        if site == "b":
            task.fail({MARKUP!r})
            continue
        if site == "a":
            task.reply(task.params, weight=1, metrics={{{MARKUP!r}: task.round * 1e307}})
            continue
        if task.round == 3:
            wait_for_file("go")
    """
    start_sites(federation, "abc", before)
    browser.wait_for_text("#task h2", "Round 3")
    browser.wait_for_text("#bottleneck", "Waiting for c, in training")
    assert browser.get_texts("#curves h2") == ["loss", MARKUP]
    assert browser.get_texts("#curves .chip")[0] == "train 4"
    assert browser.get_texts("#sites tr:first-child td:last-child") == [f"round 3: {MARKUP}"]
    assert browser.get_texts("main img, main script") == []
    assert browser.run_script("return document.title") == "job · fedmq"
    for name, width, scheme in ("wide", 1280, "light"), ("narrow", 400, "dark"):
        browser.save_screenshot(tmp_path / f"{name}.png", width, 1200, scheme)
        assert browser.run_script("return document.documentElement.scrollWidth") <= width

    (tmp_path / "go").touch()
    browser.wait_for_text("#heading", "finished")
    browser.wait_for_text("#bottleneck", "Delayed by c: ")
    browser.click("#tasks button:last-child")
    browser.wait_for_text("#task header", "Round 1 · train2 of 3 accepted")
    browser.type_text("#filter", "C")
    browser.wait_for_text("#sites tr:only-child td:first-child", "c")
    assert browser.get_console_messages() == []  # an external asset would log one

    broker.stop(0)
    browser.wait_for_text("#offline", "is not responding")


def test_page_prompts_for_token(federation, browser):
    start_ready_broker(federation)
    browser.open(f"http://127.0.0.1:{federation.port + 2}/")
    browser.wait_for_text("#login", "requires a token")
    browser.type_text("#token", "a-wrong-token\n")
    browser.wait_for_text("#invalid-token", "Invalid token")
    browser.type_text("#token", (federation.directory / "http.token").read_text() + "\n")
    browser.wait_for_text("#empty", "No jobs")
    assert browser.get_texts("#login") == []
