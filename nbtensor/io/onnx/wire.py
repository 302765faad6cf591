"""Just enough of protobuf's encoding to move large tensors between a file and their arrays.

The library reads and writes only whole messages, and so holds each weight two or three times.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

# The numbers of the fields, in onnx.proto, that lead from a model to the bytes of its weights.
GRAPH, TRAINING_INFO, ALGORITHM, INITIALIZER, RAW_DATA = 7, 20, 2, 5, 9

_IN_GRAPH = {INITIALIZER: {RAW_DATA: None}}
_IN_MODEL = {GRAPH: _IN_GRAPH, TRAINING_INFO: {ALGORITHM: _IN_GRAPH}}
_LARGE = 2**16  # bytes
_NUMBER, _SIZED = 0, 2  # kinds of field
_FIXED_SIZES = {1: 8, 5: 4}  # of the other kinds

Pieces = list[bytes | memoryview]


def field(number: int, pieces: Pieces) -> Pieces:
    """A field that holds `pieces`, which are not copied."""
    return [_varint(number << 3 | _SIZED) + _varint(sum(map(len, pieces))), *pieces]


def without_weights(file: BinaryIO, size: int, stand_in: Callable[[int, int], bytes]) -> bytes:
    """A model's bytes, with `stand_in(offset, length)` in place of each large `raw_data`."""

    def copied(start: int, end: int) -> bytes:
        file.seek(start)
        return file.read(end - start)

    def message(start: int, end: int, inside: Mapping[int, Any]) -> Pieces:
        pieces: Pieces = []
        for number, head, body, stop in _sized_fields(file, start, end):
            if number in inside and stop - body >= _LARGE:
                pieces.append(copied(start, head))
                if inside[number] is None:
                    pieces.append(stand_in(body, stop - body))
                else:
                    pieces += field(number, message(body, stop, inside[number]))
                start = stop
        return [*pieces, copied(start, end)]

    return b"".join(message(0, size, _IN_MODEL))


def read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = (file.read(1) or b"\0")[0]
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


def _sized_fields(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number of each, where it and its contents begin, and where it ends.

    It stops at anything malformed, which is the library's to refuse.
    """
    while end - start >= _LARGE:
        file.seek(start)
        number, kind = divmod(read_varint(file), 8)
        if not number or kind not in (_NUMBER, _SIZED, *_FIXED_SIZES):
            return
        value = _FIXED_SIZES.get(kind) or read_varint(file)
        body = file.tell()
        if (stop := body if kind == _NUMBER else body + value) > end:
            return
        if kind == _SIZED:
            yield number, start, body, stop
        start = stop


def _varint(value: int) -> bytes:
    low = []
    while value >= 128:
        low.append(value & 127 | 128)
        value >>= 7
    return bytes([*low, value])
