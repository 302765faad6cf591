"""The table of rules: for each of PyTorch's ATen ops, the same in ours.

A rule takes the op's arguments in the order of its schema, with every default filled in. It is
listed under the op's name, or under "name.overload" where the overloads differ. An in-place op
uses the rule of its plain twin. Results are cast to PyTorch's dtypes afterwards, and an argument
`dtype` has been applied to the first operand already.

A rule that raises does not cover those arguments. The op is then broken up as PyTorch defines it,
as is any op that has no rule.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import nbtensor as nbt
from nbtensor import nn
from nbtensor.core.modes import train_mode
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import DType
from nbtensor.nn.recurrent import RecurrentUnit, run_layers
from nbtensor.ops.indexing import in_range, scatter_add

Rule = Callable[..., Any]


class Result(NamedTuple):
    """What PyTorch says that an op gives."""

    shape: tuple[int, ...]
    dtype: DType
    device: Device


RULES: dict[str, Rule] = {}
TAKES_RESULT: set[Rule] = set()  # these get the `Result` before their arguments
PROMOTES: set[Rule] = set()  # these get their tensors in the dtype of the result


def rule(names: str, *, result: bool = False, promotes: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        TAKES_RESULT.update([function] * result)
        PROMOTES.update([function] * promotes)
        return function

    return register


def _each(names: str, home: Any, *, promotes: bool = False) -> None:
    """Ops for which `home` has a function with the same name and arguments."""
    for name in names.split():
        rule(name, promotes=promotes)(getattr(home, name))


def _only(condition: object) -> None:
    if not condition:
        raise NotImplementedError


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


# Element by element

_each(
    "acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor hypot log log10 "
    "log1p log2 logaddexp maximum minimum reciprocal remainder sign sin sinh sqrt square tan tanh "
    "trunc floor_divide bitwise_and bitwise_or bitwise_xor",
    nbt,
    promotes=True,
)
_each("abs isfinite isinf isnan logical_and logical_not logical_or logical_xor", nbt)
_each("eq ne lt le gt ge", operator)
rule("add", promotes=True)(lambda a, b, alpha=1: a + _times(b, alpha))
rule("sub", promotes=True)(lambda a, b, alpha=1: a - _times(b, alpha))
rule("rsub", promotes=True)(lambda a, b, alpha=1: b - _times(a, alpha))
rule("mul multiply", promotes=True)(lambda a, b: a * b)
rule("div.Tensor div.Scalar true_divide", promotes=True)(lambda a, b: a / b)
rule("pow", promotes=True)(lambda a, b: a**b)
rule("neg")(operator.neg)
rule("rsqrt", promotes=True)(lambda x: 1 / nbt.sqrt(x))
rule("round.default")(nbt.round)
rule("bitwise_not")(operator.invert)
rule("__and__")(operator.and_)
rule("__or__")(operator.or_)
rule("max.other")(nbt.maximum)
rule("min.other")(nbt.minimum)
rule("masked_fill")(lambda x, mask, value: nbt.where(mask, value, x))
rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")(nbt.where)
rule("clamp_min", promotes=True)(lambda x, low: _clamp(x, low, None))
rule("clamp_max", promotes=True)(lambda x, high: _clamp(x, None, high))


@rule("div.Tensor_mode div.Scalar_mode", promotes=True)
def _divide(a: Any, b: Any, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    if a.dtype.kind == "f":
        return nbt.trunc(a / b)
    return nbt.sign(a) * nbt.where(b < 0, -1, 1) * (abs(a) // abs(b))


@rule("clamp clip", promotes=True)
def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    """At a limit the whole gradient passes, where `maximum` would share it."""
    x = x if low is None else nbt.where(x < low, low, x)
    return x if high is None else nbt.where(x > high, high, x)


# Activations

_each("relu relu6 sigmoid silu mish selu leaky_relu hardtanh prelu glu gelu", nn, promotes=True)
rule("log_sigmoid")(nn.logsigmoid)
rule("softmax _softmax")(lambda x, dim, *_: nn.softmax(x, dim))
rule("log_softmax _log_softmax")(lambda x, dim, *_: nn.log_softmax(x, dim))


@rule("elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    _only(input_scale == 1)
    return _times(nn.elu(x, alpha), scale)


@rule("softplus")
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    _only(threshold >= 20)  # beyond that, ours is a straight line too
    return nn.softplus(x, beta)


# New tensors, and copies

rule("zeros zeros_like new_zeros empty empty_like new_empty zero", result=True)(
    lambda out, *_: _full(out, 0)
)
rule("ones ones_like new_ones", result=True)(lambda out, *_: _full(out, 1))
rule("full full_like new_full fill scalar_tensor", result=True)(lambda out, *a: _full(out, a[-1]))
rule("copy", result=True)(lambda out, x, source: _full(out, source))
rule("eye", result=True)(
    lambda out, *_: nbt.eye(out.shape[0], out.shape[1], 0, out.dtype, device=out.device)
)
rule("alias contiguous to _to_copy type_as lift_fresh resolve_conj")(lambda x, *_, **__: x)
rule("clone lift_fresh_copy")(lambda x: x.copy())
rule("detach")(lambda x: x.detach() if x.requires_grad else x)


def _full(out: Result, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return nbt.broadcast_to(value.astype(out.dtype, copy=False), out.shape)
    return nbt.full(out.shape, value, out.dtype, device=out.device)


@rule("arange", result=True)
def _arange(out: Result, *numbers: float) -> Tensor:
    start, step = numbers[0] if numbers[1:] else 0, numbers[2] if numbers[2:] else 1
    places = nbt.arange(out.shape[0], device=out.device)
    if (start, step) == (0, 1):
        return places
    return start + step * (places.astype(nbt.float64) if out.dtype.kind == "f" else places)


# Random numbers. They are ours, and so differ from those that PyTorch would draw.

rule("dropout")(nn.dropout)
rule("rand rand_like", result=True)(lambda out, *_: _drawn(nbt.random.uniform, out, 0.0, 1.0))
rule("randn randn_like", result=True)(lambda out, *_: _drawn(nbt.random.normal, out, 0.0, 1.0))
rule("uniform", result=True)(lambda out, x, low, high: _drawn(nbt.random.uniform, out, low, high))
rule("normal_functional", result=True)(lambda out, x, *a: _drawn(nbt.random.normal, out, *a))
rule("bernoulli.default", result=True)(lambda out, p: _drawn(nbt.random.bernoulli, out, p.detach()))
rule("bernoulli.p", result=True)(lambda out, x, p: _drawn(nbt.random.bernoulli, out, p))
rule("randint.default", result=True)(lambda out, high, _: _drawn(nbt.random.randint, out, 0, high))
rule("randint.low", result=True)(lambda out, a, b, _: _drawn(nbt.random.randint, out, a, b))


def _drawn(draw: Rule, out: Result, *settings: Any) -> Tensor:
    return draw(*settings, out.shape, out.dtype, device=out.device)


@rule("feature_dropout")
def _channel_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return nn.dropout1d(x.reshape(*x.shape[:2], -1), p, train).reshape(x.shape)


# Shapes

rule(
    "view.default _unsafe_view reshape view_as reshape_as flatten unflatten squeeze unsqueeze "
    "ravel",
    result=True,
)(lambda out, x, *_: x.reshape(out.shape))
rule("expand expand_as broadcast_to", result=True)(
    lambda out, x, *_, **__: nbt.broadcast_to(x, out.shape)
)
rule("broadcast_tensors")(lambda xs: nbt.broadcast_arrays(*xs))
rule("permute")(nbt.permute_dims)
rule("transpose swapaxes swapdims")(nbt.swapaxes)
rule("t numpy_T")(nbt.transpose)
rule("mT")(nbt.matrix_transpose)
rule("movedim moveaxis")(nbt.moveaxis)
rule("stack", promotes=True)(nbt.stack)
rule("unbind")(nbt.unstack)
rule("repeat tile")(nbt.tile)
rule("roll")(lambda x, shifts, dims: nbt.roll(x, shifts if dims else shifts[0], dims or None))
rule("repeat_interleave.self_int")(lambda x, count, dim, output_size: nbt.repeat(x, count, dim))
_each("flip tril triu", nbt)


@rule("cat concat concatenate", promotes=True)
def _concat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return nbt.concat([x for x in tensors if x.shape != (0,)], dim)  # (0,) fits any shape


@rule("split split_with_sizes chunk unsafe_split unsafe_chunk", result=True)
def _split(parts: Sequence[Result], x: Tensor, _: Any, dim: int) -> list[Tensor]:
    ends = [sum(part.shape[dim] for part in parts[:n]) for n in range(len(parts) + 1)]
    return [_along(x, dim, slice(*ends[n : n + 2])) for n in range(len(parts))]


@rule("pad")
def _pad(x: Tensor, widths: Sequence[int], mode: str, value: float | None) -> Tensor:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]  # it has the last axis first
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    if min(widths) < 0:
        _only(mode == "constant")
        x = x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in pairs)]
        pairs = [(max(a, 0), max(b, 0)) for a, b in pairs]
    if mode == "constant":
        return nbt.pad(x, pairs, constant_values=value or 0)
    return nbt.pad(x, pairs, {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode])


rule("constant_pad_nd")(lambda x, widths, value: _pad(x, widths, "constant", value))

# Indexing

rule("select")(lambda x, dim, index: _along(x, dim, index))
rule("slice")(lambda x, dim, start, end, step: _along(x, dim, _range(start, end, step)))
rule("index_select")(lambda x, dim, index: _along(x, dim, _not_negative(index.ravel(), x, dim)))
rule("gather")(lambda x, dim, index, sparse_grad: x[_places(x, dim, index)])
rule("index")(lambda x, indices: x[_key(indices)])


def _along(x: Tensor, dim: int, key: Any) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), key)]


def _range(start: int | None, end: int | None, step: int) -> slice:
    """Export writes an open end as the largest integer there is."""
    return slice(start or None, None if end == sys.maxsize else end, step)


def _not_negative(index: Tensor, x: Tensor, dim: int) -> Tensor:
    """Where PyTorch refuses a negative index, ours must not count from the end."""
    size = x.shape[dim]
    return in_range(nbt.where(index < 0, size, index), axis=dim % x.ndim, size=size)


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    _only(all(index is None or index.dtype.kind == "i" for index in indices))
    return tuple(slice(None) if index is None else index for index in indices)


def _places(x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, ...]:
    """For each element of `index`, its own place, but along `dim` the one that it names."""
    places = [
        nbt.arange(size, device=x.device).reshape(size, *[1] * (index.ndim - axis - 1))
        for axis, size in enumerate(index.shape)
    ]
    places[dim] = _not_negative(index, x, dim)
    return tuple(places)


def _corner(source: Any, index: Tensor) -> Any:
    return source[tuple(map(slice, index.shape))] if isinstance(source, Tensor) else source


@rule("scatter.src scatter.value")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    out = x.copy()
    out[_places(x, dim, index)] = _corner(source, index)
    return out


@rule("scatter_add")
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x + scatter_add(_corner(source, index), *_places(x, dim, index), shape=x.shape)


@rule("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    rows, shape = nbt.moveaxis(_times(source, alpha), dim, 0), nbt.moveaxis(x, dim, 0).shape
    return x + nbt.moveaxis(scatter_add(rows, _not_negative(index, x, dim), shape=shape), 0, dim)


@rule("index_put")
def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool) -> Tensor:
    _only(not accumulate)
    if len(indices) == 1 and (mask := indices[0]).dtype.kind == "b" and not values.ndim:
        return nbt.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), values, x)
    out = x.copy()
    out[_key(indices)] = values
    return out


@rule("one_hot")
def _one_hot(labels: Tensor, classes: int) -> Tensor:
    _only(classes > 0)
    return nbt.one_hot(labels, classes)


# Reductions


def _axes(dim: Any) -> Any:
    return None if dim == () else dim


def _reduction(reduce: Rule, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return reduce(x, _axes(dim), keepdims=keepdim)


for _name in ("sum", "mean", "prod", "logsumexp", "any", "all", "argmax", "argmin"):
    rule(_name)(partial(_reduction, getattr(nbt, _name)))
rule("amax max.default")(partial(_reduction, nbt.max))
rule("amin min.default")(partial(_reduction, nbt.min))
rule("cumsum", promotes=True)(lambda x, dim: nbt.cumsum(x, dim))
rule("cumprod", promotes=True)(lambda x, dim: nbt.cumprod(x, dim))


def _spread(measure: Rule, x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Tensor:
    correction = 1 if correction is None else float(correction)
    return measure(x, _axes(dim), correction=correction, keepdims=keepdim)


def _extreme(find: Rule, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Of equal elements, only the first gets the gradient."""
    places = find(x, dim, keepdims=True)
    values = nbt.take_along_axis(x, places, dim)
    return (values, places) if keepdim else (nbt.squeeze(values, dim), nbt.squeeze(places, dim))


for _name in ("var", "std"):
    _measure = partial(_spread, getattr(nbt, _name))
    rule(f"{_name}.dim {_name}.correction")(_measure)
    rule(f"{_name}.default")(lambda x, unbiased, f=_measure: f(x, None, unbiased, False))
rule("max.dim")(partial(_extreme, nbt.argmax))
rule("min.dim")(partial(_extreme, nbt.argmin))


@rule("linalg_vector_norm")
def _norm(x: Tensor, order: float, dim: Any, keepdim: bool) -> Tensor:
    _only(order > 0)
    if order == math.inf:
        return _reduction(nbt.max, abs(x), dim, keepdim)
    total = _reduction(nbt.sum, x * x if order == 2 else abs(x) ** order, dim, keepdim)
    # The gradient of a norm of 0 is 0, where that of the root would be infinite.
    return nbt.where(total == 0, 0, nbt.where(total == 0, 1, total) ** (1 / order))


@rule("topk")
def _topk(x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> tuple[Tensor, Tensor]:
    values, places = nbt.topk(x if largest else -x, k, dim)
    return values if largest else -values, places


@rule("sort.default")
def _sort(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    places = nbt.argsort(x, dim, descending=descending)
    return nbt.take_along_axis(x, places, dim), places


# Products

rule("matmul mm bmm mv dot")(nbt.matmul)
rule("einsum")(lambda formula, operands, path: nbt.einsum(formula, *operands))
rule("addmm baddbmm")(
    lambda x, a, b, beta, alpha: _times(a @ b, alpha) + (_times(x, beta) if beta else 0)
)

# Layers

_each(
    "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d rms_norm "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
    nn,
)
rule("layer_norm")(lambda *args: nn.layer_norm(*args[:5]))
rule("group_norm")(lambda *args: nn.group_norm(*args[:5]))
rule("batch_norm")(lambda x, w, b, mean, var, *a: nn.batch_norm(x, mean, var, w, b, *a[:3]))
rule("instance_norm")(lambda x, w, b, mean, var, *a: nn.instance_norm(x, mean, var, w, b, *a[:3]))


def _pool(pool: Rule, rank: int, x: Tensor, *settings: Any) -> Tensor:
    """One size stands for all axes, and no stride for the kernel's size."""
    sizes = [(s * rank if len(s) == 1 else s or None) if type(s) is tuple else s for s in settings]
    _only(not sizes[5:] or sizes[5] is None)  # divisor_override
    return pool(x, *sizes[:5])


def _adaptive_max(pool: Rule, x: Tensor, size: Any) -> tuple[Tensor, None]:
    return pool(x, size), None  # its indices are not computed


def _resized(mode: str, antialias: bool, x: Tensor, size: Any, *settings: Any) -> Tensor:
    align, scales = (None, *settings)[-2:]  # the nearest pixel needs no alignment
    return nn.interpolate(x, size, scales, mode, align, antialias=antialias)


for _rank in (1, 2, 3):
    for _name in (f"max_pool{_rank}d", f"avg_pool{_rank}d"):
        rule(_name)(partial(_pool, getattr(nn, _name), _rank))
    rule(_name := f"adaptive_max_pool{_rank}d")(partial(_adaptive_max, getattr(nn, _name)))
    rule(f"upsample_nearest{_rank}d.vec")(partial(_resized, "nearest", False))
    rule(f"_upsample_nearest_exact{_rank}d.vec")(partial(_resized, "nearest-exact", False))
for _mode, _rank in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)):
    rule(f"upsample_{_mode}{_rank}d.vec")(partial(_resized, _mode, False))
for _mode in ("bilinear", "bicubic"):
    rule(f"_upsample_{_mode}2d_aa.vec")(partial(_resized, _mode, True))


@rule("grid_sampler")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return nn.grid_sample(x, grid, modes[mode], paddings[padding], align)


@rule("embedding")
def _embedding(weight: Tensor, ids: Tensor, padding: int, by_count: bool, sparse: bool) -> Tensor:
    _only(not (by_count or sparse))
    return nn.embedding(ids, weight, None if padding < 0 else padding)


@rule("scaled_dot_product_attention")
def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **settings: Any) -> Tensor:
    if settings.pop("enable_gqa"):  # several heads of queries share each head of keys
        key, value = (nbt.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    with train_mode():  # outside training, the graph has a dropout of 0
        return nn.scaled_dot_product_attention(query, key, value, *args, **settings)


def _recurrent(mode: str, x: Tensor, state: Any, weights: Any, *settings: Any) -> Any:
    has_bias, layers, p, train, bidirectional, batch_first = settings
    each = 4 if has_bias else 2
    _only(len(weights) == each * layers * (1 + bidirectional))  # an LSTM may have projections
    units = [RecurrentUnit(mode, *weights[n : n + each]) for n in range(0, len(weights), each)]
    x, first = nbt.swapaxes(x, 0, 1) if batch_first else x, state if mode == "lstm" else [state]
    with train_mode(train):
        out, last = run_layers(units, x, first, None, bidirectional, p)
    return nbt.swapaxes(out, 0, 1) if batch_first else out, *last


def _cell(mode: str, x: Tensor, state: Any, *weights: Any) -> Any:
    first = list(state) if mode == "lstm" else [state]
    following = [part[0] for part in RecurrentUnit(mode, *weights).states(x[None], first)]
    return following if mode == "lstm" else following[0]


for _mode in ("rnn_tanh", "rnn_relu", "gru", "lstm"):
    rule(f"{_mode}.input")(partial(_recurrent, _mode))
    rule(f"{_mode}_cell")(partial(_cell, _mode))

# Losses

_REDUCTIONS = ("none", "mean", "sum")


def _loss(name: str, function: Rule, *settings: str) -> None:
    """`settings` are the names of the op's arguments, after the prediction and the target."""

    def loss(prediction: Tensor, target: Tensor, *values: Any) -> Tensor:
        named = dict(zip(settings, values, strict=True))
        named["reduction"] = _REDUCTIONS[named["reduction"]]
        return function(*nbt.broadcast_arrays(prediction, target), **named)

    rule(name, promotes=True)(loss)


_loss("mse_loss", nn.mse_loss, "reduction")
_loss("l1_loss", nn.l1_loss, "reduction")
_loss("huber_loss", nn.huber_loss, "reduction", "delta")
_loss("smooth_l1_loss", nn.smooth_l1_loss, "reduction", "beta")
_loss("kl_div", nn.kl_div, "reduction", "log_target")
_loss("binary_cross_entropy", nn.binary_cross_entropy, "weight", "reduction")
_loss(
    "binary_cross_entropy_with_logits",
    nn.binary_cross_entropy_with_logits,
    *("weight", "pos_weight", "reduction"),
)


def _class_loss(
    loss: Rule,
    scores: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignored: int,
    *more: Any,
) -> Tensor:
    """PyTorch has the classes on axis 1, and ours on the last."""
    options = {"reduction": _REDUCTIONS[reduction]} | ({"label_smoothing": more[0]} if more else {})
    is_numbered = target.shape != scores.shape
    if scores.ndim > 2:
        scores = nbt.moveaxis(scores, 1, -1)
        target = target if is_numbered else nbt.moveaxis(target, 1, -1)
    return loss(scores, target, weight, ignore_index=ignored if is_numbered else None, **options)


rule("cross_entropy_loss")(partial(_class_loss, nn.cross_entropy))
rule("nll_loss nll_loss_nd nll_loss2d")(partial(_class_loss, nn.nll_loss))
