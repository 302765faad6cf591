"""The training dashboard in real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

SETUP = """
import time
import numpy as np
import nbtensor as nbt
from nbtensor import nn, optim

x = np.linspace(-1, 1, 100, dtype="float32")[:, None]

def train(y, outputs, loss, **settings):
    model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, outputs))
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    return nbt.fit(model, (x, y), loss=loss, optimizer=optimizer, batch_size=20, **settings)
"""

CLASSES = """
labels = np.digitize(x[:, 0], [-0.3, 0.3])
run = train(labels, 3, nn.cross_entropy, validation=(x, labels), metrics=["accuracy"], {})
"""

# Notes, at every paint, the dashboard's height and how far along the loss curve reaches.
RECORDER = """() => {
    window.seen = {heights: new Set(), counts: new Set(), ends: []};
    const look = () => {
        const dashboards = document.querySelectorAll(".nbt-dashboard");
        if (dashboards.length) {
            seen.counts.add(dashboards.length);
            seen.heights.add(dashboards[0].offsetHeight);
            const svg = atob(dashboards[0].querySelector("img").src.split(",")[1]);
            const line = svg.match(/([\\d.]+) [\\d.]+h0" fill="none" stroke="#C97C00"/);
            if (line && +line[1] !== seen.ends.at(-1)) seen.ends.push(+line[1]);
        }
        window.recorder = requestAnimationFrame(look);
    };
    look();
}"""
RECORDED = """() => {
    cancelAnimationFrame(recorder);
    return {heights: [...seen.heights], counts: [...seen.counts], ends: seen.ends};
}"""


def expect_pictures(output, count):
    """The output has `count` charts, and the browser could decode and lay out every image."""
    charts = output.locator(":is(.nbt-loss, .nbt-prediction, .nbt-panel, .nbt-layers) img")
    expect(charts).to_have_count(count)
    assert output.evaluate(
        """async output => {
            const images = [...output.querySelectorAll("img")];
            await Promise.all(images.map(image => image.decode()));
            return images.every(image => image.offsetWidth > 40 && image.offsetHeight > 30);
        }"""
    )


def reopened(notebook, *, trusted):
    """The saved notebook, with no kernel left that could bring its pictures to life."""
    notebook.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    expect(notebook.page.locator(".nbt-live")).to_have_count(0)
    return notebook.reopen(trusted=trusted)


def test_the_curve_grows_while_the_cell_runs_and_an_interrupt_saves_it(lab):
    cell = 'print("before")' + CLASSES.format("steps=40_000, pace=200")
    notebook = lab.notebook(SETUP, cell)
    notebook.run(0)
    lab.page.evaluate(RECORDER)
    notebook.start(1)
    output = notebook.output(1)
    expect(output.locator(".nbt-live")).to_contain_text("left")
    lab.page.wait_for_function("seen.ends.length >= 20")
    assert notebook.running
    for badge in ("Adam", "cpu", "llvm", "43 parameters"):
        expect(output.get_by_text(badge, exact=True)).to_be_in_viewport()  # and so not clipped

    notebook.interrupt()
    notebook.wait()
    expect(output).to_contain_text("interrupted")
    seen = lab.page.evaluate(RECORDED)
    assert seen["ends"] == sorted(seen["ends"])
    assert seen["counts"] == [1] and len(seen["heights"]) == 1
    assert lab.errors == []

    saved = reopened(notebook, trusted=True).output(1)
    expect(saved).to_contain_text(re.compile(r"before.*interrupted.*of 40,000 steps", re.DOTALL))
    expect_pictures(saved, 11)


@pytest.mark.parametrize(("trusted", "theme"), [(True, "light"), (False, "dark")])
def test_the_saved_notebook_shows_the_final_pictures(lab, trusted, theme):
    lab.theme(theme)
    curve = "run = train(x**2, 1, nn.mse_loss, steps=2000, pace=1)"
    notebook = lab.notebook(SETUP, curve, CLASSES.format("steps=1000"))
    notebook.run()
    boxes = "view => [...view.querySelectorAll('*')].map(e => [e.offsetTop, e.offsetLeft])"
    expect(notebook.output(1)).to_contain_text("2,000 steps")
    for cell in notebook.save().cells[1:]:
        assert [set(output.data) for output in cell.outputs] == [{"text/plain", "text/html"}]

    copy = reopened(notebook, trusted=trusted)
    expect(copy.output(1)).to_contain_text(re.compile(r"2,000 steps.*Loss.*model − target"))
    expect(copy.output(2)).to_contain_text(re.compile(r"1,000 steps.*Confusion.*% right.*Accuracy"))
    expect_pictures(copy.output(1), 11)
    expect_pictures(copy.output(2), 11)
    # The sanitizer has dropped no style that the layout needs.
    layouts = [
        [one.output(cell).locator(".nbt-dashboard").evaluate(boxes) for cell in (1, 2)]
        for one in (copy, notebook)
    ]
    assert layouts[0] == layouts[1]


def test_a_loop_keeps_its_prints_and_its_picture_after_an_error(lab):
    loop = """
with nbt.live() as plot:
    for step in range(1, 201):
        plot.log(loss=nbt.tensor(1 / step))
        time.sleep(0.01)
        if step % 100 == 0:
            plot.log(val_accuracy=0.75)
            print("epoch", step // 100)
    raise OSError("the disk is full")
"""
    notebook = lab.notebook(SETUP, loop)
    notebook.run(0)
    lab.page.evaluate(RECORDER)
    notebook.start(1)
    notebook.wait()
    expect(notebook.output(1)).to_contain_text("the disk is full")
    seen = lab.page.evaluate(RECORDED)
    assert seen["counts"] == [1] and len(seen["heights"]) == 1

    saved = reopened(notebook, trusted=False).output(1)
    expected = r"failed.*200 steps.*0\.00500.*75\.0%.*epoch 1\s+epoch 2"
    expect(saved).to_contain_text(re.compile(expected, re.DOTALL))


@pytest.mark.parametrize(
    "opening",
    [
        "plot = nbt.live()\nshow(plot.widget)\nwith plot:",
        "with nbt.live() as plot:\n    show(plot.widget)",
    ],
    ids=["before", "inside"],
)
def test_the_widget_works_in_a_vbox(lab, opening):
    cell = f"""
from ipywidgets import Label, VBox
show = lambda widget: display(VBox([Label("my layout"), widget]))
{opening}
    while True:
        plot.log(loss=0.123)
        time.sleep(0.01)
"""
    notebook = lab.notebook(SETUP, cell)
    notebook.start()
    box = notebook.output(1).locator(".widget-vbox")
    expect(box).to_contain_text(re.compile(r"my layout.*Loss.*0\.123"))
    assert notebook.running
    box.get_by_role("button", name="Stop").click()
    notebook.wait()
    expect(box).to_contain_text("stopped")
    expect(notebook.output(1).locator(".nbt-dashboard")).to_have_count(1)
    expect_pictures(box, 1)
    assert lab.errors == []


def test_a_finding_is_tried_on_a_copy(lab):
    cell = "x = 500 * x\nrun = train(x / 500, 1, nn.mse_loss, steps=100, compile=False)"
    notebook = lab.notebook(SETUP + "nbt.random.seed(0)", cell)
    notebook.run()
    output = notebook.output(1)
    expect(output.locator(".nbt-finding").first).to_contain_text("1 The inputs are not scaled")
    expect(output.get_by_role("button", name="Try on a copy").first).to_be_enabled()
    output.get_by_role("button", name="Copy code").first.click()
    assert "X.std(0)" in lab.page.evaluate("getSelection().toString()")
    output.get_by_role("button", name="Try on a copy").first.click()
    expect(output.locator(".nbt-trial-figures")).to_contain_text("trial with scaled inputs")
    expect(output.locator(".nbt-loss")).to_contain_text("trial")
    assert lab.errors == []


def test_a_paused_run_is_tried_by_a_press_that_outlasts_a_refresh(lab):
    start = "x = 500 * x\nrun = train(x / 500, 1, nn.mse_loss, steps=10**6, background=True)"
    cell = f"{start}\nrun.step(60, wait=True)\nprint(f'{{run.steps:,}}')"
    notebook = lab.notebook(SETUP, cell)
    notebook.run()
    output = notebook.output(1)
    # Until then, later findings may take the button's place.
    expect(output.locator(".nbt-findings")).to_contain_text(f"at step {notebook.printed(1)}")
    button = output.get_by_role("button", name="Try on a copy").first
    expect(button).to_be_enabled()
    button.hover()
    lab.page.mouse.down()
    notebook.refresh_picture(1)
    lab.page.mouse.up()
    expect(output.locator(".nbt-trial-figures")).to_contain_text("trial with scaled inputs")
    expect(output.get_by_role("button", name="Resume")).to_be_enabled()
