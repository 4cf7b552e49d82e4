"""torch's `scaled_dot_product_attention`, on whichever of its back ends torch chooses."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from conformance.subjects.adapter import attention_layer

__version__ = torch.__version__
CONFORMANCE = {
    "note": "torch's scaled_dot_product_attention. It has no soft cap, sinks, ALiBi or packed sequences."
}


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    visible: Tensor | None = None,
    bias: Tensor | None = None,
    grouped: bool = False,
) -> Tensor:
    """It takes one mask, so a bias has to carry the other."""
    mask = visible
    if bias is not None:
        if causal:
            visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        mask, causal = bias if visible is None else bias.where(visible, -torch.inf), False
    return scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)


DotProductAttention = attention_layer(attend)
