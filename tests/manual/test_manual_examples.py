"""Every Python example in the README and in docs/ runs."""

import ast

import pytest
from manual_pages import NOT_RUN, PAGES, examples, name_of
from page_runner import run_page
from public_features import imports_pytorch

EXAMPLES = {name_of(page): examples(page.read_text(encoding="utf-8")) for page in PAGES}
RUN = {page: [e for e in found if not NOT_RUN.match(e.code)] for page, found in EXAMPLES.items()}

pytestmark = pytest.mark.xdist_group("manual")  # one server forks them all


def marked(page):
    needs_pytorch = any(imports_pytorch(example.code) for example in RUN[page])
    return pytest.param(page, marks=[pytest.mark.pytorch] if needs_pytorch else [])


@pytest.mark.parametrize("page", [marked(page) for page, found in RUN.items() if found])
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    if fault := run_page(RUN[page], tmp_path):
        pytest.fail(f"{page}:\n{fault}", pytrace=False)


def test_few_examples_are_not_run_and_those_are_python():
    left_out = [e for found in EXAMPLES.values() for e in found if NOT_RUN.match(e.code)]
    assert len(left_out) <= 6
    for example in left_out:
        ast.parse(example.code)


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("assert x == 2", "The example at line 7 failed."),
        ("x = = 1", "SyntaxError"),
        ("%no_such_magic", "no_such_magic"),
        ("from nbtensor.display import guard\nguard.attempt('it', lambda: 1 / 0)", "not draw"),
    ],
)
def test_a_broken_example_is_reported(code, complaint, tmp_path):
    page = f"```python\nx = 1\n```\n\nThen:\n\n```python\n{code}\n```\n"
    assert complaint in run_page(examples(page), tmp_path)
