"""Headless Chromium, driven through chromedriver by the WebDriver protocol."""

import base64
import contextlib
import http.client
import json

from .processes import wait_until

# Chromium's sandbox does not run as root. Name resolution is off, so only loopback is reachable.
CHROMIUM_ARGUMENTS = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, processes, port):
        processes.start("chromedriver", f"--port={port}").wait_for_output("started successfully")
        self._port = port
        self._session = "/session"
        capabilities = {"goog:chromeOptions": {"args": CHROMIUM_ARGUMENTS}}
        self._session += (
            "/" + self._send_command("", capabilities={"alwaysMatch": capabilities})["sessionId"]
        )

    def _send_command(self, path, method="POST", **fields):
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        with contextlib.closing(connection):
            body = json.dumps(fields) if method == "POST" else None
            connection.request(method, self._session + path, body)
            response = connection.getresponse()
            value = json.load(response)["value"]
        assert response.status == 200, value
        return value

    def _find_element(self, selector):
        (element_id,) = self._send_command(
            "/element", using="css selector", value=selector
        ).values()
        return f"/element/{element_id}"

    def close(self):
        self._send_command("", "DELETE")

    def open(self, url):
        self._send_command("/url", url=url)

    def run_script(self, script, *arguments):
        return self._send_command("/execute/sync", script=script, args=arguments)

    def get_texts(self, selector):
        """Returns the text of each visible element that matches `selector`."""
        script = """return [...document.querySelectorAll(arguments[0])]
                    .filter(x => x.checkVisibility()).map(x => x.textContent)"""
        return self.run_script(script, selector)

    def wait_for_text(self, selector, text):
        wait_until(
            lambda: any(text in x for x in self.get_texts(selector)), f"{text!r} in {selector}"
        )

    def click(self, selector):
        self._send_command(self._find_element(selector) + "/click")

    def type_text(self, selector, text):
        self._send_command(self._find_element(selector) + "/clear")
        self._send_command(self._find_element(selector) + "/value", text=text)

    def get_console_messages(self):
        """Returns the console's errors and warnings since the last call."""
        return [entry["message"] for entry in self._send_command("/se/log", type="browser")]

    def save_screenshot(self, path, width, height, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self._send_command(
            "/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=size
        )
        self._send_command("/goog/cdp/execute", cmd="Emulation.setEmulatedMedia", params=media)
        path.write_bytes(base64.b64decode(self._send_command("/screenshot", "GET")))
