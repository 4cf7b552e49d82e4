import contextlib
import weakref

import pytest
import torch

import fastimpl
from fastimpl.runtime import observe_launches
from tests.fastimpl.attention.random_calls import Attention, philox, totals

pytestmark = pytest.mark.usefixtures("dirty_memory")
BF16 = torch.bfloat16


def operands(device, *shapes, dtype=BF16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def both_passes(layer, *tensors, **keywords):
    out = layer(*tensors, **keywords)
    return [out.detach(), *torch.autograd.grad(out, tensors, torch.ones_like(out))]


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(24, 400))]
)
def test_a_random_mix_of_options_agrees_with_the_reference(each_device, seed):
    call = Attention(seed, each_device)
    assert call.disagreements() == {}, call


def test_the_model_of_dropout_is_philox():
    """Random123's known answers. The test above holds the kernels to this model."""
    assert philox(0, (0, 0, 0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox(2**64 - 1, (2**32 - 1,) * 4) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


@pytest.mark.parametrize("width", [16, 64])
@pytest.mark.parametrize(
    ("lengths", "offsets"),
    [
        ([1, 5, 9], None),
        ([0, 7, 4], None),
        ([0, 5, 21], None),
        ([0, -(2**31), 2**31 - 1], None),
        ([0, 2**31 - 1, -(2**31)], None),
        ([0, 5, 9], [0, 4, 12]),
        ([0, 5, 9], [0, 12, 21]),
        ([0, 5, 9], [-8, 0, 12]),
    ],
)
def test_bad_cu_seqlens_give_nan_and_stay_in_the_buffers(each_device, lengths, offsets, width):
    layer = fastimpl.DotProductAttention(1, width, qkv_format="thd", attn_mask_type="padding")
    good = totals([5, 4], each_device)
    bad = [
        values and torch.tensor(values, dtype=torch.int32, device=each_device)
        for values in (lengths, offsets)
    ]
    for side, other in (("q", "kv"), ("kv", "q")):
        keywords = {
            f"cu_seqlens_{side}": bad[0],
            f"cu_seqlens_{side}_padded": bad[1],
            f"cu_seqlens_{other}": good,
        }
        results = both_passes(layer, *operands(each_device, *[(20, 1, width)] * 3), **keywords)
        assert all(result.isnan().all() for result in results)


def test_a_token_after_padding_gives_nan(device):
    layer = fastimpl.DotProductAttention(1, 8, attn_mask_type="padding")
    mask = torch.tensor([[False, False, True], [True, False, False]], device=device).view(2, 1, 1, 3)
    results = both_passes(layer, *operands(device, *[(3, 2, 1, 8)] * 3), attention_mask=mask)
    assert all(result.isnan().all() for result in results)


@pytest.mark.parametrize("width", [8, 64])
@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 5, 2), (5, 0, 2), (5, 5, 0)])
def test_an_empty_side_gives_zeros(each_device, queries, keys, batch, width):
    tensors = operands(each_device, (queries, batch, 2, width), *[(keys, batch, 2, width)] * 2)
    results = both_passes(fastimpl.DotProductAttention(2, width), *tensors)
    assert results[0].shape == (queries, batch, 2 * width)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("lengths", [[], [0] * 300])
def test_packed_tokens_outside_every_sequence_give_zeros(each_device, lengths):
    layer = fastimpl.DotProductAttention(1, 8, qkv_format="thd", attn_mask_type="padding")
    none = totals(lengths, each_device)
    results = both_passes(
        layer, *operands(each_device, *[(5, 1, 8)] * 3), cu_seqlens_q=none, cu_seqlens_kv=none
    )
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("width", [8, 64])
def test_nan_in_a_row_that_sees_no_key_reaches_nothing(each_device, width):
    q, k, v, dout = operands(each_device, (9, 1, 1, width), (4, 1, 1, width), (4, 1, 1, width), (9, 1, width))
    q.data[:5] = dout.data[:5] = torch.nan
    out = fastimpl.DotProductAttention(1, width, attn_mask_type="causal_bottom_right")(q, k, v)
    out.backward(dout.detach())
    assert not out[:5].any()
    assert not q.grad[:5].any()
    assert all(x.isfinite().all() for x in (out, q.grad, k.grad, v.grad))


def test_views_of_a_packed_qkv_are_not_copied_and_little_is_saved(monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_80")
    (qkv,) = operands("cpu", (40, 2, 2, 3, 64))
    saved = []
    with observe_launches() as launches:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            out = fastimpl.DotProductAttention(2, 64)(*qkv.unbind(3))
        out.backward(torch.ones_like(out))
    names = [launch.kernel.name for launch in launches]
    assert names == ["attention_forward", "sum_rows<Bf16>", "attention_dq", "attention_dkv"]
    known = {x.untyped_storage().data_ptr() for x in (qkv, out)}
    assert [x.shape for x in saved if x.untyped_storage().data_ptr() not in known] == [(2, 2, 40)]


def test_backward_frees_the_inputs_while_the_output_lives(device):
    leaves = operands(device, *[(4, 1, 1, 8)] * 3, (4, 4))
    q, k, v, bias = (leaf.clone() for leaf in leaves)
    layer = fastimpl.DotProductAttention(1, 8)
    out = layer(q, k, v, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    alive = [weakref.ref(x.untyped_storage()) for x in (q, k, v, bias)]
    del q, k, v, bias
    assert all(storage() is not None for storage in alive)
    out.backward(torch.ones_like(out))
    assert all(storage() is None for storage in alive)


def test_dropout_differs_between_calls_and_repeats_under_recomputation(device):
    layer = fastimpl.DotProductAttention(2, 16, attention_dropout=0.5)
    tensors = operands(device, *[(20, 2, 2, 16)] * 3)
    torch.manual_seed(0)
    first, second = both_passes(layer, *tensors), both_passes(layer, *tensors)
    torch.manual_seed(0)
    recomputed = both_passes(lambda *same: fastimpl.checkpoint(layer, *same), *tensors)
    assert not any(map(torch.equal, first, second))
    assert all(map(torch.equal, first, recomputed))


def test_a_dropout_of_one_gives_zeros(device):
    layer = fastimpl.DotProductAttention(1, 8, attention_dropout=1.0)
    assert not any(result.any() for result in both_passes(layer, *operands(device, *[(5, 1, 1, 8)] * 3)))


@pytest.mark.parametrize(("sequence_parallel", "forks"), [(False, 1), (True, 0)])
def test_dropout_draws_inside_the_trackers_fork(device, sequence_parallel, forks):
    entered = []

    class Tracker:
        @contextlib.contextmanager
        def fork(self):
            entered.append(self)
            yield

    options = {"sequence_parallel": sequence_parallel, "get_rng_state_tracker": Tracker}
    layer = fastimpl.DotProductAttention(1, 8, attention_dropout=0.5, **options)
    both_passes(layer, *operands(device, *[(5, 1, 1, 8)] * 3))
    assert len(entered) == forks


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_attention_heads", 0),
        ("num_gqa_groups", 3),
        ("kv_channels", 12),
        ("kv_channels", (8, 264)),
        ("kv_channels", (8, 8, 8)),
        ("attention_dropout", 1.5),
        ("qkv_format", "bhsd"),
        ("attn_mask_type", "casual"),
        ("window_size", (-2, 0)),
        ("window_size", 4),
        ("bottom_right_diagonal", "yes"),
        ("softcap", -1.0),
        ("softmax_scale", 1e39),
        ("softmax_type", "sink"),
        ("attention_type", "both"),
        ("tp_size", 3),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=name):
        fastimpl.DotProductAttention(**{"num_attention_heads": 4, "kv_channels": 8, name: value})


PADDED, BIASED = {"attn_mask_type": "padding"}, {"core_attention_bias_type": "post_scale_bias"}


@pytest.mark.parametrize(
    ("name", "value", "others"),
    [
        ("query_layer", None, {}),
        ("query_layer", torch.ones(5, 2, 8), {}),
        ("query_layer", torch.ones(5, 3, 2, 8, dtype=torch.float64), {}),
        ("key_layer", torch.ones(5, 3, 1, 8), {}),
        ("key_layer", torch.ones(5, 3, 2, 8, dtype=BF16), {}),
        ("key_layer", torch.ones(5, 3, 2, 8, device="meta"), {}),
        ("key_layer", torch.ones(5, 1, 2, 8), {"value_layer": torch.ones(5, 1, 2, 8)}),
        ("value_layer", torch.ones(4, 3, 2, 8), {}),
        ("qkv_layer", torch.ones(5, 3, 3, 2, 8), {}),
        ("attention_mask", None, PADDED),
        ("attention_mask", torch.ones(3, 1, 1, 5), PADDED),
        ("attention_mask", torch.ones(3, 1, 1, 4, dtype=torch.bool), PADDED),
        ("attention_mask", torch.ones(4, 5, dtype=torch.bool), {"attn_mask_type": "arbitrary"}),
        ("cu_seqlens_q", torch.tensor([0, 1, 2, 3]), PADDED),
        ("cu_seqlens_q", totals([1, 1], "cpu"), PADDED),
        ("cu_seqlens_q_padded", totals([1, 1, 1], "cpu"), {}),
        ("core_attention_bias", None, BIASED),
        ("core_attention_bias", torch.ones(5, 5), {}),
        ("core_attention_bias", torch.ones(2, 2, 5, 5), BIASED),
        ("alibi_slopes", torch.ones(2), {}),
        ("alibi_slopes", torch.ones(3), {"core_attention_bias_type": "alibi"}),
        ("inference_params", object(), {}),
        ("fp8_output", True, {}),
        ("is_causal", True, {}),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(name, value, others):
    good = dict.fromkeys(("query_layer", "key_layer", "value_layer"), torch.ones(5, 3, 2, 8))
    with (
        observe_launches() as launches,
        pytest.raises((ValueError, TypeError, NotImplementedError), match=name),
    ):
        fastimpl.DotProductAttention(2, 8)(**{**good, **others, name: value})
    assert not launches
