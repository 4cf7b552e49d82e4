"""The layers' mathematics, against torch.nn and finite differences in float64, and their roundings."""

import pytest
import torch
from torch.nn import functional

import refimpl
from tests.refimpl.builders import LAYERS, assert_same, build, forward, integers, noise, splits, step

SIXTEEN_BIT = [torch.bfloat16, torch.float16]
PLAIN = {
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "qgelu": lambda x: functional.silu(1.702 * x) / 1.702,
    "relu": functional.relu,
    "srelu": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
}


def gated(name):
    return lambda x: PLAIN[name](x[..., :4]) * x[..., 4:]


def clamped(x, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    a, b = x[..., :4].clamp(max=limit), x[..., 4:].clamp(-limit, limit)
    return functional.silu(alpha * a) / alpha * (b + glu_linear_offset)


ACTIVATIONS = PLAIN | {
    "geglu": gated("gelu"),
    "qgeglu": gated("qgelu"),
    "reglu": gated("relu"),
    "sreglu": gated("srelu"),
    "swiglu": gated("silu"),
    "glu": lambda x: functional.glu(x.roll(4, -1)),  # torch gates with the second half
    "clamped_swiglu": clamped,
}


def torch_norm(layer, x):
    gamma = layer.layer_norm_weight + layer.zero_centered_gamma
    if layer.normalization == "RMSNorm":
        return functional.rms_norm(x, gamma.shape, gamma, layer.eps)
    return functional.layer_norm(x, gamma.shape, gamma, layer.layer_norm_bias, layer.eps)


def torch_mlp(layer, x):
    hidden = functional.linear(torch_norm(layer, x), layer.fc1_weight, layer.fc1_bias)
    hidden = ACTIVATIONS[layer.activation](hidden, **(layer.activation_params or {}))
    return functional.linear(hidden, layer.fc2_weight, layer.fc2_bias)


def torch_experts(layer, x):
    runs = enumerate(x.flatten(0, -2).split(splits(x)))
    ys = [functional.linear(run, getattr(layer, f"weight{i}"), getattr(layer, f"bias{i}")) for i, run in runs]
    return torch.cat(ys).view(x.shape)


def assert_matches(twin, kind, shape=(2, 3, 4), **options):
    x, dy = noise(*shape), noise(*shape, seed=1)
    torch.testing.assert_close(step(build(kind, **options), x, dy), step(build(kind, **options), x, dy, twin))


@pytest.mark.parametrize("shape", [(4,), (5, 4), (2, 3, 4), (0, 4), (3, 0, 4)])
def test_linear_matches_torch_nn(shape):
    layer, twin = build("Linear"), torch.nn.Linear(4, 4, dtype=torch.float64)
    twin.load_state_dict(layer.state_dict(), strict=False)
    x, dy = noise(*shape), noise(*shape, seed=1)
    torch.testing.assert_close(step(layer, x, dy), step(twin, x, dy))


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_norms_match_torch_nn(kind, shape):
    layer = getattr(refimpl, kind)(shape, eps=0.3, dtype=torch.float64, device="cpu")
    twin = getattr(torch.nn, kind)(shape, eps=0.3, dtype=torch.float64)
    for seed, parameter in enumerate(twin.parameters()):
        parameter.data = noise(*shape, seed=seed + 2)
    layer.load_state_dict(twin.state_dict(), strict=False)
    x, dy = noise(2, 3, 4), noise(2, 3, 4, seed=1)
    torch.testing.assert_close(step(layer, x, dy), step(twin, x, dy))


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("zero_centered_gamma", [False, True])
def test_layernorm_linear_matches_torch(normalization, zero_centered_gamma):
    def twin(layer, x):
        return functional.linear(torch_norm(layer, x), layer.weight, layer.bias)

    assert_matches(
        twin, "LayerNormLinear", eps=0.3, normalization=normalization, zero_centered_gamma=zero_centered_gamma
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mlp_matches_torch(activation):
    assert_matches(torch_mlp, "LayerNormMLP", activation=activation)


def test_clamped_swiglu_takes_its_parameters():
    params = {"limit": 0.5, "alpha": 0.9, "glu_linear_offset": -2.0}
    assert_matches(torch_mlp, "LayerNormMLP", activation="clamped_swiglu", activation_params=params)


def test_clamped_swiglu_passes_gradient_at_exactly_the_limit():
    layer = build("LayerNormMLP", activation="clamped_swiglu")
    layer.fc1_weight.data.zero_()
    layer.fc1_bias.data = torch.tensor([7, 8, 1, 1, 1, 1, -7, -8], dtype=torch.float64)
    passes = step(layer, noise(1, 4), noise(1, 4, seed=1))["fc1_bias"] != 0
    assert passes.tolist() == [True, False, True, True, True, True, True, False]


def test_grouped_linear_matches_a_loop():
    assert_matches(torch_experts, "GroupedLinear")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in LAYERS),
        ("Linear", {"parameters_split": {"q": 3, "k": 1}, "return_bias": True}),
        ("LayerNormLinear", {"return_layernorm_output": True, "return_layernorm_output_gathered": True}),
        ("LayerNormMLP", {"return_layernorm_output": True, "activation": "swiglu", "return_bias": True}),
        ("GroupedLinear", {"single_grouped_weight": True, "single_grouped_bias": True}),
    ],
)
def test_gradcheck(kind, options):
    layer = build(kind, **options)
    x = noise(3, 4).requires_grad_()
    # gradcheck perturbs the parameters in place, so the layer sees each perturbation.
    assert torch.autograd.gradcheck(lambda x, *_: forward(layer, x), (x, *layer.parameters()))


@pytest.mark.parametrize("dtype", SIXTEEN_BIT)
@pytest.mark.parametrize("kind", ["Linear", "GroupedLinear"])
def test_a_gemm_rounds_once(kind, dtype):
    def values(*shape, **options):
        return integers(*shape, limit=30, **options)

    x, dy = values(64, 64), values(64, 64, seed=1)
    exact = step(build(kind, 64, values=values), x, dy)
    assert not torch.equal(exact["y"].to(dtype).double(), exact["y"])
    rounded = step(build(kind, 64, dtype, values), x.to(dtype), dy.to(dtype))
    assert_same(rounded, {name: value.to(dtype) for name, value in exact.items()})


@pytest.mark.parametrize("dtype", SIXTEEN_BIT)
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_a_norm_is_fp32_inside(kind, dtype):
    narrow = build(kind, 64, dtype, zero_centered_gamma=True)
    wide = build(kind, 64, dtype, zero_centered_gamma=True).float()
    x, dy = noise(512, 64, dtype=dtype), noise(512, 64, dtype=dtype, seed=1).abs()
    expected = step(wide, x.float(), dy.float())
    assert_same(step(narrow, x, dy), {name: value.to(dtype) for name, value in expected.items()})


def test_the_mlp_rounds_between_its_stages():
    dtype = torch.bfloat16
    mlp = build("LayerNormMLP", 16, dtype, activation="srelu")
    norm, fc1, fc2 = (build(kind, 16, dtype) for kind in ("LayerNorm", "Linear", "Linear"))
    for stage, prefix in ((norm, "layer_norm"), (fc1, "fc1"), (fc2, "fc2")):
        stage.weight, stage.bias = getattr(mlp, f"{prefix}_weight"), getattr(mlp, f"{prefix}_bias")
    x, dy = noise(8, 16, dtype=dtype), noise(8, 16, dtype=dtype, seed=1)
    fused = step(mlp, x, dy)
    mlp.zero_grad()
    assert_same(fused, step(mlp, x, dy, lambda _, x: fc2(PLAIN["srelu"](fc1(norm(x)).float()).to(dtype))))


def test_the_variance_survives_a_large_mean():
    layer = refimpl.LayerNorm(4, eps=0.0, device="cpu")
    signs = torch.tensor([1.0, -1, -1, 1])
    assert_same(layer(2.0**20 + signs / 2), signs)


def test_a_norm_of_width_one_gives_beta():
    layer = build("LayerNorm", 1, torch.float32)
    got = step(layer, torch.full((3, 1), 1e6), noise(3, 1, dtype=torch.float32))
    assert_same(got["y"], layer.bias.detach().expand(3, 1))
    assert not got["weight"].any()
    assert not got["dx"].any()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_is_the_layer_in_that_dtype(kind, backward_inside):
    x, dy = noise(6, 4, dtype=torch.float32), noise(6, 4, dtype=torch.bfloat16, seed=1)
    expected = step(build(kind, dtype=torch.float32).bfloat16(), x.bfloat16(), dy)
    with torch.autocast("cpu", enabled=backward_inside):
        got = step(build(kind, dtype=torch.float32), x, dy, torch.autocast("cpu")(forward))
    assert_same(got, {name: value if name == "y" else value.float() for name, value in expected.items()})


@pytest.mark.parametrize("kind", LAYERS)
def test_autocast_leaves_float64_alone(kind):
    with torch.autocast("cpu"):
        y = forward(build(kind), noise(6, 4))
    assert_same(y, forward(build(kind), noise(6, 4)))
