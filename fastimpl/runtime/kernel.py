"""The launcher: one call runs a kernel on a GPU or in the simulator, by its tensors' device."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastimpl.runtime import sources
from fastimpl.runtime.compiler import Binary, compile_kernel
from fastimpl.runtime.signature import Signature
from fastimpl.runtime.simulated import SimulatedFunction
from fastimpl.runtime.targets import gpu_target, simulated_target, target
from fastimpl.tensor_map import TensorMap

Dims = int | Sequence[int]
Function = Callable[[Sequence[int], Sequence[int], Sequence[Any], int, Sequence[torch.Tensor]], Any]


@dataclass
class Launch:
    """One launch, as `observe_launches` lists it."""

    kernel: Any  # a Kernel or a TritonKernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_mem: int
    counters: Any = None  # the simulator's; None on a GPU, and with the checks off


class _Hooks:
    """Process-wide, not per thread: backward runs on a thread of autograd's."""

    def __init__(self) -> None:
        self.observers: list[list[Launch]] = []
        self.skipping = 0
        self.edits: tuple[sources.Edit, ...] = ()
        self.edited: dict[tuple[Kernel, int | str], Function] = {}


_hooks = _Hooks()


def _text_or_path(source: object) -> Path | str:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"source must be CUDA C++ as a str, or the path of a file, not {type(source).__name__}"
        )
    if isinstance(source, str) and ("\n" in source or not source.endswith((".cu", ".cuh", ".ptx"))):
        return source
    path = Path(source).absolute()
    if path.suffix == ".ptx":
        raise ValueError(
            f"Kernel compiles CUDA C++, and {path.name} is PTX: give its text to fastimpl.simulator.load"
        )
    return path


class Kernel:
    """A `__global__` function, compiled on first use for the device of the tensors that it is called with.

    `source` is a file's path or the text itself. `name` is spelt as in C++, such as `"scale<float, 4>"`.
    `defines` become macros, `options` go to NVRTC, and `include_dirs` are searched for headers after the
    folder of the file that includes them.
    """

    def __init__(
        self,
        source: Path | str,
        name: str,
        defines: Mapping[str, object] | None = None,
        *,
        options: Sequence[str] = (),
        include_dirs: Sequence[Path | str] = (),
    ) -> None:
        self.source = _text_or_path(source)
        self.name = name
        for key, value in (defines or {}).items():
            if isinstance(value, torch.dtype):
                raise TypeError(
                    f"the macro {key} is {value}, which C++ does not know: give the name of a C++ type"
                )
        self.defines = {key: int(v) if isinstance(v, bool) else v for key, v in (defines or {}).items()}
        self._options = [*(f"-D{key}={value}" for key, value in sorted(self.defines.items())), *options]
        self._include_dirs = [Path(folder).absolute() for folder in include_dirs]
        self._functions: dict[int | str, Function] = {}

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value}' for key, value in self.defines.items())})"

    def compile(self, arch: str) -> Binary:
        """Needs no GPU, whatever `arch` is."""
        texts = sources.gather(self.source, self._include_dirs, _hooks.edits)
        return compile_kernel(texts, self.name, arch, self._options)

    def __call__(
        self,
        grid: Dims,
        block: Dims,
        args: Sequence[Any],
        shared_mem: int = 0,
        buffers: Sequence[torch.Tensor] = (),
    ) -> None:
        """Launches on torch's current stream, or runs in the simulator. An empty grid does nothing.

        `args` are tensors (passed as pointers), None (a null pointer), numbers, `TensorMap`s, and `np.void`
        or bytes for a struct. `buffers` names the tensors that are reached only through stored pointers.
        """
        grid = (grid, 1, 1) if type(grid) is int else three_dims(grid, "grid")
        if 0 in grid:
            return
        block = (block, 1, 1) if type(block) is int else three_dims(block, "block")
        launch = None
        if _hooks.observers:
            launch, wanted = announce(self, grid, block, shared_mem)
            if not wanted:
                return
        place = place_of(args, buffers, self.name)
        function = _hooks.edited.get((self, place)) if _hooks.edits else self._functions.get(place)
        counters = (function or self._load(place))(grid, block, args, shared_mem, buffers)
        if launch is not None:
            launch.counters = counters

    def _load(self, place: int | str) -> Function:
        binary = self.compile(arch_of(place))
        signature = Signature(binary.ptx, binary.entry, self.name)
        function: Function
        if isinstance(place, str):
            function = SimulatedFunction(binary, signature)
        else:
            from fastimpl.runtime.gpu import GpuFunction

            function = GpuFunction(binary, signature, place)
        if _hooks.edits:
            _hooks.edited[self, place] = function
        else:
            self._functions[place] = function
        return function


def announce(
    kernel: object, grid: tuple[int, int, int], block: tuple[int, int, int], shared_mem: int
) -> tuple[Launch, bool]:
    """Lists a launch with every observer, and says whether to go on with it."""
    launch = Launch(kernel, grid, block, shared_mem)
    for observer in _hooks.observers:
        observer.append(launch)
    return launch, not _hooks.skipping


def three_dims(dims: Any, what: str) -> tuple[int, int, int]:
    sizes = tuple(dims) if isinstance(dims, Sequence) else (dims,)
    if not 1 <= len(sizes) <= 3 or not all(hasattr(size, "__index__") and size >= 0 for size in sizes):
        raise ValueError(f"{what} must be one to three integers that are not negative, not {dims!r}")
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    return x, y, z


def place_of(args: Sequence[Any], buffers: Sequence[torch.Tensor], name: str) -> int | str:
    """The index of the first tensor's GPU, or the architecture that is simulated."""
    for arg in args:
        if isinstance(arg, torch.Tensor):
            tensor = arg
            break
        if isinstance(arg, TensorMap):
            tensor = arg.tensor
            break
    else:
        if not len(buffers):
            raise ValueError(f"{name} needs a tensor among its args or buffers, to choose the device")
        tensor = buffers[0]
    if tensor.is_cuda:
        return tensor.get_device()
    return (simulated_target() if tensor.is_cpu else target(tensor.device)).arch


def arch_of(place: int | str) -> str:
    return place if isinstance(place, str) else gpu_target(place).arch


@contextlib.contextmanager
def observe_launches(skip: bool = False) -> Iterator[list[Launch]]:
    """Lists the launches made inside the block. With `skip`, they are listed but neither compiled nor run."""
    launches: list[Launch] = []
    _hooks.observers.append(launches)
    _hooks.skipping += skip
    try:
        yield launches
    finally:
        _hooks.skipping -= skip
        _hooks.observers = [observer for observer in _hooks.observers if observer is not launches]


@contextlib.contextmanager
def edit_sources(edit: sources.Edit) -> Iterator[None]:
    """Inside the block, kernels are compiled from `edit(filename, text)` of each source and header."""
    outer = _hooks.edits, _hooks.edited
    _hooks.edits, _hooks.edited = (*_hooks.edits, edit), {}
    try:
        yield
    finally:
        _hooks.edits, _hooks.edited = outer
