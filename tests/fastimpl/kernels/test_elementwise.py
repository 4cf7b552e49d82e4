import itertools

import pytest
import torch

from fastimpl import runtime
from fastimpl.kernels import elementwise
from tests.fastimpl.kernels.matrices import FLOATS, assert_same_bits, normal

VIEWS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.permute(2, 0, 1),
    "sliced": lambda t: t[1:, ::2, 3:],
    "column": lambda t: t[:, :, 5],
    "scalar": lambda t: t[1, 2, 3],
    "empty": lambda t: t[:, :0],
    "eight dimensions": lambda t: t.view(2, 2, 2, 3, 2, 2, 2, 3).permute(7, 6, 5, 4, 3, 2, 1, 0),
}


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)))
@pytest.mark.parametrize("add", [False, True])
def test_casts_and_sums_round_once(device, source, target, add):
    special = torch.tensor([torch.inf, -0.0, torch.nan, 1e-40, 6e-8, 65520.0, 1 + 2**-8, 3.4e38])
    src = torch.cat([normal(2501), special]).to(source)
    dst = normal(len(src), dtype=target, seed=1)
    expected = (dst.float() + src.float() if add else src).to(target)
    elementwise.copy(dst := dst.to(device), src.to(device), add)
    assert_same_bits(dst, expected)


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_are_read_written_and_filled(device, view):
    parent, expected = normal(4, 6, 24).to(device), normal(4, 6, 24)
    strided = VIEWS[view](parent)
    dense = elementwise.converted(strided, torch.bfloat16)
    assert dense.is_contiguous()
    assert_same_bits(dense, VIEWS[view](expected).bfloat16())
    elementwise.copy(strided, dense, add=True)
    VIEWS[view](expected).add_(dense.cpu())
    assert_same_bits(parent, expected)
    elementwise.fill(strided, -2.5)
    VIEWS[view](expected).fill_(-2.5)
    assert_same_bits(parent, expected)


def test_a_broadcast_source_is_repeated(device):
    for src in (normal(40).to(device).expand(7, 40), normal(7, 1).to(device).expand(7, 40)):
        assert_same_bits(elementwise.converted(src), src)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64, torch.float8_e5m2, torch.float64])
@pytest.mark.parametrize("view", ["contiguous", "transposed", "sliced"])
def test_other_dtypes_keep_every_bit(device, dtype, view):
    bits = torch.randint(256, (4, 6, 24 * dtype.itemsize), generator=torch.Generator().manual_seed(0))
    bits[0] = 0xFF  # a NaN with a payload, read as words
    src = VIEWS[view](bits.to(device, torch.uint8).view(dtype))
    assert_same_bits(copied := elementwise.converted(src), src)
    elementwise.fill(copied)
    assert not copied.view(torch.uint8).any()


def test_what_cannot_be_done_is_refused():
    with pytest.raises(TypeError, match=r"cannot cast torch\.float64"):
        elementwise.converted(torch.zeros(2, dtype=torch.float64), torch.float32)
    with pytest.raises(ValueError, match="shape"):
        elementwise.copy(torch.zeros(2), torch.zeros(3))


@pytest.mark.parametrize("add", [False, True])
def test_many_tensors_take_one_launch(device, add):
    sizes = [5000, 0, 1, 17, *[8] * 40]
    srcs = [
        normal(size + 1, dtype=FLOATS[i % 3], seed=i).to(device)[i % 2 :][:size]
        for i, size in enumerate(sizes)
    ]
    dsts = [normal(size, dtype=FLOATS[i // 3 % 3], seed=99 + i).to(device) for i, size in enumerate(sizes)]
    expected = [(d.float() + s.float() if add else s).to(d.dtype) for d, s in zip(dsts, srcs, strict=True)]
    with runtime.observe_launches() as launches:
        elementwise.copy_many(dsts, srcs, add)
    assert len(launches) == 1
    for dst, wanted in zip(dsts, expected, strict=True):
        assert_same_bits(dst, wanted)


def test_a_repeated_destination_gets_every_term(device):
    total = torch.zeros(9, device=device)
    elementwise.copy_many([total] * 3, [torch.full_like(total, term) for term in (1, 2, 4)], add=True)
    assert total.tolist() == [7] * 9
