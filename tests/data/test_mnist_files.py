"""The downloads here come from a server on the loopback interface, and from nowhere else."""

import dataclasses
import gzip
import hashlib
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pooch
import pytest
from numpy.testing import assert_array_equal

import nbtensor as nbt
from nbtensor import data
from nbtensor.data import downloads, mnist_files

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
FASHION_MNIST = mnist_files.FASHION_MNIST

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 28, 28), np.uint8)
LABELS = np.uint8([3, 1, 4, 1, 9])
IMAGES = "train-images-idx3-ubyte.gz"


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


PARTS = PIXELS[:3], LABELS[:3], PIXELS[3:], LABELS[3:]
FILES = dict(zip(mnist_files._FILES, map(idx, PARTS), strict=True))


class Mirror(BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_GET(self):
        self.server.requests.append(self.path)
        _, manner, name = self.path.split("/")
        if manner == "gone":
            return self.send_error(404)
        if manner == "mute":
            return None
        content = FILES[name.removesuffix(".gz")]
        body = gzip.compress(content[:-1] + b"\xff" if manner == "wrong" else content)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:100] if manner == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Both data sets become five images on this server."""
    server = HTTPServer(("127.0.0.1", 0), Mirror)
    server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache" / name)
    for name in ("MNIST", "FASHION_MNIST"):
        source = dataclasses.replace(
            getattr(mnist_files, name),
            mirrors=(f"{server.url}/gone", f"{server.url}/good"),
            checksums=tuple(hashlib.sha256(content).hexdigest() for content in FILES.values()),
        )
        monkeypatch.setattr(mnist_files, name, source)
    yield server
    server.shutdown()
    server.server_close()
    thread.join()


def test_a_download_tries_the_next_mirror_shows_progress_and_happens_once(server, tmp_path, capsys):
    for _ in range(2):
        X, y = data.mnist(download=True)
        assert_array_equal(X, PIXELS[:3, None] / np.float32(255), strict=True)
        assert_array_equal(y, np.int64([3, 1, 4]), strict=True)
    names = [IMAGES, "train-labels-idx1-ubyte.gz"]
    assert server.requests == [f"/{manner}/{name}" for name in names for manner in ("gone", "good")]
    assert sorted(path.name for path in (tmp_path / "cache/nbtensor/mnist").iterdir()) == names
    assert f"{IMAGES}: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    "manner, cause",
    [("gone", "404"), ("wrong", "checksum"), ("cut", "IncompleteRead"), ("mute", "aborted")],
)
def test_a_failed_download_leaves_nothing(server, tmp_path, manner, cause):
    with pytest.raises(OSError, match=f"(?s)could not be downloaded.*{manner}/{IMAGES}: .*{cause}"):
        data.mnist(tmp_path, download=True, url=f"{server.url}/{manner}/")
    assert not list(tmp_path.iterdir())


def test_an_interrupted_download_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(self):
        assert not (tmp_path / IMAGES).exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(downloads._Sink, "flush", interrupt)
    with pytest.raises(KeyboardInterrupt):
        data.mnist(tmp_path, download=True)
    assert not list(tmp_path.iterdir())


def test_a_download_that_is_too_large_is_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr(mnist_files, "_MOST_BYTES", 100)
    with pytest.raises(OSError, match="more than the 100 bytes"):
        data.mnist(tmp_path, download=True)


def test_nothing_is_downloaded_unasked(server, tmp_path):
    with pytest.raises(FileNotFoundError, match="download=True"):
        data.fashion_mnist(tmp_path)
    assert not server.requests


def test_a_folder_may_hold_unpacked_files(server, tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    test = data.fashion_mnist(str(tmp_path), train=False, download=True)
    assert [test.classes[label] for label in test.y] == ["Trouser", "Ankle boot"]
    assert not server.requests


@pytest.mark.parametrize(
    "content", [b"", gzip.compress(idx(PIXELS), mtime=0), gzip.compress(b"x" * 99, mtime=0)[:15]]
)
def test_a_wrong_file_is_refused_and_left_alone(tmp_path, content):
    (tmp_path / IMAGES).write_bytes(content)
    with pytest.raises(nbt.DataError, match=f"{IMAGES} does not have the checksum"):
        data.mnist(tmp_path, download=True)
    assert (tmp_path / IMAGES).read_bytes() == content


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize("train, each", [(True, 6000), (False, 1000)])
def test_debians_files_have_the_built_in_checksums(monkeypatch, train, each):
    monkeypatch.setattr(
        mnist_files, "FASHION_MNIST", dataclasses.replace(FASHION_MNIST, mirrors=())
    )
    X, y = data.fashion_mnist(DEBIAN, train=train)
    assert X.shape == (10 * each, 1, 28, 28)
    assert np.bincount(y).tolist() == [each] * 10
    assert X.mean() == pytest.approx(0.286, abs=0.001)
