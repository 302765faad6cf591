"""The nbtensor kernel: this Python's ipykernel, started with the extension loaded."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nbtensor.display import palette
from nbtensor.io.files import replacing

NAME = "nbtensor"
TITLE = "Python 3 (nbtensor)"
# Unlike `extensions`, this adds to the extensions that the user's own settings load.
LOADS_EXTENSION = "--InteractiveShellApp.extra_extensions=nbtensor"
_OFFERS_MXNET = "--InteractiveShellApp.extra_extensions=nbtensor.jupyter.mxnet_fallback"


def write_spec(
    data_folder: Path, name: str = NAME, title: str = TITLE, *, force: bool = False
) -> Path:
    """Register the kernel under one of Jupyter's data folders, and return its own folder."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name, re.ASCII | re.IGNORECASE):
        raise ValueError(
            f"{name!r} cannot name a kernel. Start with a letter or a digit, and go on with those "
            "or with . _ -"
        )
    folder = data_folder / "kernels" / name.lower()
    if (folder / "kernel.json").exists() and not force and python_of(folder) is None:
        raise ValueError(
            f"{folder} holds a kernel that is not nbtensor's. Choose another --name, or replace it "
            "with --force."
        )
    spec = {
        "argv": [
            sys.executable,
            "-Xfrozen_modules=off",  # or the debugger warns at each start
            *("-m", "ipykernel_launcher", "-f", "{connection_file}"),
            LOADS_EXTENSION,
            _OFFERS_MXNET,
        ],
        "display_name": title,
        "language": "python",
        "metadata": {"debugger": True},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in (("logo-svg.svg", _logo()), ("kernel.json", json.dumps(spec, indent=1))):
        with replacing(folder / file) as draft:
            draft.write_text(text + "\n", encoding="utf-8")
    return folder


def python_of(folder: Path) -> str | None:
    """The Python that a kernel starts, if it is an nbtensor kernel."""
    try:
        command = json.loads((folder / "kernel.json").read_bytes())["argv"]
        return str(command[0]) if LOADS_EXTENSION in command else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


@contextmanager
def offered() -> Iterator[None]:
    """Let a Jupyter server in this process find the kernel. Nothing is left afterwards."""
    before = os.environ.get("JUPYTER_PATH")
    with tempfile.TemporaryDirectory(prefix="nbtensor-") as folder:
        write_spec(Path(folder))
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, (folder, before)))
        try:
            yield
        finally:
            del os.environ["JUPYTER_PATH"]
            if before is not None:
                os.environ["JUPYTER_PATH"] = before


def _logo() -> str:
    """Four tinted cells, as on a card."""
    fills = (palette.POSITIVE, palette.NEGATIVE, palette.NEGATIVE, palette.GRADIENT)
    cells = "".join(
        f'<rect x="{4 + 29 * (i % 2)}" y="{4 + 29 * (i // 2)}" width="27" height="27" rx="5" '
        f'fill="{fill}" fill-opacity="{0.5 if i == 2 else 1}"/>'
        for i, fill in enumerate(fills)
    )
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 64 64">{cells}</svg>'
