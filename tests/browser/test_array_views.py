"""Cards, trees and the inspector in real JupyterLab."""

import re
from importlib.util import find_spec

import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

# Each value spells its own index: 2_0300_0450 is at [2, 300, 450].
VOLUME = """
%load_ext nbtensor
import numpy as np, nbtensor as nbt
from nbtensor import nn
i, j, k = np.ogrid[:3, :600, :800]
volume = i * 1e8 + j * 1e4 + k
volume[1, 300, 450] = np.nan
volume[2, 10, 20] = np.inf
"""
SHOW = "view = nbt.show(volume)\nview"
GALLERY = [
    VOLUME + "volume",
    "nn.Sequential(nn.Linear(4, 30), nn.Tanh(), nn.Linear(30, 2))",
    "{'eye': np.eye(2), 'more': [np.arange(4) * 111 for _ in range(4)]}",
    "np.random.default_rng(0).random((20, 3, 16, 16))",
    "nbt.show(volume)",
    "nbt.show(volume, volume + 1)",
]

# How many pixels of a canvas are within reach of a colour.
PIXELS = """(canvas, colour) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let i = 0; i < data.length; i += 4) {
        count += data[i + 3] > 100 && colour.every((c, k) => Math.abs(data[i + k] - c) < 12);
    }
    return count;
}"""
# The words that an inspector's canvases have written since this was last called.
WRITTEN = """() => {
    const pen = CanvasRenderingContext2D.prototype;
    if (!pen.plainFillText) {
        pen.plainFillText = pen.fillText;
        pen.fillText = function (text, ...rest) {
            window.written.push(text);
            return this.plainFillText(text, ...rest);
        };
    }
    const words = window.written ?? [];
    window.written = [];
    return words;
}"""
RED, WHITE = [220, 32, 64], [255, 255, 255]


class Inspector:
    def __init__(self, notebook, index):
        self.page = notebook.page
        self.root = notebook.output(index).locator(".nbt-inspector")
        self.root.scroll_into_view_if_needed()
        self.canvas = self.root.locator("canvas").first
        self.readout = self.root.get_by_role("status")
        self.settle()

    def settle(self):
        self.page.evaluate("() => new Promise(r => requestAnimationFrame(() => setTimeout(r)))")
        expect(self.root).to_be_visible()
        expect(self.root).to_have_attribute("aria-busy", "false")

    def press(self, *keys):
        self.root.get_by_role("application").focus()
        for key in keys:
            self.page.keyboard.press(key)
        self.settle()

    def reads(self, text):
        expect(self.readout).to_have_text(text)

    def pixels(self, colour):
        return self.canvas.evaluate(PIXELS, colour)


def test_the_inspector_works_from_the_keyboard(lab):
    # A widget's messages may go by a subshell, which a later cell can overtake.
    report = "import time\nwhile not view.names[0]: time.sleep(0.01)\nprint(view.names)"
    notebook = lab.notebook(VOLUME + SHOW, report)
    notebook.run(0)
    view = Inspector(notebook, 0)
    expect(notebook.output(0).locator(".nbt-card")).to_have_count(0)
    expect(view.root).to_contain_text("mean of 4 × 4 values")
    assert view.pixels(RED) == 0
    view.press("]")
    view.reads("[1, 0, 0] = 100000000.0")
    assert view.pixels(RED) > 0  # one NaN among 480,000 values

    lab.page.evaluate(WRITTEN)
    view.press("n")
    view.reads("[1, 300, 450] = NaN")
    view.settle()
    assert {"NaN", "103000451", "300", "450"} <= set(lab.page.evaluate(WRITTEN))
    view.press("ArrowDown", "Shift+ArrowRight")
    view.reads("[1, 301, 460] = 103010460.0")
    view.press("n")
    view.reads("[2, 10, 20] = inf")
    view.press("h")
    view.reads("[2, 599, 799] = 205990799.0")
    view.press("t", "Enter", "ArrowUp")
    view.reads("[2, 599, 798] = 205990798.0")
    view.press("0", "e")
    expect(view.root).to_contain_text("extreme of 8 × 8 values")
    view.press("+")
    expect(view.root).to_contain_text("extreme of 4 × 4 values")

    view.root.get_by_label("Name of axis 0").fill("<b>day")
    view.reads("[<b>day 2, 599, 798] = 205990798.0")
    view.press("Escape")
    expect(lab.page.locator(".jp-Cell").first).to_be_focused()
    notebook.run(1)
    expect(notebook.output(1)).to_have_text("('<b>day', '', '')")
    assert len(notebook.save().cells) == 2
    assert not lab.errors


def test_the_inspector_follows_the_mouse_and_the_theme_and_survives_a_reload(lab):
    notebook = lab.notebook(VOLUME + SHOW, "volume[0, 0, 0] = -7\nview.refresh()", "view.close()")
    notebook.run(0)
    view = Inspector(notebook, 0)

    def pointed_at():
        view.settle()
        *index, value = map(float, re.findall(r"[\d.]+", view.readout.inner_text()))
        assert value == index[0] * 1e8 + index[1] * 1e4 + index[2]
        return index[1:]

    box = view.canvas.bounding_box()
    x, y, mouse = box["x"] + 28 + 256, box["y"] + 16 + 192, lab.page.mouse  # the map's middle
    mouse.move(x, y)
    row, column = pointed_at()
    assert (row, column) == pytest.approx((300, 400), abs=3)
    mouse.click(x, y)
    for _ in range(8):
        mouse.wheel(0, -200)
    assert pointed_at() == [row, column]
    expect(view.root).not_to_contain_text("mean of")
    mouse.down()
    mouse.move(x - 128, y - 48, steps=4)
    mouse.up()
    mouse.move(x, y)
    assert pointed_at() == [row + 2, column + 2]

    assert view.pixels(WHITE) == 0
    lab.theme("dark")
    lab.page.wait_for_function(
        f"canvas => ({PIXELS})(canvas, {WHITE}) > 500", arg=view.canvas.element_handle()
    )
    view.root.get_by_label("Axis 0 runs down").click()
    view.root.get_by_label("Index on axis 1").fill("77")
    view.reads(f"[0, 77, {column:.0f}] = {770000 + column}")
    view.root.get_by_label("Axis 0 runs down").click()
    expect(view.root).to_contain_text("The band spans")

    notebook.save()
    lab.reload()
    view = Inspector(notebook, 0)
    view.reads("[0, 0, 0] = 0.0")
    notebook.run(1)
    view.reads("[0, 0, 0] = −7.0")
    notebook.run(2)
    expect(view.root).to_have_count(0)
    expect(notebook.output(0).locator(".nbt-card")).to_be_visible()
    assert not lab.errors


def test_widgets_in_a_vbox_compare_and_draw_pictures(lab):
    notebook = lab.notebook(
        VOLUME
        + """
from ipywidgets import Label, VBox
other = volume.copy()
other[2, 5, 6] += 0.5
picture = np.zeros((40, 50, 3), "uint8")
picture[:, :25, 1] = 255
VBox([Label("above"), nbt.show(volume, other).widget])
""",
        "VBox([nbt.show(picture).widget, nbt.show(2.5).widget])",
    )
    notebook.run()
    pair = Inspector(notebook, 0)
    expect(notebook.output(0).locator(".widget-vbox")).to_contain_text("1 of 1,440,000 differ")
    expect(pair.root.locator("canvas")).to_have_count(3)
    expect(pair.readout).to_contain_text("[2, 0, 0]")  # it opens on the slice that differs
    pair.press("d")
    pair.reads("[2, 5, 6] volume = 200050006.0 other = 200050006.5 volume − other = −0.5")
    picture = Inspector(notebook, 1)
    picture.reads("[height 0, width 0, channel 0] = 0")
    assert picture.pixels([0, 255, 0]) > 50_000
    picture.press("p")
    assert picture.pixels([0, 255, 0]) == 0
    expect(notebook.output(1).locator(".nbt-card")).to_contain_text("2.50")
    assert not lab.errors


def assert_gallery(cards):
    """What must be there where no script of ours runs."""
    expect(cards).to_have_count(len(GALLERY))
    for card in (cards.nth(0), cards.nth(4)):
        expect(card).to_contain_text("1 NaN, 1 inf, the first at [1, 300, 450]")
    expect(cards.nth(1)).to_contain_text("212 parameters")
    expect(cards.nth(5)).to_contain_text("1,439,998 of 1,440,000 differ")
    for index, alt in ((0, "heat map"), (1, "histogram"), (3, "the images"), (5, "heat map")):
        image = cards.nth(index).get_by_alt_text(alt).first
        assert image.evaluate("async e => { await e.decode(); return e.clientWidth; }") >= 80
    digits = cards.nth(2).get_by_text("222", exact=True).first
    expect(digits).to_be_hidden()
    cards.nth(2).locator("summary", has_text="(4,)").first.click()
    expect(digits).to_be_visible()


def test_views_read_narrow_untrusted_dark_and_exported(lab, tmp_path):
    notebook = lab.notebook(*GALLERY)
    notebook.run()
    lab.resize(520)
    for index in (4, 5):
        Inspector(notebook, index).press("Enter")
    for index in range(len(GALLERY)):
        view = notebook.output(index).locator(".nbt-card, .nbt-inspector")
        box = view.bounding_box()
        assert box["x"] + box["width"] <= 520
        assert view.evaluate("e => e.scrollWidth <= e.clientWidth")
    lab.resize(1100)
    lab.theme("dark")
    saved = notebook.save()
    lab.clear()  # or its kernel would bring the copy's inspectors to life too
    copy = lab.open(saved, kernel=False).reopen(trusted=False)
    cells = copy.output(0).locator("xpath=ancestor::*[contains(@class, 'jp-NotebookPanel')][1]")
    assert_gallery(cells.locator(".nbt-card"))
    # The manager of ipywidgets raises this one itself when a notebook opens with no kernel.
    assert set(lab.errors) <= {"Cannot read properties of null (reading 'kernel')"}

    exported = tmp_path / "gallery.html"
    exported.write_text(HTMLExporter().from_notebook_node(saved)[0], encoding="utf-8")
    page = lab.page.context.browser.new_page()
    page.route(re.compile("^https?:"), lambda route: route.abort())  # nbconvert's own MathJax
    page.goto(exported.as_uri())
    assert_gallery(page.locator(".nbt-card"))
    page.close()


@pytest.mark.pytorch
@pytest.mark.skipif(not (find_spec("torch") and find_spec("jax")), reason="needs PyTorch and JAX")
def test_pytorch_and_jax_arrays(lab):
    notebook = lab.notebook(
        "%load_ext nbtensor\nimport torch\nt = torch.arange(6, dtype=torch.bfloat16)\nt",
        "import jax.numpy as jnp\nj = jnp.arange(6.0) * 2\nj",
        "import nbtensor as nbt\nnbt.show(t, j)",
    )
    notebook.run()
    expect(notebook.output(0).locator(".nbt-card")).to_contain_text("t (6,)bfloat16")
    expect(notebook.output(1).locator(".nbt-card")).to_contain_text("j (6,)float32")
    view = Inspector(notebook, 2)
    view.press("d")
    view.reads("[5] t = 5.0 j = 10.0 t − j = −5.0")
