import pytest
import torch

import fastimpl
import refimpl
from fastimpl.runtime import observe_launches
from tests.fastimpl.attention.random_calls import Rope


@pytest.mark.parametrize("seed", range(40))
def test_a_random_mix_of_options_agrees_with_the_reference(device, seed):
    call = Rope(seed, device)
    assert call.disagreements() == {}, call


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rotary_percent": 0.5, "interleaved": True, "rotary_base": 5e5},
        {"seq_len_interpolation_factor": 1.5, "pretrained_max_position_embeddings": 40},
        {"seq_len_interpolation_factor": 1.5, "pretrained_max_position_embeddings": 10},
    ],
)
def test_the_angles_are_the_references_even_after_a_cast_to_16_bits(device, options):
    ours = fastimpl.RotaryPositionEmbedding(24, **options, device=device).bfloat16()
    theirs = refimpl.RotaryPositionEmbedding(24, **options, device="cpu")
    assert torch.equal(ours(30, offset=1850).cpu(), theirs(30, offset=1850))


def test_sines_and_cosines_are_within_two_ulps_at_every_magnitude(device):
    near_zeros = torch.arange(1, 2049) * (torch.pi / 2)
    angles = torch.cat([torch.logspace(-30, 12, 2048), -near_zeros]).view(64, 1, 1, 64).to(device)
    ones_then_zeros = torch.arange(128, device=device).lt(64).float().expand(64, 1, 1, 128)
    turned = fastimpl.apply_rotary_pos_emb(ones_then_zeros, angles.repeat(1, 1, 1, 2))
    exact = torch.cat([angles.double().cos(), angles.double().sin()], dim=-1)
    assert ((turned - exact).abs() <= 2 * torch.finfo(torch.float32).eps * exact.abs()).all()


def test_each_pass_is_one_launch_on_a_view_of_a_packed_qkv(device):
    q = torch.randn(5, 2, 3, 3, 32, device=device).bfloat16()[:, :, :, 0].requires_grad_()
    freqs = fastimpl.RotaryPositionEmbedding(32, device=device)(5)
    with observe_launches() as launches:
        fastimpl.apply_rotary_pos_emb(q, freqs).backward(torch.ones_like(q))
    assert [launch.kernel.name for launch in launches] == ["rotate<Bf16, true>"] * 2


@pytest.mark.parametrize("offsets", [[1, 3, 6], [0, 4, 2], [0, 3, 7], [0, -(2**31), 2**31 - 1]])
def test_bad_cu_seqlens_give_nan(device, offsets):
    t, freqs = (torch.ones(shape, device=device, requires_grad=True) for shape in ((6, 2, 8), (6, 1, 1, 8)))
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)
    y = fastimpl.apply_rotary_pos_emb(t, freqs, "thd", cu_seqlens=cu_seqlens)
    y.backward(torch.ones_like(y))
    assert all(x.isnan().all() for x in (y, t.grad, freqs.grad))


def test_a_position_without_angles_gives_nan_in_its_row(device):
    t, freqs = torch.ones(2, 3, 1, 8, device=device), torch.ones(4, 1, 1, 8, device=device)
    y = fastimpl.apply_rotary_pos_emb(t, freqs, "bshd", torch.tensor([-1, 2], device=device))
    assert y.isnan().flatten(2).all(dim=2).tolist() == [[True, False, False], [False, False, True]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("t", torch.ones(5, 2, 8)),
        ("freqs", torch.ones(4, 1, 1, 8)),
        ("freqs", torch.ones(5, 1, 1, 7)),
        ("freqs", torch.ones(5, 1, 1, 10)),
        ("freqs", torch.ones(5, 8)),
        ("tensor_format", "hbsd"),
        ("start_positions", torch.zeros(2)),
        ("start_positions", torch.zeros(3, dtype=torch.int32)),
        ("cp_size", 0),
        ("cp_rank", 1),
    ],
)
def test_a_bad_argument_is_named(name, value):
    good = {"t": torch.ones(5, 2, 3, 8), "freqs": torch.ones(5, 1, 1, 8)}
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        fastimpl.apply_rotary_pos_emb(**{**good, name: value})
