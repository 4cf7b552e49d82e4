"""Transformer Engine's real layers: what the suite finds in them, and where the reference agrees."""

import importlib
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from conformance import subjects
from conformance.errors import UsageError
from conformance.runs import expectations
from tests.both.attention.blocks import CALLS
from tests.conformance.runner.harness import ROOT, case_options, finish, start
from tests.peers import peer_folder
from tests.refimpl.builders import GEMM_LAYERS, LAYERS

PAGE = ROOT / "docs/reference/upstream-faults.md"
FAULTS = {
    "BUG-1": ("Linear:frozen-weight", "GRAD-1"),
    "BUG-2": ("Linear:data-integers:delay-each:micro-2", "DW-3"),
    "BUG-3": ("Linear:pieces-equal:delay-each", "VAL-3"),
    "BUG-4": ("Linear:pieces-equal:fused", "RUN-1"),
    "BUG-5": ("GroupedLinear:frozen-first", "GRAD-1"),
    "BUG-7": ("LayerNormMLP:norm-RMSNorm:frozen-input+gamma", "RUN-1"),
    "BUG-8": ("LayerNormLinear:ln_out-gathered", "VAL-2"),
    "BUG-15": ("Linear:data-integers:fused:flags-zero:micro-2:embedding-apart", "MG-8"),
    "BUG-16": ("Linear:delay-each:frozen-bias", "GRAD-2"),
    "BUG-17": ("Linear:delay-each:made-copied", "RUN-1"),
    "BUG-18": ("Linear:bias-returned:recompute-reentrant", "API-8"),
    "BUG-19": ("LayerNormLinear:dims-3:dy-transposed:ln_out-on", "RUN-1"),
    "BUG-20": ("LayerNormMLP:delay-each:frozen-first", "RUN-1"),
    "BUG-21": ("GroupedLinear:splits_as-tensor:single-weight:steps-2:update-rebound", "VAL-1"),
    "BUG-22": ("GroupedLinear:splits_as-tensor:single-weight:made-copied", "RUN-1"),
    "BUG-23": ("GroupedLinear:autocast-on:bias-returned:splits_as-tensor:single-both", "API-11"),
    "BUG-26": ("DotProductAttention:queries-130:keys-63:heads-1:mask-bottom_right:scores-mask", "ATT-6"),
    "BUG-27": ("DotProductAttention:queries-256:keys-2:heads-1:scores-mask", "ATT-6"),
    "BUG-28": (
        "DotProductAttention:dtype-fp32:queries-9+20:keys-30+21:mask-none:padding-mask:behind-40:ahead-40"
        ":score_bias-alibi",
        "ATT-7",
    ),
    "BUG-29": ("DotProductAttention:dtype-fp32:queries-70:heads-1:scores-negative", "ATT-7"),
    "BUG-30": ("DotProductAttention:dtype-fp32:micro-2:score_bias-slopes:layer_number-2", "ATT-7"),
    "BUG-31": ("DotProductAttention:layout-bshd:queries-24+7:mask-none:padding-offsets:poison", "ATT-9"),
    "BUG-32": ("RotaryPositionEmbedding:width-8:made-converted:positions-260", "ROPE-1"),
    "BUG-33": ("DotProductAttention:queries-0", "RUN-1"),
    "BUG-34": ("DotProductAttention:x-offset", "RUN-1"),
    "BUG-40": ("TransformerLayer:width-8:evaluate-no_grad", "TL-6"),
    "BUG-41": ("MultiheadAttention:width-8:layout-thd:gap-1:rope-whole:unhinted", "TL-4"),
    "BUG-42": ("TransformerLayer:width-8:drop_path-1", "TL-2"),
    "BUG-43": (
        "MultiheadAttention:dtype-fp32:width-8:ranks-2:parallel-both:queries-8+8:heads-2:qk_norm-RMSNorm",
        "TL-7",
    ),
    "BUG-44": (
        "MultiheadAttention:dtype-fp32:width-8:ranks-2:parallel-both:late_group:queries-8+8:heads-2",
        "RUN-1",
    ),
}
ATTENTION = (
    "DotProductAttention",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "apply_rotary_pos_emb",
)
TRITON_FAULTS = {"BUG-50", "BUG-51"}  # test_transformer_engine_triton.py meets these
BEYOND_QUICK = {"BUG-33", "BUG-34", "BUG-42", "BUG-43", "BUG-44"}
FP8_FAULTS = {"BUG-24", "BUG-25"}  # the subject has no FP8, so only their reproducers show them


@pytest.fixture(scope="module")
def peers(missing):
    """The setting that chooses the pinned release, whatever else is installed."""
    return {"LAYER_CONFORMANCE_PEERS": str(peer_folder("transformer-engine", missing).parent)}


def run(folder, peers, *arguments):
    arguments = ("run", "transformer_engine_cpu", "--workers", 1, "--out", folder / "out", *arguments)
    process = start("conformance", folder, *arguments, env=peers)
    return finish(process, folder / "out", patience=3600)


def bug(reason):
    return reason.partition(":")[0]


def test_the_quick_level_passes_with_the_known_failures_and_meets_each(tmp_path, peers):
    ended = run(tmp_path, peers, "--expect", "transformer_engine")
    assert ended.status == 0, ended.out + ended.err
    header, records = ended.run.header, ended.run.records
    assert "control flow on stand-in kernels" in header.note
    met = {(name, clause) for record in records for name in record.expected for clause in record.clauses}
    found = {bug(e.reason) for e in header.expectations if (e.name, e.clause) in met}
    assert found == set(FAULTS) - BEYOND_QUICK
    assert {record.layer for record in records if record.outcome == "pass"} == {*LAYERS, *ATTENTION}


@pytest.mark.soak
def test_the_standard_level_passes_with_them_too(tmp_path, peers):
    ended = run(tmp_path, peers, "--expect", "transformer_engine", "--level", "standard")
    assert ended.status == 0, ended.out + ended.err


def test_each_fault_is_reported_without_them(tmp_path, peers):
    ended = run(tmp_path, peers, *case_options(case for case, _ in FAULTS.values()))
    assert ended.status == 1
    broken = {(record.case, clause) for record in ended.run.records for clause in record.clauses}
    assert broken >= set(FAULTS.values())


def test_every_known_failure_has_its_reproducer():
    """The manual's own test runs them."""
    known = {bug(entry.reason) for entry in expectations.load("transformer_engine") if not entry.devices}
    assert (
        known
        == set(re.findall(r"^### (BUG-\d+)", PAGE.read_text(), re.MULTILINE))
        == {*FAULTS, *FP8_FAULTS, *TRITON_FAULTS}
    )


def test_it_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYER_CONFORMANCE_PEERS", str(tmp_path))
    monkeypatch.setitem(sys.modules, "transformer_engine", None)
    with pytest.raises(UsageError, match="make peers"):
        subjects.load("transformer_engine_cpu")


def call(environment, module, check, *arguments):
    os.environ.update(environment)
    return getattr(importlib.import_module(f"tests.conformance.subjects.{module}"), check)(*arguments)


@pytest.fixture(scope="module")
def beside_upstream(peers):
    """Runs a function of `beside_upstream.py` in another process, since the subject patches imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def check(*arguments, module="beside_upstream"):
            return process.submit(call, peers, module, *arguments).result(timeout=600)

        yield check


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in LAYERS),
        ("Linear", {"parameters_split": {"q": 12, "k": 4}}),
        ("LayerNormLinear", {"normalization": "RMSNorm", "bias": False}),
        ("LayerNormMLP", {"activation": "swiglu"}),
        ("GroupedLinear", {"single_grouped_weight": True}),
        ("GroupedLinear", {"single_grouped_weight": True, "single_grouped_bias": True}),
    ],
)
def test_state_dicts_load_between_all_three(beside_upstream, kind, options):
    beside_upstream("state_dicts_load_every_way", kind, options)


def test_positional_arguments_and_defaults_are_its_own(beside_upstream):
    beside_upstream("positional_arguments_agree")


@pytest.mark.parametrize(
    ("algorithm", "margin", "length"), [("max", 0, 3), ("most_recent", 0, 3), ("max", 2, 1)]
)
def test_the_reference_updates_scales_as_its_python_update_does(beside_upstream, algorithm, margin, length):
    beside_upstream("scale_update_agrees", algorithm, margin, length)


@pytest.mark.parametrize("kind", GEMM_LAYERS)
@pytest.mark.parametrize(
    ("recipe", "options"), [("DelayedScaling", {"amax_history_len": 3}), ("Float8CurrentScaling", {})]
)
def test_the_reference_follows_its_fp8_control_flow(beside_upstream, kind, recipe, options):
    beside_upstream("fp8_control_flow_agrees", kind, recipe, options)


@pytest.mark.parametrize("check", ["arguments_agree", "attention_agrees", "rope_agrees"])
def test_the_reference_follows_its_attention_where_that_is_right(beside_upstream, check):
    beside_upstream(check, module="attention_beside_upstream")


@pytest.mark.parametrize("name", CALLS)
def test_the_reference_follows_its_block_and_shares_its_state_dicts(beside_upstream, name):
    beside_upstream("block_agrees", name, module="attention_beside_upstream")
