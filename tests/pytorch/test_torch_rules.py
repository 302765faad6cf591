"""Each rule gives PyTorch's values and gradients, and `from_torch` a module like any other."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nbt
from nbtensor.pytorch.translation import steps
from nbtensor.pytorch.translation.rules import RULES

IDS = torch.tensor([[2, 0, 1], [1, 1, 0]])
PADDED = torch.tensor([[2, -100, 1], [-100, 1, 0]])


def written(x):
    y = x.clone()
    row = y[0]
    y[:, 1] = x[:, 0] * 2
    row.mul_(3)  # which `y` must show
    earlier = y.transpose(0, 1).contiguous()
    y += 1  # which `earlier` must not
    y[y > 1] = 0.5
    y[[1, 0], [0, 2]] = x[0, :2]
    return y, row, earlier, torch.zeros(3, 4).copy_(x[0]), x.new_ones(2).fill_(2), (x * 1).zero_()


def without_gradient(x):
    with torch.no_grad():
        scale, part = x.abs().sum(), x[0]
    return x * scale * part * x.detach()


def each(names, home=torch):
    return lambda *xs: [getattr(home, name)(*xs) for name in names.split()]


# Each is a function of one tensor of shape (2, 3, 4), between -1 and 1.
FUNCTIONS = {
    "unary": each(
        "abs acos asin asinh atan atanh ceil cos cosh erf exp expm1 floor log1p neg reciprocal "
        "round sign sin sinh square tan tanh trunc isfinite isinf isnan logical_not"
    ),
    "positive": lambda x: each("acosh log log2 log10 sqrt rsqrt")(x + 2.5),
    "binary": lambda x: each(
        "add sub mul div true_divide atan2 hypot logaddexp maximum minimum max min remainder eq ne "
        "lt le gt ge logical_and logical_or logical_xor"
    )(x, x[0] + 0.3),
    "scalars": lambda x: (2 - x, 2**x, x**3, 1 / x, x.add(x[0], alpha=2), x.sub(1, alpha=3)),
    "mixed": lambda x: (x[..., 0] * IDS, IDS / 4, IDS * 0.5, IDS // 2, (x > 0) * 1.5, x.double()),
    "rounding": lambda x: (
        *(torch.div(IDS - 5, 2, rounding_mode=mode) for mode in ("trunc", "floor", None)),
        (x * 9).div(2, rounding_mode="trunc"),
        (x * 9).long().type_as(x),
    ),
    "masks": lambda x: (
        x.masked_fill((x > 0) & ~(x > 0.5) | (x < -0.5), -2),
        torch.where(x > 0, x, 0.1),
        x.clamp(-0.2, 0.3) + x.clamp_min(0) + x.clamp_max(0),
        x.relu().clamp(min=0) + (x - x.detach()).clamp(min=0),
    ),
    "activations": each(
        "relu relu6 sigmoid silu mish selu leaky_relu hardtanh gelu elu softplus logsigmoid glu", F
    ),
    "settings": lambda x: (
        F.gelu(x, approximate="tanh"),
        F.elu(x, 0.3) + F.leaky_relu(x, 0.2) + F.softplus(x, 3) + F.prelu(x, x[0, :, 0]),
        x.softmax(1) + x.log_softmax(0, dtype=torch.float64),
    ),
    "defined": lambda x: (
        *each("hardswish hardsigmoid softsign tanhshrink celu normalize", F)(4 * x),
        F.cosine_similarity(x, x + 1),
        F.pixel_shuffle(x.reshape(1, 4, 3, 2), 2),
        torch.lerp(x, x * x, 0.3) + torch.addcmul(x, x, x) + x.narrow(1, 1, 1),
        torch.outer(x[0, 0], x[1, 1]),
    ),
    "new": lambda x: (
        torch.arange(4) + torch.arange(1, 3, 0.5) * x + torch.full((4,), 2) + torch.eye(3, 4),
        torch.ones_like(x) + torch.tensor([1.0, 2, 3, 4]) + x.new_full((1,), 3) + x.new_zeros(4),
    ),
    "shapes": lambda x: (
        *(x.view(-1, 2), x.flatten(1), x.unflatten(2, (2, 2)), x[:1].squeeze(), x.unsqueeze(-2)),
        *(x[:, :1].expand(2, 5, -1), x.permute(2, 0, 1), x.mT, x[0].T, x[0].t(), x.movedim(0, 2)),
        *(x.repeat(2, 1, 2, 1), x.roll(1, 2), x.roll(5), x.flip(0, 2), x.tril(1), x.triu(-1)),
        x.repeat_interleave(2, 1),
    ),
    "parts": lambda x: (
        *(*x.split(3, -1), *x.split([1, 2], 1), *x.chunk(2, 1), *x.unbind(1)),
        *(torch.cat([x, torch.empty(0), IDS[..., None]], 2), torch.stack([x, -x], -1)),
    ),
    "pads": lambda x: (
        *(F.pad(x, (1, 2), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        F.pad(x, (-1, 2, 1, -1), value=3),
    ),
    "indexing": lambda x: (
        *(x[-1], x[:, 1:], x[..., ::2], x[:, -2:9], x[:, IDS], x[[0, 1], :, [3, 0]], x[:, None]),
        *(x.index_select(2, IDS[0]), x.gather(1, IDS[..., None]), F.one_hot(IDS, 4)),
        x.scatter(2, IDS[..., None], x[..., :1]) + x.scatter(2, IDS[..., None], 7.0),
        x.scatter_add(1, IDS[..., None], x[..., :1]) + x.index_add(1, IDS[1], x, alpha=2),
    ),
    "reductions": lambda x: (
        *each("sum mean prod max min argmax argmin var std norm")(x),
        *(x.sum((0, 2), True), x.mean(-1), x.prod(1), x.logsumexp(1), x.amax((1, 2)), x.amin(0)),
        *(x.var(1, unbiased=False), x.std((0, 1), correction=2, keepdim=True), x.argmax(1, True)),
        *((x > 0).any(1), (x > 0).all(), (x > 0).sum(), x.cumsum(1), x.cumprod(2), IDS.cumsum(1)),
        *(x.relu().norm(dim=0), x.norm(1, 2), x.norm(torch.inf, -1, True)),
    ),
    "order": lambda x: (
        *(*x.max(1), *x.min(-1, True), x.round().max(2)[0], *x.sort(1, True)),
        *(*x.topk(2), *x.topk(1, 1, largest=False)),
    ),
    "products": lambda x: (
        *(x @ x.mT, x.bmm(x.mT), x[0].mm(x[1].T), x[0].mv(x[1, 0]), x[0, 0].dot(x[1, 0])),
        torch.einsum("abc,dbc->ad", x, x),
        torch.addmm(x[0, :, 0], x[0], x[1].T, beta=2, alpha=3),
    ),
    "attention": lambda x: (
        F.scaled_dot_product_attention(x, -x, x * x, is_causal=True, scale=2.0),
        F.scaled_dot_product_attention(x, x, x, (IDS > 0)[:, None]),
        F.scaled_dot_product_attention(x[None], x[None, :1], x[None, 1:], enable_gqa=True),
    ),
    "pools": lambda x: (
        *(F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 2, 1, True, False), F.max_pool2d(x, 2, 1, 1)),
        *(F.avg_pool2d(x, 2, ceil_mode=True), F.adaptive_avg_pool2d(x, (2, 3))),
        *(F.adaptive_max_pool1d(x, 3), F.max_pool3d(x[None], 2), F.adaptive_avg_pool1d(x, 1)),
    ),
    "resizing": lambda x: (
        *(F.interpolate(x, 7, mode=mode) for mode in ("nearest", "nearest-exact", "linear")),
        F.interpolate(x[None], scale_factor=1.5, mode="bilinear"),
        F.interpolate(x[None], (5, 3), mode="bicubic", align_corners=True),
        F.grid_sample(x[None], x.view(1, 3, 4, 2), padding_mode="border", align_corners=False),
    ),
    "regression": lambda x: (
        *(loss(x, x * x) for loss in (F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits)),
        F.huber_loss(x, -x, "sum", 0.5) + F.smooth_l1_loss(x, -x, reduction="none", beta=0.3),
        F.binary_cross_entropy(x.sigmoid(), x.detach().abs(), torch.arange(4.0)),
        F.binary_cross_entropy_with_logits(x, x.detach().abs(), pos_weight=torch.arange(4.0)),
        F.kl_div(x.log_softmax(1), (2 * x).softmax(1), reduction="batchmean"),
    ),
    "classes": lambda x: (
        *(F.cross_entropy(x.mT, PADDED, reduction=way) for way in ("mean", "sum", "none")),
        F.cross_entropy(x.mT, PADDED, torch.arange(4.0), label_smoothing=0.1),
        F.cross_entropy(x, x.softmax(1)) + F.cross_entropy(x[0], IDS[0], ignore_index=1),
        F.nll_loss(x.mT, PADDED) + F.nll_loss(x[0, 0], IDS[0, 0]),
    ),
    "written": written,
    "without gradient": without_gradient,
}

# Each takes that same tensor.
LAYERS = {
    "convolutions": lambda: nn.Sequential(
        *[nn.Conv1d(3, 4, 2, padding="same", dilation=2), nn.ConvTranspose1d(4, 4, 2, 2, 1, 1, 2)],
        *[nn.Conv2d(2, 4, 2, 2, 1, groups=2, padding_mode="reflect"), nn.ReLU(inplace=True)],
        *[nn.ConvTranspose2d(4, 2, 2), nn.Unflatten(0, (1, 2)), nn.Conv3d(1, 2, 2)],
    ),
    "norms": lambda: nn.Sequential(
        *[nn.BatchNorm1d(3, momentum=0.3), nn.Linear(4, 4), nn.GroupNorm(1, 3), nn.Tanh()],
        *[nn.InstanceNorm1d(3, track_running_stats=True), nn.LayerNorm((3, 4)), nn.RMSNorm(4)],
    ),
    "LSTM": lambda: nn.LSTM(4, 3, 2, bidirectional=True, batch_first=True),
    "GRU": lambda: nn.GRU(4, 3, bias=False),
    "RNN": lambda: nn.RNN(4, 3, nonlinearity="relu"),
    "cells": lambda: Of(
        lambda x, a, b, c: (a(x[0]), b(x[0]), c(x[0])),
        *[nn.LSTMCell(4, 2), nn.GRUCell(4, 2), nn.RNNCell(4, 2)],
    ),
    "embedding": lambda: Of(lambda x, table: table(IDS) * x, nn.Embedding(3, 4, padding_idx=1)),
    "transformer": lambda: Of(
        lambda x, net: net(x, x, tgt_mask=net.generate_square_subsequent_mask(2)),
        nn.Transformer(4, 2, 1, 1, 8, dropout=0.0),
    ),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
}


class Of(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def leaves(nest):
    return [x for part in nest for x in leaves(part)] if isinstance(nest, tuple | list) else [nest]


def assert_close(ours, theirs, what=""):
    theirs = theirs.detach().numpy()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), what
    np.testing.assert_allclose(ours.numpy(), theirs, rtol=2e-4, atol=2e-5, err_msg=what)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [*FUNCTIONS, *LAYERS])
def test_values_gradients_and_buffers(name):
    model = Of(FUNCTIONS[name]) if name in FUNCTIONS else LAYERS[name]()
    x = torch.rand(2, 3, 4).mul(1.9).sub(0.95).requires_grad_()
    module, own = nbt.from_torch(model, x), nbt.tensor(x.detach().numpy())
    own.attach_grad()
    expected, total, their_total = leaves(model(x)), 0, 0
    with nbt.record():
        for place, (ours, theirs) in enumerate(zip(leaves(module(own)), expected, strict=True)):
            assert_close(ours, theirs, f"result {place}")
            if theirs.requires_grad and theirs.grad_fn:
                head = torch.randn_like(theirs)
                their_total, total = (
                    their_total + (theirs * head).sum(),
                    total + (ours * head.numpy()).sum(),
                )
    total.backward()
    their_total.backward()
    assert_close(own.grad, x.grad)
    parameters = dict(module.named_parameters())
    for path, theirs in model.named_parameters():
        assert_close(parameters[path].grad, theirs.grad, path)
    assert list(module.state_dict()) == list(model.state_dict())
    for path, theirs in model.state_dict().items():
        assert_close(module.state_dict()[path], theirs, path)


def test_every_rule_is_for_an_op_that_exists():
    for name in RULES:
        packet, _, overload = name.partition(".")
        assert not overload or overload in getattr(torch.ops.aten, packet).overloads(), name
        assert getattr(torch.ops.aten, packet).overloads()


def test_random_ops_have_their_distributions():
    def draws(x):
        return (
            *(F.dropout(x, 0.25), F.dropout1d(x, 0.25), torch.rand_like(x), torch.randn(x.shape)),
            *(x.clone().normal_(3, 2), x.clone().uniform_(1, 2), x.clone().bernoulli_(0.2)),
            *(torch.bernoulli(x * 0.7), torch.randint(2, 5, x.shape).float()),
        )

    x = torch.ones(100, 100, 2)
    module = nbt.from_torch(Of(draws), x)
    for ours, again, theirs in zip(module(x), module(x), draws(x), strict=True):
        assert (ours != again).any()
        assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=0.06)
        assert ours.std().item() == pytest.approx(theirs.std().item(), abs=0.06)


def test_a_rule_that_gives_another_shape_is_not_trusted(monkeypatch):
    monkeypatch.setitem(steps.RULES, "erf", lambda x: x[0])
    with pytest.raises(nbt.CompileError, match="use of erf, lgamma"):
        nbt.from_torch(Of(lambda x: x.erf().lgamma()), torch.ones(2, 2))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.ones(4))
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.again, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
        self.again.weight = self.body[0].weight
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)

    def forward(self, x, *, factor=1):
        h = self.body(x.view(len(x), 4)) + self.again(self.shift)
        return {"scores": self.head(h) * self.scale * factor}


def test_the_module_has_the_layers_and_takes_other_shapes_and_modes(tmp_path):
    model, x = Tied(), torch.randn(5, 2, 2)
    module = nbt.from_torch(model, x[:2])
    assert list(module.state_dict()) == list(model.state_dict())
    assert len(module.parameters()) == len(list(model.parameters()))
    with nbt.record():
        module(x)
    assert module.body[1].num_batches_tracked == 1 and model.body[1].num_batches_tracked == 0

    module.load_state_dict({name: x.numpy() for name, x in model.state_dict().items()})
    expected = model.eval()(x, factor=3)["scores"]
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(twin(x.double().numpy(), factor=3)["scores"], expected)
    compiled = nbt.jit(module, strict=True)
    assert_close(compiled(nbt.tensor(x[:3].numpy()), factor=3)["scores"], expected[:3])
    inside = nbt.probe(module, x.numpy(), loss=lambda out: out["scores"].sum())
    assert_close(inside["body.0"].value, model.body[0](x.flatten(1)))


def test_it_trains_under_a_new_head_and_eval_mode_is_pinned():
    model, X = Tied(), np.random.default_rng(0).normal(size=(32, 4))
    model.body[1].eval()
    module = nbt.from_torch(model, X)
    module.head = nbt.nn.Linear(4, 3)
    run = nbt.fit(
        module,
        (X, X[:, :3].argmax(1)),
        loss=lambda out, y: nbt.nn.cross_entropy(out["scores"], y),
        optimizer=nbt.optim.Adam(module.parameters(), 0.05),
        epochs=40,
        compile=True,
        live=False,
    )
    assert run.history["loss"][-1] < 0.7 * run.history["loss"][0]
    assert module.body[1].num_batches_tracked == 0


def test_a_layer_that_a_lambda_calls_has_our_copy_of_its_weights():
    layer = nn.Linear(2, 2)
    model = Of(lambda x, _: layer(x), layer)
    module = nbt.from_torch(model, x := torch.ones(1, 2))
    for parameter in module.parameters():
        parameter[...] = 1
    assert module(x).tolist() == [[3, 3]] != model(x).tolist()
    model.layers.append(nn.ReLU())
    with pytest.raises(nbt.CompileError, match="changed since"):
        module(torch.ones(2, 2))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"Pass a torch\.nn\.Module"):
        nbt.from_torch(nbt.nn.ReLU(), torch.ones(1))
    with pytest.raises(TypeError, match="needs an example"):
        nbt.from_torch(nn.ReLU())
    with pytest.raises(nbt.CompileError, match=r"must have same reduction dim"):
        nbt.from_torch(nn.Linear(2, 2), torch.ones(1, 3))
