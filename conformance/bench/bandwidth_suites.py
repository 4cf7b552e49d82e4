"""The timed memory-bound kernels. `size` maps each real dimension to the one that is run.

The peer "copy" moves the same number of bytes, so its ratio is our share of copy bandwidth.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.bench.gemm_suites import Size
from conformance.bench.inputs import RECIPES, normal, quantizer_for
from conformance.bench.peers import COMPILE, ENGINE, compiled, transformer_engine
from conformance.bench.timing import Run, Suite, Work
from fastimpl.kernels import activation, norm, quantize

_FORWARD_SHARE, _BACKWARD_SHARE, _QUANTIZE_SHARE = 0.85, 0.7, 0.8
_NORM_SHAPES = ((16384, 4096), (65536, 1024), (8192, 8192), (4096, 16384))
_EPS = 1e-5
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda h: F.gelu(h, approximate="tanh"),
    "swiglu": lambda h: F.silu(h.chunk(2, dim=1)[0]) * h.chunk(2, dim=1)[1],
}

Function = Callable[..., Tensor]


def suites(device: torch.device, size: Size) -> Iterator[Suite]:
    norms = (
        work
        for shape in _NORM_SHAPES
        for rms in (False, True)
        for work in _norm(device, size(shape[0]), size(shape[1]), rms, compile_too=shape == _NORM_SHAPES[0])
    )
    yield Suite("Norms, bf16", "TB/s", ["copy", "eager", COMPILE, ENGINE], norms)
    activations = (
        work for name in _ACTIVATIONS for work in _activation(device, name, size(8192), size(14336))
    )
    yield Suite("Activations, bf16", "TB/s", ["copy", "eager", COMPILE], activations)
    casts = (_quantize(device, recipe, size(8192), size(8192)) for recipe in RECIPES)
    yield Suite("Quantizing bf16 both ways", "TB/s", ["copy"], casts)


def _copy(device: torch.device, moved: int) -> Run:
    source = normal(device, moved // 4)
    return functools.partial(torch.empty_like(source).copy_, source)


def _both_passes(
    name: str,
    ours: tuple[Callable[[], Tensor], Callable[[], Sequence[Tensor | None]]],
    peers: dict[str, Callable[[], tuple[Function, Sequence[Tensor]]]],
    dy: Tensor,
    moved: tuple[int, int],
) -> Iterator[Work]:
    """Each peer gives a function and its differentiable arguments. "eager" is also the reference."""
    built = {peer: functools.cache(build) for peer, build in peers.items()}

    def forward_of(peer: str) -> Run:
        function, args = built[peer]()
        return lambda: function(*args)

    def backward_of(peer: str) -> Run:
        function, args = built[peer]()
        return functools.partial(torch.autograd.grad, function(*args), args, dy, retain_graph=True)

    function, args = built["eager"]()
    wide = [arg.detach().float().requires_grad_() for arg in args]

    def gradients() -> list[tuple[Tensor, Tensor]]:
        mine = [grad for grad in ours[1]() if grad is not None]
        return list(zip(mine, torch.autograd.grad(function(*wide), wide, dy.float()), strict=True))

    passes = (
        ("forward", lambda: [(ours[0](), function(*wide))], forward_of, _FORWARD_SHARE),
        ("backward", gradients, backward_of, _BACKWARD_SHARE),
    )
    for (direction, results, run_of, share), run, amount in zip(passes, ours, moved, strict=True):
        runs: dict[str, Callable[[], Run]] = {peer: functools.partial(run_of, peer) for peer in peers}
        if direction == "backward":
            runs.pop(ENGINE, None)  # it frees what it saved, so its backward pass cannot be repeated
        runs["copy"] = functools.partial(_copy, dy.device, amount)
        yield Work(f"{name} {direction}", run, results, runs, amount, {"copy": share})


def _norm(device: torch.device, rows: int, width: int, rms: bool, compile_too: bool) -> Iterator[Work]:
    x, dy = normal(device, rows, width), normal(device, rows, width, seed=1)
    gamma, beta = normal(device, width, seed=2), None if rms else normal(device, width, seed=3)
    args = [tensor.detach().requires_grad_() for tensor in (x, gamma, beta) if tensor is not None]
    name = "RMSNorm" if rms else "LayerNorm"
    stats = functools.cache(lambda: norm.forward(x, gamma, beta, _EPS, False)[1])

    def eager(x: Tensor, *parameters: Tensor) -> Tensor:
        if rms:
            return F.rms_norm(x, (width,), parameters[0], _EPS)
        return F.layer_norm(x, (width,), parameters[0], parameters[1], _EPS)

    def engine() -> tuple[Function, Sequence[Tensor]]:
        layer = getattr(transformer_engine(), name)(width, eps=_EPS, params_dtype=x.dtype, device=device)
        return lambda x, *_: layer(x), [args[0], *layer.parameters()]

    peers: dict[str, Callable[[], tuple[Function, Sequence[Tensor]]]] = {
        "eager": lambda: (eager, args),
        ENGINE: engine,
    }
    if compile_too:  # each compilation takes seconds
        peers[COMPILE] = lambda: (compiled(eager), args)
    ours = (
        lambda: norm.forward(x, gamma, beta, _EPS, False)[0],
        lambda: norm.backward(dy, x, stats(), gamma, rms, False, params_dtype=x.dtype),
    )
    return _both_passes(f"{name} {rows} x {width}", ours, peers, dy, (2 * x.nbytes, 3 * x.nbytes))


def _activation(device: torch.device, name: str, rows: int, width: int) -> Iterator[Work]:
    """Our backward pass also gives the bias gradient, which the peers' does not."""
    function, eager = activation.Activation(name), _ACTIVATIONS[name]
    h, dy = normal(device, rows, width << function.gated), normal(device, rows, width, seed=1)
    args = [h.detach().requires_grad_()]
    ours = (
        lambda: activation.forward(h, function),
        lambda: activation.backward(dy, h, function, h.dtype)[:1],
    )
    peers: dict[str, Callable[[], tuple[Function, Sequence[Tensor]]]] = {
        "eager": lambda: (eager, args),
        COMPILE: lambda: (compiled(eager), args),
    }
    return _both_passes(
        f"{name} {rows} x {width}", ours, peers, dy, (h.nbytes + dy.nbytes, 2 * h.nbytes + dy.nbytes)
    )


def _quantize(device: torch.device, recipe: str, rows: int, width: int) -> Work:
    x = normal(device, rows, width)
    ours = functools.partial(quantize.quantize, x, quantizer_for(recipe, device))
    moved = (2 if recipe == "current" else 1) * x.nbytes + 2 * x.numel()

    def results() -> list[tuple[Tensor, Tensor]]:
        return list(
            zip([quantize.dequantize(form, x.dtype) for form in ours() if form], (x, x.T), strict=True)
        )

    peers = {"copy": lambda: _copy(device, moved)}
    return Work(
        f"{rows} x {width}, {recipe}",
        ours,
        results,
        peers,
        moved,
        {"copy": _QUANTIZE_SHARE},
        torch.float8_e4m3fn,
    )
