"""Small layers with random parameters, and one way to run any of them."""

import torch

import refimpl

GEMM_LAYERS = ["Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear"]
LAYERS = [*GEMM_LAYERS, "LayerNorm", "RMSNorm"]


def noise(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(dtype)


def integers(*shape, dtype=torch.float64, seed=0, limit=4):
    """Sums of products of these are exact in fp32, in any order."""
    return torch.randint(-limit, limit + 1, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def build(kind, width=4, dtype=torch.float64, values=noise, **options):
    """A layer from `width` features to `width` features. A GroupedLinear has three experts."""
    sizes = {"GroupedLinear": (3, width, width), "LayerNorm": (width,), "RMSNorm": (width,)}
    layer = getattr(refimpl, kind)(
        *sizes.get(kind, (width, width)), params_dtype=dtype, device="cpu", **options
    )
    with torch.no_grad():
        for seed, parameter in enumerate(layer.parameters(), start=100):
            parameter.copy_(values(*parameter.shape, dtype=dtype, seed=seed))
    return layer


def splits(x):
    """Half of the rows for the first expert, none for the second, and the rest for the third."""
    rows = x.shape[:-1].numel()
    return [rows // 2, 0, rows - rows // 2]


def forward(layer, x, **options):
    return layer(x, splits(x), **options) if isinstance(layer, refimpl.GroupedLinear) else layer(x, **options)


def step(layer, x, dy, call=forward, **options):
    """The output, dX, and a copy of every parameter's `.grad`."""
    x = x.detach().requires_grad_()
    y = call(layer, x, **options)
    y.backward(dy)
    grads = {name: None if p.grad is None else p.grad.clone() for name, p in layer.named_parameters()}
    return {"y": y.detach(), "dx": x.grad, **grads}


def gemm_weights(layer):
    return {name: p for name, p in layer.named_parameters() if "weight" in name and "norm" not in name}


def assert_same(actual, expected):
    """Bit for bit, dtypes included, through lists and dicts."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
