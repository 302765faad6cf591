"""The card round a graph's picture: its header, and where the findings, legend and plot go."""

from nbtensor.display import html, palette
from nbtensor.display.graph.findings import findings_html
from nbtensor.display.graph.legend import legend_html
from nbtensor.display.graph.moments import Mode
from nbtensor.display.graph.outline import Outline
from nbtensor.display.graph.picture import Picture
from nbtensor.display.graph.text import heading
from nbtensor.display.graph.trend import TITLE, Trend


def graph_html(picture: Picture, trend: Trend | None, turn: int) -> str:
    """The picture as script-free HTML."""
    outline = picture.outline
    image = picture.drawing.scene().html(f"computation graph of {heading(outline)}")
    body = (
        f"{findings_html(picture.survey)}"
        f'<div style="overflow-x:auto;overflow-y:hidden">{image}</div>'
        '<div style="display:flex;flex-wrap:wrap;align-items:center;gap:4px 16px;margin-top:4px">'
        f"{legend_html(picture, Mode.OVERVIEW)}</div>"
    )
    if trend:
        facts = f'<div style="flex:1;min-width:200px;max-width:320px">{trend.facts(turn)}</div>'
        body += (
            f'<div style="margin-top:12px;padding-top:10px;border-top:1px solid {palette.DIVIDER}">'
            f"{html.row(trend.scene(turn).html(TITLE), facts, gap=24)}</div>"
        )
    return html.card(header_html(outline), body, wide=True)


def header_html(outline: Outline) -> str:
    if outline.whole:
        return html.header(
            html.title("Graph", ""), html.badge("static"), aside=html.note(outline.count)
        )
    badges = ("scalar" if outline.shape == "()" else outline.shape, outline.dtype)
    return html.header(
        html.title(outline.name or "result", f"= {outline.formula}" if outline.formula else ""),
        *(html.badge(text) for text in badges if text),
        html.device_badge(outline.device),
        *map(html.alarm_badge, outline.alarms),
        aside=html.note(outline.count),
    )
