import pytest
import torch

from fastimpl.kernels import l2norm
from tests.refimpl.builders import noise


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "width"), [(0, 8), (9, 1), (3, 72)])
def test_it_and_its_gradient_follow_the_formula(dtype, rows, width):
    x, dy = (noise(rows, width, dtype=dtype, seed=seed) for seed in (0, 1))
    exact = x.double().requires_grad_()
    y = exact / (exact.square().sum(1, keepdim=True) + 0.25).sqrt()
    y.backward(dy.double())
    torch.testing.assert_close(l2norm.forward(x, 0.25), y.to(dtype))
    torch.testing.assert_close(l2norm.backward(dy, x, 0.25), exact.grad.to(dtype))
