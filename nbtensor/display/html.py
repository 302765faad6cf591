"""The pieces that every card is built from.

Jupyter strips `<style>`, scripts, inline `<svg>` and CSS variables from an untrusted notebook, so
these use only inline styles that it keeps, and set neither a text colour nor an opaque background.
A parameter whose name ends in `text` is escaped here; any other string is HTML already.
"""

import base64
import html
import io
from collections.abc import Sequence
from typing import Any

from nbtensor.display import palette

SANS = "font-family:system-ui,sans-serif"
MONO = "font-family:Menlo,Consolas,monospace"


def escape(text: object) -> str:
    """`text` made safe as the content of an element or of a quoted attribute."""
    return html.escape(str(text))


def card(header: str, body: str, *, wide: bool = False, alarm: bool = False) -> str:
    """A frame round a `header` row and a padded body. It hugs its content unless `wide`."""
    border = palette.ALARM if alarm else palette.BORDER
    # The two `ignore` classes keep MathJax from typesetting a name such as `$x$`.
    return (
        f'<div class="nbt-card mathjax_ignore tex2jax_ignore" style="'
        f"display:{'block' if wide else 'inline-block'};box-sizing:border-box;max-width:100%;"
        f"vertical-align:top;border:1px solid {border};border-radius:8px;{SANS};font-size:12px;"
        f'line-height:16px">{header}<div style="padding:12px;overflow-x:auto">{body}</div></div>'
    )


def header(*parts: str, aside: str = "") -> str:
    """A card's first row: a `title` and badges, then `aside` at the right."""
    if aside:
        parts = (*parts, f'<span style="margin-left:auto;padding-left:12px">{aside}</span>')
    return (
        '<div style="display:flex;flex-wrap:wrap;align-items:center;gap:6px;padding:8px 12px;'
        f'border-bottom:1px solid {palette.DIVIDER}">{"".join(parts)}</div>'
    )


def title(name_text: str, text: str = "") -> str:
    """A bold name, and after it a shape or a formula."""
    rest = f" {escape(text)}" if text else ""
    return (
        f'<span style="{MONO};font-size:13px;margin-right:4px;overflow-wrap:break-word;'
        f'min-width:0"><b>{escape(name_text)}</b>{rest}</span>'
    )


def badge(text: str, colour: str | None = None, *, filled: bool = True) -> str:
    """A small label: grey, or ringed in `colour`."""
    return _badge(escape(text), colour, filled)


def alarm_badge(text: str) -> str:
    """A red badge that names what is wrong, such as `1 NaN`."""
    return _badge(f"<b>{escape(text)}</b>", palette.ALARM, True)


def device_badge(device: object) -> str:
    """A hollow circle for the CPU, a filled square on green for a GPU."""
    if str(device).startswith("cpu"):  # MXNet has cpu(1) and cpu_shared(0)
        colour, filled = palette.BORDER, False
        mark = f"width:5px;height:5px;border:1px solid {palette.GREY};border-radius:4px"
    else:
        colour, filled = palette.GPU, True
        mark = f"width:7px;height:7px;border-radius:1px;background:{palette.GPU}"
    icon = f'<span style="display:inline-block;margin-right:5px;{mark}"></span>'
    return _badge(icon + escape(device), colour, filled)


def note(text: str) -> str:
    """Muted words: a caption, or what was left out."""
    return f'<span style="font-size:11px;opacity:{palette.MUTED}">{escape(text)}</span>'


def muted(text: object) -> str:
    """Muted words of the same size as those round them."""
    return f'<span style="opacity:{palette.MUTED}">{escape(text)}</span>'


def code(text: str) -> str:
    """Numbers or code among words."""
    return f'<span style="{MONO}">{escape(text)}</span>'


def row(*blocks: str, gap: int = 16, align: str = "flex-start") -> str:
    """Blocks side by side, wrapping where the cell is narrow."""
    return (
        f'<div style="display:flex;flex-wrap:wrap;align-items:{align};gap:12px {gap}px">'
        f"{''.join(blocks)}</div>"
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of HTML cells, flush left and with no rules."""
    cell = '<td style="padding:2px 14px 2px 0;text-align:left;white-space:nowrap">{}</td>'
    body = "".join(
        f'<tr style="background:transparent">{"".join(map(cell.format, row))}</tr>' for row in rows
    )
    return f'<table style="border-collapse:collapse;margin:0;font-size:12px">{body}</table>'


def svg_image(svg: str, width: float, height: float, alt_text: str, style: str = "") -> str:
    """An SVG document as an image. It cannot see the theme, so keep its words in HTML."""
    return _image("image/svg+xml", svg.encode(), width, height, alt_text, style)


def png_image(png: bytes, width: float, height: float, alt_text: str, style: str = "") -> str:
    """A PNG file's bytes as an image."""
    return _image("image/png", png, width, height, alt_text, style)


def png_bytes(image: Any, level: int, **options: Any) -> bytes:
    """A Pillow image as a PNG file, compressed at `level` from 0 to 9."""
    file = io.BytesIO()
    image.save(file, "png", compress_level=level, **options)
    return file.getvalue()


def _image(mime: str, data: bytes, width: float, height: float, alt_text: str, style: str) -> str:
    return (
        f'<img src="data:{mime};base64,{base64.b64encode(data).decode()}" '
        f'width="{width:g}" height="{height:g}" alt="{escape(alt_text)}" '
        f'style="display:block;margin:0{";" if style else ""}{style}">'
    )


def _badge(content: str, colour: str | None, filled: bool) -> str:
    if colour is None:
        look = f"padding:1px 6px;background:{palette.BADGE}"
    else:
        look = f"padding:0 5px;border:1px solid {colour}"
        if filled:
            look += f";background:{palette.translucent(colour, 0.22)}"
    return (
        f'<span style="{MONO};font-size:11px;white-space:nowrap;border-radius:4px;{look}">'
        f"{content}</span>"
    )
