"""The passes that route, merge, sort and pad rows, and cross-entropy's. They are timed, and counted.

A pass is what a call of the public function launches, the making of its row map included.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fastimpl
from conformance.bench.inputs import normal
from fastimpl.kernels import cross_entropy, permutation


class Pass(NamedTuple):
    ours: Callable[[], Sequence[Tensor | None]]
    eager: Callable[
        [], Sequence[Tensor]
    ]  # the same results from torch's own kernels, as far as it gives them
    least_bytes: int  # each operand read once and each result written once, without the row map


class Routed:
    """Tokens that each go to `k` of `experts`, at random."""

    def __init__(self, device: torch.device, tokens: int, width: int, experts: int, k: int) -> None:
        scores = normal(device, tokens, experts, dtype=torch.float32, seed=2)
        self.probs = scores.softmax(1)
        self.mask = scores >= scores.topk(k).values[:, -1:]
        self.expert, self.token = self.mask.T.nonzero().unbind(1)
        self.rows = len(self.token)
        self.x, self.permuted = normal(device, tokens, width), normal(device, self.rows, width, seed=1)
        self.moved = self.x.nbytes + self.permuted.nbytes
        self.sizes = self.mask.sum(0)

    @functools.cached_property
    def row_map(self) -> Tensor:
        return fastimpl.moe_permute(self.x, self.mask, self.rows)[1]

    def _weights(self) -> Tensor:
        return self.probs[self.token, self.expert]

    def permute(self) -> Pass:
        ours = functools.partial(fastimpl.moe_permute_with_probs, self.x, self.probs, self.mask, self.rows)
        least = self.moved + self.mask.nbytes + 2 * self.rows * self.probs.itemsize
        return Pass(lambda: ours()[:2], lambda: [self.x[self.token], self._weights()], least)

    def unpermute(self) -> Pass:
        """Without its weights, this is the backward pass of `permute`."""
        ours = functools.partial(fastimpl.moe_unpermute, self.permuted, self.row_map, self.probs)

        def eager() -> list[Tensor]:
            terms = self.permuted * self._weights()[:, None]
            return [terms.new_zeros(self.x.shape).index_add_(0, self.token, terms).to(self.x.dtype)]

        return Pass(lambda: [ours()], eager, self.moved + self.rows * self.probs.itemsize)

    def unpermute_backward(self) -> Pass:
        operands = self.x, self.row_map, self.rows, self.probs, self.permuted

        def eager() -> list[Tensor]:
            dy, d_probs = self.x[self.token].float(), torch.zeros_like(self.probs)
            d_probs[self.token, self.expert] = (dy * self.permuted).sum(1)
            return [(dy * self._weights()[:, None]).to(self.x.dtype), d_probs]

        least = self.moved + self.permuted.nbytes + self.probs.nbytes
        return Pass(functools.partial(permutation.gather_backward, *operands), eager, least)

    def sort_chunks(self) -> Pass:
        sizes, order = self.sizes.tolist(), torch.arange(len(self.sizes), device=self.x.device).flip(0)
        return Pass(
            lambda: [fastimpl.moe_sort_chunks_by_index(self.permuted, self.sizes, order)],
            lambda: [torch.cat(self.permuted.split(sizes)[::-1])],
            2 * self.permuted.nbytes,
        )

    def pad(self) -> Pass:
        sizes, layer = self.sizes.tolist(), fastimpl.Fp8Padding(len(self.sizes), 16)

        def eager() -> list[Tensor]:
            return [
                torch.cat([F.pad(rows, (0, 0, 0, -len(rows) % 16)) for rows in self.permuted.split(sizes)])
            ]

        return Pass(lambda: layer(self.permuted, sizes)[:1], eager, self.permuted.nbytes + eager()[0].nbytes)

    def unpad(self) -> Pass:
        sizes, (padded,) = self.sizes.tolist(), self.pad().eager()
        layer, runs = (
            fastimpl.Fp8Unpadding(len(sizes), 16),
            padded.split([size + -size % 16 for size in sizes]),
        )
        return Pass(
            lambda: [layer(padded, sizes)],
            lambda: [torch.cat([run[:size] for run, size in zip(runs, sizes, strict=True)])],
            2 * self.permuted.nbytes,
        )


ROUTING: dict[str, Callable[[Routed], Pass]] = {
    "permute": Routed.permute,
    "unpermute": Routed.unpermute,
    "unpermute backward": Routed.unpermute_backward,
    "sort chunks": Routed.sort_chunks,
    "pad": Routed.pad,
    "unpad": Routed.unpad,
}


def cross_entropy_pass(device: torch.device, direction: str, rows: int, classes: int) -> Pass:
    logits = normal(device, rows, 1, classes)
    target = torch.arange(rows, device=device) * 7919 % classes
    if direction == "forward":
        return Pass(
            lambda: [fastimpl.parallel_cross_entropy(logits, target)[:, 0]],
            lambda: [F.cross_entropy(logits[:, 0].float(), target, reduction="none")],
            logits.nbytes,
        )
    problem = cross_entropy.Problem(logits, target)
    _, stats = cross_entropy.finish(problem, cross_entropy.summarize(problem))
    d_losses, leaf = normal(device, rows, dtype=torch.float32, seed=1), logits.detach().requires_grad_()
    losses = F.cross_entropy(leaf[:, 0].float(), target, reduction="none")
    return Pass(
        lambda: [cross_entropy.gradient(problem, stats, d_losses)],
        functools.partial(torch.autograd.grad, losses, leaf, d_losses, retain_graph=True),
        2 * logits.nbytes,
    )


def counted_passes() -> Iterator[tuple[str, Pass]]:
    """At sizes that the simulator can count."""
    device = torch.device("cpu")
    for tokens, width, experts, k in ((128, 1024, 8, 2), (64, 2048, 128, 8)):
        routed = Routed(device, tokens, width, experts, k)
        for name in list(ROUTING)[: None if experts == 8 else 3]:
            yield f"{name} {tokens} x {width}, {k} of {experts} experts", ROUTING[name](routed)
    for direction in ("forward", "backward"):
        yield f"cross-entropy {direction} 8 x 32000", cross_entropy_pass(device, direction, 8, 32000)
