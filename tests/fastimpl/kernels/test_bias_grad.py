import pytest
import torch

from fastimpl import runtime
from fastimpl.kernels.bias_grad import bias_grad
from fastimpl.kernels.groups import Splits
from tests.fastimpl.kernels.matrices import FLOATS, assert_same_bits, integers, misaligned, normal

pytestmark = pytest.mark.usefixtures("dirty_memory")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (7, 0), (128, 264), (129, 33), (2200, 16)])
def test_the_sum_is_exact_and_rounded_once(device, dtype, shape):
    dy = integers(*shape, dtype=dtype)
    for out_dtype in (dtype, torch.float32):
        assert_same_bits(bias_grad(dy.to(device), out_dtype), dy.double().sum(0).to(out_dtype))


def test_alignment_does_not_change_the_bits(device):
    dy = normal(150, 72, dtype=torch.bfloat16)
    assert_same_bits(
        bias_grad(misaligned(dy, device), torch.float32), bias_grad(dy.to(device), torch.float32)
    )


@pytest.mark.parametrize("sizes", [[0, 130, 0, 1, 128, 0], [0, 0], [40], [2, 0, 1] * 24])
@pytest.mark.parametrize("on_device", [False, True])
def test_each_group_is_summed_as_it_would_be_alone(device, sizes, on_device):
    dy = normal(sum(sizes), 40).to(device)
    splits = Splits(torch.tensor(sizes, device=device) if on_device else sizes, len(dy), device)
    with runtime.observe_launches() as launches:
        sums = bias_grad(dy, torch.float32, splits)
    assert len(launches) <= 2
    assert_same_bits(sums, torch.stack([bias_grad(rows, torch.float32) for rows in dy.split(sizes)]))


@pytest.mark.parametrize("sizes", [[4, 5], [-1, 11], [2**40, 10]])
def test_bad_splits_on_the_device_give_nan(device, sizes, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    splits = Splits(torch.tensor(sizes, device=device), 10, device)
    assert bias_grad(normal(10, 8).to(device), torch.bfloat16, splits).isnan().all()
