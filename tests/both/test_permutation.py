"""Routing, merging, sorting and padding, in both packages, against loops that spell them out."""

import pytest
import torch

import fastimpl
import refimpl

pytestmark = pytest.mark.parametrize("te", [refimpl, fastimpl], ids=lambda package: package.__name__)

MASK = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 1], [1, 1, 0, 1]], dtype=torch.bool)
TOKENS, EXPERTS = [2, 4, 0, 2, 4, 0, 3, 4], [0, 0, 1, 1, 1, 3, 3, 3]
INDEX = torch.tensor([[3, 1], [-1, -1], [0, 1], [-1, 3], [1, 0]])


def whole(*shape, dtype=torch.float32, seed=0):
    """Small integers, whose sums and products are exact in any order."""
    values = torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).requires_grad_()


def assert_same_with_gradients(results, expected, inputs):
    incoming = [whole(*each.shape, dtype=each.dtype, seed=9).detach() for each in expected]
    gradients = [torch.autograd.grad(side, inputs, incoming) for side in (results, expected)]
    torch.testing.assert_close([*results, *gradients[0]], [*expected, *gradients[1]], rtol=0, atol=0)


@pytest.mark.parametrize("probs_dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int32, torch.int64])
def test_rows_are_sorted_by_expert_and_spare_ones_are_zero(te, mask_dtype, probs_dtype):
    x, probs = whole(5, 9, dtype=torch.bfloat16), whole(4, 5, dtype=probs_dtype, seed=1)
    mask = MASK.to(mask_dtype).T.contiguous().T
    rows, carried, _ = te.moe_permute_with_probs(x, probs.T, mask, torch.tensor(10))
    expected = (
        torch.cat([x[TOKENS], x.new_zeros(2, 9)]),
        torch.cat([probs[EXPERTS, TOKENS], probs.new_zeros(2)]),
    )
    assert_same_with_gradients((rows, carried), expected, (x, probs))


@pytest.mark.parametrize("used", [0, 1])
def test_one_output_alone_can_be_differentiated(te, used):
    x, probs = whole(5, 8), whole(5, 4)
    te.moe_permute_with_probs(x, probs, MASK, 8)[used].sum().backward()
    expected = (MASK.sum(1, keepdim=True).expand(5, 8), MASK)[used]
    assert torch.equal((x, probs)[used].grad, expected.float())
    assert (x, probs)[1 - used].grad is None


@pytest.mark.parametrize(("asked", "tokens"), [(0, [2, 4, 0, 2, 4, 0, 3, 5, 5, 5]), (4, [2, 4, 0, 2])])
def test_an_index_map_drops_minus_one_and_what_does_not_fit(te, asked, tokens):
    x = whole(5, 8)
    rows, row_id_map = te.moe_permute(x, INDEX, asked, map_type="index")
    assert_same_with_gradients([rows], [torch.cat([x, x.new_zeros(1, 8)])[tokens]], [x])
    copies = torch.tensor([tokens.count(token) for token in range(5)])
    assert torch.equal(te.moe_unpermute(rows, row_id_map, map_type="index"), x * copies[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_merging_weighs_each_row_by_its_slot(te, dtype):
    _, row_id_map = te.moe_permute(whole(5, 1), MASK, 9)
    rows, probs = whole(9, 12, dtype=dtype), whole(5, 4, seed=1)
    merged = te.moe_unpermute(rows, row_id_map, probs, torch.Size([5, 12]))
    terms = rows[:8] * probs[TOKENS, EXPERTS, None]
    expected = torch.zeros(5, 12).index_add(0, torch.tensor(TOKENS), terms).to(dtype)
    assert_same_with_gradients([merged], [expected], (rows, probs))


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_rank_with_no_rows_restores_zeros_and_stays_in_the_graph(te, tokens):
    x, probs = whole(tokens, 8), whole(tokens, 4)
    rows, carried, row_id_map = te.moe_permute_with_probs(
        x, probs, torch.zeros(tokens, 4, dtype=torch.bool), 0
    )
    sizes, order = torch.zeros(2, dtype=torch.int64), torch.tensor([1, 0])
    rows, carried = te.moe_sort_chunks_by_index_with_probs(rows, carried, sizes, order)
    assert rows.shape == (0, 8)
    assert carried.shape == (0,)
    merged = te.moe_unpermute(rows * carried[:, None], row_id_map, probs, (tokens, 8))
    merged.sum().backward()
    for tensor, like in ((merged, x), (x.grad, x), (probs.grad, probs)):
        assert torch.equal(tensor, torch.zeros_like(like))


def test_chunks_are_taken_in_the_given_order(te):
    x, probs = whole(6, 5), whole(6, dtype=torch.float64, seed=1)
    sizes, order, rows = torch.tensor([2, 0, 3, 1]), torch.tensor([3, 0, 1, 2]).int(), [5, 0, 1, 2, 3, 4]
    results = te.moe_sort_chunks_by_index_with_probs(x, probs, sizes, order)
    assert_same_with_gradients(results, (x[rows], probs[rows]), (x, probs))
    assert torch.equal(te.moe_sort_chunks_by_index(x, sizes, order), x[rows])


@pytest.mark.parametrize(("width", "dtype"), [(8, torch.bfloat16), (1, torch.float32), (1, torch.float64)])
def test_padding_appends_zeros_and_unpadding_drops_them(te, width, dtype):
    x, splits = whole(7, width, dtype=dtype), [1, 0, 4, 2]
    padded, sizes = te.Fp8Padding(4, align_size=4)(x, splits)
    assert sizes == [4, 0, 4, 4]
    places = [0, 7, 7, 7, 1, 2, 3, 4, 5, 6, 7, 7]
    assert_same_with_gradients([padded], [torch.cat([x, x.new_zeros(1, width)])[places]], [x])
    y = whole(12, width, dtype=dtype)
    assert_same_with_gradients([te.Fp8Unpadding(4, 4)(y, splits)], [y[[0, 4, 5, 6, 7, 8, 9]]], [y])


def test_the_first_call_fixes_the_alignment_and_aligned_input_is_kept(te):
    plain, microscaled, x = te.Fp8Padding(2), te.Fp8Padding(2), whole(16, 2)
    assert plain(x, [16, 0])[0] is x
    assert te.Fp8Unpadding(2)(x, [0, 16]) is x
    with te.autocast(recipe=te.MXFP8BlockScaling()):
        assert microscaled(x, [15, 1])[1] == [32, 32]
        assert plain(x, [15, 1])[1] == [16, 16]
    assert not plain.state_dict()


X, SIZES, ORDER = torch.ones(5, 8), torch.tensor([2, 3]), torch.tensor([1, 0])


def map_of(te):
    return te.moe_permute(X, MASK, 8)[1]


def corrupted(row_id_map, row):
    row_id_map[0, 1] = row
    return row_id_map


WRONG_IN_FORM = [
    ("inp", lambda te: te.moe_permute(X[0], MASK, 8)),
    ("inp", lambda te: te.moe_permute(X.long(), MASK, 8)),
    ("routing_map", lambda te: te.moe_permute(X, MASK[:4], 8)),
    ("routing_map", lambda te: te.moe_permute(X, MASK.float(), 8)),
    ("routing_map", lambda te: te.moe_permute(X, MASK[:, :0], 8)),
    ("routing_map", lambda te: te.moe_permute(X, MASK, 8, map_type="index")),
    ("routing_map", lambda te: te.moe_permute(X, MASK.to("meta"), 8)),
    ("num_out_tokens", lambda te: te.moe_permute(X, MASK, -1)),
    ("num_out_tokens", lambda te: te.moe_permute(X, MASK, None)),
    ("map_type", lambda te: te.moe_permute(X, MASK, 8, map_type="dense")),
    ("probs", lambda te: te.moe_permute_with_probs(X, X, MASK, 8)),
    ("row_id_map", lambda te: te.moe_unpermute(X, torch.arange(5))),
    ("row_id_map", lambda te: te.moe_unpermute(X, map_of(te)[:0])),
    ("merging_probs", lambda te: te.moe_unpermute(torch.ones(8, 2), map_of(te), X)),
    ("merging_probs", lambda te: te.moe_unpermute(X, map_of(te), MASK.float(), probs=MASK.float())),
    ("restore_shape", lambda te: te.moe_unpermute(torch.ones(8, 2), map_of(te), restore_shape=(8, 2))),
    ("pad_offsets", lambda te: te.moe_unpermute(X, map_of(te), pad_offsets=SIZES)),
    ("split_sizes", lambda te: te.moe_sort_chunks_by_index(X, [2, 3], ORDER)),
    ("split_sizes", lambda te: te.moe_sort_chunks_by_index(X, SIZES[:0], ORDER[:0])),
    ("sorted_index", lambda te: te.moe_sort_chunks_by_index(X, SIZES, ORDER[:1])),
    ("probs", lambda te: te.moe_sort_chunks_by_index_with_probs(X, X, SIZES, ORDER)),
    ("num_gemms", lambda te: te.Fp8Padding(0)),
    ("align_size", lambda te: te.Fp8Unpadding(2, align_size=0)),
    ("m_splits", lambda te: te.Fp8Padding(2)(X, [5])),
    ("m_splits", lambda te: te.Fp8Padding(2)(X, [2, 2])),
    ("m_splits", lambda te: te.Fp8Padding(2)(X, [6, -1])),
    ("m_splits", lambda te: te.Fp8Padding(2)(X, [2.5, 2.5])),
    ("m_splits", lambda te: te.Fp8Unpadding(2)(X, [2, 3])),
]
WRONG_IN_VALUE = [
    ("num_out_tokens", lambda te: te.moe_permute(X, MASK, 7)[0]),
    ("routing_map", lambda te: te.moe_permute(X, INDEX - 1, 0, map_type="index")[0]),
    ("routing_map", lambda te: te.moe_permute(X, INDEX.clamp(max=1), 0, map_type="index")[0]),
    ("row_id_map", lambda te: te.moe_unpermute(torch.ones(7, 8), map_of(te))),
    ("row_id_map", lambda te: te.moe_unpermute(torch.ones(8, 8), corrupted(map_of(te), 8))[0]),
    ("row_id_map", lambda te: te.moe_unpermute(torch.ones(8, 8), corrupted(map_of(te), -2))[0]),
    ("split_sizes", lambda te: te.moe_sort_chunks_by_index(X, SIZES + 1, ORDER)),
    ("split_sizes", lambda te: te.moe_sort_chunks_by_index(X, torch.tensor([6, -1]), ORDER)),
    ("split_sizes", lambda te: te.moe_sort_chunks_by_index(X, SIZES + 2**32, ORDER)),
    ("sorted_index", lambda te: te.moe_sort_chunks_by_index(X, SIZES, ORDER * 0)),
    ("sorted_index", lambda te: te.moe_sort_chunks_by_index_with_probs(X, X[:, 0], SIZES, ORDER + 2**32)[1]),
]


@pytest.mark.parametrize(("name", "call"), WRONG_IN_FORM)
def test_an_error_names_the_argument(te, name, call):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=name):
        call(te)


@pytest.mark.parametrize(("name", "call"), WRONG_IN_VALUE)
def test_wrong_values_raise_in_the_reference_and_give_nan_in_the_kernels(te, name, call):
    if te is fastimpl:
        assert call(te).isnan().all()
    else:
        with pytest.raises(ValueError, match=name):
            call(te)


def test_the_older_name_of_merging_probs_warns(te):
    with pytest.warns(FutureWarning, match="merging_probs"):
        merged = te.moe_unpermute(torch.ones(8, 1), map_of(te), probs=2 * MASK.float())
    assert merged.flatten().tolist() == [4, 0, 4, 2, 6]
