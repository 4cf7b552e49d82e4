"""The timed attention, and the memory-bound kernels around it. A shape is the length of a sequence.

A batch has 16,384 tokens and 2,048 values in all the heads of a token. Operations are counted as usual: two
products in forward and five in backward, and half of that under a causal mask.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.bench.bandwidth_suites import copy_of
from conformance.bench.inputs import normal
from conformance.bench.timing import Entry, Run, Suite, Work
from fastimpl.kernels import attention, residual, rope
from fastimpl.kernels.dropout import Dropout

BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_SHARES = {"forward": 0.9, "backward": 0.7}  # of every back end's speed, at the tuned width
_PRODUCTS = {"forward": 2, "backward": 5}
_TOKENS, _HIDDEN, _TUNED_WIDTH = 16384, 2048, 128
_LENGTHS = (2048, 4096, 8192, 16384)
_LONGEST_FOR_MATH = 2048  # It stores the scores, in fp32.


class Heads(NamedTuple):
    width: int
    causal: bool
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        dtype = "bf16" if self.dtype is torch.bfloat16 else "fp16"
        return f"{'causal' if self.causal else 'full'}, width {self.width}, {dtype},"


def suites(device: torch.device) -> Iterator[Suite]:
    rows = [(Heads(_TUNED_WIDTH, causal), length) for length in _LENGTHS for causal in (False, True)]
    rows += [(Heads(64, causal), 4096) for causal in (False, True)]
    rows.append((Heads(_TUNED_WIDTH, True, torch.float16), 4096))
    yield from (_attention_suite(device, direction, rows, BACKENDS) for direction in _SHARES)
    entries = [
        Entry("RoPE", (8192, 32, 128), functools.partial(_rope, device)),
        Entry("bias and residual", (16384, 4096), functools.partial(_residual, device, 0.0)),
        Entry("bias, dropout and residual", (16384, 4096), functools.partial(_residual, device, 0.1)),
    ]
    yield Suite("Around attention, bf16", "TB/s", ["copy"], entries)


def tuned_suites(device: torch.device) -> Iterator[Suite]:
    """Only a causal mask makes tiles unequal, and with that their order a matter of speed."""
    rows = [(Heads(width, True), length) for width in (_TUNED_WIDTH, 64) for length in _LENGTHS]
    yield from (_attention_suite(device, direction, rows, []) for direction in _SHARES)


def _attention_suite(
    device: torch.device, direction: str, rows: Sequence[tuple[Heads, int]], peers: Iterable[str]
) -> Suite:
    entries = [
        Entry(str(heads), (length,), functools.partial(_attention, device, direction, heads))
        for heads, length in rows
    ]
    return Suite(f"Attention {direction} (tokens in a sequence)", "TFLOP/s", list(peers), entries)


def _attention(device: torch.device, direction: str, heads: Heads, length: int) -> Work:
    """Our backward includes rowsum(dO * O), as the peers' does."""
    batch, count = (_TOKENS // length, _HIDDEN // heads.width) if device.type == "cuda" else (1, 2)
    q, k, v, dout = (
        normal(device, batch, length, count, heads.width, dtype=heads.dtype, seed=i) for i in range(4)
    )
    problem = attention.Problem(q, k, v, heads.width**-0.5, window=(-1, 0 if heads.causal else -1))
    out, lse = attention.forward(problem)

    def ours() -> Sequence[Tensor]:
        if direction == "forward":
            return attention.forward(problem)[:1]
        return attention.backward(problem, dout, lse, attention.row_sums(out, dout, lse))[:3]

    def sdpa(backends: list[SDPBackend], dtype: torch.dtype) -> Callable[[], Sequence[Tensor]]:
        inputs = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
        query, key, value = (x.transpose(1, 2) for x in inputs)

        def forward() -> list[Tensor]:
            with sdpa_kernel(backends):
                result = F.scaled_dot_product_attention(query, key, value, is_causal=heads.causal)
            return [result.transpose(1, 2)]

        if direction == "forward":
            return forward
        return functools.partial(torch.autograd.grad, forward(), inputs, dout.to(dtype), retain_graph=True)

    def results() -> Iterator[tuple[Tensor, Tensor]]:
        return zip(ours(), sdpa([BACKENDS["efficient"], BACKENDS["math"]], torch.float32)(), strict=True)

    peers: dict[str, Callable[[], Run]] = {
        name: functools.partial(sdpa, [backend], heads.dtype)
        for name, backend in BACKENDS.items()
        if name != "math" or length <= _LONGEST_FOR_MATH
    }
    operations = 2 * _PRODUCTS[direction] * q.numel() * length / (2 if heads.causal else 1)
    targets = dict.fromkeys(peers, _SHARES[direction]) if heads.width == _TUNED_WIDTH else {}
    return Work(ours, results, peers, operations, targets, heads.dtype)


def _rope(device: torch.device, tokens: int, heads: int, width: int) -> Work:
    x, angles = (
        normal(device, 1, tokens, heads, width),
        normal(device, tokens, width // 2).float().repeat(1, 2),
    )
    y, moved = torch.empty_like(x), 2 * x.nbytes + angles.nbytes
    ours = functools.partial(rope.rotate, x, y, rope.Rotation(angles))

    def results() -> Iterator[tuple[Tensor, Tensor]]:
        ours()
        first, second = x.chunk(2, dim=-1)
        yield y, x * angles.cos()[:, None] + torch.cat([-second, first], dim=-1) * angles.sin()[:, None]

    return Work(ours, results, {"copy": lambda: copy_of(device, moved)}, moved)


def _residual(device: torch.device, probability: float, rows: int, width: int) -> Work:
    x, bias, skipped = (
        normal(device, rows, width),
        normal(device, width, seed=1),
        normal(device, rows, width, seed=2),
    )
    dropout, moved = Dropout(probability, key=1), 3 * x.nbytes
    ours = functools.partial(residual.bias_dropout_add, x, bias, skipped, dropout, x.dtype)

    def results() -> Iterator[tuple[Tensor, Tensor]]:
        kept = residual.bias_dropout_add(torch.ones_like(x), None, None, dropout, x.dtype) != 0
        yield ours(), skipped + kept * (x.float() + bias) / (1 - probability)

    return Work(ours, results, {"copy": lambda: copy_of(device, moved)}, moved)
