import pytest
import torch
from torch.testing import assert_close

import refimpl


def angles(positions, **options):
    return refimpl.RotaryPositionEmbedding(8, params_dtype=torch.float64, device="cpu", **options)(positions)


@pytest.mark.parametrize("interleaved", [False, True])
def test_each_pair_is_multiplied_by_a_complex_unit(interleaved):
    torch.manual_seed(0)
    t, starts = torch.randn(2, 5, 3, 8, dtype=torch.float64), torch.tensor([0, 4])
    freqs = angles(9, rotary_percent=0.5, interleaved=interleaved)
    out = refimpl.apply_rotary_pos_emb(t, freqs, "bshd", starts, interleaved)
    positions = (starts[:, None] + torch.arange(5)).double()[..., None]
    for k, (a, b) in enumerate([(0, 1), (2, 3)] if interleaved else [(0, 2), (1, 3)]):
        turned = torch.complex(t[..., a], t[..., b]) * torch.exp(1j * positions * 10000 ** (-k / 2))
        assert_close(torch.complex(out[..., a], out[..., b]), turned)
    assert torch.equal(out[..., 4:], t[..., 4:])


@pytest.mark.parametrize("rank", [0, 1])
def test_packed_sequences_restart_and_a_rank_turns_its_own_chunks(rank):
    torch.manual_seed(0)
    t, cu_seqlens = torch.randn(12, 2, 8), torch.tensor([0, 4, 4, 12], dtype=torch.int32)
    whole = refimpl.apply_rotary_pos_emb(t, angles(8), "thd", cu_seqlens=cu_seqlens)
    assert torch.equal(whole[4:], refimpl.apply_rotary_pos_emb(t[4:, None], angles(8))[:, 0])
    own = [[0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9]][rank]
    part = refimpl.apply_rotary_pos_emb(
        t[own], angles(8), "thd", cu_seqlens=cu_seqlens, cp_size=2, cp_rank=rank
    )
    assert torch.equal(part, whole[own])


@pytest.mark.parametrize(("length", "compression"), [(6, 2), (12, 3)])
def test_interpolation(length, compression):
    squeezed = angles(length, seq_len_interpolation_factor=2, pretrained_max_position_embeddings=4)
    assert_close(squeezed * compression, angles(length))


def test_a_cast_to_16_bits_leaves_the_angles():
    embedding = refimpl.RotaryPositionEmbedding(8, device="cpu")
    before = embedding(2, offset=256)
    assert torch.equal(embedding.bfloat16()(2, offset=256), before)


@pytest.mark.parametrize("fused", [False, True])
def test_only_the_unfused_form_gives_the_angles_a_gradient(fused):
    out = refimpl.apply_rotary_pos_emb(torch.ones(3, 1, 1, 8), angles(3).requires_grad_(), fused=fused)
    assert out.requires_grad is not fused


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("freqs", {"freqs": angles(2)}),
        ("freqs", {"freqs": torch.ones(3, 1, 1, 10)}),
        ("start_positions", {"start_positions": torch.tensor([1])}),
        ("start_positions", {"start_positions": torch.tensor([0, 0])}),
        ("tensor_format", {"tensor_format": "hd"}),
        ("cu_seqlens", {"t": torch.ones(3, 1, 8), "tensor_format": "thd"}),
        ("cp_rank", {"cp_rank": 1}),
        ("two equal chunks", {"cp_size": 2}),
    ],
)
def test_a_bad_argument_is_named(name, options):
    with pytest.raises((TypeError, ValueError), match=name):
        refimpl.apply_rotary_pos_emb(**{"t": torch.ones(3, 1, 1, 8), "freqs": angles(3)} | options)
