"""Small blocks in each arrangement, and one way to run them in any package."""

import itertools
from typing import NamedTuple

import torch

from tests.refimpl.builders import noise

HIDDEN, HEADS, WIDTH = 32, 4, 8


def totals(*lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def padding(slots, *lengths):
    return (torch.arange(slots) >= torch.tensor(lengths)[:, None])[:, None, None]


class Call(NamedTuple):
    kind: str
    options: dict
    tokens: tuple = (6, 2)
    encoder_tokens: tuple | None = None
    arguments: dict = {}  # noqa: RUF012


ANGLES = noise(8, 1, 1, WIDTH, dtype=torch.float32, seed=7)
ROPE = {"rotary_pos_emb": ANGLES}
FUSED = {"fuse_qkv_params": True}
PACKED = {
    "cu_seqlens_q": totals(3, 0, 7),
    "cu_seqlens_kv": totals(3, 0, 7),
    "max_seqlen_q": 7,
    "max_seqlen_kv": 7,
}
CALLS = {
    "attention": Call("MultiheadAttention", {}),
    "interleaved groups": Call("MultiheadAttention", FUSED | {"num_gqa_groups": 2, "return_bias": True}),
    "groups apart": Call(
        "MultiheadAttention",
        FUSED | {"num_gqa_groups": 2, "qkv_weight_interleaved": False, "qk_norm_type": "L2Normalization"},
        arguments=ROPE,
    ),
    "norms": Call(
        "MultiheadAttention",
        {"input_layernorm": True, "return_layernorm_output": True, "qk_norm_type": "RMSNorm", "bias": False},
        arguments={"rotary_pos_emb": (ANGLES, -ANGLES)},
    ),
    "cross": Call(
        "MultiheadAttention",
        FUSED
        | {"attention_type": "cross", "attn_mask_type": "padding", "kv_channels": 16, "num_gqa_groups": 2},
        encoder_tokens=(8, 2),
        arguments={"attention_mask": (padding(6, 6, 4), padding(8, 3, 8))},
    ),
    "layer": Call("TransformerLayer", {"window_size": (2, 0), "softmax_type": "learnable"}, arguments=ROPE),
    "packed": Call(
        "TransformerLayer",
        FUSED | {"attn_input_format": "thd", "self_attn_mask_type": "padding_causal", "activation": "swiglu"},
        tokens=(10,),
        arguments=PACKED | ROPE,
    ),
    "parallel": Call(
        "TransformerLayer",
        {"parallel_attention_mlp": True, "attn_input_format": "bshd", "normalization": "RMSNorm"},
        arguments={"checkpoint_core_attention": True},
    ),
    "no bias": Call("TransformerLayer", {"bias": False, "self_attn_mask_type": "no_mask"}),
    "output norm": Call(
        "TransformerLayer",
        {
            "output_layernorm": True,
            "zero_centered_gamma": True,
            "apply_residual_connection_post_layernorm": True,
        },
    ),
    "decoder": Call(
        "TransformerLayer",
        {
            "layer_type": "decoder",
            "apply_residual_connection_post_layernorm": True,
            "qk_norm_type": "LayerNorm",
            "qk_norm_before_rope": True,
            "rotary_pos_interleaved": True,
            "softcap": 3.0,
        },
        encoder_tokens=(8, 2),
        arguments=ROPE,
    ),
}
ROPE_CALLS = [
    ((6, 2, 3, 8), {}),
    ((2, 6, 3, 8), {"tensor_format": "bshd", "start_positions": torch.tensor([4, 0], dtype=torch.int32)}),
    ((6, 2, 3, 8), {"cp_size": 3, "cp_rank": 1}),
    ((6, 3, 8), {"tensor_format": "thd", "cu_seqlens": totals(4, 8), "cp_size": 2, "cp_rank": 1}),
]


def block(package, name, seed=0, dtype=torch.float32, **options):
    kind = CALLS[name].kind
    options = (
        {"attention_dropout": 0.0, "params_dtype": dtype, "device": "cpu"} | CALLS[name].options | options
    )
    if kind == "TransformerLayer":
        layer = package.TransformerLayer(HIDDEN, 2 * HIDDEN, HEADS, **{"hidden_dropout": 0.0} | options)
    else:
        layer = package.MultiheadAttention(HIDDEN, HEADS, **options)
    with torch.no_grad():
        for index, parameter in enumerate(layer.parameters()):
            parameter.copy_(noise(*parameter.shape, dtype=torch.float32, seed=100 * seed + index) / 8)
    return layer


def run(layer, call, **arguments):
    """The outputs, and the gradients of the inputs and of the parameters."""
    weight = list(layer.parameters())[-1]

    def drawn(*shape, seed):
        return noise(*shape, dtype=torch.float32, seed=seed).to(weight.device, weight.dtype)

    inputs = {"hidden_states": drawn(*call.tokens, HIDDEN, seed=1).requires_grad_()}
    if call.encoder_tokens is not None:
        inputs["encoder_output"] = drawn(*call.encoder_tokens, HIDDEN, seed=2).requires_grad_()
    outputs = layer(**inputs, **call.arguments | arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [drawn(*out.shape, seed=3) / 8 for out in outputs])
    leaves = inputs | dict(layer.named_parameters())
    return {f"output {i}": out.detach() for i, out in enumerate(outputs)} | {
        name: leaf.grad for name, leaf in leaves.items()
    }
