"""The timed memory-bound kernels.

The peer "copy" moves the same number of bytes, so its ratio is our share of copy bandwidth.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.bench import expert_work
from conformance.bench.inputs import RECIPES, normal, quantizer_for
from conformance.bench.peers import COMPILE, ENGINE, compiled, transformer_engine
from conformance.bench.timing import Entry, Run, Suite, Work
from fastimpl.kernels import activation, norm, quantize

_NORM_SHARES = {"forward": 0.9, "backward": 0.8}
_ACTIVATION_SHARES = {"forward": 0.85, "backward": 0.7}
_QUANTIZE_SHARE = 0.8
_NORM_SHAPES = ((16384, 4096), (65536, 1024), (8192, 8192), (4096, 16384), (2048, 4096), (2048, 1024))
_EXPERT_SHARE = 0.85
_ROUTINGS = ((8192, 4096, 8, 2), (4096, 7168, 256, 8))  # tokens, width, experts, and how many a token has
_EPS = 1e-5
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda h: F.gelu(h, approximate="tanh"),
    "swiglu": lambda h: F.silu(h.chunk(2, dim=1)[0]) * h.chunk(2, dim=1)[1],
}

Function = Callable[..., Tensor]
Peers = dict[str, Callable[[], tuple[Function, Sequence[Tensor]]]]
"""Each gives a function and its differentiable arguments. "eager" is also the reference."""


def suites(device: torch.device) -> Iterator[Suite]:
    yield from (norm_suite(device, direction) for direction in _NORM_SHARES)
    for direction in _ACTIVATION_SHARES:
        entries = [
            Entry(name, (8192, 14336), functools.partial(_activation, device, name, direction))
            for name in _ACTIVATIONS
        ]
        yield Suite(f"Activations {direction}, bf16", "TB/s", ["copy", "eager", COMPILE], entries)
    entries = [
        Entry(recipe, (8192, 8192), functools.partial(_quantize, device, recipe)) for recipe in RECIPES
    ]
    yield Suite("Quantizing bf16 both ways", "TB/s", ["copy"], entries)
    entries = [
        Entry(
            f"{name}, {k} of {experts},",
            (tokens, width),
            functools.partial(_routing, device, name, experts, k),
        )
        for tokens, width, experts, k in _ROUTINGS
        for name in expert_work.ROUTING
    ]
    yield Suite("Routing to experts, bf16", "TB/s", ["copy", "eager"], entries)
    entries = [
        Entry(direction, shape, functools.partial(_cross_entropy, device, direction))
        for shape in ((4096, 128256), (8192, 16032))
        for direction in ("forward", "backward")
    ]
    yield Suite("Cross-entropy, bf16", "TB/s", ["copy", "eager"], entries)


def norm_suite(device: torch.device, direction: str) -> Suite:
    entries = [
        Entry(name, shape, functools.partial(_norm, device, name, direction))
        for shape in _NORM_SHAPES
        for name in ("LayerNorm", "RMSNorm")
    ]
    return Suite(f"Norms {direction}, bf16", "TB/s", ["copy", "eager", COMPILE, ENGINE], entries)


def copy_of(device: torch.device, moved: int) -> Run:
    source = normal(device, moved // 4)
    return functools.partial(torch.empty_like(source).copy_, source)


def _pass(
    ours: Callable[[], Sequence[Tensor | None]], peers: Peers, dy: Tensor | None, moved: int, share: float
) -> Work:
    """The backward pass if there is a `dy`."""

    def run_of(function: Function, args: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        if dy is None:
            return lambda: [function(*args)]
        y = function(*args)
        return functools.partial(torch.autograd.grad, y, args, dy.to(y.dtype), retain_graph=True)

    function, args = peers["eager"]()

    def results() -> Iterator[tuple[Tensor, Tensor]]:
        expected = run_of(function, [arg.detach().float().requires_grad_() for arg in args])()
        return zip([result for result in ours() if result is not None], expected, strict=True)

    def build(peer: str) -> Run:
        return run_of(*peers[peer]())

    runs: dict[str, Callable[[], Run]] = {peer: functools.partial(build, peer) for peer in peers}
    runs["copy"] = lambda: copy_of(args[0].device, moved)
    return Work(ours, results, runs, moved, {"copy": share})


def _norm(device: torch.device, name: str, direction: str, rows: int, width: int) -> Work:
    rms, share = name == "RMSNorm", _NORM_SHARES[direction]
    x, gamma = normal(device, rows, width), normal(device, width, seed=2)
    beta = None if rms else normal(device, width, seed=3)
    args = [tensor.detach().requires_grad_() for tensor in (x, gamma, beta) if tensor is not None]
    forward = functools.partial(norm.forward, x, gamma, beta, _EPS, False)

    def eager(x: Tensor, *parameters: Tensor) -> Tensor:
        if rms:
            return F.rms_norm(x, (width,), parameters[0], _EPS)
        return F.layer_norm(x, (width,), parameters[0], parameters[1], _EPS)

    def engine() -> tuple[Function, Sequence[Tensor]]:
        layer = getattr(transformer_engine(), name)(width, eps=_EPS, params_dtype=x.dtype, device=device)
        return lambda x, *_: layer(x), [args[0], *layer.parameters()]

    peers: Peers = {"eager": lambda: (eager, args)}
    if (rows, width) == _NORM_SHAPES[0]:  # each compilation takes seconds
        peers[COMPILE] = lambda: (compiled(eager), args)
    if direction == "forward":  # TE frees what it saved, so its backward pass cannot be repeated
        return _pass(lambda: forward()[:1], {**peers, ENGINE: engine}, None, 2 * x.nbytes, share)
    dy = normal(device, rows, width, seed=1)
    backward = functools.partial(norm.backward, dy, x, forward()[1], gamma, rms, False, params_dtype=x.dtype)
    return _pass(backward, peers, dy, 3 * x.nbytes, share)


def _activation(device: torch.device, name: str, direction: str, rows: int, width: int) -> Work:
    """Our backward pass also gives the bias gradient, which the peers' does not."""
    function, eager, share = activation.Activation(name), _ACTIVATIONS[name], _ACTIVATION_SHARES[direction]
    h, dy = normal(device, rows, width << function.gated), normal(device, rows, width, seed=1)
    args = [h.detach().requires_grad_()]
    peers: Peers = {"eager": lambda: (eager, args), COMPILE: lambda: (compiled(eager), args)}
    if direction == "forward":
        return _pass(lambda: [activation.forward(h, function)], peers, None, h.nbytes + dy.nbytes, share)
    moved = 2 * h.nbytes + dy.nbytes
    return _pass(lambda: activation.backward(dy, h, function, h.dtype)[:1], peers, dy, moved, share)


def _quantize(device: torch.device, recipe: str, rows: int, width: int) -> Work:
    x = normal(device, rows, width)
    ours = functools.partial(quantize.quantize, x, quantizer_for(recipe, device))
    moved = (2 if recipe == "current" else 1) * x.nbytes + 2 * x.numel()

    def results() -> Iterator[tuple[Tensor, Tensor]]:
        return zip([quantize.dequantize(form, x.dtype) for form in ours() if form], (x, x.T), strict=True)

    peers = {"copy": lambda: copy_of(device, moved)}
    return Work(ours, results, peers, moved, {"copy": _QUANTIZE_SHARE}, torch.float8_e4m3fn)


def _routing(device: torch.device, name: str, experts: int, k: int, tokens: int, width: int) -> Work:
    routed = expert_work.Routed(device, tokens, width, experts, k)
    return _beside_a_copy(device, expert_work.ROUTING[name](routed))


def _cross_entropy(device: torch.device, direction: str, rows: int, classes: int) -> Work:
    return _beside_a_copy(device, expert_work.cross_entropy_pass(device, direction, rows, classes))


def _beside_a_copy(device: torch.device, work: expert_work.Pass) -> Work:
    def results() -> Iterator[tuple[Tensor, Tensor]]:
        return zip([result for result in work.ours() if result is not None], work.eager(), strict=True)

    peers = {"copy": lambda: copy_of(device, work.least_bytes), "eager": lambda: work.eager}
    return Work(work.ours, results, peers, work.least_bytes, {"copy": _EXPERT_SHARE})
