"""Every control of the playground, in real JupyterLab."""

import re

from playwright.sync_api import expect


def test_a_network_is_edited_trained_looked_into_and_copied_out(lab):
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    in_a_box = "from ipywidgets import VBox\nVBox([nbt.playground('sine').widget])"
    notebook = lab.notebook("import nbtensor as nbt\nnbt.playground()", in_a_box)
    notebook.run(0)
    output = notebook.output(0)
    steps, plane = output.locator(".nbt-progress b"), output.locator("[data-click]")

    def press(name):
        output.get_by_role("button", name=name, exact=True).click()

    for name in ("More layers", "More neurons in layer 1", "Fewer neurons in layer 3"):
        press(name)
    expect(output).to_contain_text("2 → 7 → 4 → 3 → 2")
    height = output.bounding_box()["height"]
    press("Fewer layers")
    menus = {"Data": "blobs", "Noise": "0.2", "Activation": "relu", "Optimiser": "SGD"}
    for name, choice in {**menus, "Batch": "8", "Speed": "slow"}.items():
        output.get_by_label(name, exact=True).select_option(choice)
    output.get_by_label("Learning rate slider").fill("-1")
    press("Step")
    expect(steps).to_have_text("1")
    press("Reset")
    expect(steps).to_have_text("0")

    press("Play")
    expect(steps).not_to_have_text("0")
    press("2")
    for _ in range(2):
        plane.click(position={"x": 12, "y": 12})
    expect(output).to_contain_text("242 points")
    press("Undo")
    expect(output).to_contain_text("241 points")
    output.get_by_title("Neuron 2 of layer 1").click()
    expect(output.locator(".nbt-output")).to_contain_text("Neuron 2 of layer 1")
    press("show output")
    press("Pause")
    expect(output.get_by_role("button", name="Play")).to_be_visible()
    assert output.bounding_box()["height"] == height

    press("Copy")
    expect(output).to_contain_text("Copied")
    code = lab.page.evaluate("navigator.clipboard.readText()")
    for part in ("Linear(7, 4), nn.ReLU()", "SGD(model.parameters(), lr=0.1)", "batch_size=8"):
        assert part in code
    assert "blobs(300, noise=0.2)" in code and "[targets, [2]]" in code
    assert re.search(r"\[inputs, \[\[-2\.\d+, 2\.\d+\]\]\]", code)  # the top left corner
    assert "241 points" in notebook.saved_once_it_says(0, "241 points")[0]

    notebook.run(1)
    box = notebook.output(1).locator(".widget-vbox")
    box.get_by_role("button", name="Step").click()
    expect(box.locator(".nbt-progress b")).to_have_text("1")
    assert lab.errors == []


def test_classes_with_long_names_keep_their_colours(lab):
    data = "np.arange(60.0).reshape(30, 2), ['setosa', 'versicolor', 'virginica'] * 10"
    notebook = lab.notebook(f"import numpy as np, nbtensor as nbt\nnbt.playground(({data}))")
    notebook.run()
    brush = notebook.output(0).get_by_role("button", name="versicolor")
    expect(brush).to_be_enabled()
    assert brush.locator("span").bounding_box()["width"] > 5
