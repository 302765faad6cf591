"""The binary files of CIFAR-10 and CIFAR-100: rows of labels and 3 x 32 x 32 pixels."""

import hashlib
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from nbtensor.data import downloads
from nbtensor.graph.errors import DataError
from nbtensor.io.files import replacing

MIRRORS = ("https://www.cs.toronto.edu/~kriz",)
_PIXELS = 3 * 32 * 32
_MOST_BYTES = 200_000_000  # of an archive, and of a file in it


@dataclass(frozen=True)
class Archive:
    archive: str
    folder: str  # what its authors' archive unpacks to
    labels: int  # in each row
    train: dict[str, str]  # each file's SHA-1
    test: dict[str, str]


CIFAR10 = Archive(
    "cifar-10-binary.tar.gz",
    "cifar-10-batches-bin",
    1,
    {
        "data_batch_1.bin": "aadd24acce27caa71bf4b10992e9e7b2d74c2540",
        "data_batch_2.bin": "c0ba65cce70568cd57b4e03e9ac8d2a5367c1795",
        "data_batch_3.bin": "1dd00a74ab1d17a6e7d73e185b69dbf31242f295",
        "data_batch_4.bin": "aab85764eb3584312d3c7f65fd2fd016e36a258e",
        "data_batch_5.bin": "26e2849e66a845b7f1e4614ae70f4889ae604628",
    },
    {"test_batch.bin": "67eb016db431130d61cd03c7ad570b013799c88c"},
)
CIFAR100 = Archive(
    "cifar-100-binary.tar.gz",
    "cifar-100-binary",
    2,
    {"train.bin": "e207cd2e05b73b1393c74c7f5e7bea451d63e08e"},
    {"test.bin": "8fb6623e830365ff53cf14adec797474f5478006"},
)


def read_part(
    source: Archive, folder: Path, train: bool, mirrors: tuple[str, ...]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The pixels (n, 32, 32, 3) and the labels (n, 1 or 2). Missing files are fetched."""
    contents = []
    for name, checksum in (source.train if train else source.test).items():
        paths = [folder / name, folder / source.folder / name]
        path = next(filter(Path.is_file, paths), paths[0])
        if not path.is_file():
            _fetch(source, folder, mirrors)
        contents.append(path.read_bytes())
        if not _has(contents[-1], checksum):
            raise DataError(f"{path} has the wrong checksum. Delete it, or pass another root.")
    rows = np.frombuffer(b"".join(contents), np.uint8).reshape(-1, source.labels + _PIXELS)
    labels, pixels = np.split(rows, [source.labels], axis=1)
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def _has(content: bytes, checksum: str) -> bool:
    return hashlib.sha1(content, usedforsecurity=False).hexdigest() == checksum


def _fetch(source: Archive, folder: Path, mirrors: tuple[str, ...]) -> None:
    archive = folder / source.archive
    if not archive.is_file():
        downloads.download(mirrors, archive, lambda at: bool(_unpacked(source, at)), _MOST_BYTES)
    if not (files := _unpacked(source, archive)):
        raise DataError(f"{archive} is damaged or incomplete. Delete it, or pass another root.")
    for name, content in files.items():
        if not (folder / name).exists():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)


def _unpacked(source: Archive, archive: Path) -> dict[str, bytes] | None:
    """The data files, if all are there and right. The paths in the archive are never used."""
    wanted, files = source.train | source.test, {}
    try:
        with tarfile.open(archive, "r|gz") as members:
            for member in members:
                name = PurePosixPath(member.name).name
                if member.size > _MOST_BYTES:
                    return None
                if name in wanted and member.isfile() and (file := members.extractfile(member)):
                    files[name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error):
        return None
    return files if all(_has(files.get(name, b""), wanted[name]) for name in wanted) else None
