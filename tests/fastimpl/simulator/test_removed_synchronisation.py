"""Takes each barrier, wait and fence out of the shipped kernels in turn, and expects the simulator to notice.

A site is a place in the source, with the chain of calls that led there. Its copies in the PTX go together.
"""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

import fastimpl
from conformance.gpu_check import attention_sample
from fastimpl.kernels import attention, gemm, norm, tuning
from fastimpl.kernels.gemm import fp8, pipeline
from fastimpl.kernels.groups import Splits
from fastimpl.runtime.simulated import SimulatedFunction
from fastimpl.simulator import KernelFault
from fastimpl.simulator.parser import parse
from tests.fastimpl.simulator import shipped

pytestmark = pytest.mark.soak

SOURCES = {path.name: path for path in (Path(fastimpl.__file__).parent / "kernels").rglob("*.cu*")}
SYNCHRONISES = re.compile(
    r"(bar|barrier|fence|membar)\.|mbarrier\.t\w+_wait|wgmma\.fence|.*\.wait_(group|all)"
)

# Patterns for the sites whose removal cannot be seen.
UNSEEN = (
    # A limit of the checks: the fence after mbarrier.init, which a witness omits too.
    r"^fence\.proxy\.async\S* at [^<]*< pipeline\.cuh: fence_for_async_proxy",
    # A limit of the checks: one lane's wait for its TMA stores counts for the whole warp.
    r"^bar\.warp\.sync .* // Only the lane that issued the stores",
    # In these the lanes have made no access of their own that another lane's arrival could overtake.
    r"^bar\.warp\.sync .*: (if \(step > 0\) )?release\(previous\)",
    r"^bar\.warp\.sync .* release\(acquire\(\)\)",
    r"^bar\.warp\.sync .* wgmma\.cu: pipeline\.fill\(",
)
UNSEEN_IN_HOPPER_ATTENTION = (
    # As in the GEMMs.
    r"^bar\.warp\.sync .*(arrive_as_warp|\bfill\(|staging\.write\()",
    # None of the registers was written since the previous product's fence.
    r"^wgmma\.fence.*(_product\((dweights|dk),|start_values\(\);|_product\(scores, [qk],.*false)",
    # After mbarrier.init; or the test does not reuse the queries' buffer before another fence.
    r"^fence\.proxy\.async.*(proxy\(\); < \w+\.cu: run_block\(|more = begin_tile)",
    # These only keep instructions in order for ptxas, or are implied by another ring's wait.
    r"^mbarrier.*(hold_back|ring_\.reserve\(\)\]; < wgmma_d|wgmma_dq\.cu: v_ring\.load)",
    # The last wait for a turn only leaves the named barrier complete.
    r"^bar\.sync .*turns_?\.end\(\)",
)
# A limit of the checks: one lane writes a log-sum-exp in global memory that the others only read.
UNSEEN_IN_ATTENTION = (r"^bar\.warp\.sync at statistics\.cu",)


def train(layer, rows, width, dtype, recipe=None):
    with fastimpl.autocast(enabled=recipe is not None, recipe=recipe):
        y = layer(torch.randn(rows, width, dtype=dtype, requires_grad=True))
    y.backward(torch.randn_like(y))


def layers():
    """Long enough to wrap every ring of stages, with more tiles than SMs, and some tiles half empty."""
    bf16, delayed = torch.bfloat16, fastimpl.DelayedScaling(amax_history_len=300)
    recipes = [delayed, fastimpl.Float8CurrentScaling(), fastimpl.MXFP8BlockScaling()]
    runs = [(330, 200, bf16, None), (330, 200, torch.float32, None), (1024, 520, bf16, None)]
    runs += [(640, 640, bf16, fastimpl.Float8BlockScaling()), *((544, 640, bf16, r) for r in recipes)]
    for rows, width, dtype, recipe in runs:
        options = {"activation": "swiglu", "fuse_wgrad_accumulation": True, "params_dtype": dtype}
        layer = fastimpl.LayerNormMLP(width, 256, device="cpu", **options)
        for weight in (layer.fc1_weight, layer.fc2_weight):
            weight.main_grad = torch.zeros(weight.shape)
        for _ in range(2 if recipe is delayed else 1):
            train(layer, rows, width, dtype, recipe)
    for rows, width in ((3000, 64), (300, 2048), (9, 70000)):
        train(fastimpl.LayerNorm(width, device="cpu"), rows, width, torch.float32)
    # With a second gradient, rows this wide leave room for only one stage.
    x, gamma = torch.randn(9, 8192), torch.randn(8192)
    y, stats = norm.forward(x, gamma, None, 1e-5, False)
    norm.backward(y, x, stats, gamma, True, False, dy2=y)


def hopper_gemms():
    """Each way through the main loop and the epilogue, with several tiles for some block."""
    bf16, cpu = torch.bfloat16, torch.device("cpu")

    def quantized(rows, k, block, groups=()):
        shape = (*groups, -(-rows // block[0]), k // 128) if block else groups or (1,)
        return fp8.Operand(torch.randn(*groups, rows, k).to(torch.float8_e4m3fn), torch.rand(shape), block)

    for sizes, n, k in (([120, 20], 520, 640), ([24] * 6, 264, 128)):
        splits, m, count = Splits(sizes, sum(sizes), cpu), sum(sizes), len(sizes)
        x, weight, bias = (
            torch.randn(m, k, dtype=bf16),
            torch.randn(count, n, k, dtype=bf16),
            torch.randn(count, n),
        )
        per_tensor = (
            quantized(m, k, None)._replace(scale_inv=torch.rand(count)),
            quantized(n, k, None, (count,)),
        )
        blockwise = quantized(m, k, (1, 128)), quantized(n, k, (128, 128), (count,))
        for dtype, ld in ((bf16, n), (torch.float32, n), (bf16, n + 1)):  # TMA cannot write the last.
            out = torch.zeros(m, ld, dtype=dtype)[:, :n]
            with tuning.forced(pipeline.WIDE.name):
                gemm.fprop(x, weight, bias, splits, out=out)
                fp8.fprop(*per_tensor, bias, splits, out=out, fast_accumulation=True)
                fp8.fprop(*per_tensor, bias, splits, out=out)
                fp8.fprop(*blockwise, bias, splits, out=out)
                gemm.wgrad(x.T.contiguous()[:, :128], weight[0].T.contiguous(), out[:128], gemm.Store.ADD)
                fp8.wgrad(blockwise[0], quantized(n, k, (128, 128)), out, gemm.Store.ADD)
            fp8.wgrad(blockwise[0], quantized(n, k, (1, 128)), out, gemm.Store.ADD)
    # Where a group has no rows, a warp beyond the tile's rows does nothing but read its ticket.
    empty, x = Splits([0] * 15 + [8], 8, cpu), torch.randn(8, 8, dtype=bf16)
    gemm.wgrad(x, x, torch.empty(16, 8, 8), gemm.Store.FRESH, empty)
    x = quantized(8, empty.padded_rows, None)._replace(scale_inv=torch.rand(16))
    fp8.wgrad(x, x, torch.empty(16, 8, 8), gemm.Store.FRESH, empty)


def portable_attention():
    """Several tiles for each warp, and a broadcast bias, so that every buffer is filled more than once."""
    cpu, fp32 = torch.device("cpu"), torch.float32
    attention_sample.general(fp32, cpu)
    attention_sample.row_statistics(cpu)
    attention_sample.rotations(fp32, cpu)


def experts_and_loss():
    """With several warps in every block, and more chunks than a warp has lanes."""
    x, probs = torch.randn(70, 1032, requires_grad=True), torch.rand(70, 40, requires_grad=True)
    mask, routes = probs > 0.9, int((probs > 0.9).sum())
    rows, row_id_map = fastimpl.moe_permute(x, mask, routes)
    rows = fastimpl.moe_sort_chunks_by_index(rows, mask.sum(0), torch.arange(40).flip(0))
    fastimpl.moe_sort_chunks_by_index(
        rows, mask.sum(0), torch.arange(40).clamp(max=38)
    )  # All must hear of it.
    merged = fastimpl.moe_unpermute(rows, row_id_map, probs)
    fastimpl.parallel_cross_entropy(merged[None], torch.arange(70), reduce_loss=True).backward()


def hopper_attention():
    """Every ring wraps, with the tile's operands in registers (width 64) and in shared memory."""
    for width in (64, 128):
        for queries, keys, heads in ((16, 520, 1), (400, 16, 1), (16, 16, 8)):
            q, k = (torch.randn(1, tokens, heads, width, dtype=torch.bfloat16) for tokens in (queries, keys))
            problem = attention.Problem(q, k, k, 0.1)
            _, lse = attention.forward(problem)
            attention.backward(problem, q, lse, torch.randn_like(lse))


def workload_of(kernel):
    if kernel.source.stem.startswith("wgmma_"):
        return hopper_attention
    if kernel.source.stem in ("row_map", "permutation", "cross_entropy"):
        return experts_and_loss
    if kernel.source.stem.startswith("portable_") or kernel.source.stem in ("extents", "statistics", "rope"):
        return portable_attention
    return hopper_gemms if kernel.name.endswith("wgmma") else layers


class Replay:
    """One launch, with its memory as it was before and after."""

    def __init__(self, function, launch, arguments):
        self.function, self._launch, self._arguments = function, launch, arguments
        tensors = [getattr(arg, "tensor", arg) for arg in (*arguments[2], *arguments[4])]
        storages = [tensor.untyped_storage() for tensor in tensors if isinstance(tensor, torch.Tensor)]
        self._memory = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages]
        self._before = [memory.clone() for memory in self._memory]
        self.counters = launch(function, *arguments)
        self._after = [memory.clone() for memory in self._memory]

    def goes_wrong(self, ptx):
        for memory, before in zip(self._memory, self._before, strict=True):
            memory.copy_(before)
        edited = SimulatedFunction(
            dataclasses.replace(self.function._binary, ptx=ptx), self.function._signature
        )
        try:
            self._launch(edited, *self._arguments)
        except KernelFault as fault:
            if fault.kind in ("invalid PTX", "unknown instruction"):
                raise
            return True
        return not all(map(torch.equal, self._memory, self._after))


def sites(binary):
    unit, found = parse(binary.ptx), {}
    for statement in unit.routines[binary.entry].body:
        if SYNCHRONISES.match(statement.opcode):
            found.setdefault((unit.source_line(statement), statement.opcode), []).append(statement)
    return found


def without(ptx, statements):
    lines = ptx.split("\n")
    for statement in statements:
        passed = (
            f"mov.pred {statement.operands.split(',')[0]}, 1"
            if "mbarrier.t" in statement.opcode
            else "nanosleep.u32 0"
        )
        at = statement.line - 1
        lines[at], count = re.subn(re.escape(statement.opcode) + "[^;]*", passed, lines[at])
        assert count == 1
    return "\n".join(lines)


def described(site):
    """By its source text, which outlives its line numbers."""
    place, opcode = site
    frames = [(SOURCES.get(file), int(line)) for file, line in re.findall(r"([\w.]+):(\d+)", place)]
    lines = (
        f"{path.name}: {path.read_text().splitlines()[line - 1].strip()}" for path, line in frames if path
    )
    return f"{opcode} at {' < '.join(lines)}"


def record(monkeypatch, workload, archs):
    replays, launch = [], SimulatedFunction.__call__

    def recording(function, *arguments):
        replays.append(Replay(function, launch, arguments))
        return replays[-1].counters

    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(SimulatedFunction, "__call__", recording)
        for arch in archs:
            patch.setenv("FASTIMPL_SIM_ARCH", arch)
            workload()
    return sorted(replays, key=lambda replay: replay.counters.instructions)


@pytest.mark.parametrize(
    ("workload", "archs", "unseen"),
    [
        (layers, shipped.SIMULATED, ()),
        (hopper_gemms, ["sm_90a"], UNSEEN),
        (portable_attention, ["sm_80"], UNSEEN_IN_ATTENTION),
        (experts_and_loss, ["sm_90a"], ()),
        (hopper_attention, ["sm_90a"], UNSEEN_IN_HOPPER_ATTENTION),
    ],
    ids=["portable", "hopper", "portable attention", "experts", "hopper attention"],
)
def test_every_removal_is_caught_or_explained(monkeypatch, workload, archs, unseen):
    replays = record(monkeypatch, workload, archs)
    ran = [replay.counters.by_line().keys() for replay in replays]
    by_binary = {binary: sites(binary) for binary in {replay.function._binary for replay in replays}}

    def is_caught(site):
        """Failing to see a removal takes every replay, so a site that is known for it gets just the first."""
        known = any(re.search(pattern, described(site)) for pattern in unseen)
        for seed in ("", "1"):
            monkeypatch.setenv("FASTIMPL_SIM_SEED", seed)
            for replay, lines in zip(replays, ran, strict=True):
                binary = replay.function._binary
                statements = by_binary[binary].get(site)
                if statements and site[0] in lines:
                    caught = replay.goes_wrong(without(binary.ptx, statements))
                    if caught or known:
                        return caught
        return False

    kernels = [each for each in shipped.variants() if workload_of(each[0]) is workload]
    every = sorted({site for kernel, arch in kernels for site in sites(kernel.compile(arch))})
    missed = [described(site) for site in every if not is_caught(site)]
    print(f"{len(every) - len(missed)} of {len(every)} removals were caught. Not caught:", *missed, sep="\n")
    assert [site for site in missed if not any(re.search(pattern, site) for pattern in unseen)] == []
    assert [pattern for pattern in unseen if not any(re.search(pattern, site) for site in missed)] == []
