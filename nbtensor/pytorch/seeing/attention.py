"""The attention weights that PyTorch's fused calls do not return."""

import inspect
import math
from typing import Any

import torch
from torch.nn import functional

from nbtensor.pytorch.seeing.naming import Invocation

_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


def weights_call(call: Invocation) -> Invocation | None:
    """A call that gives the weights of each head, before dropout. None if it is no attention."""
    if call.name == "scaled_dot_product_attention":
        query, key = call.argument(0, "query"), call.argument(1, "key")
        mask, is_causal = call.argument(3, "attn_mask"), call.argument(5, "is_causal", False)
        return Invocation(_of_products, (query, key, mask, is_causal, call.kwargs.get("scale")), {})
    if call.name == "multi_head_attention":
        given = _MULTI_HEAD.bind(*call.args, **call.kwargs).arguments
        wanted = {"need_weights": True, "average_attn_weights": False, "training": False}
        return Invocation(_of_heads, (), given | wanted)
    return None


def _of_products(
    query: torch.Tensor, key: torch.Tensor, mask: Any, is_causal: bool, scale: float | None
) -> torch.Tensor:
    if query.ndim > 2 and key.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)  # heads share keys
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    # As in PyTorch, a query that may see nothing gets zeros.
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def _of_heads(**arguments: Any) -> torch.Tensor:
    weights = functional.multi_head_attention_forward(**arguments)[1]
    return weights if weights.ndim == 4 else weights[None]
