"""A reference may use torch's grouped product."""

import pytest
import torch

import conformance
from conformance.anylayer.grouped_mm import grouped_mm

ENDS = torch.tensor([8, 8, 24], dtype=torch.int32)


@pytest.mark.parametrize(
    ("a", "b", "offs"),
    [
        ((24, 8), (3, 8, 16), ENDS),
        ((3, 16, 8), (8, 24), ENDS),
        ((8, 24), (24, 16), ENDS),
        ((3, 8, 8), (3, 8, 16), None),
    ],
)
def test_it_is_torchs_product(a, b, offs):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-4, 4, shape, generator=generator).float() for shape in (a, b))
    assert torch.equal(grouped_mm(a, b, offs), torch._grouped_mm(a, b, offs))


@pytest.mark.parametrize("scale", [1.0, 1.001])
def test_check_takes_it_in_a_reference(scale):
    generator = torch.Generator().manual_seed(0)
    x, weights = (torch.randn(shape, generator=generator) for shape in ((24, 8), (3, 8, 16)))
    verdict = conformance.Checker(edge_inputs="skip").check(
        lambda x, w: torch.cat([x[:8] @ w[0], scale * x[8:] @ w[2]]),
        lambda x, w: torch._grouped_mm(x, w, ENDS),
        x,
        weights,
    )
    assert verdict.outcome == ("conforms" if scale == 1 else "does not conform")
