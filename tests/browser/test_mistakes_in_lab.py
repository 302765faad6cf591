from playwright.sync_api import expect


def test_a_mistake_is_drawn_before_its_traceback_and_survives_the_sanitizer(lab):
    notebook = lab.notebook(
        "%load_ext nbtensor\nimport numpy as np, nbtensor as nbt",
        "h, W = nbt.ones((32, 112)), nbt.ones((30, 20))\nh @ W",
        "with nbt.record():\n    d = h[:, :1] - np.ones(32)",
        "%tensors",
    )
    notebook.run(0)
    notebook.start(1)
    notebook.wait()
    notebook.run(2)
    notebook.run(3)
    kinds = [[output.output_type for output in cell.outputs] for cell in notebook.save().cells]
    assert kinds[1:] == [["display_data", "error"], ["display_data"], ["display_data"]]

    def looks(notebook):
        card = notebook.output(1).locator(".nbt-card")
        expect(notebook.output(1)).to_contain_text("Traceback (most recent call last)")
        expect(card).to_contain_text("nbt.ones((112, 20))")
        expect(notebook.output(2)).to_contain_text("pairs every sample with every other")
        expect(notebook.output(3)).to_contain_text("(32, 112)")
        expect(card.locator("img")).to_have_count(2)
        assert card.locator("img").evaluate_all("all => all.every(image => image.naturalWidth)")
        return card.evaluate(
            "card => [...card.querySelectorAll('*')].map(e => e.style.length + e.tagName)"
        )

    live = looks(notebook)
    assert not lab.errors
    lab.theme("dark")
    stranger = notebook.reopen(trusted=False)
    assert looks(stranger) == live
    lab.resize(520)
    body = stranger.output(1).locator(".nbt-card > div").last
    assert body.evaluate("body => body.scrollWidth <= body.clientWidth")
