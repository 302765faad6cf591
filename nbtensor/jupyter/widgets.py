"""The Python side of the widgets in widgets/. Importing it loads anywidget, so views do so late."""

import uuid
from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from nbtensor.jupyter import assets

Message = dict[str, Any]
Answer = Callable[[Message], tuple[Message, list[bytes]]]  # a reply, and its buffers

PIECES = 9


class ViewWidget(anywidget.AnyWidget):
    """A view where it is displayed, and in place of any static picture of class `host`."""

    host = traitlets.Unicode().tag(sync=True)
    ident = traitlets.Unicode().tag(sync=True)  # `model_id`, which anywidget hides from late.js
    still = traitlets.Unicode().tag(sync=True)  # once set, the picture that replaces the view
    text = traitlets.Unicode()

    def __init__(self, **traits: Any) -> None:
        ident = uuid.uuid4().hex
        super().__init__(model_id=ident, ident=ident, **traits)
        self.listener: Callable[[Message], None] | None = None
        self.on_msg(lambda widget, message, _: widget.listener and widget.listener(message))

    @property
    def is_open(self) -> bool:
        """marimo closes a widget's comm when the cell that made it runs again."""
        return self.comm is not None and not getattr(self.comm, "_closed", False)

    def answer_with(self, answer: Answer, failure: str) -> None:
        """Reply to widgets/shared/requests.js. If `answer` fails, send `failure` and the error."""

        def reply(question: Message) -> None:
            try:
                message, buffers = answer(question)
            except Exception as error:  # the browser waits for a reply, and a traceback has no cell
                message, buffers = {"error": f"{failure}: {error!r}"}, []
            self.send(message | {"id": question.get("id")}, buffers)

        self.listener = reply

    def retire(self, picture: Callable[[], str]) -> None:
        """Leave the static picture. A widget that is itself the output cannot just be closed."""
        if self.host or not self.is_open:
            return self.discard()
        self.listener, self.still = None, picture()

    def discard(self) -> None:
        """Close it, and also its layout: that is a widget too, which would stay open for ever."""
        self.listener = None
        self.layout.close()
        self.close()

    def __repr__(self) -> str:
        return self.text  # the default holds an address, which differs on every run


class DashboardWidget(ViewWidget):
    """Shows the frames that a `LiveOutput` draws.

    The frame is state and not a message, so a view that comes late still gets the latest one.
    Each piece of it is a trait of its own, because ipywidgets sends a trait whole: in one list,
    every point of the loss would bring the unchanged images of all the other panels with it.
    """

    _esm = assets.module("dashboard/index.js")
    _css = assets.read("dashboard/style.css")

    route = traitlets.Dict().tag(sync=True)  # how to reach the kernel; when it changes, say hello
    rescue = traitlets.Dict().tag(sync=True)  # the picture, for a page that has lost the output
    cell = traitlets.Unicode().tag(sync=True)  # the id of the one that holds the picture
    lasting = traitlets.Bool().tag(sync=True)  # if the picture is cleared, it is to come back
    piece0, piece1, piece2, piece3, piece4, piece5, piece6, piece7, piece8 = (
        traitlets.Unicode().tag(sync=True) for _ in range(PIECES)
    )

    def __init__(self, pieces: list[str], **traits: Any) -> None:
        super().__init__(**_named(pieces), **traits)

    def show(self, pieces: list[str]) -> None:
        with self.hold_sync():
            for name, piece in _named(pieces).items():
                setattr(self, name, piece)


def _named(pieces: list[str]) -> dict[str, str]:
    padded = pieces + [""] * (PIECES - len(pieces))
    return dict(zip((f"piece{number}" for number in range(PIECES)), padded, strict=True))


class ExplorerWidget(ViewWidget):
    _esm = assets.module("explorer/index.js")
    _css = assets.read("explorer/style.css")

    opening = traitlets.Dict().tag(sync=True)  # the first view, so that it needs no idle kernel


class InspectorWidget(ViewWidget):
    _esm = assets.module("inspector/index.js")
    _css = assets.read("inspector/style.css")

    picture = traitlets.Unicode().tag(sync=True)  # shown until the kernel first answers
    metadata = traitlets.Dict().tag(sync=True)
    names = traitlets.List(traitlets.Unicode()).tag(sync=True)
