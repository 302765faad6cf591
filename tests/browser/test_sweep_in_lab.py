"""A sweep in real JupyterLab: sorting and stopping while the cell runs, and what is saved."""

from playwright.sync_api import expect

SWEEP = """
import time
import nbtensor as nbt

def train(rate):
    with nbt.live() as plot:
        plot.log(loss=1.0)
        plot.log(loss=1 / rate)
        while rate == 1:
            plot.log(loss=0.875)
            time.sleep(0.02)

results = nbt.sweep(train, {"rate": [2, 0, 4, 1, 8]})
print(results.status, results.best.config)
"""


def test_a_running_sweep_is_sorted_and_stopped(lab):
    notebook = lab.notebook(SWEEP)
    notebook.start()
    output = notebook.output(0)
    rows = output.locator(".nbt-trial")
    numbers = rows.locator("> span:first-child")
    expect(rows.filter(has_text="running")).to_contain_text("0.875")
    expect(numbers).to_have_text(["2", "0", "3", "1", "4"])
    output.get_by_role("button", name="Sort by rate").click()
    expect(numbers).to_have_text(["1", "3", "0", "2", "4"])
    error = output.locator(".nbt-errors details")
    error.locator("summary").click()
    output.get_by_role("button", name="Sort by rate").click()
    expect(numbers).to_have_text(["4", "2", "0", "3", "1"])
    expect(error).to_have_attribute("open", "")  # new frames leave it as the reader set it
    error.locator("summary").click()
    output.get_by_role("button", name="Sort by rate").click()
    expect(numbers).to_have_text(["1", "3", "0", "2", "4"])
    rows.first.click()
    expect(output.locator(".nbt-errors details[open]")).to_contain_text("1 / rate")

    output.get_by_role("button", name="Stop").click()
    expect(output).to_contain_text("stopped {'rate': 4}")
    output.get_by_role("button", name="Sort by rate").click()
    expect(numbers).to_have_text(["4", "2", "0", "3", "1"])
    assert output.locator(".nbt-card").count() == 1 and not lab.errors

    content = notebook.save()
    lab.clear()
    content.metadata["copy"] = "untrusted"
    saved = lab.open(content, kernel=False).output(0)
    expect(saved.locator(".nbt-trial > span:first-child")).to_have_text(["2", "0", "3", "1", "4"])
    expect(saved).to_contain_text("ZeroDivisionError")
