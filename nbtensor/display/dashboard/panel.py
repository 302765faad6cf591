"""A panel's frame, heading and legend. No content can change their height."""

from nbtensor.display import html, palette

CHART_HEIGHT = 212
HEADING_HEIGHT = 24

CLIPPED = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis;min-width:0"


def heading(name_text: str, note_text: str = "", *aside: str, tools: str = "") -> str:
    """A bold name, a note and `tools`, then as much of `aside` as there is room for."""
    # What does not fit wraps on to a second line, which is hidden.
    # The empty span holds the first line, so that even the first part can go.
    return (
        f'<div style="display:flex;gap:12px;height:18px;overflow:hidden;'
        f'margin-bottom:{HEADING_HEIGHT - 18}px">'
        f'<span style="{CLIPPED}" title="{html.escape(f"{name_text} {note_text}".strip())}">'
        f'<b style="margin-right:3px">{html.escape(name_text)}</b> {html.note(note_text)}</span>'
        f'{tools}<span style="display:flex;flex:1 1 0px;flex-wrap:wrap;justify-content:flex-end;'
        f'gap:12px;white-space:nowrap;min-width:0"><span style="height:18px;margin-right:-12px">'
        f"</span>{''.join(aside)}</span></div>"
    )


def key(mark: str, text: str) -> str:
    """One entry of a legend."""
    return f'<span style="font-size:11px">{mark} {html.note(text)}</span>'


def line_mark(colour: str = "", kind: str = "solid") -> str:
    """A stroke. A border with no colour takes that of the text."""
    return _mark(f"width:14px;border-top:2px {kind} {colour}".rstrip())


def band_mark(colour: str) -> str:
    return _mark(f"width:14px;height:8px;background:{colour}")


def dot_mark(colour: str) -> str:
    return _mark(f"width:6px;height:6px;border-radius:3px;background:{colour}")


DIAMOND_MARK = "◆"


def figure(value_text: str, unit_text: str = "") -> str:
    """A number to read first, and its unit."""
    value = f'<b style="{html.MONO}">{html.escape(value_text)}</b>'
    return f"<span>{value} {html.note(unit_text)}</span>" if unit_text else value


def message(text: str, height: int | None = CHART_HEIGHT) -> str:
    """Words in place of a chart. With no `height`, it fills what the heading leaves of its cell."""
    size = f"{height}px" if height else f"calc(100% - {HEADING_HEIGHT}px);min-height:32px"
    return (
        f'<div style="display:flex;align-items:center;justify-content:center;border-radius:6px;'
        f'height:{size};background:{palette.ZERO}">{html.note(text)}</div>'
    )


def card(rows: list[str], *, alarm: bool = False) -> list[str]:
    """The frame round some rows. They stay apart, so that only those that change are sent."""
    # The two `ignore` classes keep MathJax from typesetting a name such as `$x$`.
    opening = (
        '<div class="nbt-card nbt-dashboard mathjax_ignore tex2jax_ignore" style="'
        "box-sizing:border-box;width:100%;max-width:1100px;overflow:hidden;border-radius:8px;"
        f"border:1px solid {palette.ALARM if alarm else palette.BORDER};{html.SANS};"
        'font-size:12px;line-height:16px">'
    )
    return [opening, *rows, "</div>"]


def row(*cells: str) -> str:
    # Each cell has a rule above and to its left; those on the row's edge slide out of sight.
    return f'<div style="display:flex;flex-wrap:wrap;margin-left:-1px">{"".join(cells)}</div>'


def cell(content: str, flex: str = "1 1 0px", name: str = "panel") -> str:
    rule = f"1px solid {palette.DIVIDER}"
    return (
        f'<div class="nbt-{name}" style="flex:{flex};min-width:0;box-sizing:border-box;'
        f'padding:10px 12px 8px;overflow:hidden;border-top:{rule};border-left:{rule}">'
        f"{content}</div>"
    )


def _mark(style: str) -> str:
    return (
        f'<span style="display:inline-block;vertical-align:middle;margin-right:2px;{style}"></span>'
    )
