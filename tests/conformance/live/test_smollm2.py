"""The SmolLM2 example, on the pretrained model."""

import pytest
import torch

from examples import smollm2

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def load(missing):
    def two_blocks(dtype):
        try:
            return smollm2.load(NAME, 2, dtype)
        except (ImportError, OSError):
            missing(f"transformers, and {NAME} from its hub")

    return two_blocks


def test_its_norms_and_attention_in_bf16(load, capsys):
    assert smollm2.demonstrate(*load(torch.bfloat16), ["*norm", "*.1.self_attn"]), capsys.readouterr().out
    assert capsys.readouterr().out.count(" rounding (") == 9


@pytest.mark.soak
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_layer_with_the_head(load, dtype, capsys):
    assert smollm2.demonstrate(*load(dtype)), capsys.readouterr().out
    assert capsys.readouterr().out.count(" rounding (") == 20
