"""Run notebooks top to bottom and save them in place, ready to commit.

Usage: python scripts/run_notebooks.py NOTEBOOK...
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError


def run(path: Path) -> None:
    """Replace the outputs saved in `path`. If a cell fails, the file stays as it was."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        kernel_name="python3",
        timeout=300,
        coalesce_streams=True,  # where a stream is cut into messages depends on timing
        resources={"metadata": {"path": path.parent}},
    ).execute()

    # Widget state holds a copy of the JavaScript for each widget; the saved pictures need none.
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)  # the times at which the cell ran

    draft = path.with_name(f".{path.name}.tmp")
    try:
        nbformat.write(notebook, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def main(names: list[str]) -> None:
    if not names:
        sys.exit(__doc__)
    for path in map(Path, names):
        try:
            run(path)
        except (CellExecutionError, OSError) as error:
            sys.exit(f"{path} was not saved. {error}")
        print(f"{path}: {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main(sys.argv[1:])
