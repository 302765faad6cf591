"""Take the manual's screenshots in real JupyterLab, and save them in docs/images/.

Usage: python scripts/take_screenshots.py [NAME...]

Chromium is looked for in NBTENSOR_CHROMIUM, then on PATH.
"""

import io
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from PIL import Image
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = str(ROOT / "tests" / "browser"), str(ROOT / "tests")

from conftest import BROWSERS, FLAGS  # noqa: E402
from lab_driver import PATIENCE, Lab, Server  # noqa: E402

WINDOW = {"width": 1080, "height": 1500}
MARGIN = 8
ALIGNED = ".jp-InputArea { padding-right: 20px; box-sizing: border-box }"  # as outputs have
SETUP = """
%load_ext nbtensor
import numpy as np
import nbtensor as nbt
from nbtensor import nn, optim
from sklearn.datasets import load_digits

nbt.random.seed(0)
digits = load_digits()
X, y = (digits.images[:, None] / 16).astype("float32"), digits.target
"""
POLYNOMIAL = """
x = nbt.tensor([2.0])
x.attach_grad()
with nbt.record():
    y = 5 * x**4 + 3 * x**3 + 7 * x**2 + 9 * x - 5
nbt.show_graph(y)
"""
GRADIENT = """
w = nbt.random.normal(0, 1, shape=(3, 4))
w.attach_grad()
with nbt.record():
    loss = nn.relu(w) ** 2
loss.backward()
"""
NETWORK = """
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
optimizer = optim.Adam(model.parameters(), lr=0.003)
"""
TRAINING = """
run = nbt.fit(model, (X[:1400], y[:1400]), validation=(X[1400:], y[1400:]), metrics=["accuracy"],
              loss=nn.cross_entropy, optimizer=optimizer, epochs=25, pace=40)
"""
RESIDUAL = """
class Block(nn.Module):
    def __init__(self):
        self.conv1, self.conv2 = nn.Conv2d(12, 12, 3, padding=1), nn.Conv2d(12, 12, 3, padding=1)
        self.act1, self.act2 = nn.ReLU(), nn.ReLU()

    def forward(self, x):
        h = self.act1(self.conv1(x))
        return self.act2(x + self.conv2(h))

class ResNet(nn.Module):
    def __init__(self):
        self.stem, self.fc = nn.Conv2d(1, 12, 3, padding=1), nn.Linear(192, 10)
        self.blocks, self.pool = nn.Sequential(Block(), Block(), Block()), nn.MaxPool2d(2)

    def forward(self, x):
        return self.fc(self.pool(self.blocks(self.stem(x))).reshape(len(x), -1))

model, names = ResNet(), "zero one two three four five six seven eight nine".split()
optimizer = optim.Adam(model.parameters(), lr=0.003)
for images, targets in [*nbt.batches((X[32:], y[32:]))] * 3:
    with nbt.record():
        loss = nn.cross_entropy(model(images), targets)
    loss.backward()
    optimizer.step()
"""
STUCK = """
X, sizes = X.reshape(-1, 64), [64, *[128] * 6]
hidden = [part for n, m in zip(sizes, sizes[1:]) for part in (nn.Linear(n, m), nn.Tanh())]
model = nn.Sequential(*hidden, nn.Linear(128, 10))
for layer in hidden[::2]:
    nn.init.normal_(layer.weight, std=1)
sgd = optim.SGD(model.parameters(), lr=0.05)
"""
STUCK_TRAINING = """
run = nbt.fit(model, (X[:1400], y[:1400]), validation=(X[1400:], y[1400:]), metrics=["accuracy"],
              loss=nn.cross_entropy, optimizer=sgd, steps=600)  # weights drawn with std=1
"""
WAVES = """
t, i, j = np.ogrid[:16, -3:3:400j, -4:4:600j]
waves = np.cos(7 * np.hypot(i, j - 1.5) - t) + np.cos(7 * np.hypot(i, j + 1.5) - t)
"""


def button(output, name):
    return output.get_by_role("button", name=name, exact=True)


# Each scene runs some cells, and returns the parts of the page that the picture must hold.


def explorer(lab):
    notebook = lab.notebook(SETUP, POLYNOMIAL)
    notebook.run()
    output = notebook.output(1)
    button(output, "Backward").click()
    for _ in range(6):
        button(output, "Step").click()
    expect(output.locator(".nbt-count")).to_have_text("step 6 of 11")
    return [code_above(output), output]


def model(lab):
    lab.resize(1300, 2000)
    notebook = lab.notebook(SETUP + RESIDUAL, "nbt.show_graph(model, X[:32], labels=names)")
    notebook.run()
    output = notebook.output(1)
    output.get_by_label("Sample").fill("3")
    expect(output.locator(".nbt-layer-controls")).to_contain_text("three")
    return [code_above(output), output]


def cards(lab):
    field = "activations = np.random.default_rng(0).normal(size=(2048, 2048)).cumsum(0) / 40"
    fault = "activations[1200, 700] = np.nan"
    notebook = lab.notebook(f"{SETUP}{GRADIENT}{field}\n{fault}", "w", "activations")
    notebook.run()
    return [code_above(notebook.output(1)), notebook.output(2)]


def inspector(lab):
    notebook = lab.notebook(SETUP + WAVES, 'nbt.show(waves, names="time row column")')
    notebook.run()
    output = notebook.output(1)
    output.locator("canvas").first.click()
    expect(output.locator(".nbt-inspector")).to_have_attribute("aria-busy", "false")
    return [code_above(output), output]


def dashboard(lab):
    notebook = lab.notebook(SETUP + NETWORK, TRAINING)
    notebook.run(0)
    notebook.start(1)
    output = notebook.output(1)
    steps = output.locator(".nbt-progress b").first
    expect(steps).to_have_text(re.compile(r"^[7-9]\d\d$"), timeout=PATIENCE * 2000)  # of 1,100
    button(output, "Pause").click()
    expect(button(output, "Resume")).to_be_visible()
    return [code_above(output), output]


def findings(lab):
    notebook = lab.notebook(SETUP + STUCK, STUCK_TRAINING)
    notebook.run()
    output = notebook.output(1)
    button(output, "Try on a copy").first.click()
    expect(output.locator(".nbt-trial-figures")).to_be_visible()
    return [code_above(output), output]


def playground(lab):
    notebook = lab.notebook(SETUP, 'nbt.playground("spiral", hidden=(8, 8, 6)).step(2500)')
    notebook.run()
    output = notebook.output(1)
    expect(button(output, "Play")).to_be_enabled()
    return [code_above(output), output]


def table(lab):
    course = nbformat.read(ROOT / "notebooks" / "33-a-real-table.ipynb", 4)
    setup, writing = [cell.source for cell in course.cells if cell.cell_type == "code"][:2]
    reading = 'nbt.read_table("customers.csv", target="Left", scale=True)'
    notebook = lab.notebook(f"{setup}\n{writing}", reading)
    notebook.run()
    return [code_above(notebook.output(1)), notebook.output(1)]


def mistake(lab):
    cell = "h = nbt.ones((32, 112))\nW = nbt.random.normal(0, 1, (30, 20))\nout = h @ W"
    notebook = lab.notebook(SETUP, cell)
    notebook.start()
    notebook.wait()
    card = notebook.output(1).locator(".nbt-card")
    card.evaluate("card => card.style.margin = '20px 0'")  # keeps the traceback out of the picture
    return [card]


SCENES = {
    scene.__name__: scene
    for scene in (
        explorer,
        model,
        cards,
        inspector,
        dashboard,
        findings,
        playground,
        table,
        mistake,
    )
}


def code_above(output):
    return output.locator("xpath=ancestor::*[contains(@class, 'jp-CodeCell')]").locator(
        ".jp-InputArea-editor"
    )


def photograph(lab, parts, path):
    """Save the page from the first of `parts` to the last, as wide as the first."""
    # Selecting the first cell moves the focus ring and the cell's toolbar out of the picture.
    lab.page.locator(".jp-InputPrompt").first.click()
    lab.page.wait_for_timeout(1000)  # for transitions to end
    boxes = [part.bounding_box() for part in parts]
    left, top = boxes[0]["x"] - MARGIN, boxes[0]["y"] - MARGIN
    width = boxes[0]["width"] + 2 * MARGIN
    height = max(box["y"] + box["height"] for box in boxes) + MARGIN - top
    png = lab.page.screenshot(clip={"x": left, "y": top, "width": width, "height": height})
    image = Image.open(io.BytesIO(png)).convert("RGB")
    small = image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2, dither=Image.Dither.NONE)
    small.save(path, optimize=True)
    print(f"{path.relative_to(ROOT)}: {path.stat().st_size // 1000} kB")


def main(names):
    if unknown := [name for name in names if name not in SCENES]:
        sys.exit(f"There is no screenshot {unknown[0]!r}. Choose from: {', '.join(SCENES)}.")
    chosen = os.environ.get("NBTENSOR_CHROMIUM")
    chromium = next(filter(None, map(shutil.which, [chosen] if chosen else BROWSERS)), None)
    if chromium is None:
        sys.exit("No Chromium was found. Install it, or set NBTENSOR_CHROMIUM to its path.")
    expect.set_options(timeout=PATIENCE * 1000)
    with (
        tempfile.TemporaryDirectory() as home,
        Server(Path(home)).running() as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser,
    ):
        lab = Lab(server, browser.new_page(viewport=WINDOW, device_scale_factor=2))
        lab.page.add_style_tag(content=ALIGNED)
        for name in names or SCENES:
            photograph(lab, SCENES[name](lab), ROOT / "docs" / "images" / f"{name}.png")
            lab.clear()
            lab.resize(**WINDOW)


if __name__ == "__main__":
    main(sys.argv[1:])
