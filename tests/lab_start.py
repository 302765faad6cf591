"""Wait for a Jupyter server that has just been started."""

import json
import socket
import time
from contextlib import suppress


def wait_until_listening(process, runtime, log, seconds=120):
    """What the server says of itself in the folder `runtime`, once it accepts connections.

    Jupyter logs its address, then writes that file, and only then binds the port.
    """
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        for path in runtime.glob("jpserver-*.json"):
            with suppress(json.JSONDecodeError, OSError):  # half written, or not yet bound
                info = json.loads(path.read_text())
                socket.create_connection((info["hostname"], info["port"]), seconds).close()
                return info
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
