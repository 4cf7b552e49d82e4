"""Cuts a call into chunks, each a call of a smaller layer: some rows of one expert, and some of `out`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch

from conformance.layers.bases import NormAlone, WithGemm
from conformance.layers.description import Index, Layer, Parameter
from conformance.layers.recipes import SCALE_SLOTS
from conformance.live import stored
from conformance.live.observation import Observation

MEMORY = 4 * 2**30  # bytes that judging one call may take, unless the caller says otherwise
BYTES_PER_ELEMENT = 320  # of an activation or a weight: the reference and the bounds keep 40 float64 at most
SHORTEST, FP8_BLOCK = 32, 128  # chunks are cut at multiples of these


def memory_for(spec: Layer, rows: int | dict[str, int]) -> int:
    return BYTES_PER_ELEMENT * sum(spec.elements(rows))


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


@dataclass(frozen=True)
class Chunk:
    rank: int
    expert: int
    rows: range
    columns: range  # of `out`; a norm alone has one


class Chunks:
    """The largest that fit `memory`, or else the smallest that there are. `needed` is what one takes."""

    def __init__(self, observation: Observation, memory: int) -> None:
        self.observation, self.context = observation, observation.context
        self.spec = spec = self.context.spec
        self.out = spec.out if isinstance(spec, WithGemm) else 1
        self.gated = bool(spec.activation_stage and spec.activation_stage.gated)
        fp8 = self.context.fp8 and self.context.fp8.kind
        self.multiple = FP8_BLOCK if fp8 else SHORTEST
        # A current scale depends on its whole tensor. A second GEMM sums over `out`, perhaps in a narrow
        # accumulator. A gate's blocks may straddle its halves.
        self.cuts_rows = not fp8 or fp8.delayed or not fp8.per_tensor
        self.cuts_columns = not fp8 or (
            self.cuts_rows and (len(spec.projections) == 1 or not (fp8.per_tensor or self.out % FP8_BLOCK))
        )
        self.most_rows, self.most_columns = self._fitting(memory)
        self.needed = self._memory(self.most_rows, self.most_columns)
        self._holders: dict[tuple[str, int | None], list[Parameter]] = {}
        for parameter in spec.parameters.values():
            expert = parameter.index[0] if parameter.index else None
            self._holders.setdefault((parameter.whole, expert), []).append(parameter)  # type: ignore[arg-type]

    @staticmethod
    def can_cut(spec: Layer) -> bool:
        return spec.has_rows and isinstance(spec, WithGemm | NormAlone)

    def _narrowed(self, columns: int) -> Layer:
        return self.spec.narrowed(columns) if isinstance(self.spec, WithGemm) else self.spec

    def _memory(self, rows: int, columns: int) -> int:
        return memory_for(self._narrowed(columns), rows)

    def _fitting(self, memory: int) -> tuple[int, int]:
        def smaller(size: int, may: bool) -> int:
            return (
                max(min(size, self.multiple), size * 3 // 4 // self.multiple * self.multiple) if may else size
            )

        sizes = max(*self.context.splits, 1), self.out
        while self._memory(*sizes) > memory:
            rows, columns = sizes
            options = {(smaller(rows, self.cuts_rows), columns), (rows, smaller(columns, self.cuts_columns))}
            if not (options := options - {sizes}):
                break
            sizes = min(options, key=lambda option: (self._memory(*option), option))
        return sizes

    def _cut(self, span: range, most: int) -> list[range]:
        """Into parts of nearly one size."""
        if len(span) <= most:
            return [span]
        count, units = -(-len(span) // most), -(-len(span) // self.multiple)
        ends = [min(units * n // count * self.multiple, len(span)) for n in range(count + 1)]
        return [span[start:stop] for start, stop in pairwise(ends)]

    def columns(self) -> list[range]:
        return self._cut(range(self.out), self.most_columns)

    def rows(self, expert: int) -> list[range]:
        """Under sequence parallelism also cut round this rank's own, the only ones that need a sum."""
        ends, sharding = [0, *accumulate(self.context.splits)][expert : expert + 2], self.context.sharding
        if sharding and ends[1] and not self.context.fp8:
            own = sharding.own_rows(ends[1])
            ends = sorted({*ends, own.start, own.stop})
        return [part for span in pairwise(ends) for part in self._cut(range(*span), self.most_rows)]

    def observation_of(self, chunk: Chunk) -> Observation:
        """What the smaller layer is given. Its last bias is returned, so that chunks can be added up."""
        given, spec = self.observation.of_rank(chunk.rank), self._narrowed(len(chunk.columns))
        rows, columns = (slice(span.start, span.stop) for span in (chunk.rows, chunk.columns))
        taken = {}
        for name, shape in self.observation.shapes().items():
            if (key := name if name in spec.inputs else f"grad_{name}") in given:
                is_cut = name == "output" and len(spec.projections) == 1
                taken[key] = given[key].reshape(shape)[rows, columns if is_cut else slice(None)]
        for key in SCALE_SLOTS.keys() & given.keys():
            taken[key] = given[key].chunk(self.spec.groups)[chunk.expert]
        for name, parameter in spec.parameters.items():
            if parameter.role in ("gamma", "beta"):
                taken[name] = given[name]
                continue
            places = list(self.places(parameter.whole, chunk))
            for suffix in ("", *stored.SUFFIXES):
                if places[0][0].name + suffix in given:
                    parts = [given[holder.name + suffix][window] for holder, window, _ in places]
                    parts = [part.reshape(-1, *parameter.shape[1:]) for part in parts]
                    taken[name + suffix] = torch.cat(parts)
        return Observation(replace(self.context, spec=spec, splits=[len(chunk.rows)], sharding=None), taken)

    def places(self, whole: str, chunk: Chunk) -> Iterator[tuple[Parameter, tuple[slice, ...], Index]]:
        """Each parameter that holds some of the chunk's `whole`, with the part's index in either."""
        holders = self._holders.get((whole, chunk.expert)) or self._holders[whole, None]
        columns = chunk.columns
        if whole not in [one.name for one in self.spec.projections[0].wholes]:
            is_weight = holders[0].role == "weight"
            yield holders[0], (slice(None), within(columns, range(0))) if is_weight else (), (0,)
            return
        spans = (
            [columns, range(columns.start + self.out, columns.stop + self.out)] if self.gated else [columns]
        )
        for number, span in enumerate(spans):
            in_chunk = range(span.start - number * len(span), span.stop)
            for holder in holders:
                piece = holder.index[-1] if holder.index else None
                held = range(piece.start, piece.stop) if isinstance(piece, slice) else range(span.stop)
                if not (common := overlap(span, held)):
                    continue
                if holder.index:
                    yield holder, (within(common, held),), (0, within(common, in_chunk))
                else:  # it holds every expert's
                    expert = slice(chunk.expert, chunk.expert + 1)
                    yield holder, (expert, within(common, held)), (slice(None), within(common, in_chunk))
