"""Closing a tab, saving, running a cell again, restarting and sharing, in one notebook."""

import re

import pytest
from playwright.sync_api import expect

SETUP = """
import numpy as np
import nbtensor as nbt
from nbtensor import nn, optim

x = np.random.default_rng(0).normal(size=(100, 3)).astype("float32")
y = (x[:, 0] > 0).astype(int)

def train(lr=0.01, **settings):
    nbt.random.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    settings.update(loss=nn.cross_entropy, optimizer=optim.Adam(model.parameters(), lr=lr))
    return nbt.fit(model, (x, y), compile=False, **settings)

def endless(**settings):
    panels = nbt.live(predictions=False, health=False)
    return train(steps=10**5, pace=10**4, live=panels, **settings)
"""
ATTACK = "</script><img src=x onerror=\"document.title='run'\">"
CELLS = {
    "setup": SETUP,
    "paced": "run = endless()",
    "playground": "nbt.playground()",
    "views": "w = nbt.tensor(x[:4])\ndisplay(nbt.show(w))\nnbt.show_graph(lambda w: w * w + 1, w)",
    "background": "run = endless(background=True)",
    "resumed": """
def steer(run):
    if run.steps == 20:
        run.set(lr=0.002)
for steps, live in ((50, False), (100, True)):
    train(steps=steps, live=live, on_evaluation=steer, checkpoint=f"resumed{id(x)}.safetensors")
""",
    "table": """
inputs, targets, table = "mine", "mine too", np.random.default_rng(0).normal(size=(2000, 3))
nbt.playground((table[:, :2], table[:, 2] > 0))
""",
    "pasted": "",
    "crowded": """
optimizer = optim.SGD(nn.Linear(1, 1).parameters(), lr=0.01)
with nbt.live(steps=400, optimizer=optimizer) as plot:
    for step in range(400):
        plot.log(loss=1 / (step + 5), accuracy=0.9 + step / 5000, f1=0.51 + step / 900)
        if rate := {100: 0.005, 112: 0.0025, 130: 0.00125, 380: 0.02}.get(step):
            plot._run.set(lr=rate)
    plot.predictions(x, y, np.full((100, 2), np.nan))
""",
    "sweep": """
def fail(rate):
    raise ValueError(f"a rate of {rate} is more than this model can take")
results = nbt.sweep(fail, {"rate": [1, 2]})
""",
    "shared": f"""
name = {ATTACK!r}
run = train(steps=480, on_evaluation=lambda run: {{name: run.steps, "said": name}})
run.save("run.html")
print(f"{{run.history['loss'][239]:#.3g}}")
""",
}
# The labels of changes that a dashed line runs through.
CROSSED = r"""chart => {
    const image = chart.querySelector("img"), { left, top, width } = image.getBoundingClientRect();
    const path = atob(image.src.split(",")[1]).match(/d="([^"]*)"[^>]*dasharray="2 3"/)[1];
    const lines = [...path.matchAll(/M(\d+) (\d+)V(\d+)/g)].map(line => line.slice(1).map(Number));
    const labels = [...chart.querySelectorAll("span")].filter(one => /→/.test(one.textContent));
    return labels.filter(label => lines.some(([across, from, to]) => {
        const box = label.getBoundingClientRect(), x = left + across * width / 1000;
        const middle = box.top + box.height / 2 - top;
        return box.left < x && x < box.right && from < middle && middle < to;
    })).map(label => label.textContent);
}"""
CELL = {name: index for index, name in enumerate(CELLS)}


@pytest.fixture(scope="module")
def shared_notebook(shared_lab):
    size = shared_lab.page.viewport_size
    shared_lab.resize(1300)
    yield shared_lab.notebook(*CELLS.values())
    shared_lab.clear()
    shared_lab.resize(**size)


@pytest.fixture
def notebook(shared_notebook):
    """The notebook with no outputs. One kernel serves all these tests, as starting it is slow."""
    shared_notebook.lab.errors.clear()
    shared_notebook.run(CELL["setup"])
    shared_notebook.lab.command("notebook:clear-all-cell-outputs")
    yield shared_notebook
    shared_notebook.interrupt()
    assert shared_notebook.lab.errors == []


def shown(notebook, name):
    notebook.run(CELL[name])
    return notebook.output(CELL[name])


def button(output, name):
    return output.get_by_role("button", name=name, exact=True)


def steps_in(output):
    return output.locator(".nbt-progress b").first


def saved_once_it_says(notebook, name, words):
    return notebook.saved_once_it_says(CELL[name], words)


def test_a_tab_that_is_closed_in_mid_run_comes_back_live(notebook):
    output = shown(notebook, "playground")
    button(output, "Play").click()
    expect(steps_in(output)).not_to_have_text("0")
    notebook.start(CELL["paced"])
    expect(notebook.output(CELL["paced"])).to_contain_text("left")
    notebook.close_and_open()
    output = notebook.output(CELL["paced"])
    expect(output).to_contain_text("left")
    button(output, "Stop").click()
    expect(output).to_contain_text("Stopped after")
    ending = f"Stopped after {steps_in(output).inner_text()} step"
    assert len(saved_once_it_says(notebook, "paced", ending)) == 1

    output = notebook.output(CELL["playground"])
    expect(button(output, "Play")).to_be_enabled()
    expect(steps_in(output)).not_to_have_text("0")
    button(output, "More layers").click()
    assert len(saved_once_it_says(notebook, "playground", "2 → 6 → 4 → 4 → 2")) == 1


def test_the_views_take_only_the_keys_that_they_use(notebook):
    playground, views = shown(notebook, "playground"), shown(notebook, "views")
    slider = playground.get_by_label("Learning rate slider")
    box = playground.get_by_label("Learning rate", exact=True)
    others = button(playground, "Step"), button(views, "Forward"), views.get_by_role("application")
    notebook._evaluate(
        """window.saves = 0;
        panel.context.saveState.connect((_, state) => (window.saves += state === "completed"));"""
    )
    for count, control in enumerate((slider, box, *others), 1):
        expect(control).to_be_enabled()
        control.press("Control+s")
        notebook.page.wait_for_function(f"saves === {count}")

    slider.press("ArrowUp")  # which would otherwise go to the cell above
    expect(box).to_have_value("0.011")
    box.press("Control+a")
    box.press_sequentially("0.02\n")
    expect(playground).to_contain_text("lr=0.02")
    button(playground, "Step").press("Enter")
    expect(steps_in(playground)).to_have_text("1")
    button(playground, "Step").press("ArrowDown")
    notebook.page.wait_for_function(
        "index => jupyterapp.shell.currentWidget.content.activeCellIndex === index",
        arg=CELL["playground"] + 1,
    )


def test_the_inspector_and_the_explorer_leave_the_notebook_its_letters(notebook):
    views = shown(notebook, "views")
    cells = notebook.page.locator(".jp-Notebook:visible .jp-Cell")
    button(views, "Zoom in").first.press("h")
    expect(views.locator(".nbt-readout")).to_contain_text("[2, 0] = 1.30")
    button(views, "Forward").press("b")
    expect(views.locator(".nbt-explorer")).to_have_attribute("data-showing", "backward")
    expect(cells).to_have_count(len(CELLS))
    for control in (views.get_by_role("application"), button(views, "Forward")):
        control.press("a")  # which adds a cell above
        expect(cells).to_have_count(len(CELLS) + 1)
        notebook.lab.command("notebook:undo-cell-action")
        expect(cells).to_have_count(len(CELLS))


def test_a_background_run_stays_in_sight_until_it_ends(notebook):
    output = shown(notebook, "background")
    button(output, "Pause").click()
    expect(button(output, "Resume")).to_be_visible()
    notebook.run(CELL["background"])
    dashboards = output.locator(".nbt-dashboard")
    earlier = dashboards.filter(has_text="earlier run")
    button(earlier, "Stop").click()
    assert len(saved_once_it_says(notebook, "background", "Stopped after")) == 2

    notebook.lab.command("notebook:clear-all-cell-outputs")
    button(output, "Stop").click()  # the second run's, as the first has ended
    assert len(saved_once_it_says(notebook, "background", "Stopped after")) == 1


def test_a_half_typed_rate_is_not_sent_when_the_picture_is_renewed(notebook):
    output = shown(notebook, "background")
    box = output.get_by_label("Learning rate", exact=True)
    box.fill("1")
    notebook.refresh_picture(CELL["background"])
    expect(box).to_be_focused()
    notebook.page.keyboard.type("e-3")
    button(output, "Stop").click()  # leaving the box sends it
    expect(output).to_contain_text("Stopped after")
    expect(output.locator(".nbt-loss").get_by_text("→")).to_have_text(["lr 0.01 → 0.001"])


def test_a_resumed_run_says_where_and_keeps_its_marks(notebook):
    loss = shown(notebook, "resumed").locator(".nbt-loss")
    expect(loss).to_contain_text("lr 0.01 → 0.002")
    expect(loss).to_contain_text("resumed at 50")


def test_the_playgrounds_code_runs_on_a_large_table_and_leaves_the_notebooks_names(notebook):
    code = shown(notebook, "table").locator(".nbt-code pre").text_content()
    code = code.replace("steps=1000,", "steps=2, compile=False, live=False,")
    source = f"{code}\nprint(run.status, inputs, targets)"
    notebook._evaluate(f"panel.model.cells.get({CELL['pasted']}).sharedModel.source = {source!r};")
    expect(shown(notebook, "pasted")).to_contain_text("finished mine mine too")


def is_whole(words):
    """Whether no box round these words cuts them."""
    return words.evaluate(
        """element => {
            const { right } = element.getBoundingClientRect();
            for (let box = element; !box.matches(".nbt-card"); box = box.parentElement) {
                const cuts = getComputedStyle(box).overflowX === "hidden";
                if (cuts && box.getBoundingClientRect().right < right - 0.5) return false;
            }
            return true;
        }"""
    )


def test_a_crowded_dashboard_can_be_read(notebook):
    notebook.lab.command("application:toggle-left-area")
    try:
        output = shown(notebook, "crowded")
        loss = output.locator(".nbt-loss")
        expect(button(loss, "Log scale")).to_be_visible()
        assert is_whole(loss.get_by_text("Loss", exact=True))
        marks = sorted((m.bounding_box()["y"], m.inner_text()) for m in loss.get_by_text("→").all())
        assert [text.split()[-1] for _, text in marks] == ["0.005", "0.0025", "0.00125", "0.02"]
        assert loss.locator("[data-curves]").evaluate(CROSSED) == []
        for chart in output.locator("[data-curves]").all():
            assert chart.locator("span[style*='right:100%']").count() >= 2
    finally:
        notebook.lab.command("application:toggle-left-area")


def test_nan_predictions_are_not_taken_for_no_mistakes(notebook):
    expect(shown(notebook, "crowded").locator(".nbt-mistakes")).to_contain_text("100 rows have NaN")


def test_a_sweeps_errors_are_written_out(notebook):
    error = shown(notebook, "sweep").locator("summary").get_by_text("ValueError: a rate of 2 is")
    expect(error).to_contain_text("more than this model can take")
    assert is_whole(error)


def test_a_saved_run_is_replayed_and_zoomed_with_no_kernel_or_network(notebook, browser):
    notebook.run(CELL["shared"])
    loss_at_240 = notebook.printed(CELL["shared"])
    with browser.new_context(offline=True) as context:
        page, requests, errors = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((notebook.lab.server.root / "run.html").as_uri())
        prediction, chart = page.locator(".nbt-prediction"), page.locator(".nbt-loss [data-curves]")
        expect(page.get_by_label("Replay")).to_be_visible()
        latest = prediction.inner_html()
        page.get_by_label("Replay").fill("0")
        expect(page.locator(".nbt-findings")).to_contain_text("at step 0")
        assert prediction.inner_html() != latest
        button(page, "Latest").click()
        assert prediction.inner_html() == latest

        def point_at(step):
            low, high, inset = map(float, chart.get_attribute("data-frame").split()[:3])
            share = inset + (1 - 2 * inset) * (step - low) / (high - low)
            chart.hover(position={"x": share * chart.bounding_box()["width"], "y": 80})

        point_at(220)
        expect(page.locator(".nbt-tip")).to_have_text(re.compile(r"step 2[12]\dloss \S+ \S+ to "))
        page.mouse.down()
        point_at(260)
        page.mouse.up()
        point_at(240)
        expect(page.locator(".nbt-tip")).to_have_text(f"step 240loss {loss_at_240}")
        button(page, "reset zoom").click()
        expect(chart).to_have_attribute("data-frame", re.compile("^0 480 "))

        log, ticks = button(page, "Log scale"), chart.locator("span[style*='right']")
        was_log, labels = log.get_attribute("aria-pressed"), ticks.all_inner_texts()
        log.click()
        expect(log).not_to_have_attribute("aria-pressed", was_log)
        assert ticks.all_inner_texts() != labels
        line = chart.locator("path[stroke-width='1.75']")
        rough = line.get_attribute("d")
        page.get_by_label("Smoothing").fill("0.6")
        expect(page.locator(".nbt-loss")).to_contain_text("smoothed")
        expect(line).not_to_have_attribute("d", rough)

        page.locator(".nbt-panel [data-curves]").hover()
        for place in (".nbt-tip", ".nbt-panel", ".nbt-logged"):
            expect(page.locator(place)).to_contain_text(ATTACK)
        assert page.locator("[onerror]").count() == 0 and errors == []
        assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_after_a_restart_a_dead_run_promises_nothing(notebook):
    notebook.start(CELL["paced"])
    output = notebook.output(CELL["paced"])
    expect(output).to_contain_text("left")
    saved_once_it_says(notebook, "paced", "steps/s")
    notebook._evaluate("await panel.sessionContext.restartKernel();")
    expect(output.locator(".nbt-live")).to_have_count(0)
    expect(output).not_to_contain_text("left")
    expect(output).to_contain_text(re.compile("when this picture was drawn|Interrupted after"))
