import copy
import importlib
import pickle
import subprocess
import sys

import pytest
import torch

import conformance
import refimpl
from conformance import subjects
from conformance.errors import UsageError


@pytest.fixture(params=["refimpl", "fastimpl"])
def name(request, monkeypatch):
    for module in list(sys.modules):  # Other tests may have imported the real ones.
        if module.startswith(("transformer_engine", "megatron")):
            monkeypatch.delitem(sys.modules, module)
    with conformance.as_transformer_engine(request.param):
        yield request.param


@pytest.fixture
def te(name):
    return importlib.import_module("transformer_engine").pytorch


@pytest.fixture
def recipes(name):
    return importlib.import_module("transformer_engine.common.recipe")


def step(te, layer, recipe, *args, device="cpu"):
    x = torch.arange(32 * 16.0, device=device).view(32, 16).requires_grad_()
    with te.fp8_autocast(fp8_recipe=recipe):
        y = layer(x, *args)
    y.backward(x.detach() / 7)


def scales(layer):
    slots = (layer.fp8_meta[key] for key in ("scaling_fwd", "scaling_bwd"))
    return [tensor.tolist() for each in slots for tensor in (each.scale, each.amax_history)]


def test_the_layers_are_the_implementations(name, te):
    assert te.Linear is importlib.import_module(name).Linear
    assert te.attention.rope.apply_rotary_pos_emb is importlib.import_module(name).apply_rotary_pos_emb
    assert isinstance(te.GroupedLinear(2, 8, 8, ub_name="fc1"), te.module.base.TransformerEngineBaseModule)


def test_it_is_undone_and_never_comes_too_late():
    script = """
import sys, types, pytest, conformance
with conformance.as_transformer_engine("refimpl"):
    assert "torch" not in sys.modules
    import transformer_engine.pytorch
    conformance.as_transformer_engine("refimpl")
    with pytest.raises(RuntimeError, match="refimpl already stands in"):
        conformance.as_transformer_engine("fastimpl")
assert not any(module.startswith("transformer_engine") for module in sys.modules)
with pytest.raises(ValueError, match="not 'torch'"):
    conformance.as_transformer_engine("torch")
sys.modules["megatron.core"] = types.ModuleType("core")
with pytest.raises(RuntimeError, match="megatron.core is imported already"):
    conformance.as_transformer_engine("refimpl")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_what_is_lacking_raises_by_name(name, te, recipes):
    lacks = f"{name} stands in for Transformer Engine, and has no "
    with pytest.raises(ModuleNotFoundError, match=lacks + "transformer_engine.pytorch.optimizers"):
        importlib.import_module("transformer_engine.pytorch.optimizers")
    with pytest.raises(AttributeError, match=lacks + "transformer_engine.pytorch.ops.SwiGLU"):
        te.ops.SwiGLU()
    for missing in (te.ops.Sequential, te.router.fused_moe_aux_loss, recipes.NVFP4BlockScaling):
        with pytest.raises(NotImplementedError, match=lacks + missing.__name__):
            missing(1)
    for option, value in (("fp8_dpa", True), ("fp8_mha", True), ("override_linear_precision", (0, 0, 1))):
        with pytest.raises(NotImplementedError, match=option):
            recipes.DelayedScaling(**{option: value})
    with pytest.raises(NotImplementedError, match="distribute_saved_activations"):
        te.checkpoint(abs, torch.ones(1), distribute_saved_activations=True)
    with pytest.raises(NotImplementedError, match="ub_overlap_ag"):
        te.Linear(8, 8, ub_name="fc1", ub_overlap_ag=True)


@pytest.mark.parametrize("subject", ["transformer_engine", "transformer_engine_cpu"])
def test_a_stand_in_is_never_checked_under_upstreams_name(name, subject):
    with pytest.raises(UsageError, match=f"{name} stands in"):
        subjects.load(subject)


def test_the_state_manager_tells_of_the_innermost_autocast(te, recipes):
    manager, recipe = te.fp8.FP8GlobalStateManager, recipes.MXFP8BlockScaling()
    with te.fp8_autocast(fp8_recipe=recipe, fp8_group="a group"):
        assert (manager.is_fp8_enabled(), manager.get_fp8_group()) == (True, "a group")
        assert manager.get_fp8_recipe() is recipe
        assert (recipe.mxfp8(), recipe.delayed()) == (True, False)
        with te.fp8_autocast(enabled=False, calibrating=True):
            assert (manager.is_fp8_enabled(), manager.is_fp8_calibration()) == (False, True)
            assert manager.get_fp8_recipe().delayed()
    assert (manager.is_fp8_enabled(), manager.is_fp8_calibration()) == (False, False)


def test_loaded_scales_survive_a_subclass_of_the_recipe(te, recipes):
    recipe = type("Megatrons", (recipes.DelayedScaling,), {})(amax_history_len=4, params_dtype=torch.half)
    trained, resumed = te.Linear(16, 16, device="cpu"), te.Linear(16, 16, device="cpu")
    step(te, trained, recipe)
    resumed.load_state_dict(trained.state_dict())
    for layer in (trained, resumed):
        step(te, layer, recipe)
    assert scales(resumed) == scales(trained)


@pytest.fixture
def experts(te, recipes):
    layer = te.GroupedLinear(2, 16, 16, device="cpu")
    assert not layer.fp8_meta["fp8_checkpoint"]
    step(te, layer, recipes.DelayedScaling(amax_history_len=4), [16, 16])
    return layer


def test_experts_state_is_cut_by_expert_as_megatron_cuts_it(te, experts):
    state = pickle.loads(experts.state_dict()["_extra_state"].numpy().tobytes())
    assert experts.fp8_meta["fp8_checkpoint"]
    assert state["recipe"].amax_history_len == 4
    assert torch.equal(state["scale_fwd"].view(3, -1)[:, 1], experts.fp8_meta["scaling_fwd"].scale[3:])
    resumed = te.GroupedLinear(2, 16, 16, device="cpu")
    resumed.load_state_dict(experts.state_dict())
    assert scales(resumed) == scales(experts) == scales(copy.deepcopy(experts))


def test_experts_load_our_own_format(te):
    ours, resumed = refimpl.GroupedLinear(2, 16, 16, device="cpu"), te.GroupedLinear(2, 16, 16, device="cpu")
    with refimpl.autocast():
        ours(torch.randn(32, 16), [16, 16])
    resumed.load_state_dict(ours.state_dict())
    assert scales(resumed) == scales(ours)


def test_a_pickle_runs_no_code_and_a_damaged_one_changes_nothing(experts, tmp_path):
    class Recipe:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    state, before = experts.state_dict(), scales(experts)
    saved = pickle.loads(state["_extra_state"].numpy().tobytes()) | {"recipe": Recipe()}
    state["_extra_state"] = torch.frombuffer(bytearray(pickle.dumps(saved)), dtype=torch.uint8)
    experts.load_state_dict(state)
    assert not list(tmp_path.iterdir())
    with pytest.raises(RuntimeError, match="damaged pickle"):
        experts.load_state_dict(state | {"_extra_state": state["_extra_state"][:99], "bias0": torch.ones(16)})
    assert scales(experts) == before
    assert not experts.bias0.any()


def test_a_checkpoint_replays_the_trackers_draws_and_leaves_it_as_it_was(te):
    def gradient_and_next_draw(call):
        tracker, x = te.distributed.CudaRNGStatesTracker(), torch.ones(8, device="cuda", requires_grad=True)
        tracker.add("model-parallel-rng", 5)

        def noisy(x):
            with tracker.fork():
                return x * torch.rand(8, device="cuda")

        y = call(noisy, x, get_rng_state_tracker=lambda: tracker)
        between = noisy(1)
        y.sum().backward()
        return [x.grad.tolist(), between.tolist(), noisy(1).tolist()]

    with conformance.simulate():
        plain = gradient_and_next_draw(lambda function, x, **_: function(x))
        assert gradient_and_next_draw(te.checkpoint) == plain
    assert plain[0] != plain[1] != plain[2]


def test_the_output_layers_product_is_added_into_main_grad(name):
    x, dy, main_grad = (
        torch.ones(3, 2, 8).bfloat16(),
        torch.ones(3, 2, 16).bfloat16(),
        torch.full((16, 8), 0.001),
    )
    importlib.import_module("fused_weight_gradient_mlp_cuda").wgrad_gemm_accum_fp32(x, dy, main_grad)
    assert torch.equal(main_grad, torch.full((16, 8), 0.001) + 6)


def test_a_rank_gets_a_chunk_from_each_end_of_each_sequence(name):
    indices = importlib.import_module("transformer_engine_torch").thd_get_partitioned_indices
    assert indices(torch.tensor([0, 4, 4, 12]), 12, 2, 0).tolist() == [0, 3, 4, 5, 10, 11]
    with pytest.raises(ValueError, match="no multiple of 4"):
        indices(torch.tensor([0, 6]), 6, 2, 0)
