"""notebooks/ is one course: indexed, linked in order, saved, and using all that is public."""

import ast
import json
import re
import sys
from itertools import pairwise

import pytest
from IPython.core.inputtransformer2 import TransformerManager
from public_features import COURSE, Witness, cells, mentions, notebooks, public_names

import nbtensor as nbt

INDEX, *LESSONS = notebooks()
EXTRAS = {"sklearn": "lab", "onnx": "onnx", "onnxruntime": "course", "dask": "cluster"}

each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def links(text):
    return re.findall(r"\]\(([^)]+)\)", text)


def prose(path):
    return "\n\n".join(cells(path, "markdown"))


def title(path):
    return prose(path).partition("\n")[0].removeprefix("# ")


def syntax(path):
    code = map(TransformerManager().transform_cell, cells(path, "code"))
    return [node for cell in code for node in ast.walk(ast.parse(cell))]


@pytest.fixture
def magics(shell):
    """Whatever loading the extension adds to a shell."""

    def known():
        table = shell.magics_manager.magics
        return {f"%{name}" for name in table["line"]} | {f"%%{name}" for name in table["cell"]}

    before = known()
    nbt.load_ipython_extension(shell)
    yield known() - before
    nbt.unload_ipython_extension(shell)


def test_every_public_feature_is_in_some_notebooks_code(magics):
    """That the code also runs is checked after each notebook, by its item called Features."""
    assert {"%tensors", "%%graph"} <= magics
    named = {name for path in LESSONS for name in mentions(cells(path, "code"))}
    assert sorted((public_names() | magics) - named) == []


def test_words_and_other_libraries_names_are_not_features():
    sources = [
        "import numpy as np, nbtensor as nbt\nfrom nbtensor.nn import relu as bend",
        "'nbt.sin'  # nbt.cos\nnp.tan(1), nbt.zeros(1).exp(), bend",
        "%tensors",
        "from mxnet import nd\nnd.ones(1)",
    ]
    expected = {"nbtensor.zeros", "nbtensor.nn.relu", "%tensors", "nbtensor.mx.nd"}
    assert set(mentions(sources)) == expected


def test_a_feature_that_is_named_but_not_executed_is_noticed(tmp_path):
    path = tmp_path / "cell.py"
    path.write_text(
        "import nbtensor as nbt\n"
        "unused = nbt.cos, nbt.nn.Tanh\n"
        "nbt.nn.ReLU()(nbt.sin(nbt.pi))\n"
        "def never():\n"
        "    return nbt.tan(nbt.e)\n"
        "try:\n"
        "    pass\n"
        "except nbt.ShapeError:\n"
        "    pass\n"
    )
    namespace = {}
    witness = Witness(namespace)
    before = sys.gettrace()
    try:
        witness.expect(mentions([path.read_text()]))
        exec(compile(path.read_text(), path, "exec"), namespace)
    finally:
        sys.settrace(before)
    missing = [name.removeprefix("nbtensor.") for name in witness.missing()]
    assert missing == ["ShapeError", "cos", "e", "nn.Tanh", "tan"]


def test_the_notebooks_are_numbered_without_a_gap():
    assert [path.name[:3] for path in notebooks()] == [f"{n:02}-" for n in range(len(LESSONS) + 1)]


def test_the_index_lists_every_notebook_in_order_under_its_title():
    rows = re.findall(r"^(\d+)\. \[\*\*(.+?)\*\*\]\((.+?)\)", prose(INDEX), re.MULTILINE)
    assert rows == [(str(int(path.name[:2])), title(path), path.name) for path in LESSONS]


def test_each_notebook_ends_with_a_link_to_the_next():
    for path, following in pairwise([*LESSONS, INDEX]):
        last = json.loads(path.read_text(encoding="utf-8"))["cells"][-1]
        assert following.name in links("".join(last["source"])), path.name


def test_links_resolve():
    for path in notebooks():
        # `nbtensor lab` copies only the notebooks, so a link to anything else would break there.
        assert set(links(prose(path))) <= {other.name for other in notebooks()}, path.name
        for page in re.findall(r"docs/[\w/-]+\.md", prose(path)):
            assert (COURSE.parent / page).is_file(), f"{path.name} names {page}"


def test_the_manual_names_only_notebooks_that_exist():
    for page in [COURSE.parent / "README.md", *COURSE.parent.glob("docs/**/*.md")]:
        for name in re.findall(r"\b\d\d-[\w-]+\.ipynb", page.read_text(encoding="utf-8")):
            assert (COURSE / name).is_file(), f"{page.name} names {name}"


def test_only_sampled_text_escapes_comparison_on_a_cpu():
    escapes = [
        path.name
        for path in LESSONS
        for _ in re.findall(
            r"(?i)(?:nbval|pytest.validate).(?:ignore|skip)", path.read_text("utf-8")
        )
    ]
    assert escapes == ["10-transformer.ipynb"]


@each_lesson
def test_it_asserts_something_and_says_which_extra_it_needs(path):
    nodes = syntax(path)
    assert any(isinstance(node, ast.Assert) for node in nodes)

    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    extras = {EXTRAS.get(module.partition(".")[0]) for module in modules} - {None}
    if len(extras) > 1:
        extras = {"course"}
    if any(module.partition(".")[0] == "torch" for module in modules):
        assert "Needs PyTorch" in cells(path, "markdown")[0]
        if not extras:
            return
    needs = f"Needs the `{extras.pop()}` extra" if extras else "Needs no extra"
    assert needs in cells(path, "markdown")[0]


@each_lesson
def test_it_is_saved_small_and_run_from_top_to_bottom(path):
    content = json.loads(path.read_text(encoding="utf-8"))
    counts = [cell["execution_count"] for cell in content["cells"] if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert "widgets" not in content["metadata"]
    assert path.stat().st_size < 500_000
