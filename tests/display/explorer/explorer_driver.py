"""Asking a graph view what the browser would ask it, and reading the answers."""

import json
import re
from xml.etree import ElementTree

import nbtensor as nbt


def attached(value):
    tensor = nbt.tensor(value)
    tensor.attach_grad()
    return tensor


def lines(view):
    return [" ".join(line.split()) for line in repr(view).splitlines()]


def number(text):
    return float(text.replace("−", "-").removeprefix("norm "))


def plain(markup):
    return " ".join(re.sub("<[^>]+>", " ", markup).split())


class Driver:
    def __init__(self, view):
        self.explorer = view._explorer
        self.reply = self.explorer.opening()["reply"]

    def ask(self, **changes):
        question = json.loads(json.dumps(self.reply["state"] | changes))
        self.reply = json.loads(json.dumps(self.explorer.answer(question), allow_nan=False))
        return self

    def do(self, action, argument=None):
        return self.ask(action=[action, argument])

    def walk(self, mode):
        """Go through every step of a pass."""
        for step in range(1, self.ask(mode=mode, step=0).reply["steps"] + 1):
            yield self.ask(step=step)

    @property
    def side(self):
        return plain(self.reply["side"])

    @property
    def boxes(self):
        """For each box, its data attributes, and its words as `words`."""
        found = []
        for graphic in map(ElementTree.fromstring, self.reply["svg"]):
            for target in graphic.iterfind("rect[@data-part]"):
                data = {name.removeprefix("data-"): text for name, text in target.items()}
                found.append(data | {"words": [text.text for text in graphic.iter("text")]})
        return found

    def box(self, label):
        (found,) = (box for box in self.boxes if box["label"] == label)
        return found

    def card(self, box):
        return plain(self.explorer.answer({"card": int(box["item"])})["html"])

    def terms(self, kind):
        """The (numbers, caption) of each tile of one kind in the step's panel."""
        tiles = re.findall(
            rf"nbt-term nbt-{kind}.*?<output>(.*?)</output>(.*?)</div>", self.reply["side"]
        )
        return [(plain(numbers), plain(caption)) for numbers, caption in tiles]
