"""How a click reaches a kernel that is busy running a cell.

A widget's own messages wait for the cell to end. So the browser opens a second comm on a subshell,
which is a thread of its own: see widgets/dashboard/channel.js. Nothing may ever be sent on that
comm from here, as ipykernel would then route its messages to the busy shell.
"""

import weakref
from typing import Any, Protocol

from nbtensor.jupyter.shell import running_shell

TARGET = "nbtensor.control"


class Receiver(Protocol):
    def receive(self, message: object) -> None: ...


_receivers: weakref.WeakValueDictionary[str, Receiver] = weakref.WeakValueDictionary()
_subshell: str | None = None  # a page that is loaded again uses the one that its forerunner made


def listen(name: str, receiver: Receiver) -> dict[str, Any]:
    """Pass on what comes for `name`. Returns what the browser must know to send it."""
    _receivers[name] = receiver
    kernel = _kernel()
    if not has_subshells():
        return {"name": name}
    kernel.comm_manager.register_target(TARGET, _opened)
    return {"name": name, "target": TARGET, "subshell": _subshell}


def has_subshells() -> bool:
    return "kernel subshells" in getattr(_kernel(), "kernel_info", {}).get("supported_features", ())


def running_cell() -> str | None:
    """The notebook's id for the cell that is running, where the front end tells it."""
    get_parent: Any = getattr(_kernel(), "get_parent", dict)
    metadata = get_parent().get("metadata", {})
    return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")


def _kernel() -> Any:
    return getattr(running_shell(), "kernel", None)


def _opened(comm: Any, opening: dict[str, Any]) -> None:
    global _subshell
    _subshell = opening["header"].get("subshell_id")
    name = str(opening["content"]["data"].get("name"))

    def deliver(message: dict[str, Any]) -> None:
        if receiver := _receivers.get(name):
            receiver.receive(message["content"]["data"])

    comm.on_msg(deliver)
