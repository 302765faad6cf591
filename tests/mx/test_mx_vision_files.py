"""The downloads here come from a server on the loopback interface, and from nowhere else."""

import dataclasses
import gzip
import hashlib
import io
import struct
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbtensor as nbt
from nbtensor import mx
from nbtensor.data import mnist_files
from nbtensor.mx.gluon.data import DataLoader, vision
from nbtensor.mx.gluon.data.vision import cifar_files

RANDOM = np.random.default_rng(0)
GRAY, LABELS = RANDOM.integers(0, 256, (5, 28, 28), np.uint8), np.uint8([3, 1, 4, 1, 9])
COLOR = RANDOM.integers(0, 256, (5, 3, 32, 32), np.uint8)


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def archive(files, folder="batches"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def cifar(*labels):
    rows = np.column_stack([*labels, COLOR.reshape(5, -1)])
    return {"a.bin": rows[:2].tobytes(), "b.bin": rows[2:3].tobytes(), "t.bin": rows[3:].tobytes()}


CIFAR = {"CIFAR10": cifar(LABELS), "CIFAR100": cifar(LABELS, LABELS + 50)}
MNIST = [idx(part) for part in (GRAY[:3], LABELS[:3], GRAY[3:], LABELS[3:])]


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if (body := self.server.files.get(self.path.rpartition("/")[2])) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Every data set becomes five pictures on this server."""
    server = HTTPServer(("127.0.0.1", 0), Mirror)
    server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
    names = [f"{name}.gz" for name in mnist_files._FILES]
    server.files = dict(zip(names, map(gzip.compress, MNIST), strict=True))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MXNET_HOME", str(tmp_path))
    monkeypatch.delenv("MXNET_GLUON_REPO", raising=False)
    monkeypatch.setattr(cifar_files, "MIRRORS", (server.url,))
    checksums = tuple(hashlib.sha256(content).hexdigest() for content in MNIST)
    for name in ("MNIST", "FASHION_MNIST"):
        changes = {"mirrors": (f"{server.url}/{name}",), "checksums": checksums}
        source = dataclasses.replace(getattr(mnist_files, name), **changes)
        monkeypatch.setattr(mnist_files, name, source)
    for name, files in CIFAR.items():
        sums = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        test = {"t.bin": sums.pop("t.bin")}
        source = dataclasses.replace(getattr(cifar_files, name), train=sums, test=test)
        monkeypatch.setattr(cifar_files, name, source)
        server.files[source.archive] = archive(files)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server
    server.shutdown()
    server.server_close()
    thread.join()


@pytest.mark.parametrize(
    ("kind", "mirror", "folder"),
    [(vision.MNIST, "MNIST", "mnist"), (vision.FashionMNIST, "FASHION_MNIST", "fashion-mnist")],
)
def test_mnist_is_fetched_once_to_where_mxnet_keeps_it(server, tmp_path, kind, mirror, folder):
    kind(train=False)
    data = kind(str(tmp_path / "datasets" / folder), train=False)
    assert [path.split("/")[1] for path in server.requests] == [mirror] * 2
    picture, label = data[1]
    assert_array_equal(picture.asnumpy(), GRAY[4, ..., None], strict=True)
    assert (len(data), type(label), label) == (2, np.int32, 9)
    assert_array_equal(data[:][1], LABELS[3:])


def test_mxnets_variable_names_the_mirror(server, monkeypatch):
    monkeypatch.setenv("MXNET_GLUON_REPO", f"{server.url}/own/")
    vision.FashionMNIST()
    assert server.requests[0] == "/own/gluon/dataset/fashion-mnist/train-images-idx3-ubyte.gz"


@pytest.mark.parametrize("numpy_like", [False, True])
@pytest.mark.parametrize("old_style", [False, True])
def test_batches_of_mnist(numpy_like, old_style):
    prepare = vision.transforms.ToTensor()
    with mx.util.np_shape(numpy_like), mx.util.np_array(numpy_like):
        if old_style:
            data = vision.MNIST(transform=lambda picture, label: (prepare(picture), label))
        else:
            data = vision.MNIST().transform_first(prepare)
        ((X, y),) = DataLoader(data, 3, num_workers=2)
    assert type(X) is type(y) is (mx.np.ndarray if numpy_like else mx.nd.NDArray)
    assert_array_equal(X.asnumpy(), GRAY[:3, None] / np.float32(255), strict=True)
    assert_array_equal(y.asnumpy(), np.int32([3, 1, 4]), strict=True)


def test_cifar_is_fetched_and_unpacked_once(server):
    train, test = vision.CIFAR10(), vision.CIFAR10(train=False)
    assert server.requests == ["/cifar-10-binary.tar.gz"]
    assert_array_equal(train[:][0].asnumpy(), COLOR[:3].transpose(0, 2, 3, 1), strict=True)
    assert_array_equal(test[:][1], np.int32([1, 9]), strict=True)


def test_cifar_100_has_coarse_and_fine_labels():
    assert [vision.CIFAR100(fine_label=fine)[2][1] for fine in (False, True)] == [4, 54]


def test_an_archive_that_is_there_is_used_and_only_its_data_is_unpacked(server, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    content = archive(CIFAR["CIFAR10"] | {"readme": b"text"}, folder="..")
    (root / "cifar-10-binary.tar.gz").write_bytes(content)
    assert len(vision.CIFAR10(root)) == 3
    assert not server.requests and list(tmp_path.iterdir()) == [root]
    assert sorted(path.name[0] for path in root.iterdir()) == ["a", "b", "c", "t"]


@pytest.mark.parametrize(
    "body",
    [b"junk", archive(CIFAR["CIFAR10"])[:999], archive(cifar(-LABELS))],
    ids=["junk", "cut", "wrong"],
)
def test_a_bad_download_leaves_nothing(server, tmp_path, body):
    server.files["cifar-10-binary.tar.gz"] = body
    with pytest.raises(OSError, match="checksum is wrong"):
        vision.CIFAR10(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_damaged_file_is_named_and_kept(tmp_path):
    (tmp_path / "t.bin").write_bytes(b"mine")
    with pytest.raises(nbt.DataError, match=r"t\.bin has the wrong checksum"):
        vision.CIFAR10(tmp_path, train=False)
    assert (tmp_path / "t.bin").read_bytes() == b"mine"
