"""Models whose symbol files pass between nbtensor and real MXNet 1.9.1, in both directions.

With a Python that has real MXNet:

    python tests/mx/symbol_models.py record      writes files/symbols/, which the tests import
    python tests/mx/symbol_models.py run FOLDER  runs the exports there, and saves their answers

The tests compare our exports with files/exports.json, which holds a checksum of each export that
real MXNet has run. After a change to what `export` writes, renew it with our Python:

    python tests/mx/symbol_models.py check PYTHON_WITH_MXNET
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "files" / "symbols"
CHECKED = FOLDER.parent / "exports.json"


def wave(*shape, k=1):
    return np.sin(np.arange(np.prod(shape)) ** 2 + k).reshape(shape).astype("float32")


def chain(nn, *layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def block(mx, forward, **parts):
    """A hybrid block with these children, and `forward` as its `hybrid_forward`."""
    net = type("Net", (mx.gluon.HybridBlock,), {"hybrid_forward": forward})()
    for name, part in parts.items():
        setattr(net, name, part)
    return net


def images(mx, nn):
    def forward(self, F, x):
        x = self.stem(x)
        scores = self.head(F.concat(F.relu(x + self.branch(x)), -x, dim=1))
        return scores, self.drop(scores)

    stem = chain(nn, nn.ReflectionPad2D(1), nn.Conv2D(4, 3), nn.BatchNorm())
    stem.add(nn.PReLU(in_channels=4))
    stem.add(nn.MaxPool2D(2, ceil_mode=True), nn.Conv2DTranspose(4, 2, 2), nn.InstanceNorm())
    branch = chain(nn, nn.Conv2D(4, 3, padding=1, groups=2, use_bias=False), nn.Swish(2), nn.ELU())
    head = chain(nn, nn.AvgPool2D(), nn.GlobalMaxPool2D(), nn.Flatten(), nn.Dense(3, "tanh"))
    parts = {"stem": stem, "branch": branch, "head": head, "drop": nn.Dropout(0.5)}
    return block(mx, forward, **parts), [(2, 5, 5)]


def text(mx, nn):
    net = chain(nn, nn.HybridLambda(lambda F, x: F.floor(F.abs(x) * 6)), nn.Embedding(7, 3))
    net.add(mx.gluon.rnn.LSTM(2, 2, "NTC", bidirectional=True), nn.LayerNorm())
    net.add(mx.gluon.rnn.GRU(2, layout="NTC"), nn.Dense(2, flatten=False), nn.GELU())
    return net, [(4,)]


def cells(mx, nn):
    def forward(self, F, x):
        return self.cell.unroll(2, x, merge_outputs=True)[0]

    rnn = mx.gluon.rnn
    cell = rnn.HybridSequentialRNNCell()
    for part in (rnn.LSTMCell(2), rnn.GRUCell(2), rnn.RNNCell(2)):
        cell.add(part)
    return block(mx, forward, cell=cell), [(2, 3)]


def formulas(mx, nn):
    def forward(self, F, a, b):
        a, b = self.shared(a), self.shared(b)
        left, right = F.split(a, num_outputs=2, axis=1)
        mixed = (1 - left) * (2 / (right**2 + 1)) + F.maximum(left, 0.1) - (right > 0)
        scores = F.batch_dot(a.reshape((0, 2, -1)), b.reshape((0, -4, 2, 2)), transpose_b=True)
        picked = F.slice_axis(scores.softmax(axis=-1), axis=1, begin=1, end=None).sum(axis=1)
        best, _ = F.topk(F.broadcast_add(b, F.arange(4)), k=2, ret_typ="both")
        return mixed + picked, F.split_v2(best, (1,), axis=1)[1].astype("float32").clip(0, 2.5)

    return block(mx, forward, shared=nn.Dense(4)), [(3,), (3,)]


def numpy_like(mx, nn):
    def forward(self, F, x):
        h = F.npx.relu(self.first(x) * 2 - 0.1)
        h = F.np.concatenate([h, F.np.tanh(1 - h)], axis=2)
        return F.npx.softmax(self.last(self.norm(h)).mean(axis=1) / 3).reshape(-1, 1)

    parts = {"first": nn.Dense(3, flatten=False), "norm": nn.LayerNorm()}
    return block(mx, forward, last=nn.Dense(2, flatten=False), **parts), [(4, 2)]


MODELS = {model.__name__: model for model in (images, text, cells, formulas, numpy_like)}


@contextmanager
def interface(mx, name):
    """Gives the function that makes this model's kind of array."""
    is_numpy = name == "numpy_like"
    with mx.util.np_shape(is_numpy), mx.util.np_array(is_numpy):
        yield mx.np.array if is_numpy else mx.nd.array


def inputs_of(mx, name, rows):
    shapes = MODELS[name](mx, mx.gluon.nn)[1] if name in MODELS else [(1, 4, 4)]
    return [wave(rows, *shape, k=place + 1) for place, shape in enumerate(shapes)]


def exported(mx, name, folder):
    """The model, with fixed weights, once it has been written to `folder`."""
    with interface(mx, name) as array:
        with mx.gluon.Block(prefix="net_").name_scope():
            net, _ = MODELS[name](mx, mx.gluon.nn)
        inputs = [array(x) for x in inputs_of(mx, name, 2)]
        net.initialize()
        net.hybridize()
        net(*inputs)
        for k, (_, param) in enumerate(sorted(net._collect_params_with_prefix().items())):
            values = wave(*param.shape, k=k)
            param.set_data(array(abs(values) + 0.5 if param.name.endswith("var") else values))
        net.export(str(folder / name))
    return net


def imported(mx, name, folder):
    count = len(inputs_of(mx, name, 1))
    names = ["data"] if count == 1 else [f"data{i}" for i in range(count)]
    names += ["softmax_label"] * (name == "checkpoint" and mx.__name__ == "mxnet")
    stem = folder / name
    with interface(mx, name):
        return mx.gluon.SymbolBlock.imports(f"{stem}-symbol.json", names, f"{stem}-0000.params")


def listed(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def answers(mx, name, net):
    """At a new batch size: the outputs, and in training mode the size of each gradient."""
    with interface(mx, name) as array:
        inputs = [array(x) for x in inputs_of(mx, name, 3)]
        if name == "checkpoint":
            labels = [array([0, 1, 0])] * (mx.__name__ == "mxnet")
            return {name: net(*inputs, *labels).asnumpy()}
        outputs = listed(net(*inputs))
        with mx.autograd.record():
            first = listed(net(*inputs))[0]
            loss = first * first
        loss.backward()
        params = [p for p in net.collect_params().values() if p.grad_req != "null"]
        # Here MXNet's gradient of PReLU's slopes disagrees with its own finite differences.
        slopes = np.sort([abs(p.grad().asnumpy()).sum() for p in params if "alpha" not in p.name])
        return {f"{name}{i}": x.asnumpy() for i, x in enumerate(outputs)} | {name: slopes}


def checksum(name, folder):
    return hashlib.sha256((folder / f"{name}-symbol.json").read_text().encode()).hexdigest()[:16]


def _write_checkpoint(mx):
    """As the Module interface wrote them, with a layer that takes labels at the end."""
    x = mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=2, name="conv")
    x = mx.sym.Activation(mx.sym.BatchNorm(x, name="bn"), "relu")
    x = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(x, num_hidden=2, name="fc"), name="softmax")
    shapes, _, others = x.infer_shape(data=(1, 1, 4, 4))
    weights = {n: mx.nd.array(wave(*s)) for n, s in zip(x.list_arguments(), shapes, strict=True)}
    del weights["data"], weights["softmax_label"]
    pairs = zip(x.list_auxiliary_states(), others, strict=True)
    statistics = {n: mx.nd.array(abs(wave(*s))) for n, s in pairs}
    mx.model.save_checkpoint(str(FOLDER / "checkpoint"), 0, x, weights, statistics)


def _run(mx, names, folder):
    found = {}
    for name in names:
        found |= answers(mx, name, imported(mx, name, folder))
    np.savez(folder / "answers.npz", **found)


def _check(mx, python):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in MODELS:
            exported(mx, name, folder)
        subprocess.run([python, __file__, "run", scratch], check=True)
        found, right = (np.load(each / "answers.npz") for each in (folder, FOLDER))
        for key in found:
            np.testing.assert_allclose(found[key], right[key], 1e-4, 1e-5, err_msg=key)
        sums = {name: checksum(name, folder) for name in MODELS}
    CHECKED.write_text(json.dumps(sums, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "check":
        import nbtensor.mx

        sys.exit(_check(nbtensor.mx, sys.argv[2]))
    import mxnet

    if sys.argv[1] == "run":
        sys.exit(_run(mxnet, MODELS, Path(sys.argv[2])))
    FOLDER.mkdir(exist_ok=True)
    for each in MODELS:
        exported(mxnet, each, FOLDER)
    _write_checkpoint(mxnet)
    for file in FOLDER.glob("*.json"):  # on one line, to be small
        file.write_text(json.dumps(json.loads(file.read_text()), separators=(",", ":")) + "\n")
    _run(mxnet, [*MODELS, "checkpoint"], FOLDER)
