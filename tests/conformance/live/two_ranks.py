"""One of two ranks. It shadows tensor-parallel layers, and prints what it found in each scene as JSON."""

import json
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import conformance
import fastimpl
import refimpl
from conformance import subjects
from conformance.live import links, watcher
from refimpl.sharding import tensor_parallel

WIDTH, BF16 = 32, torch.bfloat16


class Model(nn.Module):
    def __init__(self, layers, sequence, dtype=BF16, **options):
        super().__init__()
        group = dist.group.WORLD
        options |= {"tp_group": group, "tp_size": 2, "sequence_parallel": sequence}
        options |= {"params_dtype": dtype, "device": "cpu"}
        self.sequence, self.dtype = sequence, dtype
        self.qkv = layers.LayerNormLinear(
            WIDTH, 2 * WIDTH, parallel_mode="column", return_layernorm_output=True, **options
        )
        self.proj = layers.Linear(2 * WIDTH, WIDTH, parallel_mode="row", **options)
        self.mlp = layers.LayerNormMLP(
            WIDTH, 4 * WIDTH, activation="swiglu", set_parallel_mode=True, **options
        )
        self.head = layers.Linear(WIDTH, 2 * WIDTH, parallel_mode="column", **options)
        self.experts = layers.GroupedLinear(2, 2 * WIDTH, WIDTH, bias=False, parallel_mode="row", **options)
        for name, parameter in self.named_parameters():
            replicated = "layer_norm" in name or name in ("proj.bias", "mlp.fc2_bias")
            torch.manual_seed(len(name) + (0 if replicated else 100 * dist.get_rank()))
            parameter.data.copy_(torch.randn(parameter.shape) / 4)
            if options.get("fuse_wgrad_accumulation"):
                parameter.main_grad = torch.ones(parameter.shape)

    def forward(self, x):
        qkv, ln_out = self.qkv(x)
        return self.experts(self.head(self.mlp(self.proj(qkv) + ln_out)).flatten(0, 1), [32, 32])


def train(model, layers=refimpl, recipe=None):
    """Returns every gradient. A second step has the FP8 scales that the first has left."""
    model.zero_grad()
    for step in range(1 if recipe is None else 2):
        torch.manual_seed(step)
        x = torch.randn(32, 2, WIDTH).to(model.dtype)
        x = (x.chunk(2)[dist.get_rank()] if model.sequence else x).requires_grad_()
        with layers.autocast(recipe=recipe) if recipe else nullcontext():
            out = model(x)
        out.backward(torch.randn_like(out))
        for layer in model.children():
            layer.backward_dw()
    return [x.grad, *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]


def shadowed(model, *args, out=None, **options):
    with conformance.shadow(model, out=out, **options) as report:
        grads = train(model, *args)
    lines = {
        name: [
            layer.verdict,
            *(f.tensor for f in getattr(layer.divergence, "findings", [])),
            *layer.not_judged,
        ]
        for name, layer in report.layers.items()
    }
    return lines, grads


def sound_scenes(layers, full):
    fused = {"fuse_wgrad_accumulation": True, "delay_wgrad_compute": True}
    yield "replicated", shadowed(Model(layers, False), layers)[0]
    yield "sequence", shadowed(Model(layers, True, **fused), layers)[0]
    yield "in chunks", shadowed(Model(layers, True), layers, memory=3_100_000)[0]
    if full:
        yield "fp32", shadowed(Model(layers, True, torch.float32), layers)[0]
        for recipe in (layers.DelayedScaling, layers.Float8CurrentScaling, layers.MXFP8BlockScaling):
            with layers.quantized_model_init(recipe is layers.MXFP8BlockScaling, recipe()):
                model = Model(layers, True)
            yield recipe.__name__, shadowed(model, layers, recipe())[0]


def scenes_with_trouble(folder):
    """Whatever happens to one rank, the step ends, with the gradients that it has without shadow mode."""
    second = dist.get_rank() == 1

    def unchanged(model, **options):
        lines, grads = shadowed(model, **options)
        assert all(map(torch.equal, grads, train(model)))
        return lines

    with mock.patch.object(tensor_parallel, "all_reduce", tensor_parallel.identity):
        yield "no sum", unchanged(Model(refimpl, False), out=folder / "no sum")
    with mock.patch.object(tensor_parallel, "reduce_scatter", lambda x, g: 2 * x.chunk(2)[second]):
        yield "no scatter", unchanged(Model(refimpl, True), out=folder / "no scatter")

    model = Model(refimpl, True)
    if second:
        model.proj.forward = lambda x, forward=model.proj.forward: forward(x) + 1
    yield "one rank diverges", unchanged(model)

    model = Model(refimpl, True)
    with mock.patch.object(watcher, "judge", side_effect=MemoryError) if second else nullcontext():
        yield "one rank raises", unchanged(model, layers="mlp")
    with mock.patch.object(links, "PATIENCE", timedelta(seconds=1)):
        yield "other layers", unchanged(model, layers="proj" if second else "mlp")
        yield "one rank alone", unchanged(model, layers="mlp", steps=[] if second else None)
    yield "together again", unchanged(model, layers="mlp")


def swapped(sequence):
    """Whether each gradient of the kernels' model, once swapped, has the bits of the reference's."""
    model = Model(fastimpl, sequence)
    assert len(conformance.to_reference(model)) == 5
    return list(map(torch.equal, train(model), train(Model(refimpl, sequence))))


if __name__ == "__main__":
    rank, folder, *names = sys.argv[1:]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), 2, int(rank))
    found = {}
    for name in names:
        if name == "swapped":
            found[name] = swapped(False) + swapped(True)
        elif name == "trouble":
            found[name] = dict(scenes_with_trouble(Path(folder)))
        else:
            subject = subjects.load(name.removesuffix("+"))
            with subject.context():
                found[name] = dict(sound_scenes(subject.module, name.endswith("+")))
    print(json.dumps(found))
    dist.destroy_process_group()
