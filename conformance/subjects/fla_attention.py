"""Flash Linear Attention's `parallel_attn`: causal softmax attention in Triton, as it is published.

It needs a GPU, or `conformance simulate`.
"""

import importlib
import importlib.metadata
from typing import Any

import torch
from torch import Tensor, nn

from conformance.errors import UsageError
from conformance.subjects.peers import locate

if not torch.cuda.is_available():
    raise UsageError("fla_attention needs a GPU: without one, run it under `conformance simulate`")
locate("fla", "fla-core", "fla_attention needs Flash Linear Attention", "fla-core==0.6.2")
parallel_attn = importlib.import_module("fla.ops.attn.parallel").parallel_attn

__version__ = importlib.metadata.version("fla-core")
CONFORMANCE = {
    "tf32": True,  # Triton's default for a product of fp32 operands
    "note": "Flash Linear Attention's parallel_attn. It has causal self-attention, with windows and sinks.",
}


class DotProductAttention(nn.Module):
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] = (-1, 0),
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        if attn_mask_type != ("padding_causal" if qkv_format == "thd" else "causal"):
            raise NotImplementedError(f"parallel_attn has no {attn_mask_type} mask in {qkv_format}")
        self.qkv_format, self.scale = qkv_format, softmax_scale
        self.keys_seen = None if window_size[0] < 0 else window_size[0] + 1
        sink = None if softmax_type == "vanilla" else torch.zeros(num_attention_heads)
        if sink is not None and softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(sink)
        else:
            self.register_buffer("softmax_offset", sink)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Any = None,
        cu_seqlens_kv: Any = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
    ) -> Tensor:
        packed = self.qkv_format == "thd"
        if q.shape[:-2] != k.shape[:-2] or (packed and not torch.equal(cu_seqlens_q, cu_seqlens_kv)):
            raise NotImplementedError("parallel_attn needs as many keys as queries")
        first = 1 if self.qkv_format == "sbhd" else 0
        q, k, v = (x[None] if packed else x.movedim(first, 0) for x in (q, k, v))
        options = {"scale": self.scale, "window_size": self.keys_seen, "sink_bias": self.softmax_offset}
        output = parallel_attn(q, k, v, cu_seqlens=cu_seqlens_q, **options)
        return (output[0] if packed else output.movedim(0, first)).flatten(-2)
