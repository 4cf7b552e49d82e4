"""A whole subject for an attention function: `conformance run examples/my_attention.py`."""

import torch
from torch import Tensor

import conformance


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    """Your kernel goes here. The tensors are [batch, heads, tokens, width]."""
    scores = q.float() @ k.float().mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v


DotProductAttention = conformance.attention_layer(attend)
