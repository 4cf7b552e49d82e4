"""What the compiler says of every shipped kernel. Needs no GPU."""

import importlib
import importlib.util
import os
import pkgutil
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path

import fastimpl.kernels
from conformance.bench.tables import Row, Table
from fastimpl.runtime import Binary, Kernel
from fastimpl.runtime.targets import ARCHS

_SHF_EXECINSTR, _INSTRUCTION_BYTES = 4, 16
_WIDE_LOAD, _WIDE_STORE = r"LDG\S*\.128", r"STG\S*\.128"
# What each family of kernels must contain on sm_90a to be on its fast path.
INSTRUCTIONS = {
    "gemm_mma": {"HMMA": "HMMA", "LDSM": "LDSM", "16-byte loads": _WIDE_LOAD},
    "gemm_wgmma": {"HGMMA": "HGMMA", "TMA": "UTMALDG"},
    **{
        f"attention_{stage}_wgmma": {"HGMMA": "HGMMA", "TMA": "UTMALDG"} for stage in ("forward", "dq", "dkv")
    },
    "gemm_fp8_wgmma": {"QGMMA": "QGMMA", "TMA": "UTMALDG"},
    **{
        family: {"16-byte loads": _WIDE_LOAD, "16-byte stores": _WIDE_STORE}
        for family in (
            "norm_forward",
            "norm_backward",
            "activation_forward",
            "activation_backward",
            "quantize",
            "scatter_rows",
            "gather_rows",
            "scatter_weighted",
            "write_gradient",
        )
    },
}


def shipped() -> dict[Kernel, tuple[str, ...]]:
    """Every kernel that a module of `fastimpl.kernels` lists, with its architectures."""
    found: dict[Kernel, tuple[str, ...]] = {}
    for module in pkgutil.walk_packages(fastimpl.kernels.__path__, "fastimpl.kernels."):
        found.update(getattr(importlib.import_module(module.name), "variants", list)())
    return found


def family_of(kernel: Kernel) -> str:
    return kernel.name.partition("<")[0]


def compile_all(archs: Sequence[str]) -> dict[tuple[Kernel, str], Binary]:
    """The portable kernels also serve architectures that are not listed, such as sm_89."""
    jobs = [
        (kernel, arch)
        for kernel, served in shipped().items()
        for arch in archs
        if arch in served or served == ARCHS
    ]
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:  # NVRTC runs without the GIL
        return dict(zip(jobs, pool.map(lambda job: job[0].compile(job[1]), jobs), strict=True))


def problems(binary: Binary) -> list[str]:
    found = {
        f"spills {binary.spills} bytes": binary.spills,
        f"has a stack of {binary.stack} bytes": binary.stack,
        "wgmma is serialised": "instructions are serialized" in binary.log,
        "setmaxnreg is ignored": re.search(r"setmaxnreg\W* ignored", binary.log),
    }
    return [f"{binary.arch}: {text}" for text, present in found.items() if present]


def tables() -> Iterator[Table]:
    families: dict[str, dict[tuple[Kernel, str], Binary]] = {}
    for (kernel, arch), binary in compile_all(ARCHS).items():
        families.setdefault(family_of(kernel), {})[kernel, arch] = binary

    rows = []
    for family, binaries in sorted(families.items()):
        registers = [
            max((b.registers for b in binaries.values() if b.arch == a), default=None) for a in ARCHS
        ]
        found = sorted({problem for binary in binaries.values() for problem in problems(binary)})
        count = len({kernel for kernel, _ in binaries})
        rows.append(Row([family, count, *registers, "; ".join(found) or "none"], met=not found))
    note = (
        "The most registers that any variant takes. No kernel may spill, use a stack or serialise its wgmma."
    )
    yield Table("Compiled kernels", ["Kernel", "Variants", *ARCHS, "Problems"], rows, note)
    yield _instruction_table({name: list(binaries.values()) for name, binaries in families.items()})


def missing_instructions(family: str, binaries: Sequence[Binary], nvdisasm: str) -> list[str]:
    """Those that any of these kernels for sm_90a lacks."""
    texts, wanted = listings(binaries, nvdisasm), INSTRUCTIONS[family].items()
    return [name for name, pattern in wanted if not all(re.search(pattern, text) for text in texts)]


def _machine_code(cubin: bytes) -> bytes:
    """The executable sections of that ELF file."""
    start, size, count = struct.unpack_from("<40xQ10xHH", cubin)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, start + index * size) for index in range(count))
    return b"".join(cubin[at : at + length] for flags, at, length in sections if flags & _SHF_EXECINSTR)


def listings(binaries: Sequence[Binary], nvdisasm: str) -> list[str]:
    """The machine code of kernels for sm_90a.

    All go through one process, which takes twenty times as long to start as to list a kernel.
    """
    codes = [_machine_code(binary.cubin) for binary in binaries]
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"".join(codes))
        file.flush()
        command = [nvdisasm, "--binary", "SM90a", "--no-dataflow", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"^\s*/\*[0-9a-f]{4,}\*/.*", text, re.MULTILINE)
    ends = [*accumulate((len(code) // _INSTRUCTION_BYTES for code in codes), initial=0)]
    if len(lines) != ends[-1]:
        raise RuntimeError(f"{nvdisasm} listed {len(lines):,} of {ends[-1]:,} instructions")
    return ["\n".join(lines[start:end]) for start, end in pairwise(ends)]


def find_tool(name: str) -> str | None:
    """Such as nvdisasm. Triton's wheel has it, as does the CUDA toolkit."""
    triton = importlib.util.find_spec("triton")
    folders = [Path(triton.origin).parent / "backends/nvidia/bin"] if triton and triton.origin else []
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, folders)))


def _instruction_table(families: dict[str, list[Binary]]) -> Table:
    nvdisasm, rows = find_tool("nvdisasm"), []
    for family, wanted in INSTRUCTIONS.items():
        row = Row([family, ", ".join(wanted), "not checked"])
        if nvdisasm:
            hopper = [binary for binary in families.get(family, []) if binary.arch == "sm_90a"]
            absent = missing_instructions(family, hopper, nvdisasm) if hopper else []
            row.cells[2], row.met = ", ".join(sorted(absent)) or "none", bool(hopper) and not absent
        rows.append(row)
    note = "" if nvdisasm else "This needs nvdisasm, from the CUDA toolkit or from Triton's wheel."
    return Table("Machine code for sm_90a", ["Kernel", "Must contain", "Missing"], rows, note)
