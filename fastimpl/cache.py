"""The disk cache of compiled kernels and of the simulator's builds.

An entry is a folder of files, named by a hash of everything that went into it. It is built under a lock,
so that parallel workers build it once, and appears by an atomic rename. A manifest of checksums is
verified on every use: what the cache holds is run as code, so a damaged entry is rebuilt, never loaded.
"""

import atexit
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

__all__ = ["entry", "root"]

_FORMAT = "1"
_MANIFEST = "manifest"


def root() -> Path:
    """The folder that the settings name. It may not exist yet."""
    if chosen := os.environ.get("LAYER_CONFORMANCE_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not base.is_absolute():  # the XDG specification says to ignore a relative path
        base = Path(os.path.expanduser("~/.cache")).absolute()
    return base / "layer-conformance"


def entry(kind: str, key: Iterable[str | bytes], build: Callable[[Path], object]) -> Path:
    """The folder of the entry for `key`, after calling `build(folder)` if there is no sound one.

    `build` writes plain files into an empty scratch folder, which is renamed afterwards. If it raises,
    nothing is kept. Callers must not write into the folder that they get back.
    """
    name = _digest(key)
    folder = _private_folder(kind) / name
    if _is_sound(folder):
        return folder

    from filelock import FileLock  # only a miss pays for this import

    with FileLock(folder.with_suffix(".lock")):
        if _is_sound(folder):  # another worker built it while we waited
            return folder
        scratch = folder.with_suffix(".partial")
        _remove(scratch)  # left by a worker that was killed
        scratch.mkdir(mode=0o700)
        try:
            build(scratch)
            (scratch / _MANIFEST).write_bytes(_checksums(scratch, name))
            _remove(folder)
            scratch.rename(folder)
        finally:
            _remove(scratch)
    return folder


def _digest(key: Iterable[str | bytes]) -> str:
    digest = hashlib.sha256(_FORMAT.encode())
    for part in key:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:40]


def _checksums(folder: Path, name: str) -> bytes:
    lines = [f"format {_FORMAT} {name}".encode()]
    for path in sorted(folder.iterdir()):
        if path.name != _MANIFEST:
            lines.append(
                hashlib.sha256(path.read_bytes()).hexdigest().encode() + b" " + os.fsencode(path.name)
            )
    return b"\n".join(lines) + b"\n"


def _is_sound(folder: Path) -> bool:
    try:
        return (folder / _MANIFEST).read_bytes() == _checksums(folder, folder.name)
    except OSError:
        return False


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _private_folder(kind: str) -> Path:
    base = root()
    try:
        base.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _claim(base / kind)
    except OSError as error:
        return _claim(_stand_in(base, error.strerror or str(error)) / kind)


def _claim(folder: Path) -> Path:
    """Makes `folder` one that only this user can enter, or raises."""
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{folder} is not a folder of this user's own")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {folder}, so delete it")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"{folder} is read-only")
    return folder


@functools.cache
def _stand_in(unusable: Path, reason: str) -> Path:
    """A cache that lasts as long as the process, so that a read-only home costs time and nothing else."""
    warnings.warn(
        f"cannot use the cache in {unusable} ({reason}); kernels will be compiled again in every process. "
        "Set LAYER_CONFORMANCE_CACHE to a folder of your own.",
        RuntimeWarning,
        stacklevel=2,
    )
    folder = tempfile.mkdtemp(prefix="layer-conformance-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
