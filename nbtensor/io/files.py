"""What all formats share: their error, their checks, and writes that happen whole or not at all."""

import errno
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PathLike = str | os.PathLike[str]

AGAIN = "Copy or download it again"
_UNPICKLE = (
    "Loading that could run code. If you trust it, convert it where PyTorch is installed: "
    "safetensors.torch.save_file(torch.load(old, weights_only=True), new)"
)
_OTHER_FORMATS = {
    b"PK\x03\x04": f"a zip archive, as torch.save and np.savez write. {_UNPICKLE}",
    **{bytes([0x80, protocol]): f"a pickle. {_UNPICKLE}" for protocol in range(2, 6)},
    b"\x93NUMPY": "a NumPy file. Read it with np.load",
    b"\x89HDF": "an HDF5 file. Read it with h5py",
    b"GGUF": "a GGUF file. Fetch the model's safetensors instead",
    **{
        bytes([8, ir]): "an ONNX model. Read it with nbt.from_onnx or nbt.Graph.load"
        for ir in range(3, 32)
    },
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    b"<!doctype": "a web page. Download the file itself, not the page about it",
    b"<!DOCTYPE": "a web page. Download the file itself, not the page about it",
}


class FileError(ValueError):
    """A file is damaged, or is not what it was taken for."""


def other_format(start: bytes) -> str | None:
    """What a file with these first bytes is and what to do with it, if it is a common mix-up."""
    return next((words for magic, words in _OTHER_FORMATS.items() if start.startswith(magic)), None)


def as_path(path: PathLike, call: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{call}: the path is a {type(path).__name__}. Pass a str or a Path.")
    return Path(path).expanduser()


def check_is_file(path: Path, wanted: str) -> None:
    """To open a pipe would be to wait for ever."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise FileError(f"{path} is a folder or a device. Give the name of {wanted}.")


def check_version(path: Path, found: str, known: str) -> None:
    if found != known:
        raise FileError(
            f"{path} has format version {found[:20]}, but this nbtensor reads version {known}. "
            "Upgrade nbtensor."
        )


def with_plain_booleans(array: NDArray[Any]) -> NDArray[Any]:
    """A byte above 1 in a file would be true, yet differ from True."""
    return np.asarray(array.view(np.uint8) != 0) if array.dtype == bool else array


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. Once the block has ended well, its file takes the place of `path`."""
    with scratch_beside(path) as scratch:
        path, draft = path.resolve(), scratch / "draft"
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode  # a writer may choose its own
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        os.replace(draft, path)
    with suppress(OSError):  # not every system can flush a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A temporary folder on the same disk as `path`. It raises if `path` could not be written."""
    real = path.resolve()
    if real.exists() and not real.is_file():
        raise FileError(f"{path} is a folder or a device. Give the name of a file to write.")
    if not real.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "Make this folder first", str(path.parent))
    with tempfile.TemporaryDirectory(".partial", _prefix(real), real.parent) as scratch:
        yield Path(scratch)


def remove_leftovers(path: Path) -> None:
    """Clear away what processes left that were killed as they wrote `path`."""
    real = path.resolve()
    for folder in real.parent.glob(f"{glob.escape(_prefix(real))}{'?' * 8}.partial"):
        shutil.rmtree(folder, ignore_errors=True)


def _prefix(path: Path) -> str:
    return f".{path.name[:50]}."  # names have a limit of 255 bytes
