"""What `show_graph` returns: a static picture, which a widget turns into the explorer."""

import uuid
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbtensor.display import guard
from nbtensor.display.explorer import Explorer, archive, png_file, svg_file
from nbtensor.io.files import PathLike, as_path, replacing
from nbtensor.jupyter import assets, front_end
from nbtensor.jupyter.shell import in_notebook

if TYPE_CHECKING:
    from nbtensor.jupyter.widgets import ExplorerWidget

# Past either limit, the oldest explorers go back to their static pictures.
KEPT_OPEN = 32
KEPT_BYTES = 256 * 2**20
WHAT = "a graph"

_open: deque["GraphView"] = deque()


class GraphView:
    """A graph as it was when `show_graph` was called. It keeps no tensor alive."""

    def __init__(self, explorer: Explorer | None, summary: str) -> None:
        self._found = explorer
        self._text = (explorer and guard.attempt(WHAT, explorer.text)) or summary
        if explorer:
            explorer.settle()
        self._host = f"nbt-host-{uuid.uuid4().hex}"
        self._hidden: ExplorerWidget | None = None  # takes the static picture over, or its place
        self._placed: ExplorerWidget | None = None  # the user's to display

    @property
    def widget(self) -> "ExplorerWidget":
        """The same view as an ordinary ipywidget."""
        if self._placed is None:
            self._placed = self._new_widget(host="")
        return self._placed

    def svg(self) -> str:
        """The first view as the text of an SVG file."""
        return svg_file(self._explorer.scenes(), self._title)

    def png(self) -> bytes:
        """The first view as the bytes of a PNG file."""
        return png_file(self._explorer.scenes())

    def dot(self) -> str:
        """The first view in Graphviz's DOT language."""
        return self._explorer.dot()

    def html(self) -> str:
        """One HTML file that steps, slides, pans and zooms with no kernel and no network."""
        answers = archive(self._explorer)
        return assets.page(self._title, "explorer", self._explorer.html(), answers)

    def save(self, path: PathLike) -> None:
        """Write an .svg, .png, .dot or .html file, as the name's ending says."""
        target = as_path(path, "save")
        writers: dict[str, Callable[[], str | bytes]] = {
            ".svg": self.svg,
            ".png": self.png,
            ".dot": self.dot,
            ".html": self.html,
        }
        if target.suffix.lower() not in writers:
            raise ValueError(
                f"save: {target.name!r} names no format. End it in {', '.join(writers)}."
            )
        content = writers[target.suffix.lower()]()
        with replacing(target) as draft:
            draft.write_bytes(content.encode() if isinstance(content, str) else content)

    def __repr__(self) -> str:
        return self._text

    def _repr_mimebundle_(self, **_: object) -> front_end.Bundle:
        return self._bundle(self._text)

    def _bundle(self, text: str) -> front_end.Bundle:
        return front_end.output(guard.bundle(WHAT, text, self._static_html), self._hidden)

    def _static_html(self) -> str | None:
        if self._found is None:
            return None
        picture = self._found.html()
        if not (self._hidden and self._hidden.is_open) and in_notebook():
            host = "" if front_end.needs_widget() else self._host
            self._hidden = guard.attempt("the explorer", lambda: self._new_widget(host))
            if self not in _open:
                _open.append(self)
            while len(_open) > KEPT_OPEN or (len(_open) > 1 and _bytes_held() > KEPT_BYTES):
                _open.popleft()._retire()
        return f'<div class="{self._host}">{picture}</div>'

    @property
    def _title(self) -> str:
        return self._text.partition("\n")[0]

    @property
    def _explorer(self) -> Explorer:
        if self._found is None:
            raise RuntimeError("This graph could not be read; show_graph's warning says why.")
        return self._found

    def _new_widget(self, host: str) -> "ExplorerWidget":
        from nbtensor.jupyter.widgets import ExplorerWidget

        widget = ExplorerWidget(host=host, opening=self._explorer.opening(), text=self._text)
        widget.answer_with(self._answer, "The graph could not be drawn")
        return widget

    def _answer(self, question: dict[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
        return self._explorer.answer(question), []

    def _retire(self) -> None:
        if self._hidden is not None:
            self._hidden.retire(self._explorer.html)
            self._hidden = None


def _bytes_held() -> int:
    snapshots = (view._explorer.snapshot for view in _open)
    return sum(x.nbytes + (x.replay.nbytes if x.replay else 0) for x in snapshots)
