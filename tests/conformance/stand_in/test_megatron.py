"""The example's GPT, unchanged, under `conformance simulate`."""

import json
from pathlib import Path

import pytest

TRAININGS = Path(__file__).with_name("trainings.py")
BF16_ULP = 2**-5  # of a loss between 4 and 8
FP8_EXPERTS = "--fp8 delayed --experts 4"


@pytest.fixture(scope="module")
def train(megatron):
    def run(implementation, ranks, *trainings, compiling=False):
        done = megatron(implementation, ranks, TRAININGS, *trainings, compiling=compiling)
        assert (f"{implementation} stood in for Transformer Engine" in done.stderr) == bool(implementation)
        assert ("gemm_" in done.stderr) == (implementation == "fastimpl")
        return json.loads(done.stdout.splitlines()[-1])

    return run


def assert_follow(losses, expected):
    """A step takes off a fifth, and the losses are means of 128 that are each rounded to bf16."""
    for ours, theirs in zip(losses, expected, strict=True):
        assert ours == pytest.approx(theirs, abs=BF16_ULP / 4)
        assert ours[-1] < ours[0] - 4 * BF16_ULP


def resuming(options, folder, steps):
    return [
        f"{options} --steps {steps}",
        f"{options} --steps {steps - 2} --save {folder}",
        f"{options} --steps {steps} --load {folder}",
    ]


def test_the_references_losses_follow_those_of_upstreams_layers(train):
    trainings = ("--steps 3", "--steps 3 --experts 4")
    assert_follow(train("refimpl", 1, *trainings), train(None, 1, *trainings))


def test_fp8_experts_on_two_ranks_of_the_kernels_resume_bit_for_bit(train, tmp_path):
    whole, before, after = train("fastimpl", 2, *resuming(f"{FP8_EXPERTS} --expert-parallel 2", tmp_path, 3))
    assert before + after == whole
    assert whole[-1] < whole[0] - 4 * BF16_ULP


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [1, 2])
def test_both_implementations_train_every_kind_of_model(train, ranks):
    kinds = ["", "--experts 4", FP8_EXPERTS, "--fp8 tensorwise", "--fp8 blockwise --recompute", "--fp8 mxfp8"]
    if ranks == 2:
        kinds += ["--tensor-parallel 2", "--context-parallel 2", "--experts 4 --expert-parallel 2"]
    assert_follow(*(train(name, ranks, *kinds, compiling=True) for name in ("fastimpl", "refimpl")))


@pytest.mark.soak
@pytest.mark.parametrize("options", ["--tensor-parallel 2", "--fp8 tensorwise --experts 4", FP8_EXPERTS])
def test_the_reference_resumes_bit_for_bit(train, options, tmp_path):
    whole, before, after = train("refimpl", 2, *resuming(options, tmp_path, 4))
    assert before + after == whole
