"""A small launch of each kernel, to compare with the simulator and for compute-sanitizer.

Sizes are ragged and span several tiles. Inputs are made on the CPU, so that every device gets the same bits.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from conformance.bench.inputs import RECIPES, quantizer_for
from conformance.gpu_check import attention_sample
from fastimpl.kernels import (
    activation,
    bias_grad,
    cross_entropy,
    elementwise,
    flat,
    gemm,
    l2norm,
    norm,
    permutation,
    quantize,
    row_map,
    tuning,
)
from fastimpl.kernels.attention import wgmma, zigzag
from fastimpl.kernels.gemm import fp8 as gemm_fp8
from fastimpl.kernels.gemm import pipeline
from fastimpl.kernels.groups import Splits
from fastimpl.runtime import targets

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SIZES = (130, 0, 37, 273)
_DENSE_SHAPES = ((200, 328, 264), (33, 75, 19), (4400, 64, 72))
_EXACT_ACTIVATION = "sreglu"

Run = Callable[[torch.device], Sequence[Tensor | None]]


class Item(NamedTuple):
    name: str
    run: Run
    family: str  # of kernels; each is sanitized in a process of its own
    tensor_cores: bool = False  # whose rounding differs between generations
    approximate: bool = False  # ex2 and rcp, whose last bits the simulator does not promise
    kernels: str = ""  # tells apart those of a family that are given up separately


@contextlib.contextmanager
def few_sms() -> Iterator[None]:
    """Plans a GPU's launches for as few SMs as the simulator has, which changes no result.

    With 132 to fill, a small problem gets only narrow tiles, and no persistent block takes a second turn.
    """
    real, sms = targets.gpu_target, targets.simulated_target().sms
    with mock.patch.object(targets, "gpu_target", lambda index: dataclasses.replace(real(index), sms=sms)):
        yield


def items() -> Iterator[Item]:
    for name, dtype in _DTYPES.items():
        for rows, width in ((300, 72), (45, 1031), (80, 4096), (3, 65536)):
            yield Item(f"norms {rows} x {width}, {name}", partial(_norms, dtype, rows, width), "norms")
        for kind in (_EXACT_ACTIVATION, "gelu", "clamped_swiglu"):
            passes = partial(_activation, dtype, kind)
            yield Item(f"{kind}, {name}", passes, "activations", approximate=kind != _EXACT_ACTIVATION)
        yield Item(f"L2 normalisation, {name}", partial(_l2_norm, dtype), "norms")
        yield Item(f"copies and bias gradient, {name}", partial(_copies, dtype), "copies")
        yield Item(f"flat parameters, {name}", partial(_flat_parameters, dtype), "flat")
        yield Item(f"fused FP8 cast and scale update, {name}", partial(_fused_cast, dtype), "scales")
        yield Item(f"routing to experts, {name}", partial(_routing, dtype), "routing")
        yield Item(
            f"cross-entropy, {name}", partial(_cross_entropy, dtype), "cross-entropy", approximate=True
        )
    yield Item("the order of context parallelism", _reordered, "copies")
    for recipe in RECIPES:
        yield Item(f"FP8 casts, {recipe}", partial(_casts, recipe), "casts")
    yield from _gemm_items()
    yield from _fp8_gemm_items()
    yield from _attention_items()


def _gemm_items() -> Iterator[Item]:
    for name, dtype in _DTYPES.items():
        for path in ("",) if dtype is torch.float32 else ("", "mma"):
            label, cores = f"{name}{path and ', mma.sync'}", dtype is not torch.float32
            family = (path or "wgmma") if cores else "fp32"
            dense = [partial(_dense, dtype, path, shape) for shape in _DENSE_SHAPES]
            for shape, run in zip(_DENSE_SHAPES, dense, strict=True):
                yield Item(f"GEMM {' x '.join(map(str, shape))}, {label}", run, family, cores, kernels=name)
            grouped = partial(_grouped, dtype, path)
            yield Item(f"grouped GEMM, {label}", grouped, family, cores, kernels=name)
            if family == "wgmma":
                yield Item(f"GEMM into unaligned rows, {label}", partial(_unaligned, dtype), family, cores)
                yield from _in_each_variant(f"GEMMs, {label}", family, dense[0], grouped)


def _fp8_gemm_items() -> Iterator[Item]:
    def item(
        recipe: str, family: str, label: str = "", path: str = "", dtype: torch.dtype = torch.bfloat16
    ) -> Item:
        return Item(f"FP8 GEMM, {recipe}{label}", partial(_fp8_gemms, recipe, path, dtype), family, True)

    yield item("MXFP8", "fp8-mma")
    yield item("delayed", "fp8-mma", ", mma.sync", path="mma")
    yield item("current", "fp8-wgmma")
    for recipe in ("delayed", "1x128", "128x128"):  # each has Hopper kernels of its own
        yield (usual := item(recipe, "fp8-wgmma"))
        yield item(recipe, "fp8-wgmma", ", into fp16", dtype=torch.float16)
        if recipe != "1x128":  # which has one tile
            yield from _in_each_variant(usual.name, usual.family, usual.run)


def _attention_items() -> Iterator[Item]:
    for name, dtype in _DTYPES.items():
        cores = dtype is not torch.float32
        runs = {"any options": partial(attention_sample.general, dtype)}
        if cores:
            runs |= {f"width {width}": partial(attention_sample.packed, dtype, width) for width in (64, 128)}
        for label, run in runs.items():
            yield Item(f"portable attention, {label}, {name}", run, "attention", cores, True, kernels=name)
        for form in wgmma.TILINGS if cores else ():
            label, run = f"attention, {form}, {name}", partial(attention_sample.hopper, dtype, form)
            yield Item(label, run, "attention-wgmma", cores, True, kernels=label)
        yield Item(f"RoPE, {name}", partial(attention_sample.rotations, dtype), "rope")
        yield Item(
            f"bias, dropout and residual, {name}", partial(attention_sample.residuals, dtype), "residual"
        )
    yield Item("attention's row statistics", attention_sample.row_statistics, "attention", approximate=True)


def _in_each_variant(name: str, family: str, *runs: Run) -> Iterator[Item]:
    """Those that a tuning table could choose. A product that lacks one takes its estimate."""

    def forced(variant: str, device: torch.device) -> list[Tensor | None]:
        with tuning.forced(variant):
            return [result for run in runs for result in run(device)]

    for tile in (pipeline.WIDE, pipeline.WIDE_BUFFERED, pipeline.SQUARE, pipeline.SHORT, pipeline.SMALL):
        label = f"{name}, as {tile.name}"
        yield Item(label, partial(forced, tile.name), family, True, kernels=label)


def _random(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(dtype).to(device)


def _dense(dtype: torch.dtype, path: str, shape: tuple[int, int, int], device: torch.device) -> list[Tensor]:
    (rows, inputs, outputs), draw = shape, _random(device, dtype)
    x, weight, dy = draw(rows, inputs), draw(outputs, inputs), draw(rows, outputs)
    main_grad = draw(outputs, inputs).float()
    with mock.patch.dict(os.environ, FASTIMPL_GEMM=path):
        gemm.wgrad(dy, x, main_grad, gemm.Store.ADD)
        return [gemm.fprop(x, weight, draw(outputs)), gemm.dgrad(dy, weight), main_grad]


def _unaligned(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Destinations that TMA cannot write. The column beside each is returned too."""
    draw = _random(device, dtype)
    x, weight, dy = draw(200, 136), draw(72, 136), draw(200, 72)
    y, dx, main_grad = draw(200, 73), draw(200, 137), draw(72, 137).float()
    with mock.patch.dict(os.environ, FASTIMPL_GEMM=""):
        gemm.fprop(x, weight, draw(72), out=y[:, 1:])
        gemm.dgrad(dy, weight, out=dx[:, 1:])
        gemm.wgrad(dy, x, main_grad[:, 1:], gemm.Store.ADD)
    return [y, dx, main_grad]


def _grouped(dtype: torch.dtype, path: str, device: torch.device) -> list[Tensor]:
    draw, rows = _random(device, dtype), sum(_SIZES)
    x, dy = draw(rows, 136), draw(rows, 72)
    weights, biases, grads = ([draw(*shape) for _ in _SIZES] for shape in ((72, 136), (72,), (72, 136)))
    splits = Splits(torch.tensor(_SIZES, device=device), rows, device)
    with mock.patch.dict(os.environ, FASTIMPL_GEMM=path):
        gemm.wgrad(dy, x, grads, [gemm.Store.ADD, *[gemm.Store.OVERWRITE] * (len(_SIZES) - 1)], splits)
        return [gemm.fprop(x, weights, biases, splits), gemm.dgrad(dy, weights, splits), *grads]


def _norms(dtype: torch.dtype, rows: int, width: int, device: torch.device) -> list[Tensor | None]:
    draw, results = _random(device, dtype), []
    x, dy, gamma = draw(rows, width), draw(rows, width), draw(width)
    for beta in (draw(width), None):
        y, stats = norm.forward(x, gamma, beta, 1e-5, zero_centered=True)
        results += [y, *norm.backward(dy, x, stats, gamma, beta is None, True, params_dtype=torch.float32)]
    return results


def _l2_norm(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    draw = _random(device, dtype)
    x = draw(45, 72)
    return [l2norm.forward(x, 1e-6), l2norm.backward(draw(45, 72), x, 1e-6)]


def _reordered(device: torch.device) -> list[Tensor]:
    draw = _random(device, torch.bfloat16)
    offsets = torch.tensor([0, 18, 18, 42], dtype=torch.int32, device=device)
    return [zigzag.to_whole(draw(3, 1, 15, 3, 136), offsets), zigzag.to_ranked(draw(2, 20, 1, 8), None, 2)]


def _activation(dtype: torch.dtype, name: str, device: torch.device) -> list[Tensor | None]:
    draw, function = _random(device, dtype), activation.Activation(name)
    h = draw(150, 272 << function.gated)
    dh, dbias = activation.backward(draw(150, 272), h, function, dtype)
    # One approximate term that rounds the other way can move a small sum by many of its own ulps.
    return [activation.forward(h, function), dh, dbias if name == _EXACT_ACTIVATION else None]


def _copies(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    draw = _random(device, dtype)
    x, totals = draw(sum(_SIZES), 75), [draw(5000).float(), draw(3)]
    elementwise.copy_many(totals, [draw(5000), draw(3)], add=True)
    sums = bias_grad.bias_grad(x, dtype, Splits(_SIZES, len(x), device))
    return [elementwise.converted(x.T, torch.bfloat16), *totals, sums, bias_grad.bias_grad(x, torch.float32)]


def _routing(dtype: torch.dtype, device: torch.device) -> list[Tensor | None]:
    draw, results = _random(device, dtype), []
    probs, sizes = draw(37, 5).float(), Splits(torch.tensor([30, 0, 7], device=device), 37, device)
    index = (torch.arange(74).view(37, 2) % 7 - 1).to(device)
    for width, routing, is_index in ((1032, probs > 0.5, False), (75, index, True)):
        x, rows, weights = draw(37, width), draw(80, width), probs[:, : routing.shape[1]]
        found = row_map.of_routing(routing, is_index, len(rows))
        results += [found, *permutation.scatter(x, found, len(rows), weights)]
        results += permutation.gather(rows, found, weights, rows[:, 0])
        results += permutation.gather_backward(x, found, len(rows), weights, rows)
    return [*results, row_map.of_chunks(sizes, 48, device, torch.tensor([2, 0, 1], device=device), 16)]


def _cross_entropy(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Without smoothing: its subtraction would magnify the last bits of an approximate exponential."""
    results, targets = [], torch.tensor([1000, -100, 0], device=device)
    for classes in (9000, 1031):
        problem = cross_entropy.Problem(_random(device, dtype)(3, 1, classes), targets)
        losses, stats = cross_entropy.finish(problem, cross_entropy.summarize(problem))
        mean, divisor = cross_entropy.average(problem, losses)
        results += [losses, mean, cross_entropy.gradient(problem, stats, stats[:, 0], divisor)]
    return results


def _flat_parameters(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    draw = _random(device, dtype)
    summed, cast, zeroed = draw(20001).float(), draw(9000)[1:], draw(37)
    segments = [(summed, summed, draw(20001)), (cast, draw(8999).float()), (zeroed,)]
    flat.update([flat.Segment(*segment) for segment in segments], divisor=3)
    return [summed, cast, zeroed]


def _fused_cast(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    draw = _random(device, dtype)
    history, scale = draw(200, 1).float().abs(), torch.full((1,), 100.0, device=device)
    quantizer = quantize.Quantizer(torch.float8_e4m3fn, scale=scale, amax=history[0])
    *_, forms = norm.forward_quantized(draw(150, 144), draw(144), None, 1e-5, False, quantizer)
    quantize.update_scales(history, scale, 448, 1, most_recent=False)
    return [*(form.data for form in forms if form), history, scale]


def _casts(recipe: str, device: torch.device) -> list[Tensor]:
    finite = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16).view(255, 128)
    results = []
    for x in (_random(device, torch.float32)(130, 264), torch.cat([finite, -finite]).to(device)):
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            for form in filter(None, quantize.quantize(x, quantizer_for(recipe, device, dtype))):
                results += [form.data, form.scale_inv, quantize.dequantize(form, x.dtype)]
    return results


def _fp8_gemms(recipe: str, path: str, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    draw, rows = _random(device, dtype), sum(_SIZES)
    splits = Splits(_SIZES, rows, device)

    def forms(x: Tensor, dtype: torch.dtype, splits: Splits | None) -> list[quantize.Operand]:
        quantizer = quantizer_for(recipe, device, dtype)
        if quantizer.scale is not None:
            quantizer = quantizer._replace(scale=quantizer.scale.expand(len(_SIZES)), amax=None)
        return list(filter(None, quantize.quantize(x, quantizer, splits)))

    x = forms(draw(rows, 288), torch.float8_e4m3fn, splits)
    dy = forms(draw(rows, 160), torch.float8_e5m2, splits)
    weight = forms(draw(len(_SIZES), 160, 288), torch.float8_e4m3fn, None)
    y, fast, dx, dw = draw(rows, 160), draw(rows, 160), draw(rows, 288), draw(len(_SIZES), 160, 288).float()
    with mock.patch.dict(os.environ, FASTIMPL_GEMM=path):
        gemm_fp8.fprop(x[0], weight[0], None, splits, out=y)
        if x[0].block is None:
            gemm_fp8.fprop(x[0], weight[0], None, splits, out=fast, fast_accumulation=True)
        gemm_fp8.dgrad(dy[0], weight[1], splits, out=dx)
        gemm_fp8.wgrad(dy[1], x[1], dw, gemm.Store.ADD, splits)
    return [y, fast, dx, dw]
