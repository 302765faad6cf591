"""What the widgets of all views share."""

import uuid
from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

Message = dict[str, Any]
Answer = Callable[[Message], tuple[Message, list[bytes]]]  # a reply, and its buffers


class ViewWidget(anywidget.AnyWidget):
    """A view where it is displayed, and in place of any static picture of class `host`."""

    host = traitlets.Unicode().tag(sync=True)
    ident = traitlets.Unicode().tag(sync=True)  # anywidget hides `model_id` from widgets/late.js
    text = traitlets.Unicode()

    def __init__(self, **traits: Any) -> None:
        ident = uuid.uuid4().hex
        super().__init__(model_id=ident, ident=ident, **traits)

    def answer_with(self, answer: Answer, excuse: str) -> None:
        """Reply to each question of widgets/asking.js. If that fails, send `excuse` and why."""

        def reply(widget: ViewWidget, question: Message, _: object) -> None:
            try:
                message, buffers = answer(question)
            except Exception as error:  # the browser waits for a reply, and a traceback has no cell
                message, buffers = {"error": f"{excuse}: {error!r}"}, []
            widget.send(message | {"id": question.get("id")}, buffers)

        self.on_msg(reply)

    def discard(self) -> None:
        """Close it, and also its layout: that is a widget too, which would stay open for ever."""
        self.layout.close()
        self.close()

    def __repr__(self) -> str:
        return self.text  # the default holds an address, which differs on every run
