"""What is particular to the Hopper kernels. The layer's other tests run on them too."""

import dataclasses

import pytest
import torch

from fastimpl import runtime
from fastimpl.kernels import attention, tuning
from fastimpl.kernels.attention import Problem, Sequences, wgmma
from fastimpl.kernels.dropout import Dropout
from tests.fastimpl.attention.random_calls import Attention, disagreements, totals


@pytest.fixture
def hopper(device):
    if runtime.target(device).arch != wgmma.ARCH:
        pytest.skip("this GPU has no wgmma")
    return device


def problem_of(device, queries, keys, /, heads=1, groups=1, width=64, batch=1, **options):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(batch, tokens, count, width, generator=generator).to(device, torch.bfloat16)
        for tokens, count in ((queries, heads), (keys, groups), (keys, groups))
    )
    return Problem(q, k, v, **{"scale": width**-0.5} | options)


def both_passes(problem, dtype=None):
    """Q stands in for the output's gradient."""
    out, lse = attention.forward(problem, dtype)
    delta = attention.row_sums(out.to(problem.q.dtype), problem.q, lse)
    dq, dk, dv, *_ = attention.backward(problem, problem.q, lse, delta, dtype)
    return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}


def on_hopper(run):
    with runtime.observe_launches() as launches:
        result = run()
    assert sum(launch.kernel.name.endswith("wgmma") for launch in launches) >= 3
    return result


def assert_as_portable(problem, monkeypatch):
    ours = on_hopper(lambda: both_passes(problem))
    monkeypatch.setenv("FASTIMPL_GEMM", "mma")
    theirs = {name: result.double() for name, result in both_passes(problem).items()}
    assert not disagreements(ours, theirs, problem.q.dtype)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(s, marks=pytest.mark.soak) for s in range(3, 200))]
)
def test_a_random_call_of_several_tiles_agrees_with_the_reference(hopper, seed, monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_SEED", str(seed))
    call = Attention(seed, hopper, longest=300, dtypes=(torch.bfloat16, torch.float16))
    call.inputs.pop("core_attention_bias", None)
    call.keywords |= {"core_attention_bias_type": "no_bias", "alibi_slopes": None}
    call.options |= {"return_max_logit": False, "softmax_scale": None}
    if call.options["attn_mask_type"] == "arbitrary":
        call.options["attn_mask_type"] = "no_mask"
    assert not call.disagreements(), call


@pytest.mark.parametrize(("queries", "keys"), [(150, 149), (150, 139), (60, 205), (60, 200)])
def test_dropout_is_the_portable_kernels_where_steps_start_off_its_squares(
    hopper, queries, keys, monkeypatch
):
    options = {"window": (140, 0), "bottom_right": True, "dropout": Dropout(0.5, key=3)}
    if queries < keys:
        options["window"] = (100, 0)
    assert_as_portable(problem_of(hopper, queries, keys, **options), monkeypatch)


def test_keys_that_no_query_sees_may_hold_nan(hopper):
    problem = problem_of(hopper, 20, 60, window=(5, 0), bottom_right=True)
    clean = both_passes(problem)
    problem.k[:, :35], problem.v[:, :35] = torch.nan, torch.nan
    for name, result in on_hopper(lambda: both_passes(problem)).items():
        assert torch.equal(result, clean[name]), name


@pytest.mark.parametrize("scale", [30.3, 3.3e9])
def test_large_scores_pick_one_value_exactly(hopper, scale):
    problem = problem_of(hopper, 40, 140, scale=scale)
    chosen = torch.arange(40, device=hopper) * 3 + 20
    problem = dataclasses.replace(problem, q=problem.k[:, chosen])
    results = on_hopper(lambda: both_passes(problem))
    assert torch.equal(results["out"], problem.v[:, chosen])
    assert torch.equal(results["dv"], torch.zeros_like(problem.v).index_copy(1, chosen, problem.q))


def test_fp32_results_are_the_others_before_rounding(hopper, dirty_memory):
    sequences = Sequences(totals([5, 0, 131], hopper), totals([9, 2, 133], hopper))
    problem = problem_of(hopper, 150, 150, 2, width=40, packed=True, queries=sequences, keys=sequences)
    rounded = both_passes(problem)
    for name, result in on_hopper(lambda: both_passes(problem, torch.float32)).items():
        assert result.dtype is torch.float32
        assert torch.equal(result.to(rounded[name].dtype), rounded[name]), name


def test_keys_expanded_over_the_batch_need_no_copy(hopper, monkeypatch):
    problem = problem_of(hopper, 20, 30, batch=2)
    shared = {"k": problem.k[:1].expand_as(problem.k), "v": problem.v[:1].expand_as(problem.v)}
    assert_as_portable(dataclasses.replace(problem, **shared), monkeypatch)


def test_every_order_of_the_tiles_gives_the_same_bits(hopper, dirty_memory, monkeypatch):
    problem = problem_of(hopper, 130, 130, heads=3, groups=3, width=8, window=(-1, 0))
    together = both_passes(problem)
    monkeypatch.setitem(
        wgmma.SECTIONS, "two heads", 2 * (problem.k[:, :, 0].nbytes + problem.v[:, :, 0].nbytes)
    )
    with tuning.forced("two heads"):
        for name, result in both_passes(problem).items():
            assert torch.equal(result, together[name]), name


def test_what_they_do_not_take_goes_to_the_portable_kernels(hopper, monkeypatch):
    def kernel_for(problem):
        with runtime.observe_launches(skip=True) as launches:
            attention.forward(problem)
        return launches[-1].kernel.name

    plain, per_score = problem_of(hopper, 4, 4), torch.zeros(1, 1, 4, 4, device=hopper)
    assert kernel_for(plain) == "attention_forward_wgmma"
    for change in (
        {"bias": per_score},
        {"mask": per_score.bool()},
        {"slopes": per_score[..., :1, :1]},
        {"row_maxima": per_score[0, :, :1]},
        {"scale": -1.0},
        {"scale": 0.0},
        dict.fromkeys("qkv", plain.q.float()),
    ):
        assert kernel_for(dataclasses.replace(plain, **change)) == "attention_forward", change
    monkeypatch.setenv("FASTIMPL_GEMM", "mma")
    assert kernel_for(plain) == "attention_forward"
