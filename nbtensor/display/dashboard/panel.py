"""A panel's heading and legend. No content can change their height."""

from nbtensor.display import html, palette

CHART_HEIGHT = 212
HEADING_HEIGHT = 24

CLIPPED = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis;min-width:0"


def heading(name_text: str, note_text: str = "", *aside: str) -> str:
    """A bold name and a note, then at the right as much of `aside` as there is room for."""
    # What does not fit wraps on to a second line, which is hidden.
    return (
        f'<div style="display:flex;gap:12px;height:18px;overflow:hidden;'
        f'margin-bottom:{HEADING_HEIGHT - 18}px">'
        f'<span style="{CLIPPED}" title="{html.escape(f"{name_text} {note_text}".strip())}">'
        f'<b style="margin-right:3px">{html.escape(name_text)}</b> {html.note(note_text)}</span>'
        '<span style="display:flex;flex:1 1 0px;flex-wrap:wrap;justify-content:flex-end;'
        f'gap:12px;white-space:nowrap">{"".join(aside)}</span></div>'
    )


def key(mark: str, text: str) -> str:
    """One entry of a legend."""
    return f'<span style="font-size:11px">{mark} {html.note(text)}</span>'


def line_mark(colour: str = "") -> str:
    """A stroke. A border with no colour takes that of the text."""
    return _mark(f"width:14px;border-top:2px solid {colour}".rstrip())


def band_mark(colour: str) -> str:
    return _mark(f"width:14px;height:8px;background:{colour}")


def dot_mark(colour: str) -> str:
    return _mark(f"width:6px;height:6px;border-radius:3px;background:{colour}")


DIAMOND_MARK = "◆"


def figure(value_text: str, unit_text: str = "") -> str:
    """A number to read first, and its unit."""
    value = f'<b style="{html.MONO}">{html.escape(value_text)}</b>'
    return f"<span>{value} {html.note(unit_text)}</span>" if unit_text else value


def message(text: str) -> str:
    """Words in place of a chart."""
    return (
        f'<div style="display:flex;align-items:center;justify-content:center;border-radius:6px;'
        f'height:{CHART_HEIGHT}px;background:{palette.ZERO}">{html.note(text)}</div>'
    )


def _mark(style: str) -> str:
    return (
        f'<span style="display:inline-block;vertical-align:middle;margin-right:2px;{style}"></span>'
    )
