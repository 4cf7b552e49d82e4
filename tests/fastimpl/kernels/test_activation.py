import pytest
import torch
import torch.nn.functional as F

from fastimpl.kernels import activation
from fastimpl.kernels.activation import Activation
from fastimpl.kernels.bias_grad import bias_grad
from tests.fastimpl.kernels.matrices import (
    FLOATS,
    ROUNDOFF,
    assert_rounds_from,
    assert_same_bits,
    misaligned,
    normal,
)

pytestmark = pytest.mark.usefixtures("dirty_memory")

PLAIN = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}
GATED = {
    "geglu": "gelu",
    "qgeglu": "qgelu",
    "reglu": "relu",
    "sreglu": "srelu",
    "swiglu": "silu",
    "glu": "sigmoid",
}
CLAMP = {"limit": 2.0, "alpha": 1.25, "glu_linear_offset": 0.5}
# Two approximate instructions of up to 2 ulps each, and fewer than a dozen roundings.
ERROR = 20 * ROUNDOFF


def exact(name, h):
    if name in PLAIN:
        return PLAIN[name](h)
    a, b = h.chunk(2, dim=1)
    if name in GATED:
        return PLAIN[GATED[name]](a) * b
    a = torch.where(a > 2, 2, a)
    return a * torch.sigmoid(1.25 * a) * (torch.where(b.abs() > 2, 2 * b.sign().detach(), b) + 0.5)


def make(name):
    return Activation(name, CLAMP if name == "clamped_swiglu" else None)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", activation.NAMES)
def test_both_passes_are_within_a_few_ulps_of_the_operands(device, name, dtype):
    function, rows, width = make(name), 19, 43
    h = (3 * normal(rows, width << function.gated)).to(dtype)
    h[:4] = torch.tensor([[0.0], [2.0], [-2.0], [-20.0]])  # corners, and saturation
    dout = normal(rows, width, dtype=dtype, seed=1)
    wide = h.double().requires_grad_()
    out = exact(name, wide)
    out.backward(dout.double())

    size = h.double().abs()
    a, b = (size[:, :width], size[:, width:] + 1) if function.gated else (size, 1)
    scale = (a**2 if name.startswith("sre") else a + (name == "glu")) * b
    assert_rounds_from(activation.forward(h.to(device), function), out.detach(), ERROR * scale)
    scale = (dout.abs() * (a + 1) * b).repeat(1, 1 + function.gated)
    if name == "sreglu":
        scale[:, width:] *= a
    assert_rounds_from(
        activation.backward(dout.to(device), h.to(device), function)[0], wide.grad, ERROR * scale
    )


@pytest.mark.parametrize("name", ["gelu", "silu", "relu"])
def test_huge_values_saturate_and_nan_stays(device, name):
    h = torch.tensor([[3e38, -3e38, 1e20, -1e20, torch.nan]], device=device)
    out = activation.forward(h, make(name))
    slope, _ = activation.backward(torch.ones_like(h), h, make(name))
    assert torch.equal(out[0, :4], h[0, :4].relu())
    assert out[0, 4].isnan()
    assert slope[0, :4].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("name", ["gelu", "swiglu"])
@pytest.mark.parametrize("shape", [(0, 8), (130, 24), (70, 264)])
def test_the_fused_bias_gradient_is_the_plain_one_at_any_alignment(device, name, shape):
    function = make(name)
    h, dout = normal(shape[0], shape[1] << function.gated).bfloat16(), normal(*shape, seed=1).bfloat16()
    dh, dbias = activation.backward(dout.to(device), h.to(device), function, torch.float32)
    assert not dh.isnan().any()
    assert_same_bits(dbias, bias_grad(dh, torch.float32))
    assert_same_bits(activation.backward(misaligned(dout, device), misaligned(h, device), function)[0], dh)
    out = activation.forward(h.to(device), function)
    assert_same_bits(activation.forward(misaligned(h[5:], device), function), out[5:])


def test_an_unknown_name_or_parameter_is_named():
    with pytest.raises(ValueError, match="'mish'"):
        Activation("mish")
    with pytest.raises(ValueError, match="'limits'"):
        Activation("clamped_swiglu", {"limits": 1.0})
