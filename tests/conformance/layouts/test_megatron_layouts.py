"""Megatron-Core's GPT on one rank and on two."""

from pathlib import Path

import pytest

from conformance.layouts.comparison import compare

STEPS = Path(__file__).with_name("megatron_steps.py")
MODELS = {"dense": "", "experts": "--experts 4", "fp8": "--fp8 tensorwise"}
MODELS["ungrouped"] = "--experts 4 --no-grouped-gemm"
TENSOR, SEQUENCE = "--tensor-parallel 2 --no-sequence-parallel", "--tensor-parallel 2"
CONTEXT, EXPERT, DATA = "--context-parallel 2", "--expert-parallel 2", ""
LAYOUTS = [("dense", TENSOR), ("dense", SEQUENCE), ("dense", CONTEXT), ("experts", EXPERT), ("dense", DATA)]
FURTHER_LAYOUTS = [("experts", SEQUENCE), ("experts", f"{EXPERT} --distributed-optimizer"), ("fp8", SEQUENCE)]
LAYER = "decoder.layers."
FAULTS = {
    "unmarked-norm": ("dense", SEQUENCE, LAYER + "1.mlp.linear_fc1", "their sum is right"),
    "unmarked-router": ("experts", SEQUENCE, LAYER + "0.mlp.router", "differs between replicas"),
    "unreduced-input-gradient": ("dense", TENSOR, LAYER + "1.mlp.linear_fc1", "differs between replicas"),
    "unreduced-output": ("dense", TENSOR, LAYER + "0.self_attention.linear_proj", "differs by"),
    "unreduced-logits-gradient": ("dense", TENSOR, "output_layer", "differs by"),
    "overwritten-accumulator": ("dense", DATA, LAYER + "1.self_attention.linear_proj", "differs by"),
    "lost-keys": ("dense", CONTEXT, LAYER + "1.self_attention.core_attention", "differs by"),
    "restarted-positions": ("dense", CONTEXT, "rotary_pos_emb", "differs by"),
    "halved-experts": ("experts", EXPERT, LAYER + "1.mlp.experts.linear_fc2", "half as large"),
    "unreduced-buffer": ("dense", DATA, LAYER + "0.mlp.linear_fc2", "their mean is right"),
    "swapped-shards": ("dense", SEQUENCE, LAYER + "0.self_attention.linear_qkv", "differs by"),
}


@pytest.fixture
def compared(megatron, tmp_path):
    def run(jobs):
        """Each is (model, layout, seed, fault)."""
        alone = {f"{model}{seed}|{MODELS[model]}|{seed}|" for model, _, seed, _ in jobs}
        megatron("refimpl", 1, STEPS, tmp_path, *alone)
        spread = [
            f"{n}|{MODELS[model]} {layout}|{seed}|{fault}"
            for n, (model, layout, seed, fault) in enumerate(jobs)
        ]
        megatron("refimpl", 2, STEPS, tmp_path, *spread)
        return [compare(tmp_path / f"{job[0]}{job[2]}", tmp_path / str(n)) for n, job in enumerate(jobs)]

    return run


def assert_named(comparison, fault):
    assert not comparison.agrees
    assert comparison.culprit.module == FAULTS[fault][2], fault
    assert FAULTS[fault][3] in comparison.culprit.look, fault


def test_sequence_parallel_experts_agree_with_one_rank_until_a_mark_is_lost(compared):
    right, wrong = compared([("experts", SEQUENCE, 0, fault) for fault in ("", "unmarked-router")])
    assert right.agrees
    assert not right.loose
    assert_named(wrong, "unmarked-router")


@pytest.mark.soak
def test_no_false_alarm_in_any_layout(compared):
    jobs = [(*layout, seed, "") for layout in LAYOUTS for seed in range(10)]
    jobs += [(*layout, 0, "") for layout in FURTHER_LAYOUTS]
    results = dict(zip(jobs, compared(jobs), strict=True))
    assert [job for job, comparison in results.items() if comparison.differing] == []
    # FP8's rounding is too coarse for most of so small a model's gradients, and the verdict must say so.
    assert [job for job, comparison in results.items() if not comparison.agrees] == [("fp8", SEQUENCE, 0, "")]


@pytest.mark.soak
def test_experts_that_are_not_grouped_are_joined_too(compared):
    assert all(
        each.agrees for each in compared([("ungrouped", layout, 0, "") for layout in (SEQUENCE, EXPERT)])
    )


@pytest.mark.soak
def test_each_fault_is_put_down_to_its_module(compared):
    for fault, comparison in zip(FAULTS, compared([(*FAULTS[f][:2], 0, f) for f in FAULTS]), strict=True):
        assert_named(comparison, fault)
