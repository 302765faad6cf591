import dataclasses
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.core import generator

pytestmark = pytest.mark.filterwarnings("error::nbtensor.display.guard.DisplayWarning")

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
STEPS = nbt.tensor(np.random.default_rng(1).normal(size=(2, 3, 4)).astype(np.float32))


@pytest.fixture(autouse=True)
def _seeded():
    nbt.random.seed(0)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def close(a, b):
    return a.shape == np.shape(b) and np.allclose(np.asarray(a), np.asarray(b), atol=1e-5)


class Net(nn.Module):
    def __init__(self, forward, **members):
        self.compute = forward
        vars(self).update(members)

    def forward(self, *args, **kwargs):
        return self.compute(self, *args, **kwargs)


@pytest.mark.parametrize("frozen", [False, True])
def test_values_and_gradients_are_those_of_the_formulas(frozen):
    net = mlp().requires_grad_(not frozen)
    w0, b0, w2, b2 = (x.numpy() for x in net.parameters())
    hidden = np.tanh(X @ w0.T + b0)
    out = hidden @ w2.T + b2
    inside = nbt.probe(net, X, loss=lambda y: y**2)
    assert list(inside) == ["", "0", "1", "2"]
    assert close(inside.output, out) and close(inside["1"].value, hidden)
    assert close(inside.loss, (out**2).sum()) and close(inside["2"].grad, 2 * out)
    assert close(inside["0"].grad, (2 * out @ w2) * (1 - hidden**2))
    assert close(nbt.probe(net, X)["1"].grad, np.ones((5, 3)) @ w2)
    assert not inside["1"].value.requires_grad and inside["1"].attention is None


@pytest.mark.parametrize("dtype", [nbt.float32, nbt.float64])
def test_an_array_gives_exactly_what_it_gives_the_model(dtype):
    net, x = mlp().to(dtype), X.astype(np.float64) / 3
    output = nbt.probe(net, x).output
    assert output.dtype == dtype and np.array_equal(output, net(x))


def test_a_later_write_and_a_shared_input_do_not_blur_a_layer():
    def forward(self, x):
        h = self.a(x)
        out = self.b(h)
        out += 2 * self.skip(h)
        out[:, 0] = 0
        return out

    net = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), skip=nn.Identity())
    inside, ones = nbt.probe(net, X), np.tile([0.0, 1, 1, 1], (5, 1))
    assert close(inside["b"].value, net.b(net.a(X))) and close(inside["b"].grad, ones)
    assert close(inside["skip"].grad, 2 * ones)
    assert close(inside["a"].grad, 2 * ones + ones @ net.b.weight.numpy())


def test_it_changes_nothing_even_if_the_model_fails():
    def forward(self, x, fail=False):
        self.calls += 1
        self.log.append(random.random() + np.random.random())
        x *= 2
        return self.layers(x) / (not fail or None)

    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    net, x = Net(forward, layers=layers, calls=0, log=[]).train(), nbt.tensor(X)
    layers[0].bias.grad = nbt.ones(4)

    def state():
        tensors = [*net.state_dict().values(), x, *(p.grad for p in net.parameters())]
        arrays = [t if t is None else t.numpy().tolist() for t in tensors]
        generators = generator.get_state(), random.getstate(), np.random.get_state()
        return arrays, net.calls, list(net.log), pickle.dumps(generators)

    before = state()
    first = nbt.probe(net, x)
    first._repr_mimebundle_()
    with pytest.raises(TypeError):
        nbt.probe(net, x, fail=True)
    assert state() == before
    assert close(first.output, net(x)) and (first.output == 0).any()


def test_it_leaves_a_recording_under_way_intact():
    net = mlp()
    with nbt.record():
        hidden = net[0](X)
        nbt.probe(net, X, replace={"0": lambda h: hidden})
    hidden.backward()
    assert close(net[0].bias.grad, np.full(6, 5))


def test_replace_changes_what_follows():
    net = mlp()

    def without_first_unit(h):
        h[:, 0] = 0
        return h

    inside = nbt.probe(net, X, replace={"1": without_first_unit})
    assert close(inside.output, net[2](without_first_unit(net[:2](X))))
    assert not inside["1"].value[:, 0].any() and not inside["0"].grad[:, 0].any()
    assert inside["1"].grad[:, 0].all()
    other = nbt.probe(net, -X)
    for patch in (other["1"].value, other["1"].value.numpy().astype(float)):
        patched = nbt.probe(net, X, replace={"1": lambda h, patch=patch: patch})
        assert close(patched.output, other.output) and patched.output.dtype == nbt.float32
        assert patched["0"].grad is None and close(patched["1"].grad, other["1"].grad)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"replace": {"body.9": abs}}, ValueError, "no layer 'body.9'. Did you mean 'body"),
        ({"replace": {0: abs}}, ValueError, "Paths are text"),
        ({"replace": {"spare": abs}}, ValueError, "Linear at 'spare' was not called"),
        ({"replace": {"body.0": 0}}, TypeError, "lambda h: value"),
        ({"replace": abs}, TypeError, "functions by path"),
        ({"replace": {"body.0": lambda h: None}}, TypeError, "returned a NoneType"),
        ({"replace": {"body.0": lambda h: h[0]}}, nbt.ShapeError, r"\(6,\), but .* \(5, 6\)"),
        ({"loss": 3}, TypeError, "a function of the output"),
        ({"loss": lambda y: 1.0}, TypeError, "returned a float"),
        ({"loss": lambda y: y.argmax()}, nbt.GradientError, "no argmax"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    net = Net(lambda self, x: self.body(x), body=mlp(), spare=nn.Linear(1, 1))
    with pytest.raises(error, match=message):
        nbt.probe(net, X, **options)


def test_a_missing_path_is_explained():
    net = Net(lambda self, x: self.blocks[0](x), blocks=nn.ModuleList([nn.Linear(4, 1)]))
    net.again = nn.ModuleList(net.blocks)
    inside = nbt.probe(net, X)
    hints = {"blocks": "such as 'blocks.0'", "again.0": "same layer as", "block.0": "Did you mean"}
    for path, hint in hints.items():
        assert path not in inside
        with pytest.raises(KeyError, match=hint):
            inside[path]
    with pytest.raises(TypeError, match=r"Pass an nn\.Module of nbtensor"):
        nbt.probe(nbt.sin, X)


@dataclasses.dataclass(frozen=True)
class Result:
    best: object
    scores: object
    note: str = "kept"


def test_keywords_go_in_and_any_structure_comes_out():
    def forward(self, *, batch, scale):
        steps, _ = self.rnn(batch["steps"])
        return Result(steps.argmax(-1), OrderedDict(all=steps * scale))

    net = Net(forward, rnn=nn.LSTM(4, 2, batch_first=True))
    inside = nbt.probe(net, batch={"steps": STEPS.numpy()}, scale=3)
    assert inside.output.note == "kept" and type(inside.output.scores) is OrderedDict
    assert inside[""].grad.best is None
    assert close(inside["rnn"].value[1][0], net.rnn(STEPS)[1][0])
    assert close(inside["rnn"].grad[0], np.full((2, 3, 2), 3))
    picked = nbt.probe(Net(lambda self, x: self.a(x).argmax(), a=nn.Linear(4, 2)), X)
    assert picked.loss is None and picked["a"].grad is None


def test_each_call_of_a_layer_is_kept():
    net = Net(lambda self, x: self.a(self.a(x)), a=nn.Linear(4, 4))
    first, last = (layer := nbt.probe(net, X)["a"]).calls
    assert close(first.value, net.a(X)) and close(layer.value, net(X)) and last is layer
    assert close(first.grad, np.ones((5, 4)) @ net.a.weight.numpy())
    assert repr(layer) == "<Linear 'a': (5, 4), last of 2 calls>"


def test_methods_compiled_parts_and_hooks_are_seen():
    net = Net(lambda self, x: self.fast(x), body=mlp())
    net.fast = nbt.jit(net.body)
    net.body[1].register_forward_hook(lambda layer, args, out: out * 2)
    net(X), net(X)
    for subject in (net, net.forward, nbt.jit(net)):
        assert close(nbt.probe(subject, X)["body.1"].value, net.body[:2](X))


def test_a_hybridized_gluon_block_is_seen():
    from nbtensor.mx import gluon, nd

    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(6, activation="tanh"), gluon.nn.Dense(2))
    net.initialize()
    net.hybridize()
    nbt.probe(net, X)  # which settles the shapes
    expected = net(nd.array(X)).asnumpy()
    inside = nbt.probe(net, nd.array(X), replace={"0": lambda h: -h})
    assert np.allclose(inside.output.asnumpy(), -expected, atol=1e-6)
    weight = net[1].weight.data().asnumpy()
    assert np.allclose(inside["0"].grad.asnumpy(), np.ones((5, 2)) @ weight)


def test_fused_attention_gives_its_weights_by_head():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    inside = nbt.probe(nn.TransformerEncoder(layer, 2), STEPS, is_causal=True)
    _, expected = layer.self_attn(STEPS, STEPS, STEPS, average_attn_weights=False, is_causal=True)
    assert close(inside["layers.0.self_attn"].attention, expected)
    having = {path: len(x.attentions) for path, x in inside.items() if x.attentions}
    assert having == {"layers.0.self_attn": 1, "layers.1.self_attn": 1}


def test_a_tuple_is_replaced_by_a_tuple():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    with pytest.raises(TypeError, match=r"tuple with shape \(2, 3, 4\).*\(out\[0\] \* 0, "):
        nbt.probe(layer, STEPS, replace={"self_attn": lambda h: h * 0})
    inside = nbt.probe(layer, STEPS, replace={"self_attn": lambda out: (out[0] * 0, *out[1:])})
    assert close(inside["norm1"].value, layer.norm1(STEPS))


def by_exp(scores):
    powers = nbt.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def by_masks(self, q, x):
    scores = q @ x.mT / 2
    scores[:, 0, 0] += 0.0
    return self.drop(self.softmax(nbt.where(nbt.ones((3, 3)) > 0, scores, -nbt.inf))) @ x


@pytest.mark.parametrize(
    "attend",
    [
        lambda self, q, x: nn.scaled_dot_product_attention(q, x, x),
        lambda self, q, x: by_exp(q @ x.mT / 2) @ x,
        lambda self, q, x: nbt.einsum(
            "bqk,bkd->bqd", nn.softmax(nbt.einsum("bqd,bkd->bqk", q, x) / 2), x
        ),
        by_masks,
    ],
)
def test_attention_written_by_hand_is_told(attend):
    parts = {"q": nn.Linear(4, 4), "softmax": nn.Softmax(-1), "drop": nn.Dropout(0.5).train()}
    head = Net(lambda self, x: attend(self, self.q(x), x), **parts)
    (found,) = nbt.probe(nn.Sequential(head), STEPS)["0"].attentions
    assert close(found, nn.softmax(head.q(STEPS) @ STEPS.mT / 2)[:, None])


def test_a_gate_is_not_attention():
    w = nn.Parameter(nbt.random.normal(shape=(4, 4)))
    net = Net(lambda self, x: nn.softmax(x @ self.w.T) @ self.w, w=w)
    assert nbt.probe(net, STEPS)[""].attention is None


def test_it_shows_as_show_graph_does_with_its_replacements_and_loss():
    call = nn.Sequential(nn.Linear(1, 1), nn.Tanh()), nbt.ones((1, 1))
    inside = nbt.probe(*call)
    shown = inside._repr_mimebundle_()
    assert shown["text/plain"] == repr(nbt.show_graph(*call))
    assert "nbt-host" in shown["text/html"] and "1  Tanh    (1, 1)" in repr(inside)
    changed = nbt.probe(*call, replace={"1": lambda h: h * 0 + 7}, loss=lambda y: y * 11)
    assert "value 77" in changed._repr_mimebundle_()["text/plain"]


def test_labels_that_are_not_names_go_to_a_model_that_takes_them():
    class Scored(nn.Module):
        def __init__(self):
            self.body = mlp()

        def forward(self, x, labels):
            return {"loss": nn.cross_entropy(scores := self.body(x), labels), "scores": scores}

    net, y = Scored(), np.arange(5) % 3
    expected = nbt.probe(net.body, X, loss=lambda out: nn.cross_entropy(out, y))
    assert close(nbt.probe(net, X, labels=y)["body.0"].grad, expected["0"].grad)
    with pytest.raises(TypeError, match="not a list of names"):
        nbt.probe(net.body, X, labels=nbt.tensor(y))


@pytest.mark.parametrize("labels", ["abc", ["a", "b", "c"], {"a": 0, "b": 1, "c": 2}])
@pytest.mark.parametrize("loss", [None, lambda out: nn.cross_entropy(out.scores, [0] * 5)])
def test_the_picture_takes_labels_keywords_and_a_dataclass(labels, loss):
    net = Net(lambda self, batch: Result(None, self.body(batch["x"])), body=mlp())
    page = nbt.probe(net, batch={"x": X}, labels=labels, loss=loss)._repr_mimebundle_()["text/html"]
    assert ">c<" in page and "body" in page
