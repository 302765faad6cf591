"""The explorer's answers, worked out in advance for a file that has no kernel to ask."""

from typing import Any

from nbtensor.display.graph.explorer import Explorer, Json
from nbtensor.display.graph.heat import COLOURS
from nbtensor.display.graph.moments import Mode, Moment, item_at
from nbtensor.display.graph.parts import Part

MOST_STEPS = 1200  # of each pass; a longer one keeps its beginning and its end
MOST_TURNS = 200  # of each loop, evenly spread
MOST_CARDS = 120


def archive(explorer: Explorer) -> Json:
    """Tables of [step or turn, reply]. Replies name their texts by number, as most recur."""
    picture, texts = explorer.first, dict[str, int]()

    def packed(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: v if k in ("state", "tabs") else packed(v) for k, v in value.items()}
        if isinstance(value, list):
            return [packed(each) for each in value]
        return str(texts.setdefault(value, len(texts))) if isinstance(value, str) else value

    tables: dict[str, list[Any]] = {}
    for mode in (Mode.FORWARD, Mode.BACKWARD):
        numbers = list(range(len(picture.passes.steps(mode)) + 1))
        numbers[MOST_STEPS // 2 : -MOST_STEPS // 2] = []
        moments = (picture.passes.moment(mode, number) for number in numbers)
        tables[mode.value] = [[m.number, packed(explorer.reply(picture, m))] for m in moments]
    overviews = [explorer.start]
    loops: list[Part | None] = [*explorer.loops(picture)] or [None]
    for loop in loops:
        trend = loop and explorer.trend(loop, explorer.start)[0]
        last = len(trend.norms) - 1 if trend else 0
        turns = sorted({round(i * last / (MOST_TURNS - 1)) for i in range(MOST_TURNS)})
        at = {
            t: Moment(turn_of={**explorer.start.turn_of, **({loop: t} if loop else {})})
            for t in turns
        }
        overviews += at.values()
        key = loop.number if loop else "null"
        for measure in ("", *COLOURS):
            tables[f"overview {key} {measure}"] = [
                [t, packed(explorer.reply(picture, m, measure, loop))] for t, m in at.items()
            ]
        for mode in (Mode.FORWARD, Mode.BACKWARD) if loop else ():
            places = {t: loop and explorer.place_of_turn(loop, m, mode) for t, m in at.items()}
            tables[f"seek {key} {mode.value}"] = [
                [t, picture.passes.number_of(mode, place or 0)] for t, place in places.items()
            ]
    operations = explorer.survey.operations
    shown = (item_at(unit, m, operations) for m in overviews for unit in picture.folding.units)
    items = list(dict.fromkeys(item for item in shown if item))[:MOST_CARDS]
    cards = {item.number: explorer.answer({"card": item.number}) for item in items}
    return {"opening": explorer.opening(), "tables": tables, "texts": list(texts), "cards": cards}
