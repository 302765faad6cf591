"""`make notebooks` saves clean notebooks, and nbval notices when their text changes."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[1]


def write_notebook(path, sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_a_saved_notebook_is_clean_and_only_its_timings_and_pictures_may_change(tmp_path):
    verdicts = {
        "import os, ipywidgets, IPython; n = os.getpid(); unseen = ipywidgets.Button()": "PASSED",
        "print(f'took {n}.5 s, {n} µs a step, {n:,} steps/s')": "PASSED",
        "IPython.display.HTML(f'<b>{n}</b>')": "PASSED",
        "print(f'{n} steps')": "FAILED",
        "n": "FAILED",
        "sorted(Out)": "PASSED",
        "import nbtensor as nbt; called, uncalled = nbt.ones(1), nbt.zeros": "PASSED",
    }
    path = write_notebook(tmp_path / "sample.ipynb", verdicts)
    saving = python("scripts/run_notebooks.py", path)
    assert saving.returncode == 0, saving.stderr
    saved = nbformat.read(path, as_version=4)
    assert "widgets" not in saved.metadata
    assert not any(cell.metadata for cell in saved.cells)

    checking = python("-m", "pytest", "-v", "-c", "pyproject.toml", "-p", "no:cacheprovider", path)
    assert re.findall(r"Cell \d+ (PASSED|FAILED)", checking.stdout) == list(verdicts.values())
    assert "sample.ipynb names nbtensor.zeros, but never executes that." in checking.stdout


def test_a_notebook_that_fails_is_left_as_it_was(tmp_path):
    path = write_notebook(tmp_path / "sample.ipynb", ["print('fine')", "1 / 0"])
    before = path.read_bytes()
    saving = python("scripts/run_notebooks.py", path)
    assert saving.returncode == 1
    assert "ZeroDivisionError" in saving.stderr
    assert path.read_bytes() == before
