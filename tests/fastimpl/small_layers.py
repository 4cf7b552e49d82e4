"""Small layers with small-integer parameters, for the tests of the Python layers."""

import torch

import fastimpl

WIDTH, OUT, ROWS = 32, 64, 96
SIZES = {
    "Linear": (WIDTH, OUT),
    "LayerNormLinear": (WIDTH, OUT),
    "LayerNormMLP": (WIDTH, OUT),
    "GroupedLinear": (3, WIDTH, OUT),
    "LayerNorm": (WIDTH,),
    "RMSNorm": (WIDTH,),
}
LAYERS = list(SIZES)
GEMM_LAYERS = LAYERS[:4]
M_SPLITS = [64, 0, 32]


def integers(*shape, seed=0, dtype=torch.float32):
    """Sums of products of these are exact in fp32, in any order."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def build(name, package=fastimpl, sizes=None, **options):
    layer = getattr(package, name)(*(sizes or SIZES[name]), **{"device": "cpu", **options})
    with torch.no_grad():
        for seed, parameter in enumerate(layer.parameters(), 100):
            parameter.copy_(integers(*parameter.shape, seed=seed))
    if options.get("fuse_wgrad_accumulation"):
        for weight in gemm_weights(layer):
            weight.main_grad = torch.ones(weight.shape)
            weight.grad_added_to_main_grad = False
    return layer


def gemm_weights(layer):
    return [p for name, p in layer.named_parameters() if "weight" in name and p.ndim > 1]


def call(layer, x, **keywords):
    if type(layer).__name__ == "GroupedLinear":
        keywords.setdefault("m_splits", M_SPLITS)
    return layer(x, **keywords)


def step(layer, seed=0, dtype=torch.float32, forward=call, **keywords):
    """Forward and backward. Returns the output and the input's gradient."""
    x = integers(ROWS, WIDTH, seed=seed, dtype=dtype).requires_grad_()
    y = forward(layer, x, **keywords)
    y.backward(integers(*y.shape, seed=seed + 50, dtype=y.dtype))
    return y.detach(), x.grad


def gradients(layer):
    """Each parameter's `main_grad` if it has one, else its `.grad`."""
    return [getattr(parameter, "main_grad", parameter.grad) for parameter in layer.parameters()]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
