"""The `nbtensor` command: open the tutorials, register the kernel, check the installation."""

import argparse
import hashlib
import json
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from nbtensor import __version__
from nbtensor.io.files import FileError, replacing
from nbtensor.jupyter import doctor, kernel

# Maps each tutorial to its checksum when it was copied: the proof that a copy is unedited.
CHECKSUMS = ".nbtensor-checksums.json"
INDEX = "00-index.ipynb"


def main(argv: Sequence[str] | None = None) -> None:
    arguments, lab_options = parse(sys.argv[1:] if argv is None else argv)
    if arguments.command == "lab":
        lab(as_folder(arguments.directory), lab_options)
    elif arguments.command == "install-kernel":
        install_kernel(arguments)
    else:
        report, healthy = doctor.examine()
        print(report)
        if not healthy:
            sys.exit(1)


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our arguments, and the options meant for JupyterLab."""
    parser = argparse.ArgumentParser(
        prog="nbtensor", description="Tensors and autograd that you can see, inside Jupyter."
    )
    parser.add_argument("--version", action="version", version=f"nbtensor {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "lab",
        help="open the tutorials in JupyterLab",
        usage="nbtensor lab [DIR] [JupyterLab options]",
        description="Copy the tutorials to DIR, keeping any that you edited, and open JupyterLab.",
        epilog="DIR comes first. The rest goes to JupyterLab, such as --no-browser or --port 9000.",
    ).add_argument(
        "directory",
        metavar="DIR",
        nargs="?",
        default="nbtensor-tutorials",
        help="default: ./%(default)s",
    )

    install = commands.add_parser(
        "install-kernel",
        help="register a Jupyter kernel that has the extension loaded",
        description="Register a Jupyter kernel that runs this Python with the extension loaded.",
    )
    where = install.add_mutually_exclusive_group()
    where.add_argument("--user", action="store_true", help="for this user (the default)")
    where.add_argument(
        "--sys-prefix",
        dest="prefix",
        action="store_const",
        const=sys.prefix,
        help="for this environment only",
    )
    where.add_argument("--prefix", metavar="DIR", help="under DIR/share/jupyter")
    install.add_argument("--name", default=kernel.NAME, help="default: %(default)s")
    install.add_argument("--display-name", default=kernel.TITLE, help="default: %(default)s")
    install.add_argument("--force", action="store_true", help="replace any kernel of that name")

    commands.add_parser(
        "doctor",
        help="report versions, devices and what is missing",
        description="Report versions, devices and what is missing. A fault gives exit status 1.",
    )

    if not argv or argv[0] != "lab":
        return parser.parse_args(argv), []
    # Split by position, since argparse would take the 9000 of `lab --port 9000` for DIR.
    has_directory = len(argv) > 1 and not argv[1].startswith("-")
    split = 2 if has_directory else 1
    ours, theirs = list(argv[:split]), list(argv[split:])
    if {"-h", "--help"} & set(theirs):
        ours.append("--help")
    return parser.parse_args(ours), theirs


def as_folder(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def install_kernel(arguments: argparse.Namespace) -> None:
    if find_spec("ipykernel") is None:
        sys.exit(
            "nbtensor install-kernel: ipykernel is not installed for this Python. Install it:\n"
            f"    {doctor.pip_install('ipykernel')}"
        )
    from jupyter_core.paths import jupyter_data_dir

    prefix = arguments.prefix
    data = as_folder(prefix) / "share" / "jupyter" if prefix else Path(jupyter_data_dir())
    try:
        folder = kernel.write_spec(
            data, arguments.name, arguments.display_name, force=arguments.force
        )
    except ValueError as error:
        sys.exit(f"nbtensor install-kernel: {error}")
    except OSError as error:
        sys.exit(
            f"nbtensor install-kernel: cannot write to {data}: {error.strerror or error}. "
            "Choose another place, with --user, --sys-prefix or --prefix DIR."
        )
    print(f'Installed the kernel "{arguments.display_name}" in {folder}')
    print(f"To remove it: jupyter kernelspec remove {folder.name}")


def lab(directory: Path, options: list[str]) -> None:
    if find_spec("jupyterlab") is None:
        sys.exit(
            "nbtensor lab: JupyterLab is not installed for this Python. Install it, with the "
            f"tutorials' data:\n    {doctor.pip_install('jupyterlab', 'scikit-learn')}"
        )
    try:
        report = copy_tutorials(tutorials_folder(), directory)
    except (OSError, FileError) as error:
        why = str(getattr(error, "strerror", None) or error).rstrip(".")
        sys.exit(
            f"nbtensor lab: cannot put the tutorials in {directory}: {why}. "
            "Name a folder that you can write to: nbtensor lab DIR"
        )
    print(f"The tutorials are in {directory}", *report, sep="\n  ", flush=True)
    start_jupyterlab([str(directory), *options])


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
        with replacing(copy) as draft:
            draft.write_bytes(latest)
        checksums[name] = checksum(latest)
        with replacing(directory / CHECKSUMS) as draft:
            draft.write_text(json.dumps(checksums, indent=1), encoding="utf-8")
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


def start_jupyterlab(arguments: list[str]) -> None:
    """Serve the course from this process until stopped, with JupyterLab's own token and address."""
    # The tutorials need this Python's kernel, even if the user has another one named python3.
    os.environ.setdefault("JUPYTER_PREFER_ENV_PATH", "1")
    from jupyterlab.labapp import LabApp

    if not any("default_url" in argument for argument in arguments):
        arguments = [*arguments, f"--LabApp.default_url=/lab/tree/{INDEX}"]
    with kernel.offered():
        LabApp.launch_instance(arguments)
