"""Runs the simulator's Triton witnesses on a real GPU too, from the same PTX, and compares the bits.

    python -m scripts.witnesses_on_gpu [I/N]

Each launch is made with the witness's own small integers, and again with random numbers.
It needs a Hopper GPU. The exit status is 1 if the integers give different bits.
"""

import copy
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import cupy
import numpy as np
import torch
import triton
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.fastimpl.simulator import triton_kernels
from tests.fastimpl.simulator.compilers import Descriptor, TritonLaunch
from tests.fastimpl.simulator.witnesses import WITNESSES

simulate = TritonLaunch.run


def tensors_of(args: Sequence[Any]) -> list[torch.Tensor]:
    unwrapped = (arg.tensor if isinstance(arg, Descriptor) else arg for arg in args)
    return [arg for arg in unwrapped if isinstance(arg, torch.Tensor)]


def with_tensors(launch: TritonLaunch, tensors: Sequence[torch.Tensor]) -> TritonLaunch:
    other, fresh = copy.copy(launch), iter(tensors)

    def replaced(arg: Any) -> Any:
        if isinstance(arg, Descriptor):
            return Descriptor(next(fresh), arg.block, arg.layout)
        return next(fresh) if isinstance(arg, torch.Tensor) else arg

    other.args = list(map(replaced, launch.args))
    return other


def for_triton(arg: Any) -> Any:
    if not isinstance(arg, Descriptor):
        return arg
    if arg.layout:
        return GluonDescriptor.from_tensor(arg.tensor, list(arg.block), arg.layout)
    return TensorDescriptor.from_tensor(arg.tensor, list(arg.block))


def run_on_the_gpu(launch: TritonLaunch, grid: tuple[int, ...]) -> None:
    metadata, grid = launch.metadata, (*grid, 1, 1)[:3]
    if metadata.target.arch == 90:
        launch.compiled[grid](*map(for_triton, launch.args), *launch.constants.values())
    else:  # an older GPU's cubin does not load, so the driver compiles its PTX
        module = cupy.cuda.function.Module()
        module.load(launch.ptx.encode() + b"\0")
        function = module.get_function(metadata.name)
        most_shared = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        cupy.cuda.driver.funcSetAttribute(function.ptr, most_shared, metadata.shared)
        args = [np.uint64(a.data_ptr()) if isinstance(a, torch.Tensor) else np.int32(a) for a in launch.args]
        scratch = np.uint64(0), np.uint64(0)
        function(grid, (32 * metadata.num_warps, 1, 1), (*args, *scratch), metadata.shared)
    torch.cuda.synchronize()


def count_differences(launch: TritonLaunch, grid: tuple[int, ...], tensors: Sequence[torch.Tensor]) -> int:
    """The elements whose bits differ after the launch."""
    real, simulated = [tensor.cuda() for tensor in tensors], [tensor.clone() for tensor in tensors]
    run_on_the_gpu(with_tensors(launch, real), grid)
    simulate(with_tensors(launch, simulated), grid)
    return sum(
        int((bytes_of(one.cpu()) != bytes_of(other)).any(1).sum())
        for one, other in zip(real, simulated, strict=True)
    )


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, 1).view(torch.uint8)


def randomised(tensor: torch.Tensor) -> torch.Tensor:
    return torch.randn(tensor.shape).to(tensor.dtype) if tensor.is_floating_point() else tensor


def compare(name: str, launch: TritonLaunch, grid: tuple[int, ...]) -> int:
    torch.manual_seed(0)
    given = tensors_of(launch.args)
    exact, rounded = (count_differences(launch, grid, t) for t in (given, list(map(randomised, given))))
    print(f"{name}: {exact} elements differ with its own inputs, and {rounded} with random ones", flush=True)
    return exact


def compare_witness(name: str) -> int:
    differences = []

    def run_both(launch: TritonLaunch, grid: tuple[int, ...]) -> Any:
        differences.append(compare(name, launch, grid))
        return simulate(launch, grid)

    with mock.patch.object(TritonLaunch, "run", run_both):
        WITNESSES[name]()
    if not differences:
        print(f"{name}: not compared, since it makes no launch of this kind", flush=True)
    return sum(differences)


def compare_approximations() -> None:
    """No witness has these, since the PTX ISA gives only bounds for `ex2.approx` and `div.full`."""
    zeros = torch.zeros
    for kernel, args, constants, grid in (
        (triton_kernels.softmax, (zeros(4, 1024), zeros(4, 1024), 1024), {"BLOCK": 1024}, (4,)),
        (triton_kernels.math_functions, (zeros(1024), zeros(4, 1024)), {"N": 1024}, (1,)),
    ):
        compare(kernel.__name__, TritonLaunch(kernel, 90, args, constants), grid)


def main(shard: str = "1/1") -> None:
    number, count = map(int, shard.split("/"))
    triton.set_allocator(lambda size, _align, _stream: torch.empty(size, dtype=torch.uint8, device="cuda"))
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")
    if number == 1:
        compare_approximations()
    sys.exit(any([compare_witness(name) for name in list(WITNESSES)[number - 1 :: count]]))  # noqa: C419


if __name__ == "__main__":
    main(*sys.argv[1:])
