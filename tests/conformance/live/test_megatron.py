"""Shadow mode in the Megatron example's GPT."""

import json
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("shadowed_gpt.py")
TENSOR_PARALLEL = "--tensor-parallel 2"
LEFT_OUT = {"other ranks hold a part of its logits", "this first call is yet to fix its align_size"}


@pytest.fixture
def assert_only_faults_are_named(megatron, tmp_path):
    def check(implementation, ranks, *trainings):
        megatron(implementation, ranks, SCRIPT, tmp_path, *trainings)
        for rank in range(ranks):
            found = json.loads((tmp_path / f"{rank}.json").read_text(encoding="utf-8"))
            for training, report in zip(trainings, found, strict=True):
                victims = training.split(" ! ")[1:]
                verdicts = {name: one for name, one in report["verdicts"].items() if "entropy" not in name}
                assert verdicts == dict.fromkeys(verdicts, "rounding") | dict.fromkeys(victims, "bug")
                assert sum(".linear_" in name for name in verdicts) == 8
                assert report["ok"] == (not victims)
                assert {reason for reasons in report["left out"].values() for reason in reasons} <= LEFT_OUT
                assert set(report["skipped"]) <= {"VocabParallelEmbedding", "TopKRouter"}

    return check


def test_fp8_experts_on_two_tensor_parallel_ranks(assert_only_faults_are_named):
    faults = "! output_layer ! decoder.layers.1.self_attention.linear_qkv"
    assert_only_faults_are_named(
        "refimpl", 2, f"--steps 1 --experts 4 --fp8 delayed {TENSOR_PARALLEL} {faults}"
    )


@pytest.mark.soak
@pytest.mark.parametrize(("implementation", "ranks"), [("refimpl", 1), ("refimpl", 2), ("fastimpl", 2)])
def test_every_kind_of_model(assert_only_faults_are_named, implementation, ranks):
    kinds = ["--steps 2", "--steps 1 --experts 4", "--steps 2 --fp8 delayed", "--steps 1 --fp8 mxfp8"]
    if ranks == 2:
        kinds = [f"{kind} {TENSOR_PARALLEL}" for kind in kinds]
        kinds.append("--steps 1 --experts 4 --expert-parallel 2 --fp8 tensorwise")
    faulty = f"{kinds[0]} --no-sequence-parallel --recompute ! decoder.layers.0.mlp.linear_fc2"
    assert_only_faults_are_named(implementation, ranks, *kinds, faulty)


@pytest.mark.soak
def test_megatrons_own_layers_and_a_tied_head(megatron, tmp_path):
    megatron("refimpl", 2, SCRIPT.with_name("megatrons_own_layers.py"), tmp_path)
    correct = {name: ["rounding", True] for name in ("up", "down", "head")}
    faulty = correct | {"down": ["output"], "head": ["weight.grad"]}
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text(encoding="utf-8")) == [correct, faulty] * 2
