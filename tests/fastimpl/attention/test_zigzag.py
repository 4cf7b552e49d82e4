import pytest
import torch

from fastimpl.kernels.attention import zigzag

WHOLE = torch.arange(14.0).view(1, 14, 1, 1).repeat(1, 1, 1, 4)


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_each_rank_has_two_chunks_of_each_sequence_and_its_turn_of_the_tail():
    ranked = zigzag.to_ranked(WHOLE, offsets(0, 4, 4, 12), 2)
    assert ranked[:, 0, :, 0, 0].tolist() == [[0, 3, 4, 5, 10, 11, 12], [1, 2, 6, 7, 8, 9, 13]]
    assert torch.equal(zigzag.to_whole(ranked, offsets(0, 4, 4, 12)), WHOLE)


@pytest.mark.parametrize("bad", [(0, 6, 12), (0, 8, 4), (0, 4, 16), (4, 8), (0, -4, 8), (0, 2**31 - 4)])
def test_offsets_that_cannot_be_cut_give_nan(bad):
    assert zigzag.to_ranked(WHOLE, offsets(*bad), 2).isnan().all()
    assert zigzag.to_whole(WHOLE.view(2, 1, 7, 1, 4), offsets(*bad)).isnan().all()
