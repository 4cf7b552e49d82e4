"""The layers as ordinary modules: copied, moved, compiled and used in place."""

import copy
import io

import pytest
import torch

import fastimpl
import refimpl
from tests.fastimpl.small_layers import (
    GEMM_LAYERS,
    LAYERS,
    M_SPLITS,
    OUT,
    ROWS,
    WIDTH,
    assert_same,
    build,
    call,
    gemm_weights,
    gradients,
    integers,
    step,
)


def pickled(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("package", [fastimpl, refimpl])
@pytest.mark.parametrize("name", GEMM_LAYERS)
def test_a_copy_keeps_the_tags_and_leaves_the_queue(name, package, duplicate):
    layer = build(name, package, delay_wgrad_compute=True)
    expected = step(layer)
    twin = duplicate(layer)
    twin.backward_dw()
    assert all(weight.skip_backward_post_hook and weight.grad is None for weight in gemm_weights(twin))
    assert_same(step(twin), expected)


def test_reset_parameters_keeps_main_grad():
    layer = build("Linear", fuse_wgrad_accumulation=True, init_method=torch.nn.init.ones_)
    buffer = layer.weight.main_grad
    layer.reset_parameters()
    assert layer.weight.main_grad is buffer
    assert_same(layer.weight.data, torch.ones(OUT, WIDTH))


def test_only_weights_are_drawn_under_the_rng_tracker():
    forks = []

    class Tracker:
        def fork(self, name):
            forks.append(name)
            return torch.random.fork_rng(devices=[])

    build("GroupedLinear", get_rng_state_tracker=Tracker, rng_tracker_name="experts")
    assert forks == ["experts"] * 3


@pytest.mark.parametrize("name", LAYERS)
def test_to_changes_the_dtype(name):
    moved, made = build(name).to(torch.bfloat16), build(name, params_dtype=torch.bfloat16)
    assert_same(step(moved, dtype=torch.bfloat16), step(made, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", LAYERS)
def test_an_output_of_any_rank_can_be_modified_in_place(name):
    layer = build(name)
    grads = []
    for scale in (torch.Tensor.mul, torch.Tensor.mul_):
        x = integers(2, ROWS // 2, WIDTH).requires_grad_()
        scale(call(layer, x), 2).sum().backward()
        grads.append(x.grad)
    assert_same(*grads)


@pytest.mark.parametrize("name", LAYERS)
def test_a_parameter_of_any_layout_is_read_right(name):
    layer, plain = build(name), build(name)
    for parameter in layer.parameters():
        parameter.data = torch.stack([parameter.data, -parameter.data], -1)[..., 0]
    assert_same((step(layer), gradients(layer)), (step(plain), gradients(plain)))


@pytest.mark.parametrize("name", ["Linear", "GroupedLinear"])
def test_under_autocast_the_parameters_may_have_mixed_dtypes(name):
    results = []
    for package in (fastimpl, refimpl):
        layer = build(name, package, **({"parameters_split": ("q", "k")} if name == "Linear" else {}))
        first = next(layer.parameters())
        first.data = first.data.half()
        with torch.autocast("cpu"):
            results.append((step(layer), gradients(layer)))
    assert_same(*results)


def test_a_parametrized_weight_gets_its_gradient():
    class Doubled(torch.nn.Module):
        def forward(self, weight):
            return 2 * weight

    layer, plain = build("Linear"), build("Linear")
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", Doubled())
    step(layer)
    step(plain)
    assert_same(layer.parametrizations.weight.original.grad, 2 * plain.weight.grad)


def test_a_norm_over_several_dimensions():
    layer, flat = build("LayerNorm", sizes=((4, WIDTH // 4),)), build("LayerNorm")
    y, dx = step(layer, forward=lambda layer, x: layer(x.view(ROWS, 4, -1)).flatten(1))
    assert_same((y, dx, [grad.flatten() for grad in gradients(layer)]), (*step(flat), gradients(flat)))


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in LAYERS), ("LayerNormMLP", {"checkpoint": True})]
)
def test_saved_tensors_may_come_back_in_any_layout(name, options):
    layer, plain = build(name, **options), build(name)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack([t, -t], -1), lambda t: t[..., 0]):
        result = step(layer)
    assert_same((result, gradients(layer)), (step(plain), gradients(plain)))


def test_tensors_whose_values_are_not_what_memory_holds():
    layer = build("Linear")
    x = integers(ROWS, WIDTH)
    y = layer(torch.complex(x, x).conj().imag)
    assert_same(y, layer(-x))
    y.sgn().sum().backward()
    assert_same(layer.weight.grad, torch.zeros(OUT, WIDTH))


def test_a_second_derivative_is_refused():
    x = integers(ROWS, WIDTH).requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(build("Linear")(x).sum(), x, create_graph=True)


def test_result_buffers_are_filled_and_not_adopted():
    layer = build("GroupedLinear")
    out, dgrad_out = torch.empty(ROWS, OUT), torch.empty(ROWS, WIDTH)
    y, dx = step(layer, out=out, dgrad_out=dgrad_out)
    assert_same((out, dgrad_out), step(layer))
    assert y.data_ptr() == out.data_ptr()
    assert not out.requires_grad
    assert dx.data_ptr() != dgrad_out.data_ptr()


def test_reusing_a_result_buffer_too_early_is_noticed():
    layer = build("GroupedLinear")
    out = torch.empty(ROWS, OUT)
    loss = call(layer, integers(ROWS, WIDTH), out=out).square().sum()
    call(layer, integers(ROWS, WIDTH, seed=1), out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_device_splits_may_be_reused_before_backward():
    def forward(layer, x):
        m_splits = torch.tensor(M_SPLITS)
        y = layer(x, m_splits)
        m_splits.copy_(m_splits.flip(0))
        return y

    layer, plain = build("GroupedLinear"), build("GroupedLinear")
    assert_same((step(layer, forward=forward), gradients(layer)), (step(plain), gradients(plain)))


def test_a_compiled_training_step_gives_the_eager_bits():
    def train(layers, x):
        linear, ln_linear, mlp, grouped, layer_norm, rms_norm = layers
        x = layer_norm(linear(x * 2)[:, :WIDTH].relu())
        with fastimpl.autocast():
            x = mlp(ln_linear(x)[:, WIDTH:] * 2)
        y = rms_norm(fastimpl.checkpoint(grouped, x, M_SPLITS)[:, :WIDTH].relu())
        y.sum().backward()
        linear.backward_dw()
        return y

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    results = []
    for run in (train, torch.compile(train, backend=backend)):
        layers = [
            build("Linear", fuse_wgrad_accumulation=True, delay_wgrad_compute=True),
            *map(build, LAYERS[1:]),
        ]
        outputs = [run(layers, integers(ROWS, WIDTH, seed=seed)) for seed in range(2)]
        results.append((outputs, [gradients(layer) for layer in layers], layers[2].state_dict()))
    assert graphs
    assert_same(*results)
