"""The names that the manual tells people to write exist."""

import re
from functools import reduce

import pytest
from manual_pages import FENCE, PAGES, ROOT, name_of

import nbtensor as nbt

MODULES = {"nbt": nbt, "nn": nbt.nn, "optim": nbt.optim}


def missing(code, things):
    """The dotted names in `code` that start at one of `things` and lead nowhere."""
    for found in re.finditer(rf"(?<![\w./])({'|'.join(things)})((?:\.[A-Za-z_]\w*)+)", code):
        try:
            reduce(getattr, found[2].split(".")[1:], things[found[1]])
        except AttributeError:
            yield found[0]


def spans(text):
    return re.findall(r"`([^`]+)`", FENCE.sub("", text))


def our_cells(text):
    """The last column of each table whose last heading names nbtensor."""
    for table in re.findall(r"(?m)(?:^\|.*\n)+", text):
        heading, _, *cells = (row.split("|")[-2] for row in table.splitlines())
        if "nbtensor" in heading:
            yield from cells


@pytest.mark.parametrize("library", ["numpy", "pytorch", "mxnet"])
def test_every_name_in_a_table_for_newcomers_exists(library):
    layer, x = nbt.nn.Linear(1, 1), nbt.ones(1)
    optimizer = nbt.optim.SGD(layer.parameters())
    things = dict(MODULES, x=x, loss=x, model=layer, layer=layer, optimizer=optimizer)
    text = (ROOT / "docs" / f"from-{library}.md").read_text(encoding="utf-8")
    code = [span for cell in our_cells(text) for span in spans(cell)]
    assert len(code) > 20
    assert list(missing(" ".join(code), things)) == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_name_under_nbt_exists(page):
    code = " ".join(spans(page.read_text(encoding="utf-8")))
    assert list(missing(code, {"nbt": nbt})) == []


def test_a_wrong_name_is_noticed():
    code = "nbt.cat(a) nbt.random.seed(0) x.view(2) torch.nn.Bilinear nn.init.nothing_"
    found = missing(code, dict(MODULES, x=nbt.ones(1)))
    assert list(found) == ["nbt.cat", "x.view", "nn.init.nothing_"]
