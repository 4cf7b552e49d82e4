"""Judges a call chunk by chunk: a large one, or one rank's part of a tensor-parallel one.

A GEMM's accumulator stays open from chunk to chunk, so cutting permits no further rounding. Each rank's
partial result may be rounded, and so may their sums. The exact results are the bounds' own midpoints.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import add

import torch
from torch import Tensor

from conformance.engine.bounds.balls import Ball, Sum
from conformance.engine.bounds.call import CallBounds
from conformance.layers.description import Index
from conformance.live.chunks import Chunk, Chunks, overlap, within
from conformance.live.observation import Judgement
from conformance.live.operands import LiveOperands
from conformance.live.tensor_judge import TensorJudge


class ChunkedComparison:
    def __init__(self, chunks: Chunks, device: torch.device, cast_first: bool) -> None:
        self.chunks, self.device, self.cast_first = chunks, device, cast_first
        self.observation, self.context, self.spec = chunks.observation, chunks.context, chunks.spec
        self.tensors, self.sharding = TensorJudge(self.observation, device), self.context.sharding
        self.rank = self.sharding.rank if self.sharding else 0
        self.gemms = self.spec.stages[1:] if self.spec.norm else self.spec.stages  # and what lies between
        self.keys = {key.rpartition(".")[0] or key: key for key in self.observation.found}
        found = [one for name, one in self.spec.parameters.items() if name in self.keys]
        self.wholes = {parameter.whole for parameter in found} - {self.spec.returned_bias}
        self.of_norm = self.wholes & {"gamma", "beta"}
        self._open: dict[tuple[str, range], Sum] = {}  # parameters' gradients, by whole and columns

    def run(self) -> Judgement:
        with self.tensors.values().tracking_variance():
            for expert in range(self.spec.groups):
                if self.context.phase != "forward":
                    self._backward(expert)
                    continue
                for rows in self.chunks.rows(expert):
                    self._forward(expert, rows)
        return self.tensors.judgement()

    def _operands(self, chunk: Chunk) -> LiveOperands:
        return LiveOperands(self.chunks.observation_of(chunk), self.device, self.cast_first)

    def _ranks(self, summed: bool) -> Iterable[int]:
        return range(self.sharding.size) if self.sharding and summed else [self.rank]

    def _across_ranks(self, partials: list[Sum], others: int = 0) -> Sum:
        """`others` more terms may be added among them."""
        if len(partials) == 1:
            return partials[0]
        total = reduce(add, (part.maybe_rounded(self.tensors.dtype) for part in partials))
        return total.with_partial_roundings(len(partials) - 1 + others, self.tensors.dtype)

    def _norm_alone(self, expert: int, rows: range) -> tuple[LiveOperands, CallBounds]:
        operands = self._operands(Chunk(self.rank, expert, rows, self.chunks.columns()[0]))
        return operands, CallBounds(operands.spec, operands.setting(), operands.inputs, self.spec.stages[:1])

    def _references_error(self, chunks: list[Chunk], name: str, index: Index) -> Tensor:
        def error(operands: LiveOperands) -> Tensor:
            return (operands.reference(operands.dtype)[name] - operands.reference(torch.float64)[name])[index]

        return reduce(add, (error(self._operands(chunk)) for chunk in chunks))

    def _judge_rows(
        self, name: str, total: Sum, rows: range, chunks: list[Chunk], columns: range | None = None
    ) -> None:
        """`total` is for `rows` of an output or of the input's gradient, and is the sum over `chunks`."""
        held, width = self.observation.held_rows(name), self.observation.shapes()[name][-1]
        if name in self.keys and (kept := overlap(rows, held)):
            total, index = total[within(kept, rows)], (within(kept, chunks[0].rows),)
            window = within(kept, held), within(columns or range(width), range(0))
            error = partial(self._references_error, chunks, name, index)
            self.tensors.judge(self.keys[name], total.mid, total, error, (len(held), width), window)

    # Forward

    def _forward(self, expert: int, rows: range) -> None:
        columns = self.chunks.columns()
        if self.spec.norm and (name := self.spec.norm.output) in self.spec.outputs:
            first = Chunk(self.rank, expert, rows, columns[0])
            self._judge_rows(name, self._norm_alone(expert, rows)[1].outputs[name], rows, [first])
        if not (self.gemms and overlap(rows, self.observation.held_rows("output"))):
            return
        if len(self.spec.projections) > 1:
            self._judge_output(expert, rows, columns, None)
            return
        for part in columns:
            self._judge_output(expert, rows, [part], part)

    def _judge_output(self, expert: int, rows: range, summed: list[range], columns: range | None) -> None:
        def product(chunk: Chunk) -> Sum:
            return self._operands(chunk).bounds().outputs["output"]

        ranks = self._ranks(bool(self.sharding and self.sharding.sums_output))
        chunks = [[Chunk(rank, expert, rows, part) for part in summed] for rank in ranks]
        last = self.spec.projections[-1]
        total = self._across_ranks([reduce(add, map(product, own)) for own in chunks], last.bias == "on")
        if last.bias == "on":
            bias = self._operands(Chunk(self.rank, expert, rows[:0], summed[0])).wholes[last.wholes[1].name]
            total = total.maybe_rounded(self.tensors.dtype) + Sum.of(Ball.exact(bias))
        self._judge_rows("output", total, rows, reduce(add, chunks), columns)

    # Backward

    def _backward(self, expert: int) -> None:
        """The input's gradient sums over columns and a weight's over rows, so each may take a pass."""
        bands, columns = self.chunks.rows(expert), self.chunks.columns()
        together = len(bands) == 1 or len(columns) == 1
        for rows in bands:
            if ("input" in self.keys or self.of_norm) and overlap(rows, self.observation.held_rows("input")):
                self._judge_input_grad(
                    expert, rows, partial(self._add_to_parameters, bands) if together else None
                )
            elif together:
                self._only_parameters(bands, [Chunk(self.rank, expert, rows, part) for part in columns])
        if not together:
            self._only_parameters(
                bands, [Chunk(self.rank, expert, rows, part) for part in columns for rows in bands]
            )
        for name, parameter in self.spec.parameters.items():
            if name in self.keys and (total := self._open.pop((parameter.whole, range(0)), None)):
                self.tensors.judge(self.keys[name], total.mid, total, partial(torch.zeros_like, total.mid))

    def _gradients(self, chunk: Chunk) -> dict[str, Sum]:
        """Of the first GEMM's input, and of the GEMMs' parameters."""
        operands, last = self._operands(chunk), self.spec.projections[-1]
        bounds = operands.bounds()
        found = bounds.gradients(operands.grad_outputs, operands.spec.stages[-len(self.gemms) :])
        if last.bias == "on":
            kept = overlap(chunk.rows, self.observation.held_rows("output"))
            dy = operands.grad_outputs["output"][within(kept, chunk.rows) if kept else slice(0)]
            if len(self.gemms) == 1 or not chunk.columns.start:
                found[last.wholes[1].name] = Sum.along(Ball.exact(dy), 0)[None]
        return found

    def _only_parameters(self, bands: list[range], chunks: list[Chunk]) -> None:
        for chunk in chunks if self.wholes - self.of_norm else []:
            self._add_to_parameters(bands, chunk, self._gradients(chunk))

    def _judge_input_grad(
        self, expert: int, rows: range, also: Callable[[Chunk, dict[str, Sum]], None] | None
    ) -> None:
        """`also` gets each of this rank's chunks, with its gradients."""

        def dgrad(chunk: Chunk) -> Sum:
            gradients = self._gradients(chunk)
            if also and chunk.rank == self.rank:
                also(chunk, gradients)
            return gradients[self.gemms[0].inputs[0]]

        ranks = self._ranks(bool(self.sharding and self.sharding.sums_input_grad))
        chunks = [[Chunk(rank, expert, rows, part) for part in self.chunks.columns()] for rank in ranks]
        kept, found = overlap(rows, self.observation.held_rows("input")), {}
        if self.gemms:
            total = self._across_ranks([reduce(add, map(dgrad, own)) for own in chunks])
            found[self.gemms[0].inputs[0]] = total[within(kept, rows)]
        if self.spec.norm:
            operands, bounds = self._norm_alone(expert, kept)
            found = bounds.gradients(operands.grad_outputs, self.spec.stages[:1], found)
            for whole in self.of_norm:
                self._accumulate((whole, range(0)), found[whole])
        self._judge_rows("input", found["input"], kept, reduce(add, chunks))

    def _accumulate(self, key: tuple[str, range], part: Sum) -> None:
        self._open[key] = self._open[key] + part if key in self._open else part

    def _add_to_parameters(self, bands: list[range], chunk: Chunk, gradients: dict[str, Sum]) -> None:
        for whole in sorted(self.wholes & gradients.keys()):
            self._accumulate((whole, chunk.columns), gradients[whole])
            if chunk.rows != bands[-1]:
                continue
            total = self._open.pop((whole, chunk.columns))
            chunks = [Chunk(chunk.rank, chunk.expert, rows, chunk.columns) for rows in bands]
            for parameter, window, index in self.chunks.places(whole, chunk):
                if parameter.name in self.keys:
                    part, error = total[index], partial(self._references_error, chunks, whole, index)
                    self.tensors.judge(
                        self.keys[parameter.name], part.mid, part, error, parameter.shape, window
                    )
