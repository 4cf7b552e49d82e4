"""`MultiheadAttention` and `TransformerLayer`: fastimpl against the reference, and what both pass through."""

import contextlib
import copy
import inspect

import pytest
import torch
from torch.testing import assert_close

import fastimpl
import refimpl
from tests.both.attention.blocks import ANGLES, CALLS, HEADS, HIDDEN, block, padding, run, totals
from tests.fastimpl.small_layers import assert_same, gemm_weights
from tests.fastimpl.test_costs import TorchCalls, aten
from tests.refimpl.builders import noise

PACKAGES = pytest.mark.parametrize("package", [refimpl, fastimpl], ids=lambda package: package.__name__)


def states(*tokens, seed=0):
    return noise(*tokens, HIDDEN, dtype=torch.float32, seed=seed)


@pytest.mark.parametrize("name", CALLS)
def test_fastimpl_agrees_with_the_reference_and_shares_its_state_dicts(name):
    ours, theirs = block(fastimpl, name, seed=1), block(refimpl, name)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert_close(run(copy.deepcopy(ours), CALLS[name]), run(theirs, CALLS[name]))
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert vars(mine) == vars(other)


@pytest.mark.parametrize("kind", ["MultiheadAttention", "TransformerLayer"])
def test_calls_take_the_same_arguments(kind):
    ours, theirs = (inspect.signature(getattr(package, kind).forward) for package in (fastimpl, refimpl))
    assert [(p.name, p.kind, p.default) for p in ours.parameters.values()] == [
        (p.name, p.kind, p.default) for p in theirs.parameters.values()
    ]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_torch_computes_nothing_for_fastimpl(name, autocast):
    call = CALLS[name]
    dropout = {"hidden_dropout": 0.5, "drop_path_rate": 0.5} if call.kind == "TransformerLayer" else {}
    layer, inputs = block(fastimpl, name, **dropout), [states(*call.tokens).requires_grad_()]
    arguments = dict(call.arguments)
    if call.encoder_tokens is not None:
        inputs.append(arguments.setdefault("encoder_output", states(*call.encoder_tokens).requires_grad_()))
    with fastimpl.runtime.observe_launches(skip=True), TorchCalls() as calls:
        with torch.autocast("cpu", enabled=autocast):
            outputs = torch.utils._pytree.tree_leaves(layer(inputs[0], **arguments))
        torch.autograd.grad(outputs, [*inputs, *layer.parameters()], [torch.empty_like(y) for y in outputs])
    choosing_a_seed_or_a_dtype = {aten.random_, aten._local_scalar_dense, aten.promote_types}
    assert {operation.overloadpacket for operation in calls.work} <= choosing_a_seed_or_a_dtype


@PACKAGES
@pytest.mark.parametrize("name", ["packed", "attention", "cross"])
def test_accumulation_its_first_microbatch_and_delay_reach_every_gemm(package, name):
    expected = run(block(package, name), CALLS[name])
    layer = block(package, name, fuse_wgrad_accumulation=True, delay_wgrad_compute=True)
    for weight in gemm_weights(layer):
        weight.main_grad = torch.full(weight.shape, 7.0)
    for first in (True, False):
        run(layer, CALLS[name], is_first_microbatch=first)
    assert all((weight.main_grad == 7).all() for weight in gemm_weights(layer))
    layer.backward_dw()
    layer.backward_dw()
    for key, parameter in layer.named_parameters():
        assert_close(parameter.main_grad if parameter.ndim == 2 else parameter.grad, 2 * expected[key])


@PACKAGES
def test_recomputation_repeats_dropout_and_fp8(package):
    results = []
    for wrap in (lambda layer, x: layer(x), package.checkpoint):
        layer = block(package, "layer", attention_dropout=0.5, hidden_dropout=0.5, drop_path_rate=0.25)
        x = states(8, 2).requires_grad_()
        torch.manual_seed(0)
        for _ in range(2):
            with package.autocast(recipe=package.DelayedScaling(amax_history_len=2)):
                out = wrap(layer, x)
            out.backward(states(8, 2, seed=1))
        gemms = (layer.self_attention.layernorm_qkv, layer.self_attention.proj, layer.layernorm_mlp)
        assert all(gemm.fp8 for gemm in gemms)
        scales = [gemm.fp8_meta["scaling_fwd"].scale for gemm in gemms]
        results.append([out, x.grad, scales, [p.grad for p in layer.parameters()]])
    assert_same(*results)


class Tracker:
    """Like Megatron's: a second state, which `fork` lends to the default generator."""

    def __init__(self):
        self.state = torch.Generator().manual_seed(1).get_state()

    @contextlib.contextmanager
    def fork(self):
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.state)
            yield
            self.state = torch.get_rng_state()


@PACKAGES
@pytest.mark.parametrize("recomputed", ["core", "layer"])
def test_recomputation_repeats_what_a_tracker_drew(package, recomputed):
    results = []
    for how in (None, recomputed):
        tracker, x = Tracker(), states(6, 2).requires_grad_()
        dropout = {"attention_dropout": 0.5, "hidden_dropout": 0.5}
        layer = block(package, "layer", get_rng_state_tracker=lambda tracker=tracker: tracker, **dropout)
        before = tracker.state
        torch.manual_seed(0)
        out = (
            package.checkpoint(layer, x) if how == "layer" else layer(x, checkpoint_core_attention=bool(how))
        )
        out.backward(states(6, 2, seed=1))
        assert not torch.equal(tracker.state, before)
        results.append([out, x.grad, tracker.state])
    assert_same(*results)


@PACKAGES
@pytest.mark.parametrize("option", ["hidden_dropout", "drop_path_rate"])
def test_dropping_everything_leaves_the_residual_and_only_in_training(package, option):
    layer, x = block(package, "layer", **{option: 1.0}), states(6, 2)
    with torch.no_grad():
        assert torch.equal(layer(x), x)
        assert torch.equal(out := layer.eval()(x), block(package, "layer")(x))
    assert not out.requires_grad


@PACKAGES
def test_a_dropped_path_is_a_whole_slice_and_the_others_are_scaled(package):
    torch.manual_seed(0)
    x = states(12, 3)
    whole, thinned = (block(package, "parallel", drop_path_rate=rate)(x) - x for rate in (0.0, 0.5))
    kept = thinned.flatten(1).any(dim=1)
    assert 0 < kept.sum() < len(kept)
    assert_close(thinned[kept], 2 * whole[kept])


def test_the_reference_can_be_given_its_hidden_masks():
    layer, x = block(refimpl, "layer", hidden_dropout=0.5), states(6, 2)
    with refimpl.record() as recording:
        drawn = layer(x)
    layer.keep_masks = {child: recording[f"{child}.keep"] for child in ("self_attention", "layernorm_mlp")}
    assert torch.equal(layer(x), drawn)


@PACKAGES
def test_a_sequence_after_a_gap_is_rotated_from_its_own_start(package):
    """Angles that are not linear in the position, so that a shift changes the scores."""
    layer, x = block(package, "packed"), states(8)
    gapped = layer(x, rotary_pos_emb=ANGLES, cu_seqlens_q=totals(3, 2), cu_seqlens_q_padded=totals(4, 4))
    assert_close(gapped[4:6], layer(x[4:6], rotary_pos_emb=ANGLES, cu_seqlens_q=totals(2)))


@PACKAGES
@pytest.mark.parametrize("given", [{"attention_mask": padding(6, 6, 2)}, {"cu_seqlens_q": totals(6, 2)}])
def test_padding_that_the_causal_type_does_not_read_draws_a_warning(package, given):
    with pytest.warns(UserWarning, match=next(iter(given))):
        block(package, "layer")(states(6, 2), **given)


@PACKAGES
def test_a_layer_on_the_meta_device_is_initialised_child_by_child(package):
    layer = package.TransformerLayer(HIDDEN, HIDDEN, HEADS, device="meta", softmax_type="learnable")
    with torch.device("cpu"):
        for module in layer.modules():
            getattr(module, "reset_parameters", lambda: None)()
    assert not any(parameter.is_meta for parameter in layer.parameters())


@PACKAGES
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("layer", {"layer_type": "both"}),
        ("layer", {"hidden_dropout": 2}),
        ("layer", {"layernorm_epsilon": -1}),
        ("layer", {"self_attn_mask_type": "casual"}),
        ("layer", {"enc_dec_window_size": 3}),
        ("layer", {"attn_input_format": "hsb"}),
        ("layer", {"fuse_wgrad_accumulation": True}),
        ("layer", {"ub_tp_comm_overlap": True}),
        ("layer", {"misspelt": False}),
        ("layer", {"tp_size": 2}),
        ("parallel", {"output_layernorm": True}),
        ("attention", {"return_layernorm_output": True}),
        ("attention", {"qk_norm_type": "BatchNorm"}),
        ("attention", {"num_gqa_groups": 3}),
        ("attention", {"ub_overlap_ag": True}),
    ],
)
def test_a_bad_option_is_named(package, name, options):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=next(iter(options))):
        block(package, name, **options)


@PACKAGES
@pytest.mark.parametrize("name", ["attention", "layer"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"inference_params": object()},
        {"thd_attention_policies": [{}]},
        {"encoder_output": states(6, 2)},
        {"rotary_pos_emb": (ANGLES,)},
        {"rotary_pos_emb": ANGLES[:5]},
        {"hidden_states": states(6)},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_bad_argument_is_named(package, name, arguments):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=next(iter(arguments))):
        block(package, name)(**{"hidden_states": states(6, 2)} | arguments)
