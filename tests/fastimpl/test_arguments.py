import pytest
import torch

import fastimpl
from fastimpl.runtime import observe_launches
from tests.fastimpl.small_layers import GEMM_LAYERS, LAYERS, OUT, ROWS, SIZES, WIDTH, build, call


@pytest.fixture(autouse=True)
def nothing_is_launched():
    with observe_launches(skip=True) as launches:
        yield
    assert not launches


@pytest.mark.parametrize(
    ("name", "options", "error", "named"),
    [
        *((name, {"ub_overlap_ag": True}, NotImplementedError, "ub_overlap_ag") for name in GEMM_LAYERS),
        *((name, {"fuse_wgrad": True}, TypeError, "fuse_wgrad") for name in LAYERS),
        *((name, {"params_dtype": torch.float64}, TypeError, "dtype") for name in LAYERS),
        ("Linear", {"parallel_mode": "diagonal"}, ValueError, "parallel_mode"),
        ("Linear", {"parallel_mode": "column", "tp_size": 3}, ValueError, "out_features"),
        ("Linear", {"parallel_mode": "row", "tp_size": 3}, ValueError, "in_features"),
        ("Linear", {"tp_size": 0}, ValueError, "tp_size"),
        ("Linear", {"parameters_split": ()}, ValueError, "parameters_split"),
        ("Linear", {"parameters_split": "qk"}, TypeError, "parameters_split"),
        ("Linear", {"parameters_split": (1, 2)}, TypeError, "parameters_split"),
        ("Linear", {"parameters_split": ("q", "k", "v")}, ValueError, "parameters_split"),
        ("Linear", {"parameters_split": ("q", "q_")}, ValueError, "parameters_split"),
        ("Linear", {"parameters_split": {"q": OUT + 1, "k": -1}}, ValueError, "parameters_split"),
        (
            "Linear",
            {"parameters_split": {"q": OUT - 1, "k": 1}, "parallel_mode": "column", "tp_size": 2},
            RuntimeError,
            "parameters_split",
        ),
        ("LayerNormLinear", {"parameters_split": ("layer_norm", "k")}, ValueError, "parameters_split"),
        ("LayerNormLinear", {"parallel_mode": "row"}, NotImplementedError, "parallel_mode"),
        ("LayerNormLinear", {"normalization": "BatchNorm"}, ValueError, "normalization"),
        ("LayerNormMLP", {"activation": "tanh"}, ValueError, "activation"),
        (
            "LayerNormMLP",
            {"activation": "clamped_swiglu", "activation_params": {"lim": 1}},
            ValueError,
            "lim",
        ),
        ("LayerNormMLP", {"set_parallel_mode": True, "tp_size": 3}, ValueError, "ffn_hidden_size"),
        ("GroupedLinear", {"tp_size": 2}, ValueError, "bias"),
        ("LayerNorm", {"eps": -1.0}, ValueError, "eps"),
        ("LayerNorm", {"eps": float("nan")}, ValueError, "eps"),
        ("RMSNorm", {"hidden_size": 4}, RuntimeError, "hidden_size"),
        ("RMSNorm", {"dtype": torch.half, "params_dtype": torch.half}, RuntimeError, "params_dtype"),
    ],
)
def test_a_bad_option_is_named(name, options, error, named):
    with pytest.raises(error, match=named):
        getattr(fastimpl, name)(*SIZES[name], device="cpu", **options)


@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (2.0, TypeError)])
def test_a_bad_size_is_named(size, error):
    with pytest.raises(error, match="out_features"):
        fastimpl.Linear(4, size)


def test_overlap_options_that_are_off_are_accepted():
    assert fastimpl.Linear(4, 4, ub_overlap_rs=False, ub_name=None).in_features == 4


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("inp", "error", "named"),
    [
        ([1.0] * WIDTH, TypeError, "inp.* must be a tensor"),
        (torch.ones(ROWS, WIDTH + 1), ValueError, "inp.* shape"),
        (torch.ones(()), ValueError, "inp.* shape"),
        (torch.ones(ROWS, WIDTH, dtype=torch.int64), TypeError, "dtype of inp"),
        (torch.ones(ROWS, WIDTH).to_sparse(), TypeError, "inp.* dense"),
        (torch.ones(ROWS, WIDTH, device="meta"), ValueError, "inp.* device"),
    ],
)
def test_a_bad_input_is_named(name, inp, error, named):
    with pytest.raises(error, match=named):
        call(build(name), inp)


@pytest.mark.parametrize("name", GEMM_LAYERS)
def test_every_parameter_is_checked_on_every_call(name):
    layer = build(name)
    for key, parameter in layer.named_parameters():
        good = parameter.data
        for bad, error in ((good.half(), TypeError), (good[1:], ValueError)):
            parameter.data = bad
            with pytest.raises(error, match=key):
                call(layer, torch.ones(ROWS, WIDTH))
        parameter.data = good


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"m_splits": [ROWS, 0]}, ValueError),
        ({"m_splits": [ROWS, 1, 0]}, ValueError),
        ({"m_splits": [ROWS + 1, -1, 0]}, ValueError),
        ({"m_splits": ROWS}, TypeError),
        ({"m_splits": torch.tensor([ROWS, 0.0, 0.0])}, TypeError),
        ({"m_splits": torch.tensor([[ROWS], [0], [0]])}, ValueError),
        ({"out": torch.empty(ROWS, WIDTH)}, ValueError),
        ({"out": torch.empty(OUT, ROWS).T}, ValueError),
        ({"out": torch.empty(ROWS, OUT, requires_grad=True)}, ValueError),
        ({"dgrad_out": torch.empty(ROWS, WIDTH, dtype=torch.half)}, ValueError),
        ({"dgrad_out": []}, TypeError),
    ],
)
def test_a_bad_argument_of_grouped_linear_is_named(keywords, error):
    with pytest.raises(error, match=next(iter(keywords))):
        call(build("GroupedLinear"), torch.ones(ROWS, WIDTH), **keywords)


def test_a_result_buffer_may_not_be_the_input():
    x = torch.ones(ROWS, WIDTH)
    with pytest.raises(ValueError, match="dgrad_out must not overlap inp"):
        call(build("GroupedLinear"), x, dgrad_out=x)


def test_tensor_parallelism_needs_its_group():
    with pytest.raises(RuntimeError, match="set_tensor_parallel_group"):
        build("Linear", parallel_mode="column", tp_size=2)(torch.ones(ROWS, WIDTH))


def test_a_layer_on_the_meta_device_says_what_to_do():
    with pytest.raises(ValueError, match="reset_parameters"):
        fastimpl.Linear(WIDTH, OUT, device="meta")(torch.ones(ROWS, WIDTH))
