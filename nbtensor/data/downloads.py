"""Downloading a file so that it appears whole and checked, or not at all."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from nbtensor.graph.errors import DataError

_PATIENCE = 30  # seconds of silence from a server


class _Sink:
    """What pooch writes to and reports to. Its own bar counts chunks, and so overshoots."""

    def __init__(self, file: BinaryIO, bar: Any, most_bytes: int) -> None:
        self._file, self._bar, self._most_bytes = file, bar, most_bytes
        self.total = 0

    def write(self, chunk: bytes) -> None:
        if self._file.tell() + len(chunk) > self._most_bytes:
            raise DataError(f"it sends more than the {self._most_bytes:,} bytes expected")
        self._file.write(chunk)
        self._bar.total = self.total or None
        self._bar.update(len(chunk))

    def _ignore(self, *_: object) -> None:
        pass

    flush = update = reset = close = _ignore


def download(
    mirrors: Sequence[str], path: Path, is_right: Callable[[Path], bool], most_bytes: int
) -> None:
    """Fetch the file named like `path` from the first mirror whose copy passes `is_right`."""
    import pooch
    from tqdm import tqdm

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    failures = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{path.name}"
        try:
            with draft.open("wb") as file, tqdm(desc=path.name, unit="B", unit_scale=True) as bar:
                sink = _Sink(file, bar, most_bytes)
                fetch = pooch.HTTPDownloader(sink, chunk_size=1 << 16, timeout=_PATIENCE)
                try:
                    fetch(url, sink, None)
                except (OSError, DataError) as error:
                    failures.append(f"{url}: {error}")
                    continue
            if is_right(draft):
                draft.replace(path)
                return
            failures.append(f"{url}: its checksum is wrong")
        finally:
            draft.unlink(missing_ok=True)
    raise OSError(
        f"{path.name} could not be downloaded. Try again, pass url= for another mirror, or put the "
        f"file in {path.parent} yourself.\n" + "\n".join(failures)
    )
