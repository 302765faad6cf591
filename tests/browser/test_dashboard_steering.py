"""Every control of the dashboard, in real JupyterLab."""

import re

from playwright.sync_api import expect

SETUP = """
import numpy as np
import nbtensor as nbt
from nbtensor import nn, optim

x = np.linspace(-1, 1, 100, dtype="float32")[:, None]
model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = optim.Adam(model.parameters(), lr=0.01)

def train(**settings):
    settings.update(loss=nn.mse_loss, optimizer=optimizer, compile=False)
    return nbt.fit(model, (x, x**2), **settings)
"""
ENDLESS = "run = train(steps=10**7, pace=200_000{})"


def button(output, name):
    return output.get_by_role("button", name=name, exact=True)


def paused_steps(output):
    """Pause, and read the step."""
    button(output, "Pause").click()
    expect(button(output, "Resume")).to_be_visible()
    return int(output.locator(".nbt-progress b").first.inner_text().replace(",", ""))


def test_a_running_cell_is_steered(lab):
    report = "print(run.status, optimizer.lr, run.pace, *[change.name for change in run.changes])"
    notebook = lab.notebook(SETUP, ENDLESS.format("") + "\n" + report)
    notebook.start()
    output = notebook.output(1)
    count, loss = output.locator(".nbt-progress b").first, output.locator(".nbt-loss")
    held = paused_steps(output)
    height = output.bounding_box()["height"]
    button(output, "Step").click()
    expect(count).to_have_text(f"{held + 1:,}")

    box = output.get_by_label("Learning rate", exact=True)
    box.fill("fast")
    box.press("Enter")
    assert "Type a number" in box.evaluate("box => box.validationMessage")
    box.fill("0,001")
    box.press("Enter")
    expect(loss).to_contain_text("lr 0.01 → 0.001")
    output.get_by_label("Learning rate slider").fill("-2.3")
    expect(loss).to_contain_text("lr 0.001 → 0.005")
    expect(box).to_have_value("0.005")
    output.get_by_label("Pace").select_option("full speed")
    expect(loss).to_contain_text("full speed")
    expect(count).to_have_text(f"{held + 1:,}")

    button(output, "Resume").click()
    expect(count).not_to_have_text(f"{held + 1:,}")
    assert notebook.running and output.bounding_box()["height"] == height
    button(output, "Stop").click()
    notebook.wait()
    expect(output).to_contain_text("stopped 0.005 None pause step lr lr pace resume stop")
    assert "lr 0.001 → 0.005" in notebook.save().cells[1].outputs[0].data["text/html"]
    assert lab.errors == []


def test_a_finished_run_is_explored_replayed_and_compared(lab):
    lab.resize(1100, 1500)
    cells = (
        "run = train(steps=480)",
        "nbt.compare({'first': run, 'more': train(steps=99, live=False)})",
    )
    notebook = lab.notebook(SETUP, *cells)
    notebook.run()
    output = notebook.output(1)
    loss, prediction = output.locator(".nbt-loss"), output.locator(".nbt-prediction img").first
    chart, log = loss.locator("[data-curves]"), button(loss, "Log scale")
    expect(log).to_have_attribute("aria-pressed", "true")
    log.click()
    expect(log).to_have_attribute("aria-pressed", "false")
    curve = chart.locator("img").get_attribute("src")
    loss.get_by_label("Smoothing").fill("0.6")
    expect(loss).to_contain_text("smoothed")
    assert chart.locator("img").get_attribute("src") != curve

    width = chart.bounding_box()["width"]
    chart.hover(position={"x": width / 2, "y": 80})
    expect(output.locator(".nbt-tip")).to_have_text(re.compile(r"step 2[34]\dloss \S+ \S+ to \S+"))
    lab.page.mouse.down()
    chart.hover(position={"x": 0.6 * width, "y": 80})
    lab.page.mouse.up()
    expect(chart).to_have_attribute("data-frame", re.compile(r"^2[34]\d 2[89]\d "))
    expect(loss).not_to_contain_text("min to max")  # single steps now
    button(loss, "reset zoom").click()
    expect(chart).to_have_attribute("data-frame", re.compile("^0 480 "))

    latest = prediction.get_attribute("src")
    output.get_by_label("Replay").fill("0")
    expect(output).to_contain_text("the model at step 0")
    assert prediction.get_attribute("src") != latest
    output.locator(".nbt-thumbnail").nth(1).click()
    expect(output).to_contain_text(re.compile("the model at step [1-9]"))
    button(output, "Latest").click()
    expect(prediction).to_have_attribute("src", latest)

    compared = notebook.output(2)
    compared.locator("[data-curves]").hover(position={"x": 50, "y": 80})
    expect(compared.locator(".nbt-tip")).to_have_text(re.compile(r"first \d.*more \d"))
    assert lab.errors == []


def test_a_reload_in_mid_run_brings_back_the_history_and_the_controls(lab):
    notebook = lab.notebook(SETUP, ENDLESS.format(""))
    notebook.save()  # so that the saved notebook has no output at all
    notebook.start()
    expect(notebook.output(1).locator(".nbt-progress")).to_contain_text("steps/s")
    held = paused_steps(notebook.output(1))
    lab.page.once("dialog", lambda dialog: dialog.accept())
    lab.reload()
    output = notebook.output(1)
    expect(output.locator(".nbt-loss img")).to_have_attribute("alt", re.compile(f"step {held:,}:"))
    button(output, "Stop").click()
    ending = f"Stopped after {held:,} steps"
    assert len(notebook.saved_once_it_says(1, ending)) == 1


def test_with_no_subshells_the_buttons_say_so_and_work_in_the_background(lab):
    older_kernel = "from nbtensor.jupyter import channel\nchannel.has_subshells = lambda: False"
    cells = ENDLESS.format(""), ENDLESS.format(", background=True")
    notebook = lab.notebook(SETUP + older_kernel, *cells)
    notebook.run(0)
    notebook.start(1)
    expect(notebook.output(1)).to_contain_text("Pass background=True")
    expect(button(notebook.output(1), "Pause")).to_be_disabled()
    notebook.interrupt()
    notebook.wait()

    notebook.run(2)
    output = notebook.output(2)
    held = paused_steps(output)
    button(output, "Stop").click()
    expect(output).to_contain_text(f"Stopped after {held:,} step")


def test_a_loop_of_ones_own_is_steered(lab):
    loop = """
with nbt.live(steps=10**7, pace=200_000, model=model, optimizer=optimizer) as plot:
    while True:
        with nbt.record():
            loss = nn.mse_loss(model(nbt.tensor(x)), nbt.tensor(x**2))
        loss.backward()
        optimizer.step()
        plot.log(loss=loss)
        plot.predictions(x, x**2, model)
print(plot.status, optimizer.lr, optimizer.steps)
"""
    notebook = lab.notebook(SETUP, loop)
    notebook.start()
    output = notebook.output(1)
    expect(output).to_contain_text(re.compile("model − target.*2 Linear"))
    held = paused_steps(output)
    output.get_by_label("Learning rate slider").fill("-3")
    button(output, "Step").click()
    expect(output.locator(".nbt-progress b").first).to_have_text(f"{held + 1:,}")
    button(output, "Stop").click()
    notebook.wait()
    expect(output).to_contain_text(f"stopped 0.001 {held + 1}")
