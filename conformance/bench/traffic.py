"""Memory traffic, bank conflicts and the norms' blocks. These are counts, not timings."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from conformance.bench import expert_work
from conformance.bench.inputs import RECIPES, normal, quantizer_for
from conformance.bench.tables import Row, Table
from fastimpl import runtime
from fastimpl.kernels import activation, bias_grad, gemm, norm, quantize
from fastimpl.kernels.gemm import fp8 as gemm_fp8

MOST_TRAFFIC = 1.1
# Below this many rows, the sums that each block of norm backward writes are too large a share for that.
LONG_BATCH = 5120
MOST_TRAFFIC_OF_SHORT_BATCH = {"LayerNorm": 1.45, "RMSNorm": 1.25}
H100_SMS = 132
_CPU = torch.device("cpu")


class Job(NamedTuple):
    name: str
    run: Callable[[], object]
    least_bytes: int
    most_traffic: float | None = MOST_TRAFFIC


def tables() -> Iterator[Table]:
    yield _traffic_table()
    yield _conflicts_table()
    yield norm_blocks_table()


def _traffic_table() -> Table:
    rows = []
    for job in _jobs():
        moved, sectors, conflicts = _count("sm_90a", job.run)
        ratio, most = moved / job.least_bytes, job.most_traffic
        met = None if most is None else ratio <= most and conflicts == 0
        cells = [job.name, round(ratio, 3), round(sectors / job.least_bytes, 3), conflicts]
        rows.append(Row([*cells, None if most is None else f"<= {most}, no conflicts"], met))
    columns = ["Work", "Bytes / minimum", "In 32-byte sectors", "Bank conflicts", "Target"]
    note = (
        "Counted in the simulator, which has no cache, for bf16 on sm_90a. The minimum reads each input "
        "and writes each output once; current scaling must read twice. Rows too wide for gamma and its sums "
        "to stay on the chip have no target. "
        f"Below {LONG_BATCH:,} rows, norm backward moves more so that it can use every SM."
    )
    return Table("Memory traffic", columns, rows, note)


def _conflicts_table() -> Table:
    rows = []
    for name, arch, run in _gemms():
        short, long = (_count(arch, functools.partial(run, k))[2] for k in (256, 512))
        rows.append(Row([name, arch, long - short, "0"], met=long == short))
    note = "Counted in the simulator: the conflicts that are added when K doubles."
    return Table(
        "Bank conflicts in the GEMMs' main loops", ["Work", "Architecture", "Conflicts", "Target"], rows, note
    )


def norm_blocks_table() -> Table:
    batches, rows = (1024, 2048, 8192, 65536), []
    for name in ("LayerNorm", "RMSNorm"):
        for width in (768, 4096, 16384):
            blocks = [_backward_blocks(batch, width, name == "RMSNorm") for batch in batches]
            met = all(count >= H100_SMS and count % H100_SMS == 0 for count in blocks)
            rows.append(Row([f"{name}, width {width}", *blocks, f"whole waves of {H100_SMS}"], met))
    note = f"The launcher's grid for bf16, which is the same on every GPU. An H100 has {H100_SMS} SMs."
    columns = ["Work", *(f"{batch} rows" for batch in batches), "Target"]
    return Table("Blocks of norm backward", columns, rows, note)


def _backward_blocks(rows: int, width: int, rms: bool) -> int:
    row = torch.empty(width, dtype=torch.bfloat16)
    x = row.expand(rows, width)
    with counting("sm_90a", skip=True) as launches:
        norm.backward(x, x, torch.empty(rows, 3), row, rms, False, need_dx=False, params_dtype=x.dtype)
    return launches[0].grid[0]


@contextlib.contextmanager
def counting(arch: str, skip: bool = False) -> Iterator[list[runtime.Launch]]:
    settings = {"FASTIMPL_SIM_ARCH": arch, "FASTIMPL_SIM_CHECK": "1", "FASTIMPL_GEMM": ""}
    with mock.patch.dict(os.environ, settings), runtime.observe_launches(skip) as launches:
        yield launches


def _count(arch: str, run: Callable[[], object]) -> tuple[int, int, int]:
    with counting(arch) as launches:
        run()
    counters = [launch.counters for launch in launches]
    return (
        sum(each.global_bytes_read + each.global_bytes_written for each in counters),
        32 * sum(each.global_sectors_read + each.global_sectors_written for each in counters),
        sum(each.bank_conflicts for each in counters),
    )


def _jobs() -> Iterator[Job]:
    for rows, width in ((LONG_BATCH, 256), (512, 768), (256, 4096), (96, 16384)):
        for rms in (False, True):
            yield from _norm_jobs(rows, width, rms, has_target=True)
    yield from _norm_jobs(8, 65536, rms=False, has_target=False)

    h, dout = normal(_CPU, 256, 1024), normal(_CPU, 256, 512)
    for name, incoming in (("gelu", h), ("swiglu", dout)):
        function = activation.Activation(name)
        yield Job(
            f"{name} forward", functools.partial(activation.forward, h, function), h.nbytes + incoming.nbytes
        )
        backward = functools.partial(activation.backward, incoming, h, function, h.dtype)
        yield Job(f"{name} backward and bias gradient", backward, 2 * h.nbytes + incoming.nbytes)
    yield Job("bias gradient", functools.partial(bias_grad.bias_grad, h, h.dtype), h.nbytes)
    for recipe in RECIPES:
        run = functools.partial(quantize.quantize, h, quantizer_for(recipe, _CPU))
        reads = 2 if recipe == "current" else 1
        yield Job(f"quantize both ways, {recipe}", run, reads * h.nbytes + 2 * h.numel())
    for name, work in expert_work.counted_passes():
        yield Job(name, work.ours, work.least_bytes)


def _norm_jobs(rows: int, width: int, rms: bool, has_target: bool) -> Iterator[Job]:
    x, gamma = normal(_CPU, rows, width), normal(_CPU, width)
    layer = "RMSNorm" if rms else "LayerNorm"
    name = f"{layer} {rows} x {width}"
    parameters = gamma.nbytes * (1 if rms else 2)
    saved: list[Tensor] = []

    def forward() -> None:
        saved[:] = norm.forward(x, gamma, None if rms else gamma, 1e-5, False)

    def backward() -> None:
        norm.backward(saved[0], x, saved[1], gamma, rms, False, params_dtype=x.dtype)

    most = MOST_TRAFFIC if rows >= LONG_BATCH else MOST_TRAFFIC_OF_SHORT_BATCH[layer]
    jobs = (
        Job(f"{name} forward", forward, 2 * x.nbytes + parameters),
        Job(f"{name} backward", backward, 3 * x.nbytes + gamma.nbytes + parameters, most),
    )
    return (job if has_target else job._replace(most_traffic=None) for job in jobs)


def _gemms() -> Iterator[tuple[str, str, Callable[[int], object]]]:
    def product(layout: str, dtype: torch.dtype, k: int) -> None:
        wide, tall = normal(_CPU, 128, k, dtype=dtype), normal(_CPU, k, 128, dtype=dtype)
        if layout == "fprop":
            gemm.fprop(wide, wide)
        elif layout == "dgrad":
            gemm.dgrad(wide, tall)
        else:
            gemm.wgrad(tall, tall, torch.empty(128, 128), gemm.Store.FRESH)

    def fp8_product(recipe: str, k: int) -> None:
        operand = quantize.quantize(normal(_CPU, 128, k), quantizer_for(recipe, _CPU)).rowwise
        assert operand is not None
        gemm_fp8.fprop(operand, operand, out=torch.empty(128, 128))

    for layout in ("fprop", "dgrad", "wgrad"):
        yield f"fp32 {layout}", "sm_80", functools.partial(product, layout, torch.float32)
        for arch in ("sm_80", "sm_90a"):
            yield f"bf16 {layout}", arch, functools.partial(product, layout, torch.bfloat16)
    for recipe in ("delayed", "1x128", "MXFP8"):
        for arch in ("sm_80", "sm_90a"):
            yield f"FP8 fprop, {recipe}", arch, functools.partial(fp8_product, recipe)
