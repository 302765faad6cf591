"""The other browser tests mean something only if the driver does what it says."""

from playwright.sync_api import expect

DRAWING = """
from IPython.display import HTML
HTML('<b>words</b><svg width="9" height="9"></svg>')
"""


def test_only_an_untrusted_copy_is_sanitized(lab):
    notebook = lab.notebook(DRAWING)
    notebook.run()
    trusted = notebook.reopen(trusted=True)
    expect(trusted.output(0).locator(".jp-RenderedHTML svg")).to_have_count(1)

    lab.theme("dark")
    untrusted = trusted.reopen(trusted=False)
    expect(untrusted.output(0)).to_contain_text("words")
    expect(untrusted.output(0).locator(".jp-RenderedHTML svg")).to_have_count(0)


def test_a_running_cell_can_be_interrupted(lab):
    notebook = lab.notebook("print('begun', flush=True)\nwhile True: pass")
    notebook.start(0)
    expect(notebook.output(0)).to_contain_text("begun")
    assert notebook.running
    notebook.interrupt()
    notebook.wait()
    expect(notebook.output(0)).to_contain_text("KeyboardInterrupt")
