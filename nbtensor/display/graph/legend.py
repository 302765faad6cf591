"""What the colours and lines of a graph's picture mean."""

from nbtensor.display import html, numbers, palette
from nbtensor.display.graph.boxes import LOOKS
from nbtensor.display.graph.heat import CAPTIONS, COLOURS, written
from nbtensor.display.graph.moments import Mode
from nbtensor.display.graph.panels import FAILED, FREED, NO_GRADIENT
from nbtensor.display.graph.picture import Picture

_MOST_PLACES = 12


def legend_html(picture: Picture, mode: Mode, measure: str = "") -> str:
    faces = [box.face for box in picture.outline.boxes]
    keys = [_look(look) for look in LOOKS if any(face.look == look for face in faces)]
    if any(link.orders for link in picture.outline.links):
        dashes = f"width:18px;border-top:1.5px dashed {palette.LOSS}"
        keys.append(_entry(f'<span style="{dashes}"></span>', "control dependency"))
    places = list(picture.faces.placement.places.values())
    keys += [_key(place.name, place.colour) for place in places[:_MOST_PLACES]]
    if len(places) > _MOST_PLACES:
        keys.append(html.note(f"and {len(places) - _MOST_PLACES:,} more"))
    if any(link.transfer for link in picture.outline.links):
        keys.append(_line("transfer, with its size", palette.TRANSFER, 3))
    if {face.value for face in faces} - {None, FREED, FAILED}:
        keys.append(_key("value", palette.POSITIVE, palette.NEGATIVE))
    gradients = {face.gradient.text for face in faces if face.gradient}
    waiting = not picture.survey.shows_gradients and mode is Mode.OVERVIEW
    if gradients - {NO_GRADIENT.text} or (gradients and mode is Mode.BACKWARD):
        keys.append(_key("gradient", palette.GRADIENT))
    if mode is not Mode.OVERVIEW:
        colour = palette.GRADIENT if mode is Mode.BACKWARD else palette.LOSS
        keys += [_line("this step", colour, 3), _line("done", colour, 1)]
        keys += [_line("not reached", palette.GREY, 1), _dash("not known yet")]
    elif NO_GRADIENT.text in gradients:
        keys.append(_dash("no gradient until backward()" if waiting else "no gradient"))
    if measure:
        keys.append(_scale(picture, measure))
    elif any(face.bar is not None for face in faces) and not waiting:
        keys.append(_line("gradient size, log scale", palette.GRADIENT, 4))
    return "".join([*keys, *map(html.note, picture.outline.notes)])


def _scale(picture: Picture, measure: str) -> str:
    ends = picture.heat.range(measure)
    if ends is None:
        needs = "times" if measure == "time" else f"{measure} sizes"
        return html.note(f"No {needs} are known. record(keep=True) keeps them.")
    pale, deep = (palette.translucent(COLOURS[measure], alpha) for alpha in (0.06, 0.55))
    ramp = (
        f"width:48px;height:10px;border-radius:2px;background:linear-gradient(90deg,{pale},{deep})"
    )
    low, high = (written(measure, end) for end in ends)
    return _entry(
        f'<span style="{ramp}"></span>', f"{CAPTIONS[measure]}, {low} to {high}, log scale"
    )


def _key(text: str, *colours: str) -> str:
    swatches = "".join(
        '<span style="width:10px;height:10px;border-radius:2px;'
        f'background:{palette.translucent(colour, 0.4)}"></span>'
        for colour in colours
    )
    return _entry(swatches, text)


def _look(look: str) -> str:
    colour = LOOKS[look]
    border = {"placeholder": "1px dashed", "variable": "1px solid", "update": "2px solid"}[look]
    fill = palette.translucent(colour, 0 if look == "update" else 0.14)
    box = f"width:14px;height:9px;border-radius:3px;border:{border} {colour};background:{fill}"
    return _entry(f'<span style="{box}"></span>', look)


def _line(text: str, colour: str, weight: int) -> str:
    look = f"width:16px;height:{weight}px;border-radius:2px;background:{colour}"
    return _entry(f'<span style="{look}"></span>', text)


def _dash(text: str) -> str:
    return _entry(html.badge(numbers.MISSING), text)


def _entry(mark: str, text: str) -> str:
    return (
        f'<span style="display:flex;align-items:center;gap:2px">{mark}'
        f'<span style="margin-left:4px">{html.note(text)}</span></span>'
    )
