"""The trainer's files and refusals, the rules' two forms, and downloading."""

import hashlib
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as nbt
from nbtensor import mx
from nbtensor.io.files import FileError
from nbtensor.mx import autograd, gluon, nd
from nbtensor.mx.optimizer.base import Rule

RULES = sorted(
    n for n, kind in mx.optimizer.Optimizer.opt_registry.items() if issubclass(kind, Rule)
)


def trainer_of(name, width=2, **settings):
    net = gluon.nn.Dense(width, in_units=2)
    net.initialize(mx.init.Constant(0.3))
    return net, gluon.Trainer(net.collect_params(), name, settings)


def train(net, trainer, steps):
    for _ in range(steps):
        with autograd.record():
            loss = (net(nd.array([[1, 2], [3, -1]])) - 1) ** 2
        loss.backward()
        trainer.step(2)
    return net.weight.data().asnumpy()


@pytest.mark.parametrize("name", RULES)
def test_a_run_carries_on_exactly_from_its_files(name, tmp_path):
    def make():
        extra = {"momentum": 0.5} if name in ("sgd", "nag", "lars", "dcasgd") else {}
        return trainer_of(name, lr_scheduler=mx.lr_scheduler.FactorScheduler(2, 0.5), **extra)

    first, second = make(), make()
    train(*first, 3)
    first[0].save_parameters(tmp_path / "p"), first[1].save_states(tmp_path / "s")
    second[0].load_parameters(tmp_path / "p"), second[1].load_states(tmp_path / "s")
    ends = []
    for each in (first, second):
        mx.random.seed(0)
        ends.append(train(*each, 3))
    assert_array_equal(*ends)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_moves_a_view_as_it_moves_an_array(name):
    whole, alone = nd.array([[9, 9], [1, -2]]), nd.array([1, -2])
    for weight in (whole[1], alone):
        mx.random.seed(0)
        updater = mx.optimizer.get_updater(mx.optimizer.create(name, wd=0.1, rescale_grad=0.5))
        for _ in range(3):
            updater(0, nd.array([0.5, 2]), weight)
    assert_allclose(whole, [[9, 9], alone.asnumpy()], rtol=1e-5)
    assert alone[0].asscalar() != 1


def test_states_that_do_not_fit_are_refused(tmp_path):
    net, trainer = trainer_of("adam")
    train(net, trainer, 1)
    trainer.save_states(path := tmp_path / "s")
    with pytest.raises(ValueError, match="states of Adam, not of SGD"):
        trainer_of("sgd")[1].load_states(path)
    with pytest.raises(ValueError, match=r"shape \(2,\) where the trainer has \(3,\)"):
        trainer_of("adam", 3)[1].load_states(path)
    nbt.save({"a": nbt.ones(1)}, path)
    with pytest.raises(FileError, match="not written by save_states"):
        trainer.load_states(path)
    path.write_bytes(pickle.dumps(({}, "an optimizer")))
    with pytest.raises(FileError, match="pickle"):
        trainer.load_states(path)
    assert trainer.optimizer.num_update == 1


def test_states_travel_as_bytes():
    first, second = (mx.optimizer.get_updater(mx.optimizer.AdaGrad()) for _ in range(2))
    first(0, nd.ones(2), nd.ones(2))
    second.set_states(first.get_states())
    second(0, nd.ones(2), nd.ones(2))
    assert_array_equal(second.states[0], [2, 2])


def test_a_stale_gradient_stops_the_whole_step():
    net, trainer = trainer_of("sgd")
    with autograd.record():
        net.bias.data().sum().backward()
    with pytest.raises(UserWarning, match="weight"):
        trainer.step(1)
    assert not net.bias.data().asnumpy().any()


def test_a_parameter_follows_its_array_to_a_new_gradient_buffer():
    net, _ = trainer_of("sgd")
    old = net.bias.grad()
    with autograd.record():
        y = net.bias.data() * 5
    net.bias.data().attach_grad()
    y.backward()
    assert_array_equal(net.bias.grad(), [5, 5])
    assert_array_equal(old, [0, 0])


def test_a_trainer_follows_a_cast():
    net, trainer = trainer_of("adam")
    before = train(net, trainer, 1)
    net.cast("float64")
    with autograd.record():
        net(nd.ones((1, 2), dtype="float64")).backward()
    trainer.step(1)
    assert net.weight.data().dtype == np.float64 and (net.weight.data().asnumpy() != before).all()


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "9" if self.path == "/cut" else "5")
            self.end_headers()
            self.wfile.write(b"hello")

        def log_message(self, *_):
            pass

    asked = []
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def test_a_download_appears_once_whole_and_checked(server, tmp_path):
    (url, asked), digest = server, hashlib.sha1(b"hello").hexdigest()
    for _ in range(2):
        assert gluon.utils.download(f"{url}/a", tmp_path, sha1_hash=digest) == str(tmp_path / "a")
    assert asked == ["/a"]
    with pytest.raises(UserWarning, match="SHA-1"):
        gluon.utils.download(f"{url}/b", tmp_path, sha1_hash="0", retries=2)
    with pytest.raises(OSError, match="early"):
        gluon.utils.download(f"{url}/cut", tmp_path, retries=1)
    assert asked == ["/a", "/b", "/b", "/cut"]
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("a", b"hello")]
