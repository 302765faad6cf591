"""Attention: each query takes a mean of the values, weighted by how well it matches their keys."""

import math
from typing import Any

from nbtensor.arrays.creation import asarray, zeros
from nbtensor.arrays.elementwise import where
from nbtensor.core.modes import MODE
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.graph.errors import DTypeError, ShapeError
from nbtensor.graph.shapes import broadcast
from nbtensor.graph.sizes import comparing_formulas
from nbtensor.nn import init
from nbtensor.nn.activations import softmax
from nbtensor.nn.inputs import as_tensor_like
from nbtensor.nn.layers import Linear, check_probability, dropout, linear
from nbtensor.nn.module import Configured
from nbtensor.nn.parameter import Parameter
from nbtensor.ops.activations import masked
from nbtensor.ops.matmul import flipped
from nbtensor.ops.sources import positions


def _mask(name: str, mask: Any, like: Tensor) -> Tensor:
    tensor = asarray(mask, device=None if isinstance(mask, Tensor) else like.device)
    if tensor.dtype.kind not in "bf":
        raise DTypeError(
            f"{name} is {tensor.dtype}. Pass booleans, or floats to add to the scores; for ones "
            "and zeros, write mask == 1."
        )
    return tensor


def _weights(query: Tensor, key: Tensor, masks: list[Tensor], causal: bool, scale: Any) -> Tensor:
    """How much each query takes of each value. In `masks`, True allows and floats are added."""
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    scores: Tensor = (query * scale) @ flipped(key)
    if causal:
        queries, keys = scores.shape[-2:]
        masks = [*masks, positions(key, shape=(queries, 1)) >= positions(key, shape=(keys,))]
    if not masks:
        return _reported(softmax(scores))

    nothing = offsets = zeros((1,), scores.dtype, device=scores.device)
    for mask in masks:
        if broadcast("attn_mask", mask.shape, scores.shape) != scores.shape:
            raise ShapeError(
                f"attn_mask has shape {mask.shape}. It must broadcast to that of the scores, "
                f"{scores.shape}: (..., queries, keys)."
            )
        added = mask if mask.dtype.kind == "f" else where(mask, nothing, -math.inf)
        offsets = offsets + added.astype(scores.dtype, copy=False)
    if causal and len(masks) == 1:  # every query sees the first key
        return _reported(softmax(scores + offsets))
    # A query that may see no key takes nothing. Left alone, its softmax would be 0 / 0.
    sees = offsets.max(-1, keepdims=True) != -math.inf
    return _reported(masked(sees, softmax(scores + masked(sees, offsets))))


def _reported(weights: Tensor) -> Tensor:
    if (probe := MODE.get().probe) is not None:
        probe.attended(weights)
    return weights


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(query @ key.T * scale) @ value, which has shape (..., queries, value width).

    Args:
        query: (..., queries, width)
        key: (..., keys, width)
        value: (..., keys, value width)
        attn_mask: (..., queries, keys). True where a query may look, or floats to add.
        dropout_p: The share of the weights to drop, in training mode.
        is_causal: Let query i see keys 0 to i only.
        scale: By default 1 / sqrt(width).
    """
    query, key, value = [as_tensor_like(x, query, key, value) for x in (query, key, value)]
    flat = min(query.ndim, key.ndim, value.ndim) < 2
    if flat or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ShapeError(
            f"attention: got a query of shape {query.shape}, a key of {key.shape} and a value of "
            f"{value.shape}. Pass (..., queries, width), (..., keys, width) and (..., keys, any)."
        )
    masks = [] if attn_mask is None else [_mask("attn_mask", attn_mask, query)]
    return dropout(_weights(query, key, masks, is_causal, scale), dropout_p) @ value


class MultiheadAttention(Configured):
    """Projects queries, keys and values, attends in several heads, and projects the result.

    Inputs are (steps, batch, embed_dim), or have the batch first, or no batch axis.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: embed_dim {embed_dim} does not split into {num_heads} heads. "
                "Make it a multiple of num_heads."
            )
        self.embed_dim, self.num_heads, self.batch_first = embed_dim, num_heads, batch_first
        self.dropout, self.bias, self.kdim, self.vdim = check_probability(dropout), bias, kdim, vdim
        self._widths = (embed_dim, kdim or embed_dim, vdim or embed_dim)

        def weight(*shape: int) -> Parameter:
            return Parameter(init.xavier_uniform_(zeros(shape, dtype, device=device)))

        self.in_proj_weight = None
        if len(set(self._widths)) == 1:
            self.in_proj_weight = weight(3 * embed_dim, embed_dim)
        else:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                weight(embed_dim, width) for width in self._widths
            )
        self.in_proj_bias = Parameter(zeros(3 * embed_dim, dtype, device=device)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Any]:
        """The result, shaped like the query, and the weights: (batch, queries, keys), or None.

        In these masks True *forbids*, as in PyTorch's layer; floats are added to the scores.
        `key_padding_mask` is (batch, keys). `attn_mask` is (queries, keys), or has batch * heads
        before those. Unless they are averaged, the weights have an axis for the heads too.
        """
        inputs = [as_tensor_like(x, self.out_proj.weight) for x in (query, key, value)]
        batched = inputs[0].ndim == 3
        q, k, v = (self._heads(part, x) for part, x in enumerate(self._batch_first(inputs)))
        batch, heads, queries, _ = q.shape
        keys, masks = k.shape[2], []
        if key_padding_mask is not None:
            shape = (batch, keys) if batched else (keys,)
            mask = _allowing("key_padding_mask", key_padding_mask, q, shape)
            masks.append(mask.reshape(batch, 1, 1, keys))
        if attn_mask is not None:
            shapes = (queries, keys), (batch * heads, queries, keys)
            mask = _allowing("attn_mask", attn_mask, q, *shapes)
            masks.append(mask if mask.ndim == 2 else mask.reshape(batch, heads, queries, keys))

        weights = dropout(_weights(q, k, masks, is_causal, None), self.dropout)
        steps_first = batched and not self.batch_first
        joined = (weights @ v).transpose((2, 0, 1, 3) if steps_first else (0, 2, 1, 3))
        out = self.out_proj(joined.reshape(inputs[0].shape))
        if not need_weights:
            return out, None
        weights = weights.mean(1) if average_attn_weights else weights
        return out, weights if batched else weights[0]

    def _batch_first(self, inputs: list[Tensor]) -> list[Tensor]:
        ranks = {x.ndim for x in inputs}
        if ranks in ({2}, {3}) and tuple(x.shape[-1] for x in inputs) == self._widths:
            q, k, v = (
                x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(1, 0, 2)
                for x in inputs
            )
            if q.shape[0] == k.shape[0] and k.shape[:2] == v.shape[:2]:
                return [q, k, v]
        raise ShapeError(
            f"MultiheadAttention: query, key and value have shapes {[x.shape for x in inputs]}. "
            f"Pass ({'batch, steps' if self.batch_first else 'steps, batch'}, width) with widths "
            f"{self._widths}, the same batch, and as many keys as values."
        )

    def _heads(self, part: int, x: Tensor) -> Tensor:
        """Project the query (0), the key (1) or the value (2): -> (batch, heads, steps, width)."""
        rows = slice(part * self.embed_dim, (part + 1) * self.embed_dim)
        joint, bias = self.in_proj_weight, self.in_proj_bias
        weight = getattr(self, f"{'qkv'[part]}_proj_weight") if joint is None else joint[rows]
        x = linear(x, weight, None if bias is None else bias[rows])
        width = self.embed_dim // self.num_heads
        return x.reshape(*x.shape[:2], self.num_heads, width).transpose(0, 2, 1, 3)


@comparing_formulas
def _allowing(name: str, forbidding: Any, like: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    mask = _mask(name, forbidding, like)
    if mask.shape not in shapes:
        raise ShapeError(
            f"MultiheadAttention: {name} has shape {mask.shape}. For these inputs, pass "
            f"{' or '.join(map(str, shapes))}."
        )
    return mask if mask.dtype.kind == "f" else ~mask
