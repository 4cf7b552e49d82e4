"""The simulator against Triton's interpreter, on one kernel: python -m tests.fastimpl.simulator.benchmark"""

import functools
import sys
import time

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from tests.fastimpl.simulator.compilers import TritonLaunch

SIZE, TILE = 256, 64
LEAST_SPEEDUP, MOST_CHECK_COST = 5, 5


@triton.jit
def matmul(a, b, c, SIZE: tl.constexpr, TILE: tl.constexpr):
    steps = tl.arange(0, TILE)
    rows, columns = tl.program_id(0) * TILE + steps[:, None], tl.program_id(1) * TILE + steps[None, :]
    total = tl.full((TILE, TILE), 0, tl.float32)
    for k in range(0, SIZE, TILE):
        x, y = (
            tl.load(a + rows * SIZE + k + steps[None, :]),
            tl.load(b + (k + steps[:, None]) * SIZE + columns),
        )
        total = tl.dot(x, y, total)
    tl.store(c + rows * SIZE + columns, total)


def least_seconds(run, result, expected):
    """Of ten runs, in this thread's CPU time, each of which must be right."""
    times = []
    for _ in range(10):
        result.fill_(torch.nan)
        start = time.thread_time()
        run()
        times.append(time.thread_time() - start)
        assert torch.equal(result, expected)
    return min(times)


def main():
    a, b = torch.randint(
        1, 9, (2, SIZE, SIZE), generator=torch.Generator().manual_seed(0)
    ).half()  # no zeros to skip
    c, grid, constants = torch.empty(SIZE, SIZE), (SIZE // TILE,) * 2, {"SIZE": SIZE, "TILE": TILE}
    measure = functools.partial(least_seconds, result=c, expected=a.float() @ b.float())
    launches = {arch: TritonLaunch(matmul, arch, (a, b, c), constants) for arch in (80, 90)}
    interpreted = InterpretedFunction(matmul.fn)
    baseline = measure(lambda: interpreted[grid](a, b, c, **constants))
    print(f"Triton {triton.__version__}'s interpreter: {1e3 * baseline:.1f} ms")
    met = True
    for arch, launch in launches.items():
        plain, checked = (
            measure(functools.partial(launch.run, grid, launch.function(check=on))) for on in (False, True)
        )
        print(
            f"sm_{arch}: {1e3 * plain:.1f} ms, {baseline / plain:.1f} times as fast; "
            f"with the checks {1e3 * checked:.1f} ms, {checked / plain:.1f} times as long"
        )
        met &= baseline / plain >= LEAST_SPEEDUP and checked / plain <= MOST_CHECK_COST
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
