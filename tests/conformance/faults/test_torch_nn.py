"""What the suite reports on torch.nn is torch's doing: each cause is shown without the suite."""

import json
import subprocess
import sys

import torch
import torch.nn.functional as F


def test_shipped_expectations_cover_exactly_what_fails(tmp_path):
    command = [sys.executable, "-m", "conformance", "run", "torch_nn", "--devices", "cpu"]
    selection = ["-k", "layer-LayerNorm or layer-RMSNorm or (layer-Linear and fused-false and recipe-none)"]
    run = [*command, *selection, "--expect", "torch_nn", "--out", str(tmp_path)]
    result = subprocess.run(run, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    records = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert {record["layer"] for record in records if record.get("outcome") == "known"} == {"LayerNorm"}


def test_16_bit_layer_norm_rounds_its_statistics():
    x = torch.tensor([[256.0, 258.0] * 8], dtype=torch.bfloat16)
    gamma = torch.ones(16, dtype=torch.bfloat16, requires_grad=True)
    y, mean, _ = torch.native_layer_norm(x, [16], gamma, None, 0.0)
    y.sum().backward()
    assert y[0, :2].tolist() == [-1, 1]
    assert mean.item() == 256  # not 257
    assert gamma.grad[:2].tolist() == [0, 2]  # not [-1, 1]


def test_16_bit_layer_norm_sums_in_16_bits():
    gamma, beta = (torch.ones(16, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    F.layer_norm(torch.ones(4096, 16, dtype=torch.bfloat16), [16], gamma, beta).sum().backward()
    assert beta.grad.tolist() == [256] * 16  # not 4096: in bf16, 256 + 1 is 256


def test_one_element_gives_gamma_a_gradient():
    gamma = torch.ones(1, requires_grad=True)
    F.layer_norm(torch.tensor([[1e6]]), [1], gamma).sum().backward()
    assert gamma.grad.item() != 0


def test_one_16_bit_element_does_not_give_beta():
    x = torch.arange(1, 65).bfloat16()[:, None] * 2**20
    assert F.layer_norm(x, [1]).any()
