"""What a click on a box shows: its card, its gradient and its line of code."""

from nbtensor.display import html, numbers, palette
from nbtensor.display.card import Card, card_html
from nbtensor.display.graph import wording
from nbtensor.display.graph.findings import source_html
from nbtensor.display.graph.heat import written
from nbtensor.display.graph.items import Item
from nbtensor.display.graph.quantities import COPY_BYTES
from nbtensor.display.graph.survey import Survey
from nbtensor.display.graph.visits import DEEPEST_SCOPE
from nbtensor.graph.scopes import Scope


def details_html(survey: Survey, item: Item) -> str:
    source = item.site.source if item.site else None
    facts = [
        _path(survey, item.scope) if item.inputs else "",
        f"t = {', '.join(map(str, item.turns))}" if item.turns else "",
        f"on {wording.tidy(item.worker)}" if item.worker else "",
        source.place if source else "",
        f"took {written('time', item.seconds)}" if item.seconds else "",
    ]
    what = wording.word(item) if item.inputs else "parameter" if item.is_weight else "input"
    if item.path:
        what, facts[0] = item.declared.removeprefix("layer ") or what, wording.tidy(item.path)
    head = (
        f"<header><b>{html.escape(what)}</b>{html.note(' · '.join(filter(None, facts)))}</header>"
    )
    head += source_html(source, palette.GREY) if source else ""
    return f'{head}<div class="nbt-cards">{_cards(survey, item)}</div>'


def _path(survey: Survey, scope: Scope | None) -> str:
    names: list[str] = []
    while scope is not None and len(names) < DEEPEST_SCOPE:
        names.insert(0, wording.tidy(survey.models.get(scope, scope.name)))
        scope = scope.parent
    return "/".join(names)


def _cards(survey: Survey, item: Item) -> str:
    if item is survey.culprit and survey.error:
        return html.escape(survey.error)
    if item.several:
        return html.note("It has several outputs. Click one of them for its values.")
    name = wording.name(item) or wording.mention(item)
    values = item.value.summary(images=not item.is_weight) if item.value else None
    gradient = item.gradient.summary(images=False) if item.gradient else None
    notes = []
    if survey.has_values and item.size:
        known = {"value": (item.value, values), "gradient": (item.gradient, gradient)}
        for what, (quantity, summary) in list(known.items())[: 1 + item.flows]:
            if quantity is None:
                fate = "was freed" if item.inputs else "in this computation was not kept"
                notes.append(f"Its {what} {fate}; record(keep=True) keeps it.")
            elif summary is None:
                size, budget = numbers.number(quantity.norm), numbers.byte_size(COPY_BYTES)
                notes.append(f"Its {what} has norm {size}. A view keeps {budget} of numbers.")
    if gradient and not survey.ran_backward:
        notes.append("The gradient is what backward() would give. No .grad has changed.")
    about = item.shape, str(item.dtype), str(item.device)
    nbytes = item.size * item.dtype.itemsize
    if values or not survey.has_values:
        known_bytes = nbytes if values else None
        card = card_html(Card(name, *about, known_bytes, values, bool(gradient), gradient))
    elif gradient:
        card = card_html(Card(f"gradient of {name}", *about, nbytes, gradient))
    else:
        card = html.title(name, numbers.shape(item.shape)) + html.badge(str(item.dtype))
    return card + "".join(f"<div>{html.note(note)}</div>" for note in notes)
