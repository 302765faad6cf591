"""The model view in real JupyterLab."""

from playwright.sync_api import expect

MODEL = """
import nbtensor as nbt
from nbtensor import nn
class Block(nn.Module):
    def __init__(self):
        self.conv, self.act = nn.Conv2d(3, 3, 3, padding=1), nn.ReLU()
    def forward(self, x):
        return x + self.act(self.conv(x))
net = nn.Sequential(*(Block() for _ in range(12)), nn.Flatten(), nn.Linear(192, 2))
nbt.show_graph(net, nbt.random.normal(0, 1, (4, 3, 8, 8)), labels=["cat", "dog"])
"""


def test_it_fits_a_screen_and_the_keys_work_after_a_click(lab):
    notebook = lab.notebook(MODEL, 'nbt.show(nbt.eye(2), labels=["cat", "dog"])')
    notebook.run()
    view = notebook.output(0).locator(".nbt-explorer")
    selected, keys = view.locator(".nbt-pane-details b").first, lab.page.keyboard
    expect(selected).to_have_text("0.conv")
    view.locator(".nbt-pane-block").get_by_text("3", exact=True).click()
    expect(selected).to_have_text("3.conv")
    keys.press("ArrowDown")
    expect(selected).to_have_text("3.act")
    keys.press("/")
    keys.type("11.conv")
    expect(selected).to_have_text("11.conv")
    keys.press("Escape")
    view.get_by_label("Find an output").fill("dog")
    expect(view.locator(".nbt-pane-outcome")).not_to_contain_text("cat")
    assert view.bounding_box()["height"] < 720
    view.get_by_role("button", name="Backward").click()
    keys.press("ArrowRight")
    expect(view.locator(".nbt-count")).to_contain_text("step 1 of")
    keys.press("l")
    expect(selected).to_be_visible()
    expect(selected).to_have_text("11.conv")
    expect(notebook.output(1).locator(".nbt-inspector")).to_contain_text("[cat, cat]")
