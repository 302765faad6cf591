"""The card round a graph's picture: what it is of, what the colours mean, what was left out."""

from nbtensor.display import html, numbers, palette
from nbtensor.display.graph.outline import Outline
from nbtensor.display.graph.panels import FREED, NO_GRADIENT
from nbtensor.display.graph.scene import Scene
from nbtensor.display.graph.text import heading


def graph_html(outline: Outline, scene: Scene) -> str:
    """The picture as script-free HTML."""
    header = html.header(
        html.title(outline.name or "result", f"= {outline.formula}" if outline.formula else ""),
        html.badge("scalar" if outline.shape == "()" else outline.shape),
        html.badge(outline.dtype),
        html.device_badge(outline.device),
        *map(html.alarm_badge, outline.alarms),
        aside=html.note(outline.count),
    )
    picture = scene.html(f"computation graph of {heading(outline)}")
    keys = [*_legend(outline), *map(html.note, outline.notes)]
    return html.card(
        header,
        f'<div style="overflow-x:auto;overflow-y:hidden">{picture}</div>'
        '<div style="display:flex;flex-wrap:wrap;align-items:center;gap:4px 16px;margin-top:12px">'
        f"{''.join(keys)}</div>",
        wide=True,
    )


def _legend(outline: Outline) -> list[str]:
    values = {box.value for box in outline.boxes} - {None, FREED}
    gradients = {box.gradient for box in outline.boxes} - {None}
    keys = []
    if values:
        keys.append(_key("value", palette.POSITIVE, palette.NEGATIVE))
    if gradients - {NO_GRADIENT}:
        keys.append(_key("gradient", palette.GRADIENT))
    if NO_GRADIENT in gradients:
        words = "no gradient" if len(gradients) > 1 else "no gradient until backward()"
        keys.append(f"<span>{html.badge(numbers.MISSING)} {html.note(words)}</span>")
    return keys


def _key(text: str, *colours: str) -> str:
    swatches = "".join(
        '<span style="width:10px;height:10px;border-radius:2px;'
        f'background:{palette.translucent(colour, 0.4)}"></span>'
        for colour in colours
    )
    return (
        f'<span style="display:flex;align-items:center;gap:2px">{swatches}'
        f'<span style="margin-left:4px">{html.note(text)}</span></span>'
    )
