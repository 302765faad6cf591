"""The `nbtensor` command: copy the tutorials out of the package and open them in JupyterLab."""

import argparse
import hashlib
import json
import os
import shlex
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from nbtensor import __version__

# Maps each tutorial to its checksum when it was copied: the proof that a copy is unedited.
CHECKSUMS = ".nbtensor-checksums.json"


def main(argv: Sequence[str] | None = None) -> None:
    directory, lab_options = parse(sys.argv[1:] if argv is None else argv)
    if find_spec("jupyterlab") is None:
        install = shlex.join([sys.executable, "-m", "pip", "install", "jupyterlab", "scikit-learn"])
        sys.exit(
            "nbtensor lab: JupyterLab is not installed for this Python. "
            f"Install it, with the tutorials' data:\n    {install}"
        )
    try:
        report = copy_tutorials(tutorials_folder(), directory)
    except OSError as error:
        sys.exit(
            f"nbtensor lab: cannot put the tutorials in {directory}: {error.strerror or error}. "
            "Name a folder that you can write to: nbtensor lab DIR"
        )
    print(f"The tutorials are in {directory}", *report, sep="\n  ", flush=True)
    start_jupyterlab([str(directory), *lab_options])


def parse(argv: Sequence[str]) -> tuple[Path, list[str]]:
    """The folder for the tutorials, and the options meant for JupyterLab."""
    parser = argparse.ArgumentParser(
        prog="nbtensor", description="Tensors and autograd that you can see, inside Jupyter."
    )
    parser.add_argument("--version", action="version", version=f"nbtensor {__version__}")
    lab = parser.add_subparsers(dest="command", required=True).add_parser(
        "lab",
        help="open the tutorials in JupyterLab",
        usage="nbtensor lab [DIR] [JupyterLab options]",
        description="Copy the tutorials to DIR, keeping any that you edited, and open JupyterLab.",
        epilog="DIR comes first. The rest goes to JupyterLab, such as --no-browser or --port 9000.",
    )
    lab.add_argument(
        "directory",
        metavar="DIR",
        nargs="?",
        default="nbtensor-tutorials",
        help="default: ./%(default)s",
    )

    # Split by position, since argparse would take the 9000 of `lab --port 9000` for DIR.
    has_directory = len(argv) > 1 and not argv[1].startswith("-")
    split = 2 if has_directory else 1
    ours, theirs = list(argv[:split]), list(argv[split:])
    if {"-h", "--help"} & set(theirs):
        ours.append("--help")
    directory = parser.parse_args(ours).directory
    return Path(os.path.expanduser(directory)).absolute(), theirs


def tutorials_folder() -> Path:
    """A wheel has the tutorials inside the package; an editable install has them beside it."""
    package = Path(__file__).parent
    packaged = package / "_tutorials"
    return packaged if packaged.is_dir() else package.parent / "notebooks"


def copy_tutorials(source: Path, directory: Path) -> list[str]:
    """Bring `directory` up to date with `source`, never over an edit, and say what was done."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError("it is a file, not a folder")
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise PermissionError("the folder is read-only")

    checksums = read_checksums(directory / CHECKSUMS)
    report = []
    for tutorial in sorted(source.glob("*.ipynb")):
        name, latest = tutorial.name, tutorial.read_bytes()
        copy = directory / name
        present = copy.read_bytes() if copy.is_file() else None
        if present == latest:
            continue
        if not os.path.lexists(copy):
            report.append(f"copied {name}")
        elif present is not None and checksum(present) == checksums.get(name):
            report.append(f"updated {name}, which you had not edited")
        else:
            report.append(f"kept your {name} (move it away to get a fresh copy)")
            continue
        write_atomically(copy, latest)
        checksums[name] = checksum(latest)
        write_atomically(directory / CHECKSUMS, json.dumps(checksums, indent=1).encode())
    return report


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_checksums(path: Path) -> dict[str, str]:
    """A lost or damaged record proves nothing, so then every changed file counts as edited."""
    try:
        checksums = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return checksums if isinstance(checksums, dict) else {}


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def start_jupyterlab(arguments: list[str]) -> None:
    """Serve from this process until stopped, with JupyterLab's own token and address settings."""
    # The tutorials need this Python's kernel, even if the user has another one named python3.
    os.environ.setdefault("JUPYTER_PREFER_ENV_PATH", "1")
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance(arguments)
