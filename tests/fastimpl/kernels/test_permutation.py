"""What the layers' tests are too small for: many bands, experts and chunks, and rows of several turns."""

import pytest
import torch

import refimpl
from fastimpl.kernels import permutation, row_map
from fastimpl.kernels.groups import Splits
from tests.fastimpl.kernels.matrices import assert_same_bits, normal

pytestmark = pytest.mark.usefixtures("dirty_memory")


def choices(tokens, experts, k):
    return torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0)).topk(k).indices


@pytest.mark.parametrize(("tokens", "experts", "k"), [(70, 1024, 3), (2100, 3, 2), (33, 1, 1)])
@pytest.mark.parametrize("map_type", ["mask", "index"])
def test_maps_are_the_references(device, monkeypatch, tokens, experts, k, map_type):
    monkeypatch.setattr(row_map, "_BANDS", 34 if map_type == "mask" else 2)
    routing = choices(tokens, experts, k)
    if map_type == "mask":
        routing = torch.zeros(tokens, experts, dtype=torch.bool).scatter(1, routing, True)
    _, expected = refimpl.moe_permute(torch.ones(tokens, 1), routing, tokens * k, map_type=map_type)
    assert torch.equal(
        row_map.of_routing(routing.to(device), map_type == "index", tokens * k).cpu(), expected
    )


def test_an_expert_beyond_the_limit_makes_the_map_bad(device):
    index = torch.tensor([[0], [row_map.MAX_EXPERTS]], device=device)
    assert row_map.of_routing(index, True, 2).flatten().tolist() == [-1, -1, -1]


@pytest.mark.parametrize("chunks", [300, row_map.MAX_CHUNKS])
def test_more_chunks_than_threads(device, chunks):
    generator = torch.Generator().manual_seed(0)
    sizes, order = (
        torch.randint(3, (chunks,), generator=generator),
        torch.randperm(chunks, generator=generator),
    )
    rows = int(sizes.sum())
    found = row_map.of_chunks(Splits(sizes.to(device), rows, device), rows, device, order.to(device))
    pieces = torch.arange(rows).split(sizes.tolist())
    assert found.flatten().tolist() == [*torch.cat([pieces[i] for i in order]).tolist(), rows]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_wide_rows_are_right_and_alignment_changes_no_bit(each_device, dtype):
    tokens, experts, width = 2, 200, 8264
    mask = torch.zeros(tokens, experts, dtype=torch.bool).scatter(1, choices(tokens, experts, 3), True)
    expert, token = mask.T.nonzero().T
    probs, found = (
        normal(tokens, experts, dtype=torch.float32),
        row_map.of_routing(mask.to(each_device), False, 7),
    )
    x, y = normal(tokens, width, dtype=dtype), normal(7, width, dtype=dtype).flip(1)

    def passes(x, y):
        weights = probs.to(each_device)
        moved = permutation.scatter(x, found, 7)[0], permutation.gather(y, found, weights)[0]
        return [each.cpu() for each in (*moved, *permutation.gather_backward(x, found, 7, weights, y))]

    results = passes(x.to(each_device), y.to(each_device))
    shifted = [torch.cat([each[:, :1], each], 1).to(each_device)[:, 1:] for each in (x, y)]
    for actual, expected in zip(passes(*shifted), results, strict=True):
        assert_same_bits(actual, expected)
    scattered, merged, dy, d_probs = results
    weights, terms = probs[token, expert, None].double(), x[token].double() * y[:6]
    assert torch.equal(scattered[:6], x[token])
    assert not scattered[6].any()
    assert not dy[6].any()
    torch.testing.assert_close(merged, x.double().mul(0).index_add(0, token, weights * y[:6]).to(dtype))
    torch.testing.assert_close(dy[:6], (weights * x[token]).to(dtype))
    error = (d_probs[token, expert] - terms.sum(1)).abs()
    assert (error <= torch.finfo(torch.float32).eps * terms.abs().sum(1)).all()
    assert not d_probs[~mask].any()


def test_a_bad_map_makes_every_gradient_of_a_row_nan(device):
    bad, x = row_map.of_routing(torch.ones(2, 2, dtype=torch.bool, device=device), False, 3), torch.ones(3, 8)
    x = x.to(device)
    d_rows, d_weights = permutation.gather_backward(x[:2], bad, 3, x[:2, :2], x)
    assert d_rows.isnan().all()
    assert d_weights.isnan().all()
    assert all(each.isnan().all() for each in permutation.gather(x, bad, by_row=x[:, 0]))
