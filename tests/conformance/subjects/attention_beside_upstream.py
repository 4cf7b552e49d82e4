"""The reference's attention, RoPE and block beside Transformer Engine's. Each check raises if it fails."""

import inspect
import itertools
import warnings

import torch
from torch.testing import assert_close

import refimpl
from conformance.subjects import transformer_engine_cpu as upstream
from tests.both.attention.blocks import CALLS, ROPE_CALLS, block, run, totals
from tests.refimpl.builders import noise

warnings.simplefilter("ignore")
PACKAGES = [refimpl, upstream]


def arguments_agree():
    """Ours take each of its arguments with its default, and in its position until they turn keyword-only."""
    functions = [(refimpl.apply_rotary_pos_emb, upstream.apply_rotary_pos_emb)]
    for kind in ("DotProductAttention", "RotaryPositionEmbedding", "MultiheadAttention", "TransformerLayer"):
        for method in ("__init__", "forward"):
            functions.append([getattr(getattr(package, kind), method) for package in (refimpl, upstream)])
    for function, its_function in functions:
        ours, theirs = (inspect.signature(f).parameters for f in (function, its_function))
        positional = [name for name, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        assert positional == list(theirs)[: len(positional)], function
        for name in ours.keys() & theirs.keys() - {"device"}:
            assert ours[name].default == theirs[name].default, (function, name)
        refused = refimpl.attention.arguments.UNSUPPORTED
        assert all(name in ours or name in refused or name.startswith("ub_") for name in theirs), function


def attention_agrees():
    """Wherever every row sees a key, and the query is no longer than the key."""
    masks = [
        {"attn_mask_type": "causal"},
        {"attn_mask_type": "causal_bottom_right", "window_size": (2, 0)},
        {"attn_mask_type": "no_mask", "window_size": (1, 2)},
        {"attn_mask_type": "no_mask", "window_size": (1, 2), "bottom_right_diagonal": False},
        {"attn_mask_type": "arbitrary", "attention_mask": noise(2, 1, 5, 7) > 1},
        {
            "attn_mask_type": "padding_causal_bottom_right",
            "cu_seqlens_q": totals(3, 5),
            "cu_seqlens_kv": totals(7, 6),
        },
    ]
    biases = ["no_bias", "pre_scale_bias", "post_scale_bias"]
    for mask, bias_type, softmax_type in itertools.product(masks, biases, ["vanilla", "off-by-one"]):
        results = []
        for package in PACKAGES:
            layer = package.DotProductAttention(
                4, (8, 16), 2, softcap=2.0, softmax_type=softmax_type, attention_type="cross"
            )
            shapes = [(5, 2, 4, 8), (7, 2, 2, 8), (7, 2, 2, 16), (1, 4, 5, 7)]
            leaves = [
                noise(*shape, dtype=torch.float32, seed=i).requires_grad_() for i, shape in enumerate(shapes)
            ]
            bias = None if bias_type == "no_bias" else leaves[3]
            out = layer(*leaves[:3], core_attention_bias_type=bias_type, core_attention_bias=bias, **mask)
            out.backward(noise(*out.shape, dtype=out.dtype))
            results.append([out, *(leaf.grad for leaf in leaves)])
        assert_close(*results, msg=lambda text, case=(mask, bias_type, softmax_type): f"{case}: {text}")


def rope_agrees():
    for (shape, options), fused, interleaved in itertools.product(ROPE_CALLS, [False, True], [False, True]):
        results = []
        for package in PACKAGES:
            embedding = package.RotaryPositionEmbedding(8, 0.5, 2, 4, 500.0, interleaved)
            t = noise(*shape, dtype=torch.float32).requires_grad_()
            freqs = embedding(20, offset=3)
            out = package.apply_rotary_pos_emb(t, freqs, fused=fused, interleaved=interleaved, **options)
            out.backward(noise(*shape, dtype=out.dtype, seed=1))
            results.append([embedding.state_dict(), freqs, out, t.grad])
        assert_close(*results)


def block_agrees(name):
    """In its results, and in the keys of a state dict that loads either way."""
    ours, theirs = (block(package, name, seed=seed) for seed, package in enumerate(PACKAGES))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert_close(run(ours, CALLS[name]), run(theirs, CALLS[name]))
    saved = block(refimpl, name, seed=2)
    theirs.load_state_dict(saved.state_dict())
    assert_close(dict(theirs.named_parameters()), dict(saved.named_parameters()))
