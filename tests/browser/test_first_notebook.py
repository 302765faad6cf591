"""The first notebook, as a newcomer meets it."""

from pathlib import Path

import nbformat
from playwright.sync_api import expect

PATH = Path(__file__).parents[2] / "notebooks" / "01-first-look.ipynb"


def test_it_runs_and_its_pictures_outlive_the_kernel(lab):
    content = nbformat.read(PATH, as_version=4)
    content.cells = [cell for cell in content.cells if cell.cell_type == "code"]
    for cell in content.cells:
        cell.outputs = []
    lab.resize(1100, 6000)  # JupyterLab draws only the cells in view
    notebook = lab.open(content)
    notebook.run()
    for shown in (notebook, notebook.reopen(trusted=False)):
        expect(shown.output(1)).to_contain_text("float32")
        expect(shown.output(1)).to_contain_text("cpu")
        expect(shown.output(2)).to_contain_text("1 NaN")
        expect(shown.output(4)).to_contain_text("233")
        for training, steps, verdict in ((5, "10,000 steps", 6), (8, "1,380 steps", 9)):
            expect(shown.output(training)).to_contain_text(steps)
            expect(shown.output(training).locator("img").first).to_be_visible()
            expect(shown.output(verdict)).to_contain_text("llvm")
            expect(shown.output(verdict)).to_contain_text("True")
