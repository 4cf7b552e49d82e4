"""A warp-specialised matmul in Gluon, Triton's lower-level language. One warp loads and four multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

STAGES = gl.constexpr(2)
_async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name in Triton 3.6


@gluon.jit
def _load(a, b, a_tiles, b_tiles, full, empty, steps):
    for step in range(steps):
        stage, k = step % STAGES, step * a.block_type.shape[1]
        mbarrier.wait(empty.index(stage), (step // STAGES + 1) % 2)
        mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        _async_load(a, [0, k], full.index(stage), a_tiles.index(stage))
        _async_load(b, [k, 0], full.index(stage), b_tiles.index(stage))


@gluon.jit
def _multiply(a_tiles, b_tiles, full, empty, steps, out):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = gl.zeros((64, 64), gl.float32, layout)
    for step in range(steps):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES % 2)
        total = hopper.warpgroup_mma(a_tiles.index(stage), b_tiles.index(stage), total)
        mbarrier.arrive(empty.index(stage))
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    gl.store(out + 64 * rows + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :], total)


@gluon.jit
def specialised_matmul(a, b, out, steps):
    a_tiles = gl.allocate_shared_memory(a.dtype, [STAGES, 64, 64], a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES, 64, 64], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    gl.warp_specialize(
        [
            (_multiply, (a_tiles, b_tiles, full, empty, steps, out)),
            (_load, (a, b, a_tiles, b_tiles, full, empty, steps)),
        ],
        [1],
        [24],
    )
