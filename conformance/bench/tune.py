"""`conformance bench --tune`: which variant of a kernel is fastest for each class of shape.

A variant is timed only if it is right and gives the others' bits. A rehearsal checks them and stops there.
"""

import functools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from conformance.bench import attention_suites, bandwidth_suites, gemm_suites, measuring, timing
from conformance.bench.apart import Apart, Lost
from conformance.bench.gemm_suites import ADDING, LLAMA
from conformance.bench.inputs import seeded
from conformance.bench.measuring import Place
from conformance.bench.tables import Row, Table
from conformance.bench.timing import Suite
from conformance.errors import UsageError
from fastimpl import runtime
from fastimpl.kernels import tuning

FILE_NAME = "tuning.json"

_TOKENS = (64, 256, 1024, 2048, 4096, 8192)
_LEAST_GAIN = 1.02  # a smaller lead may be noise, and the launcher's estimate then stands
_TILE_M, _TILE_N, _TILES_ACROSS = 128, 256, 4
_SWEPT_K, _SWEPT_BANDS = (1024, 2048, 3072, 4096), (1, 3)
_SWEEP = "Sweep of K: "
_COLUMNS = ("Class of shape", "Estimate", "Choice", "Device us")

Seconds = dict[str, float]
"""Of each variant, and of the peer."""


@dataclass
class _Trial:
    """What became of one shape's variants."""

    choice: tuning.Choice | None = None
    checksums: dict[str, int] = field(default_factory=dict)  # of those that are right
    problems: dict[str, str] = field(default_factory=dict)  # of the others
    seconds: Seconds = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)  # peers

    def add(self, variant: str, problem: str | None, checksum: int) -> None:
        first = next(iter(self.checksums), None)
        if not problem and first and self.checksums[first] != checksum:
            problem = f"its bits are not those of {first}"
        if problem:
            self.problems[variant] = problem
        else:
            self.checksums[variant] = checksum

    @property
    def fastest(self) -> str | None:
        """None if the estimate failed: nothing then shows that another gives an untuned launch's bits."""
        if not self.choice or (estimated := self.choice.estimated) not in self.seconds:
            return None
        best = min(self.checksums, key=self.seconds.__getitem__)
        return best if self.seconds[estimated] > _LEAST_GAIN * self.seconds[best] else estimated

    def __str__(self) -> str:
        times = [f"{name}: {1e6 * seconds:.1f}" for name, seconds in self.seconds.items()]
        failures = [f"{name} FAILED: {problem}" for name, problem in self.problems.items()]
        return "; ".join((times or [f"{variant}: right" for variant in self.checksums]) + failures)


def suites(device: torch.device) -> Iterator[Suite]:
    """The most useful come first, since time may run out."""
    yield bandwidth_suites.norm_suite(device, "forward")._replace(peers=["copy"])
    yield from attention_suites.tuned_suites(device)
    shapes = [(tokens, *features) for tokens in _TOKENS for features in LLAMA]
    yield from (gemm_suites.dense_suite(device, layout, shapes) for layout in ("fprop", "dgrad", ADDING))
    yield gemm_suites.experts_suite(device)
    yield from (
        gemm_suites.fp8_suite(device, m, shapes) for m, (_, peer) in gemm_suites.FP8_MODES.items() if peer
    )
    # In a band, each SM has _TILES_ACROSS tiles.
    band, width = _TILE_M * runtime.target(device).sms, _TILES_ACROSS * _TILE_N
    swept = [(bands * band, k, width) for k in _SWEPT_K for bands in _SWEPT_BANDS]
    for suite in (
        gemm_suites.dense_suite(device, "fprop", swept),
        gemm_suites.dense_suite(device, ADDING, [(k, n, m) for m, k, n in swept]),
        gemm_suites.fp8_suite(device, "per tensor", swept),
    ):
        yield suite._replace(title=_SWEEP + suite.title)


def tables(apart: Apart, keyword: str, folder: Path) -> Iterator[tuple[Table, bool]]:
    """Each table again after each of its rows, and whether that row failed."""
    device = apart.device
    paths = [folder / FILE_NAME, tuning.user_path()] if device.is_gpu else []
    _save(paths, {})  # so that a table which cannot be kept is refused before any timing
    for suite in measuring.suites(suites, device, keyword):
        table = measuring.empty_table(suite._replace(title=f"Tuning: {suite.title}"), device, _COLUMNS, "")
        yield table, False
        is_sweep, timed = suite.title.startswith(_SWEEP), []
        for entry, row in zip(suite.entries, table.rows, strict=True):
            trial = _try_variants(apart, Place(device, suites, suite.title, entry.name), entry.kind)
            if (choice := trial.choice) and trial.seconds:
                row.cells[1:4] = choice.shape, choice.estimated, trial.fastest
                if trial.fastest and not is_sweep:
                    _save(paths, {choice.device: {choice.shape: trial.fastest}})
            row.cells[-1], row.met = str(trial), False if trial.problems else None
            measuring.add_to_note(table, trial.unavailable)
            timed.append(trial.seconds)
            yield table, bool(trial.problems)
        if is_sweep and len(timed) == len(_SWEPT_K) * len(_SWEPT_BANDS):
            yield _gaps(suite.title.removeprefix(_SWEEP), timed), False


def _try_variants(apart: Apart, place: Place, kind: str) -> _Trial:
    trial, kernels = _Trial(), (place.title, kind)
    try:
        trial.choice = choice = apart.call(kernels, _prepare, place, patience=4)
        # The estimate goes first, so that it sets the bits.
        for variant in sorted(choice.variants, key=lambda variant: variant != choice.estimated):
            try:
                trial.add(variant, *apart.call((*kernels, variant), _check, place, variant, patience=0.5))
            except Lost as lost:
                trial.problems[variant] = str(lost)
        if place.device.is_gpu and trial.checksums:
            trial.seconds, trial.unavailable = apart.call(kernels, _time, place, list(trial.checksums))
    except Lost as lost:
        trial.problems["this shape"] = str(lost)
    return trial


def _save(paths: Sequence[Path], new: tuning.Table) -> None:
    """Keeps each table's other entries."""
    for path in paths:
        try:
            table = tuning.read(path) if path.exists() else {}
        except tuning.TuningError as error:
            raise UsageError(f"{error} once that file is moved away") from error
        tuning.write(path, table | {device: table.get(device, {}) | new[device] for device in new})


def _gaps(title: str, timed: Sequence[Seconds]) -> Table:
    """From the sweep's rows. The difference of two sizes at one K leaves out the cost of the launch."""
    tiles, rows = _TILES_ACROSS * (_SWEPT_BANDS[1] - _SWEPT_BANDS[0]), []
    for name in timed[0]:
        if all(name in seconds for seconds in timed):
            pairs = zip(timed[::2], timed[1::2], strict=True)
            per_tile = [1e6 * (many[name] - few[name]) / tiles for few, many in pairs]
            slope, gap = statistics.linear_regression(_SWEPT_K, per_tile)
            rows.append(Row([name, *(round(time, 3) for time in (*per_tile, 64 * slope, gap))]))
    note = (
        f"Microseconds that an SM needs for {_TILE_M} x {_TILE_N} outputs. The step and the gap are the "
        "slope and the intercept of a line through them. A variant that failed at any K is left out."
    )
    columns = ["Variant", *(f"K = {k}" for k in _SWEPT_K), "Step of 64", "Gap"]
    return Table(f"The gap between tiles: {title}", columns, rows, note)


def _prepare(place: Place) -> tuning.Choice:
    """Compiles every variant and runs none, so that a hang can soon be told from a slow start."""
    work = measuring.built(place)[1]
    with tuning.observe_choices() as choices, runtime.observe_launches(skip=True) as launches:
        work.ours()
        if not choices:
            raise ValueError("it has no variants here; only the Hopper kernels have")
        for variant in choices[0].variants:
            _forced(variant, work.ours)
    for kernel in {launch.kernel for launch in launches}:
        kernel.compile(runtime.target(place.device.torch_device).arch)
    return choices[0]


def _check(place: Place, variant: str) -> tuple[str | None, int]:
    """What is wrong with its result, and a checksum of its bits, which any one changed element changes."""
    work = measuring.built(place)[1]
    with tuning.forced(variant):
        results = list(work.results())
    words = torch.cat([ours.view(torch.int32).flatten() for ours, _ in results])
    odd = torch.empty_like(words, dtype=torch.int64).random_(generator=seeded(words.device)) | 1
    return timing.check(results, work.precision), int((words * odd).sum())


def _time(place: Place, variants: Sequence[str]) -> tuple[Seconds, dict[str, str]]:
    suite, work = measuring.built(place)
    peers, unavailable = timing.start_peers(work, suite.peers)
    runs = {variant: functools.partial(_forced, variant, work.ours) for variant in variants}
    return {name: each.seconds for name, each in timing.device_times({**runs, **peers}).items()}, unavailable


def _forced(variant: str, run: timing.Run) -> None:
    with tuning.forced(variant):
        run()
