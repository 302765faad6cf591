"""The blocks of a transformer. Masks are as for MultiheadAttention: True forbids."""

import copy
from collections.abc import Callable
from typing import Any

from nbtensor.core.modes import pause
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.nn.activations import gelu, relu
from nbtensor.nn.attention import MultiheadAttention
from nbtensor.nn.containers import ModuleList
from nbtensor.nn.inputs import as_tensor_like
from nbtensor.nn.layers import Dropout, Linear
from nbtensor.nn.module import Module
from nbtensor.nn.normalisation import LayerNorm

Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, Activation] = {"relu": relu, "gelu": gelu}


class _Layer(Module):
    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}. Pass 'relu', 'gelu' or a function.")
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}

        def attention() -> MultiheadAttention:
            return MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared)

        def norm() -> LayerNorm:
            return LayerNorm(d_model, layer_norm_eps, **shared)

        decodes = isinstance(self, TransformerDecoderLayer)
        self.self_attn = attention()
        if decodes:
            self.multihead_attn = attention()
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        self.norm1, self.norm2 = norm(), norm()
        if decodes:
            self.norm3 = norm()
        self.dropout, self.norm_first = Dropout(dropout), norm_first
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]

    def _add(self, x: Tensor, change: Activation, norm: LayerNorm) -> Tensor:
        """x + change(x), normalised before the change or after the sum."""
        if self.norm_first:
            return x + self.dropout(change(norm(x)))
        return norm(x + self.dropout(change(x)))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attending(
    attention: MultiheadAttention, memory: Any, mask: Any, padding: Any, causal: bool
) -> Activation:
    """Attention to `memory` or, if that is None, to the input itself."""

    def attend(x: Tensor) -> Tensor:
        seen = x if memory is None else memory
        return attention(x, seen, seen, padding, False, mask, is_causal=causal)[0]

    return attend


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a small dense network at each step. Each adds to its input."""

    def forward(
        self,
        src: Any,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool = False,
    ) -> Tensor:
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._add(as_tensor_like(src, self.linear1.weight), attend, self.norm1)
        return self._add(x, self._feed_forward, self.norm2)


class TransformerDecoderLayer(_Layer):
    """An encoder layer that also attends to `memory`, the encoder's result."""

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        attend = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        recall = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = self._add(as_tensor_like(tgt, self.linear1.weight), attend, self.norm1)
        x = self._add(x, recall, self.norm2)
        return self._add(x, self._feed_forward, self.norm3)


class _TransformerStack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        with pause():
            self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.norm = norm

    def _through(self, x: Any, *args: Any, **kwargs: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_TransformerStack):
    """`num_layers` copies of a layer, which start with its weights, and then `norm`."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> Tensor:
        return self._through(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_TransformerStack):
    """`num_layers` copies of a layer, and then `norm`. It is called as the layer is."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(self, tgt: Any, memory: Any, *masks: Any, **named_masks: Any) -> Tensor:
        return self._through(tgt, memory, *masks, **named_masks)
