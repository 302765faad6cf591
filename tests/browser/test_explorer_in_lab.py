"""The explorer in real JupyterLab, and its saved file in a bare page."""

import re
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

import nbtensor as nbt

POLYNOMIAL = """
import nbtensor as nbt
f = lambda x: 5*x**4 + 3*x**3 + 7*x**2 + 9*x - 5
x = nbt.tensor([2.0])
x.attach_grad()
with nbt.record():
    y = f(x)
"""
LOOP = """
%load_ext nbtensor
import nbtensor as nbt
from nbtensor import nn
nbt.random.seed(0)
cell, xs = nn.Linear(4, 4), nbt.random.normal(0, 0.3, shape=(200, 8, 4))
cell.weight[...] = nbt.eye(4)
def run(h, start=0, stop=200):
    for t in range(start, stop):
        h = nbt.tanh(cell(h) * 0.9 + xs[t])
    return h
h0 = nbt.zeros((8, 4))
g = nbt.grad(lambda h: run(h, 121).sum())(run(h0, 0, 121))
print(float((g.astype(nbt.float64) ** 2).sum() ** 0.5))
"""
MODEL = """
import nbtensor as nbt
from nbtensor import nn
net = nn.Sequential(nn.Linear(6, 20), nn.ReLU(), nn.Linear(20, 1))
def model(x):
    with nbt.scope('<b>"x"</b>'):
        return nbt.log(net(x) * 0 - 1).sum()
nbt.show_graph(model, nbt.ones((8, 6)), depth=0)
"""


def number(text):
    return float(text.replace("−", "-"))


def button(view, name):
    return view.get_by_role("button", name=name, exact=True)


def box(view, label):
    return view.locator(f'.nbt-picture g:has(rect[data-label="{label}"])')


def words(view, label):
    return box(view, label).locator("text")


def assert_steps_backward(view, gradient):
    cells = view.page.locator(".jp-Cell").count()
    button(view, "Forward").press("b")  # which would otherwise insert a cell
    expect(view).to_have_attribute("data-showing", "backward")
    assert view.page.locator(".jp-Cell").count() == cells
    expect(words(view, "x")).to_have_text(["x", "2", "–"])
    for _ in range(3):
        button(view, "Step").click()
    for key in ("ArrowRight",) * 4 + ("ArrowLeft",):
        view.press(key)
    expect(view).to_have_attribute("aria-busy", "false")  # it also passes step 6 on the way to 7
    expect(view.locator(".nbt-count")).to_have_text("step 6 of 11")
    expect(view.locator(".nbt-sum output")).to_have_text(["7", "4", "28"])
    expect(words(view, "x")).to_have_text(["x", "2", "37", "so far"])
    expect(words(view, "x³")).to_have_text(["x³", "8", "–"])
    shares = view.locator(".nbt-ledger > div:not(.nbt-total) > samp").all_text_contents()
    assert sum(map(number, shares)) == gradient
    view.press("End")
    expect(words(view, "x")).to_have_text(["x", "2", f"{gradient:g}"])


def assert_pans_and_zooms(view):
    target = box(view, "x").locator("rect")
    view.locator(".nbt-canvas").hover()
    before, mouse = target.bounding_box(), view.page.mouse
    mouse.move(before["x"] + 5, before["y"] + 5)
    mouse.down()
    mouse.move(before["x"] + 65, before["y"] + 25, steps=3)
    mouse.up()
    assert target.bounding_box()["x"] == pytest.approx(before["x"] + 60, abs=1)
    expect(view.locator(".nbt-details")).to_be_hidden()  # a drag is no click
    button(view, "Zoom in").click()
    assert target.bounding_box()["width"] == pytest.approx(before["width"] * 1.25, abs=1)
    button(view, "Fit").click()
    assert target.bounding_box()["width"] == pytest.approx(before["width"], abs=1)


def test_it_steps_in_place_and_in_a_vbox_and_saves_the_static_picture(lab):
    notebook = lab.notebook(
        POLYNOMIAL + "nbt.show_graph(y)",
        "import ipywidgets\nipywidgets.VBox([ipywidgets.Label('mine'), nbt.show_graph(y).widget])",
        "print(x.grad, nbt.grad(f)(x).item())",
    )
    notebook.run()
    unchanged, gradient = notebook.printed(2).split()
    assert unchanged == "None"
    in_place, placed = (notebook.output(i).locator(".nbt-explorer") for i in (0, 1))
    for view in (in_place, placed):
        assert_pans_and_zooms(view)
        assert_steps_backward(view, float(gradient))
    button(placed, "Forward").click()
    button(placed, "Play").click()
    expect(placed.locator(".nbt-result output")).to_have_text("145")
    expect(button(placed, "Play")).to_be_visible()
    expect(in_place).to_have_attribute("data-showing", "backward")

    with lab.page.expect_download() as download:
        button(in_place, "Save SVG").click()
    assert "233" in ElementTree.parse(download.value.path()).getroot().itertext()
    assert not lab.errors
    assert "nbt-explorer" not in notebook.save().cells[0].outputs[0].data["text/html"]
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    saved = notebook.output(0)
    expect(saved.get_by_alt_text("computation graph of y")).to_be_visible()
    expect(saved.locator("button")).to_have_count(0)


def test_the_slider_of_a_loop_shows_the_gradient_of_each_step(lab):
    notebook = lab.notebook(LOOP, "%%graph\nloss = run(h0).sum()")
    notebook.run()
    expected = float(notebook.printed(0))
    view = notebook.output(1).locator(".nbt-explorer")
    expect(view.locator(".nbt-picture")).to_contain_text("× 200")
    expect(view.locator(".nbt-facts")).to_contain_text("The gradient shrinks")
    slider = view.get_by_label("Step of the loop")
    area = slider.bounding_box()
    slider.click(position={"x": 8 + (area["width"] - 16) * 120 / 199, "y": 30})
    expect(view.locator(".nbt-facts")).to_contain_text("t = 120")
    expect(box(view, "xs[120]")).to_be_visible()
    shown = re.search(r"gradient size\s+(\S+)", view.locator(".nbt-facts").inner_text())[1]
    assert number(shown) == pytest.approx(expected, rel=0.006)
    box(view, "tanh").last.locator("rect").click()
    expect(view.locator(".nbt-details")).to_contain_text("t = 120 · cell 1, line 9")
    expect(view.locator(".nbt-details .nbt-card")).to_contain_text("gradient")
    slider.press("ArrowLeft")
    expect(view.locator(".nbt-details")).to_contain_text("t = 119")
    assert not lab.errors


def test_a_narrow_window_holds_the_picture_and_keeps_the_controls_in_a_row(lab):
    lab.resize(1000)
    notebook = lab.notebook(POLYNOMIAL + "nbt.show_graph(y)", LOOP, "nbt.show_graph(run, h0)")
    notebook.run()
    view, loop = (notebook.output(i).locator(".nbt-explorer") for i in (0, 2))
    button(view, "Backward").click()
    expect(view.locator(".nbt-count")).to_have_text("step 0 of 11")
    canvas, picture = (
        view.locator(name).bounding_box() for name in (".nbt-canvas", ".nbt-picture")
    )
    assert canvas["x"] <= picture["x"] <= canvas["x"] + canvas["width"] - picture["width"]
    assert button(view, "Fit").bounding_box()["y"] == button(view, "Step").bounding_box()["y"]
    plot, facts = (loop.locator(name).bounding_box() for name in (".nbt-plot", ".nbt-facts"))
    assert facts["x"] > plot["x"] + plot["width"]


def test_scopes_open_search_finds_and_the_nan_is_gone_to(lab):
    notebook = lab.notebook(MODEL)
    notebook.run()
    view = notebook.output(0).locator(".nbt-explorer")
    expect(view.locator(".nbt-fault")).to_contain_text("The first NaN came from log")
    view.locator("[data-open]").click()
    expect(view.locator(".nbt-picture text", has_text='<b>"x"</b>').first).to_be_visible()
    view.locator("[data-close]").first.click(position={"x": 20, "y": 10})
    expect(view.locator("[data-part]")).to_have_count(2)
    view.get_by_label("Find a node").press_sequentially("bias")
    view.get_by_label("Find a node").press("Enter")
    expect(view.get_by_role("status")).to_have_text("2 of 2")
    expect(view.locator(".nbt-details .nbt-card")).to_contain_text("net.2.bias")
    view.get_by_label("Colour by").select_option("memory")
    expect(words(view, "relu").last).to_have_text("640 B")
    button(view, "Fold all").click()
    button(view, "Go to it").click()
    expect(view.locator(".nbt-side")).to_contain_text("Forward through log")
    assert not lab.errors


@pytest.fixture
def opened(lab, tmp_path):
    """Opens a view's HTML file in a page that has no network."""
    context = lab.page.context.browser.new_context(offline=True)

    def open_(view):
        view.save(tmp_path / "graph.html")
        page = context.new_page()
        page.goto((tmp_path / "graph.html").as_uri())
        return page.locator(".nbt-explorer")

    yield open_
    context.close()


def test_the_html_file_steps_pans_and_slides_with_no_kernel(opened):
    def f(x):
        return 5 * x**4 + 3 * x**3 + 7 * x**2 + 9 * x - 5

    def doubling(x):
        for _ in range(12):
            x = x * 2 + 1
        return x

    view = opened(nbt.show_graph(f, 2.0))
    assert_pans_and_zooms(view)
    assert_steps_backward(view, nbt.grad(f)(2.0).item())
    box(view, "x²").locator("rect").click()
    expect(view.locator(".nbt-details .nbt-source")).to_contain_text("x**2")

    view = opened(nbt.show_graph(doubling, 1.0))
    view.get_by_label("Step of the loop").fill("6")
    expect(view.locator(".nbt-facts")).to_contain_text(re.compile(r"t = 6.*gradient size32"))
    button(view, "Backward").click()
    view.get_by_label("Step of the loop").fill("3")
    expect(view.locator(".nbt-upstream output")).to_have_text("256")
