"""The layers as torch modules: names, results, bad arguments, and living with the rest of PyTorch."""

import contextlib
import copy
import inspect
import io
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import refimpl
from tests.refimpl.builders import GEMM_LAYERS, LAYERS, assert_same, build, forward, integers, noise, step

X, DY = noise(6, 4), noise(6, 4, seed=1)
every_layer = pytest.mark.parametrize("kind", LAYERS)

POSITIONAL = {
    "Linear": "in_features out_features sequence_parallel fuse_wgrad_accumulation tp_group tp_size "
    "get_rng_state_tracker rng_tracker_name init_method bias return_bias params_dtype parallel_mode "
    "parameters_split device / inp is_first_microbatch fp8_output fp8_grad",
    "LayerNormLinear": "in_features out_features eps sequence_parallel fuse_wgrad_accumulation tp_group "
    "tp_size get_rng_state_tracker init_method bias normalization return_bias params_dtype parallel_mode "
    "return_layernorm_output return_layernorm_output_gathered parameters_split zero_centered_gamma device "
    "/ inp is_first_microbatch fp8_output fp8_grad",
    "LayerNormMLP": "hidden_size ffn_hidden_size eps sequence_parallel return_bias get_rng_state_tracker "
    "tp_group tp_size init_method bias normalization activation activation_params output_layer_init_method "
    "fuse_wgrad_accumulation params_dtype return_layernorm_output return_layernorm_output_gathered "
    "seq_length micro_batch_size set_parallel_mode zero_centered_gamma device / inp is_first_microbatch",
    "GroupedLinear": "num_gemms in_features out_features sequence_parallel fuse_wgrad_accumulation tp_group "
    "tp_size get_rng_state_tracker rng_tracker_name init_method bias return_bias params_dtype parallel_mode "
    "device / inp m_splits is_first_microbatch out dgrad_out",
    "LayerNorm": "normalized_shape eps sequence_parallel params_dtype zero_centered_gamma hidden_size "
    "/ input",
    "RMSNorm": "normalized_shape eps sequence_parallel params_dtype zero_centered_gamma hidden_size / input",
}
KEYS = {
    "Linear": "weight bias",
    "LayerNormLinear": "layer_norm_weight layer_norm_bias weight bias",
    "LayerNormMLP": "layer_norm_weight layer_norm_bias fc1_weight fc1_bias fc2_weight fc2_bias",
    "GroupedLinear": "weight0 bias0 weight1 bias1 weight2 bias2",
    "LayerNorm": "weight bias",
    "RMSNorm": "weight",
}


@every_layer
def test_arguments_and_keys_are_transformer_engines(kind):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    layer = build(kind)
    assert [*positional(type(layer)), "/", *positional(layer.forward)] == POSITIONAL[kind].split()
    assert list(layer.state_dict()) == [*KEYS[kind].split(), "_extra_state"]
    assert_same(layer.state_dict()["_extra_state"], torch.empty(0, dtype=torch.uint8))


def test_without_a_bias():
    linear, norm_linear, mlp, grouped = (build(kind, bias=False, return_bias=True) for kind in GEMM_LAYERS)
    assert list(mlp.state_dict()) == [
        "layer_norm_weight",
        "layer_norm_bias",
        "fc1_weight",
        "fc2_weight",
        "_extra_state",
    ]
    assert linear.bias.numel() == mlp.fc1_bias.numel() == grouped.bias2.numel() == 0
    assert linear(X)[1] is None
    assert mlp(X)[1] is None
    assert norm_linear(X)[1].numel() == 0
    assert [bias.numel() for bias in forward(grouped, X)[1]] == [0, 0, 0]


@pytest.mark.parametrize("kind", ["LayerNormLinear", "LayerNormMLP"])
def test_the_order_of_results(kind):
    out, bias, ln_out = build(kind, return_bias=True, return_layernorm_output=True)(X)
    assert_same(out + bias, build(kind)(X))
    assert_same(ln_out, build("LayerNorm")(X))


@pytest.mark.parametrize("kind", GEMM_LAYERS)
def test_a_returned_bias_survives_a_reentrant_checkpoint(kind):
    def flat(layer, x):
        out, bias = forward(layer, x)
        return out, bias[0] if isinstance(bias, list) else bias

    def recomputed(layer, x):
        out, bias = checkpoint(flat, layer, x, use_reentrant=True)
        assert all(parameter.is_leaf for parameter in layer.parameters())  # else backward never ends
        return out + bias

    expected = step(build(kind, return_bias=True), X, DY, lambda layer, x: sum(flat(layer, x)))
    assert_same(step(build(kind, return_bias=True), X, DY, recomputed), expected)


def test_default_initialisation():
    torch.manual_seed(0)
    layer = refimpl.LayerNormLinear(4, 4, device="cpu")
    torch.manual_seed(0)
    expected = [torch.ones(4), torch.zeros(4), torch.empty(4, 4).normal_(0, 0.023), torch.zeros(4)]
    assert_same([p.detach() for p in layer.parameters()], expected)
    assert not refimpl.RMSNorm(4, zero_centered_gamma=True, device="cpu").weight.any()


def test_init_method_runs_once_per_piece_under_the_tracker():
    events = []

    class Tracker:
        def fork(self, name):
            events.append(name)
            return contextlib.nullcontext()

    options = {
        "get_rng_state_tracker": Tracker,
        "rng_tracker_name": "tp",
        "parameters_split": {"q": 3, "k": 1},
    }
    build("Linear", init_method=lambda tensor: events.append(tuple(tensor.shape)), **options)
    assert events == ["tp", (3, 4), "tp", (1, 4)]


@every_layer
def test_meta_layers_get_memory_from_reset_parameters(kind):
    sizes = {"GroupedLinear": (3, 4, 4), "LayerNorm": (4,), "RMSNorm": (4,)}.get(kind, (4, 4))
    layer = getattr(refimpl, kind)(*sizes, params_dtype=torch.float64, device="meta")
    with pytest.raises(ValueError, match="reset_parameters"):
        forward(layer, X)
    layer.reset_parameters()
    layer.cpu().load_state_dict(build(kind).state_dict())
    assert_same(step(layer, X, DY), step(build(kind), X, DY))


@every_layer
def test_copies_and_conversions(kind):
    layer = build(kind, dtype=torch.float32)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert_same(step(twin.double(), X, DY), step(build(kind, dtype=torch.float32).double(), X, DY))
    assert all(parameter.grad is None for parameter in layer.parameters())


def test_a_copy_keeps_megatrons_marks():
    options = {
        "tp_size": 2,
        "set_parallel_mode": True,
        "sequence_parallel": True,
        "delay_wgrad_compute": True,
    }
    layer = copy.deepcopy(build("LayerNormMLP", **options))
    assert layer.fc1_weight.tensor_model_parallel
    layer.load_state_dict(layer.state_dict(), assign=True)
    assert (layer.fc1_weight.partition_dim, layer.fc2_weight.partition_dim) == (0, 1)
    assert layer.layer_norm_weight.sequence_parallel
    assert layer.fc2_bias.sequence_parallel
    assert layer.fc1_weight.skip_backward_post_hook


@pytest.mark.parametrize(("weight", "bias"), [(True, False), (False, True), (True, True)])
def test_stacked_and_separate_experts_load_into_each_other(weight, bias):
    separate, stacked = (
        build("GroupedLinear"),
        build("GroupedLinear", single_grouped_weight=weight, single_grouped_bias=bias),
    )
    stacked.load_state_dict(separate.state_dict())
    assert_same(forward(stacked, X), forward(separate, X))
    again = build("GroupedLinear", values=integers)
    again.load_state_dict(stacked.state_dict())
    assert_same(again.state_dict(), separate.state_dict())


def test_grouped_linear_fills_the_callers_buffers():
    out, dgrad_out = torch.empty_like(X), torch.empty_like(X)
    got = step(build("GroupedLinear"), X, DY, out=out, dgrad_out=dgrad_out)
    assert_same(got, step(build("GroupedLinear"), X, DY))
    assert_same((out, dgrad_out), (got["y"], got["dx"]))
    assert got["y"].data_ptr() == out.data_ptr()
    assert not out.requires_grad


def copying_hooks(layer, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.clone(), lambda tensor: tensor):
        return forward(layer, x)


def after_evaluation(layer, x):
    with torch.inference_mode():
        forward(layer, x.detach())
    with torch.no_grad():
        assert not forward(layer, x).requires_grad
    return forward(layer, x)


WAYS = {
    "reentrant": lambda layer, x: checkpoint(forward, layer, x, use_reentrant=True),
    "non-reentrant": lambda layer, x: checkpoint(forward, layer, x, use_reentrant=False),
    "copying hooks": copying_hooks,
    "strided input": lambda layer, x: forward(layer, x.T.contiguous().T),
    "strided gradient": lambda layer, x: forward(layer, x).T.contiguous().T,
    "output changed in place": lambda layer, x: forward(layer, x).mul_(2) / 2,
    "after evaluation": after_evaluation,
}


@every_layer
@pytest.mark.parametrize("way", WAYS)
def test_the_same_bits_however_it_is_called(kind, way):
    options = {"fuse_wgrad_accumulation": True} if kind in GEMM_LAYERS else {}
    results = []
    for call in (forward, WAYS[way]):
        layer = build(kind, 40, torch.float32, **options)
        for parameter in layer.parameters():
            parameter.main_grad = torch.ones_like(parameter)
        got = step(
            layer, noise(70, 40, dtype=torch.float32), noise(70, 40, dtype=torch.float32, seed=1), call
        )
        results.append([got, [parameter.main_grad for parameter in layer.parameters()]])
    assert_same(*results)


def test_the_mlps_checkpoint_saves_only_its_input():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = step(build("LayerNormMLP", checkpoint=True), X, DY)
    assert_same([tensor for tensor in saved if tensor.numel()], [X])
    assert_same(got, step(build("LayerNormMLP"), X, DY))


@every_layer
def test_a_second_backward_adds_the_same_again(kind):
    layer = build(kind)
    y = forward(layer, X)
    y.backward(DY, retain_graph=True)
    once = [parameter.grad.clone() for parameter in layer.parameters()]
    y.backward(DY)
    assert_same([parameter.grad for parameter in layer.parameters()], [2 * grad for grad in once])


@every_layer
def test_every_subset_of_frozen_parameters(kind):
    expected, layer = step(build(kind), X, DY), build(kind)
    for trainable in itertools.product([False, True], repeat=len(list(layer.parameters()))):
        layer.zero_grad()
        for parameter, flag in zip(layer.parameters(), trainable, strict=True):
            parameter.requires_grad_(flag)
        if any(trainable):
            forward(layer, X).backward(DY)
        for name, parameter in layer.named_parameters():
            assert_same(parameter.grad, expected[name] if parameter.requires_grad else None)


@every_layer
def test_no_rows_give_zero_gradients(kind):
    got = step(build(kind), noise(3, 0, 4), noise(3, 0, 4))
    assert got["y"].shape == (3, 0, 4)
    assert not any(value.any() for value in got.values())


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            [
                build("Linear", dtype=torch.float32, parameters_split=("q", "k"), **options),
                *(build(kind, dtype=torch.float32) for kind in LAYERS[1:]),
            ]
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + (layer(x, [2, 0, 4]) if isinstance(layer, refimpl.GroupedLinear) else layer(x))
        return x


def test_inside_a_compiled_model():
    results = []
    for wrap in (lambda model: model, lambda model: torch.compile(model, backend="aot_eager")):
        model = Model(fuse_wgrad_accumulation=True)
        pieces = [model.layers[0].q_weight, model.layers[0].k_weight]
        for piece in pieces:
            piece.main_grad = torch.ones_like(piece)
        got = step(model, X.float(), DY.float(), lambda model, x, wrap=wrap: wrap(model)(x))
        results.append([got, [piece.main_grad for piece in pieces]])
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_traces_a_plain_concatenation(dynamo, tmp_path, missing):
    try:
        import onnx.reference
    except ImportError:
        missing("onnx")
    layer, x = (
        build("Linear", dtype=torch.float32, values=integers, parameters_split=("q", "k")),
        integers(6, 4).float(),
    )
    path = tmp_path / "layer.onnx"
    plainly = {"optimize": False, "verbose": False} if dynamo else {"do_constant_folding": False}
    torch.onnx.export(layer.eval(), (x,), path, input_names=["x"], dynamo=dynamo, **plainly)
    model = onnx.load(path)
    assert "Concat" in {node.op_type for node in model.graph.node}
    assert {"q_weight", "k_weight"} <= {tensor.name for tensor in model.graph.initializer}
    (y,) = onnx.reference.ReferenceEvaluator(model).run(None, {"x": x.numpy()})
    assert_same(torch.from_numpy(y), layer(x))


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("Linear", {"ub_overlap_ag": True}, NotImplementedError, "ub_overlap_ag"),
        ("Linear", {"fuse_wgrad": True}, TypeError, "fuse_wgrad"),
        ("Linear", {"parallel_mode": "rows"}, ValueError, "parallel_mode"),
        ("Linear", {"parallel_mode": "row", "tp_size": 3}, ValueError, "in_features"),
        ("Linear", {"width": 0}, ValueError, "in_features"),
        ("Linear", {"width": 4.0}, TypeError, "in_features"),
        ("Linear", {"dtype": torch.int32}, TypeError, "params_dtype"),
        ("LayerNormLinear", {"parallel_mode": "row"}, NotImplementedError, "parallel_mode"),
        ("LayerNormLinear", {"normalization": "BatchNorm"}, ValueError, "normalization"),
        ("LayerNormMLP", {"activation": "tanh"}, ValueError, "activation"),
        ("LayerNormMLP", {"activation_params": {"limit": 1}}, ValueError, "activation_params"),
        ("GroupedLinear", {"tp_size": 2}, ValueError, "bias"),
        ("LayerNorm", {"hidden_size": 4}, RuntimeError, "hidden_size"),
        ("RMSNorm", {"width": None}, RuntimeError, "normalized_shape"),
        ("RMSNorm", {"eps": -1.0}, ValueError, "eps"),
    ],
)
def test_a_bad_option_is_named(kind, options, error, message):
    with pytest.raises(error, match=message):
        build(kind, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"inp": noise(6, 5)}, ValueError, "inp has shape.*in_features"),
        ({"inp": X.float()}, TypeError, "dtype torch.float32, but weight0"),
        ({"inp": X.long()}, TypeError, "dtype of inp"),
        ({"inp": X.to("meta")}, ValueError, "device meta, but weight0"),
        ({"inp": [1.0]}, TypeError, "inp"),
        ({"m_splits": [3, 3]}, ValueError, "m_splits has 2 entries"),
        ({"m_splits": [7, -1, 0]}, ValueError, "m_splits has a negative"),
        ({"m_splits": torch.tensor([1, 1, 1])}, ValueError, "m_splits adds up to 3"),
        ({"m_splits": torch.tensor([2.0, 2, 2])}, TypeError, "m_splits"),
        ({"is_first_microbatch": "yes"}, TypeError, "is_first_microbatch"),
        ({"out": torch.zeros(6, 4)}, ValueError, "out must have"),
        ({"dgrad_out": noise(4, 6).T}, ValueError, "dgrad_out must be contiguous"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        build("GroupedLinear")(**{"inp": X, "m_splits": [2, 2, 2], **arguments})


def test_tensor_parallelism_needs_its_group():
    with pytest.raises(RuntimeError, match="set_tensor_parallel_group"):
        build("Linear", tp_size=2, parallel_mode="column")(X)


def test_a_norm_casts_its_input():
    layer = build("LayerNorm", dtype=torch.bfloat16)
    assert_same(layer(X.float()), layer(X.float().bfloat16()))
