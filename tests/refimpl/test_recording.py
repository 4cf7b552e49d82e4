import pytest
import torch

import refimpl
from tests.refimpl.builders import LAYERS, assert_same, build, noise, step

X, DY = noise(6, 4, dtype=torch.bfloat16), noise(6, 4, dtype=torch.bfloat16, seed=1)


@pytest.mark.parametrize("kind", LAYERS)
def test_recording_changes_nothing_and_has_every_gradient(kind):
    with refimpl.record() as recording:
        got = step(build(kind, dtype=torch.bfloat16), X, DY)
    assert_same(got, step(build(kind, dtype=torch.bfloat16), X, DY))
    names = ["input", "output", "input.grad", "output.grad"]
    assert_same([recording[name] for name in names], [X, got["y"], got["dx"], DY])
    forward, backward = ({e.name for e in recording if e.phase == phase} for phase in ("forward", "backward"))
    assert backward == {f"{name}.grad" for name in forward}


@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_stages_of_an_mlp(checkpoint):
    layer = build("LayerNormMLP", dtype=torch.bfloat16, activation="relu", checkpoint=checkpoint)
    with refimpl.record() as recording:
        step(layer, X, DY)
    assert len(recording.values("act_out")) == 1
    assert_same(recording["fc1_out"], (recording["fc1.product"] + layer.fc1_bias.float()).bfloat16())
    assert_same(recording["act_out"], recording["fc1_out"].relu())
    assert_same(recording["fc2_weight.grad"], DY.float().T @ recording["act_out"].float())


def test_calls_are_told_apart_and_backward_may_come_later():
    first, second = build("Linear"), build("Linear")
    x = noise(6, 4).requires_grad_()
    with refimpl.record() as recording:
        y = second(first(x))
    first(x).sum().backward()
    y.sum().backward()
    seen = [(e.layer, e.call) for e in recording if e.name in ("input", "input.grad")]
    assert seen == [(first, 0), (second, 1), (second, 1), (first, 0)]
    assert_same(recording.values("output", second), [y])
    with pytest.raises(KeyError, match="product"):
        recording["ln_out"]


def test_only_the_names_that_contain_a_text_are_kept():
    layer = refimpl.Linear(4, 4)
    with refimpl.record("prod") as few, refimpl.record() as everything:
        layer(torch.ones(2, 4)).sum().backward()
    assert few.names() == ["gemm.product", "gemm.product.grad"]
    assert {"input", "gemm.product", "output.grad"} < set(everything.names())
