"""Where weight gradients go. The tables of MG-1 and MG-2 are written out here, not derived."""

import gc
import weakref

import pytest
import torch

import refimpl
from tests.refimpl.builders import (
    GEMM_LAYERS,
    assert_same,
    build,
    forward,
    gemm_weights,
    integers,
    noise,
    step,
)

ABSENT = object()
X, DY = noise(6, 4), noise(6, 4, seed=1)
VARIANTS = [
    *((kind, {}) for kind in GEMM_LAYERS),
    ("Linear", {"parameters_split": ("q", "k")}),
    ("GroupedLinear", {"single_grouped_weight": True}),
]
every_variant = pytest.mark.parametrize(("kind", "options"), VARIANTS)


def attach(layer, **attributes):
    """Give each GEMM weight a `main_grad` of noise and the attributes, and return copies of the buffers."""
    for seed, weight in enumerate(gemm_weights(layer).values()):
        weight.main_grad = noise(*weight.shape, seed=seed)
        vars(weight).update({name: value for name, value in attributes.items() if value is not ABSENT})
    return main_grads(layer)


def main_grads(layer):
    return {name: weight.main_grad.clone() for name, weight in gemm_weights(layer).items()}


MG_1 = [
    # requires_grad, fusion, overwrite_main_grad, is_first_microbatch, main_grad after, .grad
    (False, False, ABSENT, None, "M", None),
    (False, True, ABSENT, None, "M", None),
    (False, True, True, True, "M", None),
    (True, False, ABSENT, None, "M", "dW"),
    (True, False, True, True, "M", "dW"),
    (True, True, ABSENT, None, "M + dW", None),
    (True, True, ABSENT, False, "M + dW", None),
    (True, True, False, None, "M + dW", None),
    (True, True, False, False, "M + dW", None),
    (True, True, ABSENT, True, "dW", None),
    (True, True, False, True, "dW", None),
    (True, True, True, None, "dW", None),
    (True, True, True, False, "dW", None),
    (True, True, True, True, "dW", None),
]


@every_variant
@pytest.mark.parametrize("delay", [False, True])
def test_mg_1(kind, options, delay):
    plain = step(build(kind, **options), X, DY)
    for row in MG_1:
        trainable, fused, overwrite, first, after, grad = row
        layer = build(kind, fuse_wgrad_accumulation=fused, delay_wgrad_compute=delay, **options)
        before = attach(layer, overwrite_main_grad=overwrite)
        weights = gemm_weights(layer)
        for weight in weights.values():
            weight.requires_grad_(trainable)
        got = step(layer, X, DY, is_first_microbatch=first)
        layer.backward_dw()
        for name, weight in weights.items():
            meaning = {"M": before[name], "dW": plain[name], "M + dW": before[name] + plain[name], None: None}
            assert_same((weight.main_grad, weight.grad), (meaning[after], meaning[grad]))
        others = [name for name in plain if name not in weights]
        assert_same([got[name] for name in others], [plain[name] for name in others])


MG_2 = [
    # the flag before, zero_out_wgrad, the flag after, what autograd gets
    (ABSENT, ABSENT, ABSENT, "None"),
    (ABSENT, True, ABSENT, "None"),
    (False, ABSENT, True, "placeholder"),
    (False, False, True, "placeholder"),
    (True, False, True, "placeholder"),
    (False, True, True, "zeros"),
    (True, True, True, "zeros"),
]


@every_variant
@pytest.mark.parametrize("delay", [False, True])
def test_mg_2(kind, options, delay):
    for flag, zero_out, flag_after, returned in MG_2:
        refimpl.clear_placeholders()
        layer = build(kind, fuse_wgrad_accumulation=True, delay_wgrad_compute=delay, **options)
        attach(layer, grad_added_to_main_grad=flag, zero_out_wgrad=zero_out)
        step(layer, X, DY)
        for weight in gemm_weights(layer).values():
            assert getattr(weight, "grad_added_to_main_grad", ABSENT) is flag_after
            grad = weight.grad
            assert ("None" if grad is None else "placeholder" if grad.any() else "zeros") == returned


@pytest.mark.parametrize(("fused", "trainable"), [(False, True), (True, False)])
def test_the_flag_is_left_alone_unless_main_grad_is_written(fused, trainable):
    layer = build("Linear", fuse_wgrad_accumulation=fused)
    layer.weight.requires_grad_(trainable).grad_added_to_main_grad = False
    step(layer, X, DY)
    assert layer.weight.grad_added_to_main_grad is False


def test_overwriting_never_reads_the_buffer_and_stays_inside_it():
    layer = build("GroupedLinear", fuse_wgrad_accumulation=True)
    flat = torch.full((5, 4, 4), torch.nan, dtype=torch.float64)
    for i, weight in enumerate(gemm_weights(layer).values(), start=1):
        weight.main_grad = flat[i]
    step(layer, X, DY, is_first_microbatch=True)
    assert_same(flat[1:4], torch.stack([DY[:3].T @ X[:3], torch.zeros(4, 4), DY[3:].T @ X[3:]]))
    assert flat[[0, 4]].isnan().all()


def test_what_is_decided_at_forward_and_what_at_backward():
    layer = build("Linear", fuse_wgrad_accumulation=True)
    weight = layer.weight
    weight.main_grad = early = torch.zeros(4, 4, dtype=torch.float64)
    y = layer(X)
    weight.main_grad = late = torch.ones(4, 4, dtype=torch.float64)
    weight.overwrite_main_grad, weight.grad_added_to_main_grad, weight.zero_out_wgrad = True, False, True
    y.backward(DY)
    assert_same((early, late, weight.grad), (0 * late, 1 + DY.T @ X, 0 * late))


def test_get_main_grad_is_asked_once_in_backward():
    layer = build("Linear", fuse_wgrad_accumulation=True)
    buffers = [noise(4, 4)]
    buffer = buffers[0]
    vars(layer.weight).update(__fsdp_param__=False, get_main_grad=buffers.pop)
    y = layer(X)
    assert buffers
    y.backward(DY)
    assert layer.weight.main_grad is buffer
    assert_same(buffer, noise(4, 4) + DY.T @ X)


@pytest.mark.parametrize("buffer_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_fused_gradient_rounds_only_into_the_buffer(buffer_dtype):
    layer = build("Linear", dtype=torch.bfloat16, fuse_wgrad_accumulation=True)
    x, dy, before = (integers(rows, 4, seed=seed, limit=60) for seed, rows in enumerate([64, 64, 4]))
    layer.weight.main_grad = before.to(buffer_dtype)
    step(layer, x.bfloat16(), dy.bfloat16())
    assert_same(layer.weight.main_grad, (before + dy.T @ x).to(buffer_dtype))


@pytest.mark.parametrize(
    ("buffer", "error", "message"),
    [
        (None, AttributeError, "fc1_weight has no main_grad.*fuse_wgrad_accumulation=False"),
        (torch.zeros(16), ValueError, "fc1_weight.main_grad has shape"),
        (torch.zeros(4, 4, dtype=torch.int32), TypeError, "fc1_weight.main_grad has dtype"),
        (torch.zeros(4, 4, device="meta"), ValueError, "fc1_weight.main_grad is on device"),
        (torch.zeros(4, 4).T, ValueError, "fc1_weight.main_grad must be contiguous"),
    ],
)
def test_a_bad_main_grad_is_refused_before_anything_is_written(buffer, error, message):
    layer = build("LayerNormMLP", fuse_wgrad_accumulation=True)
    before = attach(layer, grad_added_to_main_grad=False)
    layer.fc1_weight.main_grad = buffer
    with pytest.raises(error, match=message):
        step(layer, X, DY)
    assert_same(layer.fc2_weight.main_grad, before["fc2_weight"])
    assert not layer.fc2_weight.grad_added_to_main_grad
    assert all(parameter.grad is None for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ((None, None), (1, 1, 1)),
        ((False, True), (0, 1, 1)),
        ((True, True), (0, 1, 0)),
        ((True, False), (0, 1, 0)),
    ],
)
def test_one_weight_used_twice(flags, kept):
    layer = build("Linear", values=integers, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = integers(4, 4, seed=2)
    x, dy = integers(6, 4), integers(6, 4, seed=1)
    middle = layer(x, flags[0])
    layer(middle, flags[1]).backward(dy)
    terms = [integers(4, 4, seed=2), (dy @ layer.weight).T @ x, dy.T @ middle]
    assert_same(layer.weight.main_grad, sum(keep * term for keep, term in zip(kept, terms, strict=True)))


def test_layers_of_one_shape_share_a_placeholder_until_it_is_cleared():
    def placeholder(kind):
        layer = build(kind, fuse_wgrad_accumulation=True)
        attach(layer, grad_added_to_main_grad=False)
        step(layer, X, DY)
        return next(iter(gemm_weights(layer).values())).grad

    grads = [placeholder(kind) for kind in GEMM_LAYERS]
    assert len({grad.data_ptr() for grad in grads}) == 1
    refimpl.clear_placeholders()
    assert placeholder("Linear").data_ptr() != grads[0].data_ptr()


def test_a_tied_weights_real_gradient_survives_other_layers_placeholders():
    tied, zeroed, unzeroed = (build("Linear", fuse_wgrad_accumulation=True) for _ in range(3))
    for layer in (tied, zeroed, unzeroed):
        attach(layer, grad_added_to_main_grad=False, zero_out_wgrad=layer is not unzeroed)
    step(tied, X, DY)
    (3 * tied.weight).sum().backward()
    for layer in (zeroed, unzeroed, unzeroed, tied):
        step(layer, X, DY)
    assert (tied.weight.grad == 3).all()
    assert not zeroed.weight.grad.any()


def test_each_expert_has_its_own_attributes():
    layer = build("GroupedLinear", fuse_wgrad_accumulation=True)
    before = attach(layer, grad_added_to_main_grad=False)
    layer.weight0.requires_grad_(False)
    layer.weight1.overwrite_main_grad = True
    step(layer, X, DY)
    expected = [before["weight0"], 0 * before["weight1"], before["weight2"] + DY[3:].T @ X[3:]]
    assert_same(list(main_grads(layer).values()), expected)
    assert [w.grad_added_to_main_grad for w in gemm_weights(layer).values()] == [False, True, True]


@every_variant
@pytest.mark.parametrize("fused", [False, True])
def test_delayed_gradients_arrive_oldest_first_and_accumulate(kind, options, fused):
    now, later = (
        build(kind, fuse_wgrad_accumulation=fused, delay_wgrad_compute=delay, **options)
        for delay in (False, True)
    )

    def snapshot(layer):
        return main_grads(layer) if fused else [w.grad.clone() for w in gemm_weights(layer).values()]

    attach(now)
    before = attach(later)
    expected, seen = [], []
    later.register_wgrad_accumulation_and_reduce_hooks(lambda: seen.append(snapshot(later)))
    for seed in (2, 3):
        step(now, noise(6, 4, seed=seed), DY)
        step(later, noise(6, 4, seed=seed), DY)
        expected.append(snapshot(now))
    assert_same(main_grads(later), before)
    assert all(weight.grad is None for weight in gemm_weights(later).values())
    for _ in range(3):
        later.backward_dw()
    assert_same(seen, expected)
    assert_same([p.grad for p in later.parameters()], [p.grad for p in now.parameters()])


def test_a_delayed_gradient_goes_to_the_buffer_of_its_backward():
    layer = build("Linear", fuse_wgrad_accumulation=True, delay_wgrad_compute=True)
    layer.weight.main_grad = early = torch.zeros(4, 4, dtype=torch.float64)
    step(layer, X, DY)
    layer.weight.main_grad = late = torch.zeros(4, 4, dtype=torch.float64)
    layer.backward_dw()
    assert_same((early, late), (DY.T @ X, 0 * late))
    assert layer.weight.skip_backward_post_hook
    assert layer.bias.skip_backward_post_hook


@every_variant
def test_backward_frees_what_forward_saved(kind, options):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    alive = weakref.WeakSet()
    layer = build(kind, **options)
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        y = forward(layer, X.clone().requires_grad_())
    assert alive
    gc.disable()
    try:
        y.backward(DY)
        assert not alive
    finally:
        gc.enable()
