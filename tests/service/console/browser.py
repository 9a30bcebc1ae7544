"""Headless Chromium, controlled through its debugging pipe."""

import json
import subprocess
from contextlib import contextmanager


class Browser:
    def __init__(self, process):
        self._process, self._session, self._events = process, {}, []
        target = self.send_command("Target.createTarget", url="about:blank")
        self._session = self.send_command("Target.attachToTarget", flatten=True, **target)
        self.send_command("Page.enable")
        # Wait for about:blank, so that its load event is not mistaken for that of the next page.
        while self.evaluate_script("document.readyState") != "complete":
            pass

    def send_command(self, method, **params):
        self._process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params, **self._session}).encode() + b"\0"
        )
        self._process.stdin.flush()
        while "id" not in (message := self._read_message()):
            self._events.append(message["method"])
        return message["result"]

    def evaluate_script(self, script):
        return self.send_command("Runtime.evaluate", expression=script, returnByValue=True)["result"].get(
            "value"
        )

    def open_page(self, url):
        return self._load_page("Page.navigate", url=url)

    def run_navigation_script(self, script):
        """Run a script that triggers a navigation, and return the new page's text."""
        return self._load_page("Runtime.evaluate", expression=script)

    def _load_page(self, method, **params):
        self._events.clear()
        self.send_command(method, **params)
        while "Page.loadEventFired" not in self._events:
            self._events.append(self._read_message()["method"])
        return " ".join(self.evaluate_script("document.body.innerText").split())

    def _read_message(self):
        message = bytearray()
        while (byte := self._process.stdout.read(1)) != b"\0":
            assert byte, "Chromium has exited."
            message += byte
        return json.loads(message)


@contextmanager
def start_chromium(profile_directory):
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--remote-debugging-pipe"]
    # Chromium reads file descriptor 3 and writes 4. The timeout fails the test if a page never loads.
    command = [
        "sh",
        "-c",
        'exec timeout 900 chromium "$@" 3<&0 4>&1 >/dev/null 2>&1',
        "sh",
        *flags,
        f"--user-data-dir={profile_directory}",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
