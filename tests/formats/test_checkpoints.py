"""Checkpoints with FP8 state go through safetensors, and those that version 1 wrote still open."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save

import fastimpl
import refimpl

# A Linear(16, 16) with a stored weight, after one step of delayed scaling on inputs of 3. Never rewrite it.
VERSION_1 = Path(__file__).parent / "version1" / "fp8_checkpoint.safetensors"

both = pytest.mark.parametrize("te", [refimpl, fastimpl], ids=lambda te: te.__name__)


def new_layer(te):
    with te.quantized_model_init(recipe=te.DelayedScaling(amax_history_len=2)):
        return te.Linear(16, 16, device="cpu")


@both
def test_version_1_opens_whole(te):
    layer, stored = new_layer(te), load_file(VERSION_1)
    layer.load_state_dict(stored)
    assert layer.fp8_meta["scaling_fwd"].scale[0] == torch.tensor(448.0) / 3
    again = load(save(layer.state_dict()))
    assert again.keys() == stored.keys()
    assert all(torch.equal(again[key], stored[key]) for key in stored)


@both
def test_an_entry_that_is_cut_short_is_refused(te):
    layer, stored = new_layer(te), load_file(VERSION_1)
    entry = stored["_extra_state"]
    for length in range(1, len(entry), 7):
        with pytest.raises(RuntimeError, match="_extra_state is damaged"):
            layer.load_state_dict(stored | {"_extra_state": entry[:length]})
