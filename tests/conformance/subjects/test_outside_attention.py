"""Other people's attention, through the adapter or as a built-in subject."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import conformance
from conformance import subjects
from conformance.cases import parse, plan
from conformance.devices import Device
from conformance.engine import run_case
from conformance.runs import expectations
from tests.peers import peer_folder

CPU, ROOT = Device("cpu"), Path(__file__).parents[3]


def outcome(function, options, **more):
    layers = SimpleNamespace(DotProductAttention=conformance.attention_layer(function, **more))
    record = run_case(
        parse(f"DotProductAttention:dtype-fp32{options}"), subjects.from_module("own", layers), CPU
    )
    return record.outcome, record.message.removeprefix("NotImplementedError: ")


def windowed(q, k, v, causal, scale, window, softcap):
    """In [b, s, h, d]."""
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    distance = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
    left, right = (side if side >= 0 else torch.inf for side in window)
    hidden = (distance < -left) | (distance > (0 if causal else right))
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize(
    "options", ["", ":layout-bshd:groups-1", ":behind-3:softcap-2", ":mask-none:behind-3:ahead-1:scale-0.3"]
)
def test_a_function_gets_the_keywords_that_it_names(options):
    assert outcome(windowed, options, order="bshd") == ("pass", "")


def test_what_a_function_does_not_name_is_unsupported():
    assert outcome(windowed, ":mask-arbitrary", order="bshd") == (
        "unsupported",
        "the function takes no visible",
    )
    assert outcome(windowed, ":dropout-0.5", order="bshd") == ("unsupported", "the function takes no dropout")


def test_a_function_that_ignores_what_it_names_fails():
    def forgetful(q, k, v, causal, scale):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    assert [outcome(forgetful, options)[0] for options in ("", ":scale-0.3")] == ["pass", "fail"]


def test_a_function_that_cannot_be_called_is_refused_at_once():
    with pytest.raises(TypeError, match="needs 'sm_scale'"):
        conformance.attention_layer(lambda q, k, v, sm_scale: q)
    with pytest.raises(ValueError, match="order must be"):
        conformance.attention_layer(windowed, "hdsb")


@pytest.mark.parametrize("level", ["quick", pytest.param("standard", marks=pytest.mark.soak)])
def test_sdpa_conforms_but_for_its_known_failures(level):
    subject, known, outcomes = subjects.load("torch_sdpa"), expectations.load("torch_sdpa"), {}
    for case in (case for case in plan(level) if case.layer == "DotProductAttention" and not case.ranks):
        expectations.apply(known, case, record := run_case(case, subject, CPU))
        outcomes.setdefault(record.outcome, []).append(case.id)
    assert not outcomes.keys() & {"fail", "error"}, outcomes
    assert len(outcomes["pass"]) > 40


@pytest.mark.parametrize(
    "selection",
    ["queries-65 and heads-1 and scores-mask and not keys", pytest.param("", marks=pytest.mark.soak)],
)
def test_a_published_triton_attention_conforms_on_the_pretend_gpu(selection, missing):
    variables = {"LAYER_CONFORMANCE_PEERS": str(peer_folder("fla-core", missing).parent)}
    command = [sys.executable, "-m", "conformance", "simulate", "--", sys.executable, "-m", "pytest"]
    command += ["-p", "no:cacheprovider", Path(__file__).with_name("fla_contract.py"), "-k", selection]
    ended = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert " passed" in ended.stdout
    assert "parallel_attn_bwd_kernel_dkv" in ended.stderr
