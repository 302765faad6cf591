"""A page that stalls while a widget loads, as a busy laptop's does."""

import pytest
from playwright.sync_api import expect

# anywidget gives a module two seconds to load, and begins by making a URL for it.
STALL = """() => {
    const make = URL.createObjectURL;
    window.stalled = false;
    URL.createObjectURL = (blob) => {
        if (blob.type !== "text/javascript") return make(blob);
        URL.createObjectURL = make;
        const wait = "await new Promise((go) => setTimeout(go, 2300)); window.stalled = true;";
        return make(new Blob([wait, blob], { type: blob.type }));
    };
}"""
GRAPH = """
x = nbt.tensor(2.0)
x.attach_grad()
with nbt.record():
    y = (3 * x + 1) ** 2
nbt.show_graph(y)
"""
LOOP = """
import time
with nbt.live() as plot:
    while True:
        plot.log(loss=1.0)
        time.sleep(0.02)
"""


@pytest.fixture
def stalled(lab):
    """Starts a cell whose widget loads too late, and gives its output."""

    def start(source):
        notebook = lab.notebook("import nbtensor as nbt", source)
        notebook.run(0)
        lab.page.evaluate(STALL)
        notebook.start(1)
        lab.page.wait_for_function("window.stalled")
        return notebook.output(1)

    return start


def button(output, name):
    return output.get_by_role("button", name=name, exact=True)


def test_the_explorer_still_hears_the_kernel(stalled):
    output = stalled(GRAPH)
    button(output, "Backward").click()
    button(output, "Step").click()
    expect(output.locator(".nbt-count")).to_have_text("step 1 of 3")


def test_the_dashboard_still_hears_the_kernel(stalled):
    output = stalled(LOOP)
    button(output, "Pause").click()
    expect(button(output, "Resume")).to_be_visible()
