import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import refimpl
from refimpl.attention.formula import default_slopes

HEADS, GROUPS, WIDTHS = 4, 2, (8, 6)


def totals(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def draw(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def qkv(query_shape, key_shape):
    torch.manual_seed(0)
    return (
        draw(*query_shape, HEADS, WIDTHS[0]),
        draw(*key_shape, GROUPS, WIDTHS[0]),
        draw(*key_shape, GROUPS, WIDTHS[1]),
    )


def build(**options):
    return refimpl.DotProductAttention(
        HEADS, WIDTHS, GROUPS, params_dtype=torch.float64, device="cpu", **options
    )


def row_by_row(q, k, v, window, bottom_right, score=lambda s, h, i, j, c: s, sinks=None):
    """One sequence, [s, heads, d], by loops."""
    out = torch.zeros(len(q), HEADS, WIDTHS[1], dtype=torch.float64)
    left, right = (math.inf if side == -1 else side for side in window)
    for i, h in itertools.product(range(len(q)), range(HEADS)):
        c = i + len(k) - len(q) if bottom_right else i
        seen, group = [j for j in range(len(k)) if c - left <= j <= c + right], h // (HEADS // GROUPS)
        weights = {j: torch.exp(score(q[i, h] @ k[j, group] / 8**0.5, h, i, j, c)) for j in seen}
        total = sum(weights.values()) + (0 if sinks is None else sinks[h].exp())
        out[i, h] = sum(weight / total * v[j, group] for j, weight in weights.items())
    return out.flatten(1)


def assert_same_with_gradients(ours, theirs, leaves):
    dout = torch.randn_like(ours)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, leaves, dout), torch.autograd.grad(theirs, leaves, dout))


@pytest.mark.parametrize(("queries", "keys"), [(5, 3), (3, 5)])
@pytest.mark.parametrize(
    ("options", "window", "bottom_right"),
    [
        ({}, (-1, 0), False),
        ({"window_size": (1, 0), "bottom_right_diagonal": True}, (1, 0), False),
        ({"attn_mask_type": "causal_bottom_right"}, (-1, 0), True),
        ({"attn_mask_type": "no_mask"}, (-1, -1), True),
        ({"attn_mask_type": "no_mask", "window_size": (0, 1)}, (0, 1), True),
        (
            {"attn_mask_type": "no_mask", "window_size": (1, -1), "bottom_right_diagonal": False},
            (1, -1),
            False,
        ),
    ],
)
def test_masks_and_windows(options, window, bottom_right, queries, keys):
    leaves = qkv((queries, 1), (keys, 1))
    expected = row_by_row(*(x[:, 0] for x in leaves), window, bottom_right)
    assert_same_with_gradients(build(**options)(*leaves)[:, 0], expected, leaves)


@pytest.mark.parametrize("bias_type", ["pre_scale_bias", "post_scale_bias", "alibi"])
def test_the_order_of_bias_scale_cap_and_sink(bias_type):
    leaves, bias = qkv((1, 3), (1, 4)), draw(1, HEADS, 3, 4)
    layer = build(qkv_format="bshd", attn_mask_type="no_mask", softcap=0.7, softmax_type="learnable")
    layer.softmax_offset.data.normal_()

    def score(s, h, i, j, c):
        if bias_type == "pre_scale_bias":
            return 0.7 * torch.tanh((s + bias[0, h, i, j] / 8**0.5) / 0.7)
        added = bias[0, h, i, j] if bias_type == "post_scale_bias" else -(4.0 ** -(h + 1)) * abs(c - j)
        return 0.7 * torch.tanh(s / 0.7) + added

    given = [] if bias_type == "alibi" else [bias]
    out = layer(*leaves, core_attention_bias_type=bias_type, core_attention_bias=next(iter(given), None))
    expected = row_by_row(*(x[0] for x in leaves), (-1, -1), True, score, layer.softmax_offset)
    assert_same_with_gradients(out[0], expected, [*leaves, *given, layer.softmax_offset])


def test_slopes_for_a_number_of_heads_that_is_no_power_of_two():
    assert default_slopes(6) == [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]


@pytest.mark.parametrize("format", ["thd", "bshd", "bshd by mask"])
def test_padding_gives_zeros_and_its_nan_reaches_nothing(format):
    query_lengths, key_lengths, room = [3, 0, 2, 4], [2, 3, 0, 4], 5
    leaves = qkv((4, room), (4, room))
    padding = [torch.arange(room) >= torch.tensor(n)[:, None] for n in (query_lengths, key_lengths)]
    masks = (padding[0], padding[1], padding[1])
    poisoned = [x.masked_fill(mask[..., None, None], math.nan) for x, mask in zip(leaves, masks, strict=True)]
    options = {"cu_seqlens_q": totals(query_lengths), "cu_seqlens_kv": totals(key_lengths)}
    if format == "thd":
        poisoned = [x.flatten(0, 1) for x in poisoned]
        options |= {"cu_seqlens_q_padded": totals([room] * 4), "cu_seqlens_kv_padded": totals([room] * 4)}
    elif format == "bshd by mask":
        options = {"attention_mask": tuple(mask[:, None, None] for mask in padding)}
    layer = build(qkv_format=format.split()[0], attn_mask_type="padding_causal_bottom_right")

    expected = torch.zeros(4, room, HEADS * WIDTHS[1], dtype=torch.float64)
    q, k, v = leaves
    for b, (m, n) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        expected[b, :m] = row_by_row(q[b, :m], k[b, :n], v[b, :n], (-1, 0), True)
    assert_same_with_gradients(layer(*poisoned, **options).view_as(expected), expected, leaves)


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 2, 1), (2, 0, 1), (2, 2, 0)])
def test_empty_tensors(queries, keys, batch):
    leaves = qkv((queries, batch), (keys, batch))
    out, max_logit = build(return_max_logit=True)(*leaves)
    assert torch.equal(out, torch.zeros(queries, batch, HEADS * WIDTHS[1]))
    assert max_logit.tolist() == [-math.inf] * HEADS
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), leaves))


def test_a_mask_hides_keys_however_low_the_visible_scores_are():
    q, k = torch.full((2, 1, 1, 1), 1000.0), torch.full((2, 1, 1, 1), -1000.0)
    out = refimpl.DotProductAttention(1, 1, device="cpu")(q, k, torch.tensor([2.0, 4.0]).view_as(k))
    assert out.flatten().tolist() == [2, 3]


def test_the_recording_has_scores_and_probabilities():
    leaves, hidden = qkv((3, 2), (4, 2)), torch.rand(2, 1, 3, 4) < 0.4
    layer = build(attn_mask_type="arbitrary", softmax_type="off-by-one", return_max_logit=True)
    with refimpl.record() as recording:
        out, max_logit = layer(*leaves, hidden)
    out.sum().backward()
    scores = recording["scores"]
    assert torch.equal(scores.isinf(), hidden.expand_as(scores))
    assert_close(recording["probabilities"], scores.exp() / (1 + scores.exp().sum(-1, keepdim=True)))
    assert torch.equal(max_logit, scores.amax((0, 2, 3)))
    assert "scores.grad" in recording


def test_dropout_repeats_under_recomputation_and_can_be_given():
    leaves, layer = qkv((6, 2), (6, 2)), build(attention_dropout=0.25)
    with refimpl.record() as recording:
        drawn = layer(*leaves, checkpoint_core_attention=True)
    layer.keep_mask = recording["keep"]
    assert_same_with_gradients(drawn, layer(*leaves), leaves)
    assert len(recording.values("scores")) == 1
    layer.keep_mask = torch.ones(1, 1, 9, 9, dtype=torch.bool)
    assert_close(layer(*leaves) * 0.75, layer.eval()(*leaves))


def test_stacked_inputs():
    layer, stacked = refimpl.DotProductAttention(2, 4, device="cpu"), draw(5, 2, 2, 3, 4)
    expected = layer(*stacked.unbind(-2))
    assert torch.equal(layer(qkv_layer=stacked, qkv_interleave_dim=-2), expected)
    assert torch.equal(layer(stacked[..., 0, :], kv_layer=stacked.transpose(-2, -3)[:, :, 1:]), expected)


PACKED = {"qkv_format": "thd", "attn_mask_type": "padding", "cu_seqlens_kv": totals([2, 2])}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("attn_mask_type", {"attn_mask_type": "casual"}),
        ("window_size", {"window_size": (-2, 0)}),
        ("softcap", {"softcap": -1}),
        ("qkv_format", {"qkv_format": "hbsd"}),
        ("attention_mask", {"attn_mask_type": "padding"}),
        ("attention_mask", {"attn_mask_type": "arbitrary", "attention_mask": torch.zeros(4, 4)}),
        (
            "attention_mask",
            {"attn_mask_type": "padding", "attention_mask": torch.arange(4).view(1, 1, 1, 4) < 1},
        ),
        ("core_attention_bias", {"core_attention_bias": torch.zeros(1, 1, 4, 4)}),
        (
            "core_attention_bias",
            {"core_attention_bias_type": "pre_scale_bias", "core_attention_bias": draw(3, 4)},
        ),
        ("alibi_slopes", {"core_attention_bias_type": "alibi", "alibi_slopes": torch.ones(3)}),
        ("inference_params", {"inference_params": object()}),
        ("FP8 attention", {"fp8_output": True}),
        ("misspelt", {"misspelt": None}),
        ("cu_seqlens_q", PACKED),
        ("cu_seqlens_q", PACKED | {"cu_seqlens_q": totals([3, -1])}),
        ("cu_seqlens_q", PACKED | {"cu_seqlens_q": totals([3, 2])}),
        ("cu_seqlens_q", PACKED | {"cu_seqlens_q": totals([4])}),
        (
            "cu_seqlens_q_padded",
            PACKED | {"cu_seqlens_q": totals([2, 1]), "cu_seqlens_q_padded": totals([1, 3])},
        ),
        ("max_seqlen_q", PACKED | {"cu_seqlens_q": totals([3, 1]), "max_seqlen_q": 2}),
    ],
)
def test_a_bad_argument_is_named(name, options):
    shape = (4,) if options.get("qkv_format") == "thd" else (4, 1)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=name):
        build()(*qkv(shape, shape), **options)
