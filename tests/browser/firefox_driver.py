"""An ordinary Firefox, over WebDriver BiDi. Playwright needs a build of its own."""

import json
import subprocess
import time
from contextlib import closing, contextmanager, suppress

import websocket
from lab_driver import PATIENCE

READY = """async (element) => {
  const place = () => JSON.stringify(element.getBoundingClientRect());
  const before = place();
  await new Promise((done) => setTimeout(done, 300));
  const { x, y, width, height } = element.getBoundingClientRect();
  const hit = document.elementFromPoint(x + width / 2, y + height / 2);
  return place() === before && element.contains(hit) && element;
}"""


def eventually(attempt, what):
    deadline = time.monotonic() + 2 * PATIENCE
    while not (found := attempt()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}"
        time.sleep(0.2)
    return found


@contextmanager
def firefox_tab(program, profile):
    def address():
        with suppress(OSError, ValueError):
            server = json.loads((profile / "WebDriverBiDiServer.json").read_text())
            return f"ws://{server['ws_host']}:{server['ws_port']}/session"

    profile.mkdir()
    command = [program, "--headless", "--profile", profile, "--remote-debugging-port=0"]
    with subprocess.Popen([*command, "about:blank"], stderr=subprocess.DEVNULL) as process:
        try:
            url = eventually(address, "Firefox to start")
            with closing(websocket.create_connection(url, PATIENCE, suppress_origin=True)) as line:
                yield Tab(line)
        finally:
            process.terminate()


class Tab:
    def __init__(self, line):
        self.line = line
        self.ask("session.new", capabilities={})
        self.context = self.ask("browsingContext.create", type="tab")["context"]

    def ask(self, method, **params):
        self.line.send(json.dumps({"id": 1, "method": method, "params": params}))
        reply = json.loads(self.line.recv())
        assert reply["type"] == "success", reply
        return reply["result"]

    def visit(self, url, viewport):
        self.ask("browsingContext.setViewport", context=self.context, viewport=viewport)
        self.ask("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def wait_for(self, expression):
        """The first result that is true or an element. An error counts as "not yet"."""

        def attempt():
            options = {"target": {"context": self.context}, "awaitPromise": True}
            found = self.ask("script.evaluate", expression=expression, **options).get("result", {})
            return found.get("value") and found

        return eventually(attempt, expression)

    def click(self, expression):
        """Click an element once it is in sight and has stopped moving, as Playwright does."""
        found = self.wait_for(f"({READY})({expression})")
        element = {"type": "element", "element": {"sharedId": found["sharedId"]}}
        press = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._perform("pointer", {"type": "pointerMove", "x": 0, "y": 0, "origin": element}, *press)

    def press(self, key):
        self._perform("key", *({"type": kind, "value": key} for kind in ("keyDown", "keyUp")))

    def _perform(self, kind, *actions):
        source = {"type": kind, "id": kind, "actions": actions}
        self.ask("input.performActions", context=self.context, actions=[source])
