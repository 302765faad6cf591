"""Cards and graph pictures must read the same in either theme, and after the sanitizer."""

from playwright.sync_api import expect

POLYNOMIAL = """
import nbtensor as nbt
x = nbt.tensor([2.0])
x.attach_grad()
with nbt.record():
    y = 5*x**4 + 3*x**3 + 7*x**2 + 9*x - 5
y.backward()
"""
SCORES = """
%load_ext nbtensor
import numpy as np
scores = np.random.default_rng(0).normal(size=(512, 512))
scores[100, 400] = np.nan
scores
"""
MODEL = """
from nbtensor import nn
net = nn.Sequential(nn.Linear(1, 20), nn.ReLU(), nn.Linear(20, 20), nn.Sigmoid(), nn.Linear(20, 1))
X = nbt.ones((60, 1))
with nbt.record(), nbt.scope('<b>$x$</b>'):
    loss = nn.mse_loss(net(X), X * 2)
loss.backward()
nbt.show_graph(loss, depth=3)
"""

# Each piece of text, where it lies within the card, and whether it spills out of its element.
WORDS = """card => {
    const origin = card.getBoundingClientRect();
    return [...card.querySelectorAll("span")].filter(e => !e.children.length).map(e => {
        const { x, y } = e.getBoundingClientRect();
        const spills = e.clientWidth > 0 && e.scrollWidth > e.clientWidth + 1;
        return [e.textContent, Math.round(x - origin.x), Math.round(y - origin.y), spills];
    });
}"""
BRIGHTNESS = "e => Number(getComputedStyle(e).color.match(/\\d+/)[0])"


def card(notebook, index):
    found = notebook.output(index).locator(".nbt-card")
    expect(found).to_be_visible()
    for image in found.locator("img").all():
        assert image.evaluate("async e => { await e.decode(); return e.clientWidth; }") > 0
    return found


def assert_survives(lab, notebook, indices, word):
    """Untrusted and dark, every word is where it was, and has turned from dark to light."""
    before = [card(notebook, i).evaluate(WORDS) for i in indices]
    assert not [text for words in before for text, _, _, spills in words if spills]
    assert card(notebook, indices[0]).get_by_text(word).evaluate(BRIGHTNESS) < 60
    lab.theme("dark")
    copy = notebook.reopen(trusted=False)
    assert [card(copy, i).evaluate(WORDS) for i in indices] == before
    assert card(copy, indices[0]).get_by_text(word).evaluate(BRIGHTNESS) > 200


def test_cards_show_badges_gradient_and_a_lone_nan(lab):
    notebook = lab.notebook(POLYNOMIAL + "x", SCORES)
    notebook.run()
    for words in ("x (1,)", "float32", "cpu", "233"):
        expect(card(notebook, 0)).to_contain_text(words)
    expect(card(notebook, 1)).to_contain_text("1 NaN at [100, 400]")
    expect(card(notebook, 1).get_by_alt_text("heat map")).to_be_visible()
    assert_survives(lab, notebook, [0, 1], "233")


def test_graphs_show_names_values_and_gradients(lab):
    notebook = lab.notebook(POLYNOMIAL + "nbt.show_graph(y)", MODEL)
    notebook.run()
    content = notebook.save()
    lab.clear()
    notebook = lab.open(content, kernel=False)  # with no kernel, the static picture stays
    polynomial, model = card(notebook, 0), card(notebook, 1)
    expect(polynomial).to_contain_text("y = 5x⁴ + 3x³ + 7x² + 9x − 5")
    x, value, gradient = (
        polynomial.get_by_text(text, exact=True).bounding_box() for text in ("x", "2", "233")
    )
    assert x["y"] < value["y"] == gradient["y"] < x["y"] + 30
    assert x["x"] == value["x"] < gradient["x"] < x["x"] + x["width"]
    expect(model.get_by_text("weight", exact=True)).to_have_count(3)
    expect(model.get_by_text("<b>$x$</b>", exact=True).first).to_be_visible()
    expect(model).not_to_contain_text("freed")  # a small network is computed again
    for picture in (polynomial, model):
        assert picture.locator("img").bounding_box()["width"] < picture.bounding_box()["width"]
    assert_survives(lab, notebook, [0, 1], "233")
