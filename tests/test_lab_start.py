import json
import socket
from types import SimpleNamespace

import lab_start
import pytest


def test_the_wait_outlasts_a_half_written_file_and_a_port_that_is_not_yet_open(tmp_path):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        info = {"hostname": "127.0.0.1", "port": port.getsockname()[1]}
        path = tmp_path / "jpserver-1.json"
        stages = [
            lambda: None,
            lambda: path.write_text(json.dumps(info)[:9]),
            lambda: path.write_text(json.dumps(info)),
            port.listen,
        ]

        def poll():  # the server gets one stage further each time that it is looked at
            stages.pop(0)()

        found = lab_start.wait_until_listening(SimpleNamespace(poll=poll), tmp_path, log=None)
    assert found == info and not stages


def test_a_server_that_has_ended_is_reported_with_its_log(tmp_path):
    log = tmp_path / "log"
    log.write_text("no such option")
    with pytest.raises(RuntimeError, match="did not start:\nno such option"):
        lab_start.wait_until_listening(SimpleNamespace(poll=lambda: 1), tmp_path, log)
