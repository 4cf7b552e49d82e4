"""One NVRTC compilation gives the PTX for the simulator, the cubin for the GPU and ptxas's report.

CuPy's `RawKernel` is not used: it needs a driver, and it appends `-ftz=true`, which flushes subnormals.
"""

import functools
import importlib.metadata
import importlib.resources
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from fastimpl import cache

_OPTIONS = (
    "--std=c++17",
    "--generate-line-info",
    "--ptxas-options=-v",
    "--no-source-include",  # else a header in the working directory could stand in for one of ours
    "--no-cache",  # NVRTC's own cache would skip ptxas, and with it the report
)
_INSTALL = "pip install cupy-cuda13x nvidia-cuda-nvrtc nvidia-cuda-runtime cuda-pathfinder"


class CompileError(RuntimeError):
    """The compiler refused a kernel, or there is no compiler."""


@dataclass(frozen=True)
class Binary:
    """A kernel compiled for one architecture. Sizes are ptxas's, in bytes."""

    entry: str  # the mangled name
    arch: str
    ptx: str
    cubin: bytes
    log: str

    @property
    def registers(self) -> int:
        return self._reported(r"Used (\d+) registers")

    @property
    def spills(self) -> int:
        return self._reported(r"(\d+) bytes spill stores")

    @property
    def stack(self) -> int:
        return self._reported(r"(\d+) bytes stack frame")

    @property
    def static_shared(self) -> int:
        return self._reported(r"(\d+) bytes smem", absent=0)

    def _reported(self, pattern: str, absent: int | None = None) -> int:
        report = self.log.partition(f"Compiling entry function '{self.entry}'")[2]
        figures = re.findall(pattern, report.partition("Compiling entry function")[0])
        if figures:
            return max(map(int, figures))
        if absent is None:
            raise LookupError(f"ptxas's report on {self.entry} has nothing like {pattern!r}")
        return absent


def compile_kernel(texts: Mapping[str, str], name: str, arch: str, options: Sequence[str]) -> Binary:
    """Compiles `texts` (the main file, then its headers), or fetches the result from the cache."""
    options = [f"--gpu-architecture={arch}", *_OPTIONS, *options]
    key = [_compiler_version(), name, "\0".join(options), *(part for item in texts.items() for part in item)]
    folder = cache.entry("nvrtc", key, lambda scratch: _run_nvrtc(texts, name, options, scratch))
    entry, ptx, log = ((folder / file).read_text(encoding="utf-8") for file in ("entry", "ptx", "log"))
    return Binary(entry, arch, ptx, (folder / "cubin").read_bytes(), log)


@functools.cache
def _compiler_version() -> str:
    try:  # asking the wheels spares a process with a warm cache the second that importing CuPy takes
        return " ".join(map(importlib.metadata.version, ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime")))
    except importlib.metadata.PackageNotFoundError:
        return str(_nvrtc().getVersion())


def _nvrtc() -> ModuleType:
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()  # loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise CompileError(f"compiling a kernel needs CuPy and NVRTC ({error}). Run: {_INSTALL}") from error
    return nvrtc


def _cuda_includes() -> list[str]:
    """Our kernels include nothing of CUDA's, but a user's may."""
    from cuda.pathfinder import find_nvidia_header_directory

    cudart, cccl = (find_nvidia_header_directory(library) for library in ("cudart", "cccl"))
    folders = [Path(folder) for folder in (cudart, cccl) if folder]
    if cudart:  # these include each other by relative names, which --no-source-include would not find
        folders += [Path(cudart, "cooperative_groups", part) for part in ("", "details")]
    if not cccl:  # CuPy carries a copy
        bundled = Path(str(importlib.resources.files("cupy")), "_core", "include", "cupy", "_cccl")
        folders += [bundled / part for part in ("libcudacxx", "cub", "thrust")]
    return [f"--include-path={folder}" for folder in dict.fromkeys(folders) if folder.is_dir()]


def _run_nvrtc(texts: Mapping[str, str], name: str, options: Sequence[str], folder: Path) -> None:
    nvrtc = _nvrtc()
    main, *headers = texts
    program = nvrtc.createProgram(
        texts[main],
        main,
        [texts[header].encode() for header in headers],
        [header.encode() for header in headers],
    )
    try:
        nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, [*options, *_cuda_includes()])
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program).strip() or str(error)
            raise CompileError(f"cannot compile {name} of {main} with {options[0]}:\n{log}") from None
        (folder / "entry").write_text(nvrtc.getLoweredName(program, name), encoding="utf-8")
        (folder / "ptx").write_text(
            _without_working_directory(nvrtc.getPTX(program).decode()), encoding="utf-8"
        )
        (folder / "log").write_text(nvrtc.getProgramLog(program), encoding="utf-8")
        # CuPy takes the image for a C string and drops its last byte, a zero that cuobjdump misses.
        (folder / "cubin").write_bytes(nvrtc.getCUBIN(program) + b"\0")
    finally:
        nvrtc.destroyProgram(program)


def _without_working_directory(ptx: str) -> str:
    """NVRTC places in-memory files in the working directory, where they are not."""
    prefix = re.escape(os.path.join(os.getcwd(), ""))
    return re.sub(rf'(\.file\s+\d+\s+"){prefix}', r"\1", ptx)
