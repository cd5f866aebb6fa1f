"""A headless Firefox, driven through its own Marionette protocol. Playwright needs commands that Debian's lacks."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager

from support.project import eventually

_PREFERENCES = {
    "marionette.port": 0,
    # No name is looked up, so whatever the rest has missed reaches no other machine.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.update.enabled": False,
    "browser.region.network.url": "",
    "browser.newtabpage.enabled": False,
    "browser.startup.page": 0,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
}
_KEYS = {"Enter": "\ue007", "Escape": "\ue00c", "ArrowLeft": "\ue012", "End": "\ue010"}


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.send("WebDriver:NewSession", timeouts={"implicit": 30_000})
        self.send("WebDriver:SetWindowRect", width=1280, height=800)

    def send(self, command, **parameters):
        body = json.dumps([0, 0, command, parameters]).encode()
        self._stream.write(b"%d:%s" % (len(body), body))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result.get("value") if isinstance(result, dict) else result

    def _receive(self):
        length = b""
        while (byte := self._stream.read(1)) != b":":
            assert byte, "Firefox has hung up"
            length += byte
        return json.loads(self._stream.read(int(length)))

    def goto(self, url):
        self.send("WebDriver:Navigate", url=url)

    def evaluate(self, expression):
        return self.send("WebDriver:ExecuteScript", script=f"return {expression}", args=[])

    def click(self, selector):
        [element] = self.send("WebDriver:FindElement", using="css selector", value=selector).values()
        self.send("WebDriver:ElementClick", id=element)

    def press(self, *keys):
        strokes = [{"type": kind, "value": _KEYS.get(key, key)} for key in keys for kind in ("keyDown", "keyUp")]
        self.send("WebDriver:PerformActions", actions=[{"type": "key", "id": "keyboard", "actions": strokes}])

    def expect(self, expression, value):
        assert eventually(lambda: self.evaluate(expression) == value, 30), (expression, self.evaluate(expression))

    def shows(self, selector, text=""):
        texts = f"[...document.querySelectorAll({json.dumps(selector)})].map((each) => each.textContent)"
        found = eventually(lambda: any(text in each for each in self.evaluate(texts)), 30)
        assert found, (selector, self.evaluate(texts))


@contextmanager
def firefox(executable, profile):
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    variables = {"HOME": str(profile), "MOZ_CRASHREPORTER_DISABLE": "1", "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}
    command = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile]
    port = profile / "MarionetteActivePort"
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            assert eventually(lambda: port.exists() and port.read_text(), 120), "Firefox did not start"
            address = ("127.0.0.1", int(port.read_text()))
            with socket.create_connection(address, timeout=120) as connection, connection.makefile("rwb") as stream:
                yield Firefox(stream)
        finally:
            process.terminate()
