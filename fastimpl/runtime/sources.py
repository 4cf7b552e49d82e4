"""Gathers a kernel's source and its own headers as text.

NVRTC is given text and never a path of ours. So the cache key covers every header, does not depend on
where the package is installed, and an edit made in memory reaches the compiler.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

Edit = Callable[[str, str], str]

_INLINE_NAME = "kernel.cu"
_C_LIBRARY = Path(__file__).with_name("c_library.cuh")
_C_HEADERS = {
    spelling
    for name in ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib")
    for spelling in (f"{name}.h", f"c{name}")
}
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)', re.MULTILINE)


def gather(source: Path | str, include_dirs: Sequence[Path], edits: Sequence[Edit]) -> dict[str, str]:
    """Maps each file's name, as `#include` spells it, to its text. The main file comes first."""
    texts: dict[str, str] = {}
    origins: dict[str, Path] = {}

    def add(name: str, text: str, beside: list[Path]) -> None:
        for edit in edits:
            text = edit(name, text)
        texts[name] = text
        for quoted, angled in _INCLUDE.findall(text):
            header = quoted or angled
            folders = [*beside, *include_dirs] if quoted else include_dirs
            found = next(((f / header).resolve() for f in folders if (f / header).is_file()), None)
            if found is None and header in _C_HEADERS:
                found = _C_LIBRARY
            if found is None:  # one of CUDA's, or an error that the compiler will word
                continue
            if origins.setdefault(header, found) != found:
                raise ValueError(f'#include "{header}" names both {origins[header]} and {found}; rename one')
            if header not in texts:
                add(header, _read(found), [found.parent])

    if isinstance(source, Path):
        add(source.name, _read(source), [source.parent])
    else:
        add(_INLINE_NAME, source, [])
    return texts


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")
