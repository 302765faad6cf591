"""A bad file is refused with its cause. No claim in it is believed."""

import gzip
import io
import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbtensor as nbt


def file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def written(save):
    save(buffer := io.BytesIO(), np.ones(9))
    return buffer.getvalue()


GOOD = file({"a": entry(), "b": entry("BF16", (2,), (8, 12))}, bytes(12))
NESTED = {"__metadata__": {"nbtensor.layout": "nested"}}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("bad") / "model.safetensors"

    def load(data):
        path.write_bytes(data)
        return nbt.load(path)

    return load


def test_a_file_that_is_cut_off_anywhere(load):
    assert list(load(GOOD)) == ["a", "b"]
    for size in range(1, len(GOOD)):
        with pytest.raises(nbt.FileError, match=rf"model.safetensors is cut off.* {size} bytes"):
            load(GOOD[:size])


BAD = {
    "is empty": b"",
    "zip archive": written(np.savez),
    "NumPy file": written(np.save),
    "gzip": gzip.compress(GOOD, mtime=0),
    "Git LFS pointer": b"version https://git-lfs.example/spec/v1\n",
    "web page": b"<!DOCTYPE html><html>",
    "begins with b'x,y": b"x,y\n1,2\n3,4\n",
    "header of 9,223,372,036,854,775,808 bytes": (2**63).to_bytes(8, "little") + b"{}",
    "header alone takes 99,000,000": (99_000_000).to_bytes(8, "little") + b"{}",
    "header claims 4,000,000,000,": file({"a": entry("F32", [10**12], [0, 4 * 10**12])}),
    "claims only": GOOD + b"more",
    "no sense.*": file({"a": entry(shape=[2**40, 2**40])}, bytes(8)),
    "no sense.": file({"a": entry(shape=[0, 2**62, 2**62], offsets=[0, 0])}),
    "no sense": file({"a": entry(), "overlaps": entry()}, bytes(8)),
    "makes no": file({"a": entry(shape=[-2])}, bytes(8)),
    "header makes": file(b'{"a":' + b"[" * 100_000),
    "its header": file({"a": entry(shape=[1] * 99 + [2])}, bytes(8)),
    "'a' as F8_E4M3": file({"a": entry("F8_E4M3", [8])}, bytes(8)),
    "version 2.*Upgrade": file({"__metadata__": {"nbtensor.version": "2"}}),
    "'a/b' has no place": file({**NESTED, "a": entry(), "a/b": entry(offsets=[8, 16])}, bytes(16)),
    "has no place": file({**NESTED, "a/" * 5000: entry()}, bytes(8)),
}


@pytest.mark.parametrize("words", BAD)
def test_the_cause_is_named_and_no_memory_is_set_aside(load, words):
    load(GOOD)  # for the imports
    tracemalloc.start()
    try:
        with pytest.raises(nbt.FileError, match=words):
            load(BAD[words])
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_a_pickle_is_not_run(load, tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(nbt.FileError, match=r"a pickle.*could run code"):
        load(pickle.dumps(Toucher()))
    assert not (tmp_path / "ran").exists()


@given(st.dictionaries(st.integers(0, len(GOOD) - 1), st.integers(0, 255), min_size=1, max_size=3))
def test_any_damage_gives_tensors_or_a_file_error(load, damage):
    try:
        found = load(bytes(damage.get(place, byte) for place, byte in enumerate(GOOD)))
    except nbt.FileError as error:
        assert "model.safetensors" in str(error)
    else:
        assert sum(x.size for x in found.values()) == 4


def test_odd_but_sound_values(load):
    halves = np.array([0x3FC0, 0xFF80, 0x0001, 0x7FC0], "<u2").tobytes()
    header = {"flag": entry("BOOL", (), (0, 1)), "x": entry("BF16", (2, 2), (1, 9))}
    found = load(file(header, b"\x07" + halves))
    np.testing.assert_array_equal(found["x"].numpy(), [[1.5, -np.inf], [2.0**-133, np.nan]])
    assert found["flag"].numpy().tobytes() == b"\x01"
