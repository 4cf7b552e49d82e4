import dataclasses

import pytest
import torch

from conformance.bench import compiled
from fastimpl.kernels import attention, residual, rope
from fastimpl.kernels.attention import Problem, Sequences, portable, statistics
from fastimpl.runtime import observe_launches
from fastimpl.runtime.targets import ARCHS
from tests.fastimpl.attention.random_calls import disagreements, totals

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def ampere(monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_80")
    torch.manual_seed(0)


def problem_of(rows, columns, width, dtype=BF16, heads=1, **terms):
    q, k, v = (torch.randn(1, tokens, heads, width).to(dtype) for tokens in (rows, columns, columns))
    return Problem(q, k, v, width**-0.5, **terms)


def both_passes(problem, dout=None):
    out, lse = attention.forward(problem)
    dout = torch.ones_like(out) if dout is None else dout
    gradients = attention.backward(problem, dout, lse, attention.row_sums(out, dout, lse))
    return dict(zip(("out", "dq", "dk", "dv"), (out, *gradients[:3]), strict=True))


def counters(problem):
    with observe_launches() as launches:
        both_passes(problem)
    return [launch.counters for launch in launches if launch.kernel in portable.KERNELS]


@pytest.mark.parametrize(
    "arch", ["sm_80", "sm_90a", *(pytest.param(a, marks=pytest.mark.soak) for a in ARCHS[2:])]
)
def test_no_kernel_spills_or_has_a_stack(arch):
    others = [kernel for kernel, _ in rope.variants() + residual.variants()]
    found = {
        kernel: compiled.problems(kernel.compile(arch))
        for kernel in portable.KERNELS + statistics.KERNELS + others
    }
    assert {kernel: problems for kernel, problems in found.items() if problems} == {}


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 64), (BF16, 128), (BF16, 96), (torch.float32, 64)])
def test_there_are_no_bank_conflicts(dtype, width):
    assert [each.bank_conflicts for each in counters(problem_of(64, 64, width, dtype))] == [0, 0, 0]


@pytest.mark.parametrize("width", [64, 32])
def test_hidden_tiles_are_skipped(width):
    def products(window):
        by_opcode = [each.by_opcode() for each in counters(problem_of(256, 256, width, window=window))]
        return [
            sum(count.instructions for name, count in each.items() if "mma" in name) for each in by_opcode
        ]

    # A warp's rows see whole tiles of at most 64, so at 256 tokens a causal pass meets 10 of every 16.
    for full, causal, narrow in zip(products((-1, -1)), products((-1, 0)), products((0, 0)), strict=True):
        assert 0 < narrow <= full / 4 < causal <= full * 10 / 16


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_widest_heads_fit_the_smallest_shared_memory_and_give_the_same_bits(monkeypatch, dtype):
    problem = problem_of(70, 40, 256, dtype, window=(20, 3))
    roomy = both_passes(problem)
    monkeypatch.setattr("fastimpl.runtime.targets.Target.max_shared", 99 * 1024)
    with observe_launches() as launches:
        cramped = both_passes(problem)
        both_passes(problem_of(1, 1, 128))
    assert max(launch.shared_mem for launch in launches) <= 99 * 1024
    assert all(torch.equal(roomy[name], cramped[name]) for name in roomy)


@pytest.mark.parametrize(("ranks", "width", "alibi"), [(2, 64, False), (3, 16, True)])
def test_the_chunks_of_all_ranks_merge_into_the_whole(ranks, width, alibi):
    spans = [2 * ranks * chunk for chunk in (9, 0, 4)]
    whole = Sequences(totals([spans[0] - 11, 0, spans[2]], "cpu"), totals(spans, "cpu"))
    slopes = torch.tensor([0.25, 0.01]).view(1, 2, 1, 1) if alibi else None
    terms = {"packed": True, "queries": whole, "keys": whole, "window": (20, 0), "slopes": slopes}
    problem = problem_of(sum(spans), sum(spans), width, heads=2, **terms)
    dout = torch.randn_like(problem.q)
    chunks = [rows.view(2 * ranks, -1) for rows in torch.arange(sum(spans)).split(spans) if len(rows)]
    held = [torch.cat([each[[rank, -1 - rank]].flatten() for each in chunks]) for rank in range(ranks)]

    def part(rank, source):
        q, k, v = problem.q[:, held[rank]], problem.k[:, held[source]], problem.v[:, held[source]]
        queries, keys = (whole._replace(rank=each, ranks=ranks) for each in (rank, source))
        return dataclasses.replace(problem, q=q, k=k, v=v, queries=queries, keys=keys)

    merged = {name: torch.zeros(dout.shape) for name in ("out", "dq", "dk", "dv")}
    for rank, rows in enumerate(held):
        out, lse = attention.forward(part(rank, 0), torch.float32)
        for source in range(1, ranks):
            attention.merge(out, lse, *attention.forward(part(rank, source), torch.float32))
        merged["out"][:, rows] = out
        delta = attention.row_sums(out.to(BF16), dout[:, rows], lse)
        for source in range(ranks):
            shares = attention.backward(part(rank, source), dout[:, rows], lse, delta, torch.float32)
            for name, place in (("dq", rows), ("dk", held[source]), ("dv", held[source])):
                merged[name][:, place] += getattr(shares, name)
    assert disagreements(merged, both_passes(problem, dout), BF16) == {}


@pytest.mark.parametrize("width", [8, 64])
def test_rows_that_lie_over_four_gigabytes_apart(monkeypatch, width):
    monkeypatch.setenv("FASTIMPL_SIM_CHECK", "0")
    near = problem_of(3, 3, width)
    far = torch.empty_strided((3, 1, 3, 1, width), (width, 0, 2**30 + 1024, 0, 1), dtype=BF16)
    for view, values in zip(far, (near.q, near.k, near.v), strict=True):
        view.copy_(values)
    expected = both_passes(near)
    assert all(map(torch.equal, both_passes(Problem(*far, near.scale)).values(), expected.values()))
