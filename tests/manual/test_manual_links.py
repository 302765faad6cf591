"""Links in the manual lead somewhere, and every page and picture can be reached."""

from functools import cache

import pytest
from manual_pages import PAGES, ROOT, anchors, links, name_of


@cache
def anchors_of(page):
    return anchors(page.read_text(encoding="utf-8"))


def targets(page):
    """(link, file, anchor) for each link that stays in the repository."""
    for link in links(page.read_text(encoding="utf-8")):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        link
        for link, file, anchor in targets(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {file for _, file, _ in targets(ROOT / "README.md")}
    assert [name_of(page) for page in PAGES[1:] if page not in listed] == []


def test_every_picture_is_shown_and_small():
    shown = {file for page in PAGES for _, file, _ in targets(page)}
    pictures = set((ROOT / "docs" / "images").iterdir())
    assert pictures and pictures <= shown
    assert [picture.name for picture in pictures if picture.stat().st_size > 200_000] == []


def test_headings_and_links_are_read_as_github_reads_them():
    page = "# `nbt.jit`, again\n## ELU\n## `elu`\n```sh\n# no\n[a](b)\n```\n[`c`](d.md#e) `f[0](g)`"
    assert anchors(page) == {"nbtjit-again", "elu", "elu-1"}
    assert links(page) == ["d.md#e"]
