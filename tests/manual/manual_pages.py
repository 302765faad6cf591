"""The pages of the manual, and the code, links and headings in them."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# The first line of an example that cannot run on a bare machine.
NOT_RUN = re.compile(r"# Not run by the tests: it needs (a GPU|a download|PyTorch)\.\n")


class Example(NamedTuple):
    line: int
    code: str


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(text):
    return [
        Example(text.count("\n", 0, found.start()) + 1, re.sub(f"(?m)^{found[1]}", "", found[3]))
        for found in FENCE.finditer(text)
        if found[2] in ("python", "py")
    ]


def links(text):
    """The target of every link and picture."""
    words = re.sub(r"`[^`\n]*`", "code", FENCE.sub("", text))
    return re.findall(r"\]\(([^)\s]+)\)", words) + re.findall(r'(?:src|href)="([^"]+)"', words)


def anchors(text):
    """The ids that GitHub gives the headings."""
    found, seen = set(), Counter()
    for heading in re.findall(r"(?m)^#+ (.+)$", FENCE.sub("", text)):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found
