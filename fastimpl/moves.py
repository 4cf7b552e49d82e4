"""Differentiable moves of rows along a row map. Scattering and gathering are each other's backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastimpl.cast import shaped, with_dense_rows
from fastimpl.function import Call, Grads
from fastimpl.kernels import permutation

Moved = tuple[Tensor, Tensor | None]
Move = Callable[[Tensor, Tensor, Tensor | None], Moved]
"""From rows, their map, and perhaps values that are carried along."""


def scatter(tokens: Tensor, row_map: Tensor, rows: int, probs: Tensor | None = None) -> list[Tensor]:
    """The permuted rows and, if there are `probs` [tokens, slots], each row's entry of them."""
    return _move(_scattering(rows), _gathering, tokens, row_map, probs)


def gather(permuted: Tensor, row_map: Tensor, probs: Tensor | None = None) -> list[Tensor]:
    """The sum of each token's rows. Under a map with one slot, `probs` [rows] can be carried along."""
    return _move(_gathering_flat, _scattering(len(permuted)), permuted, row_map, probs)


def merge(permuted: Tensor, row_map: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each token's rows."""
    weights = weights.resolve_neg()
    merged: Tensor = _Merge(row_map, weights).run(permuted, [weights])
    return merged


def _scattering(rows: int) -> Move:
    def move(tokens: Tensor, row_map: Tensor, probs: Tensor | None) -> Moved:
        by_slot = probs[:, None] if probs is not None and probs.ndim == 1 else probs
        return permutation.scatter(tokens, row_map, rows, by_slot)

    return move


def _gathering(permuted: Tensor, row_map: Tensor, probs: Tensor | None) -> Moved:
    return permutation.gather(permuted, row_map, by_row=probs)


def _gathering_flat(permuted: Tensor, row_map: Tensor, probs: Tensor | None) -> Moved:
    tokens, by_slot = _gathering(permuted, row_map, probs)
    return tokens, None if by_slot is None else shaped(by_slot, (len(tokens),))


def _move(move: Move, adjoint: Move, inp: Tensor, row_map: Tensor, probs: Tensor | None) -> list[Tensor]:
    carried = [] if probs is None else [probs.resolve_neg()]
    return list(_Move(move, adjoint, [row_map, *carried]).run(inp, carried))


class _Move(Call):
    def __init__(self, move: Move, adjoint: Move, operands: list[Tensor]) -> None:
        self.move, self.adjoint, self.operands = move, adjoint, operands

    def forward(self, inp: Tensor) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
        (row_map, *probs), self.operands = self.operands, []
        rows, carried = self.move(with_dense_rows(inp), row_map, probs[0] if probs else None)
        return (rows,) if carried is None else (rows, carried), (row_map,)

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        dy, *d_carried = grads
        # If only the probabilities were used, rows of no width stand in for the others' gradient.
        rows = (
            grads[1].new_empty((len(grads[1]), 0), dtype=torch.float32) if dy is None else with_dense_rows(dy)
        )
        dx, d_probs = self.adjoint(rows, saved[0], d_carried[0] if d_carried else None)
        return None if dy is None else dx, [d_probs] if d_carried else []


class _Merge(Call):
    def __init__(self, row_map: Tensor, weights: Tensor) -> None:
        self.operands = [row_map, weights]

    def forward(self, inp: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        (row_map, weights), self.operands = self.operands, []
        merged, _ = permutation.gather(with_dense_rows(inp), row_map, weights)
        return merged, (row_map, len(inp), weights, inp if weights.requires_grad else None)

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        row_map, rows, weights, inp = saved
        permuted = None if inp is None else with_dense_rows(inp)
        dx, d_weights = permutation.gather_backward(
            with_dense_rows(grads[0]), row_map, rows, weights, permuted
        )
        return dx, [d_weights]
