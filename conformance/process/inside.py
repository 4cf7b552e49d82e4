"""What runs inside a supervised Python process."""

import contextlib
import faulthandler
import gc
import io
import os
import pickle
import signal
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, NoReturn

from conformance.errors import UsageError

_emptied: list[int] = []  # the descriptors that `forget_output` empties


def isolate(*channel: int) -> tuple[int, str, str]:
    """Prepares a process that a library started, and returns the arguments of `Supervisor.adopt`.

    `channel` is the descriptors over which it talks to its parent.
    """
    os.setsid()
    with appendable_file() as log, appendable_file() as dump:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        _emptied.append(os.dup(2))
        _prepare(os.dup(dump.fileno()), *channel)
    return os.getpid(), log.name, dump.name


def appendable_file() -> IO[bytes]:
    """A new temporary file. Writes go to its end, even after another process has emptied it."""
    descriptor, path = tempfile.mkstemp(prefix="conformance-", suffix=".log")
    os.close(descriptor)
    return open(path, "a+b", buffering=0)


class _NoTerminal(io.TextIOWrapper):
    """Standard input. At the end of an empty one, a debugger would only raise a bare BdbQuit."""

    def readline(self, size: int = -1, /) -> NoReturn:  # type: ignore[override]
        frames = traceback.extract_stack()[:-1]
        caller = next(f for f in reversed(frames) if Path(f.filename).stem not in ("pdb", "bdb", "cmd"))
        raise RuntimeError(
            f"a breakpoint() or input() near {caller.filename}:{caller.lineno} waits for a terminal, and "
            "this process has none; remove it, or use `conformance explain --pdb`"
        )


def _prepare(dump: int, *channel: int) -> None:
    gc.set_threshold(10_000)  # imports and the simulator's assembler make many objects, and no garbage
    # Stacks have a file of their own, so that no amount of output can bury them.
    faulthandler.enable(dump, all_threads=True)
    faulthandler.register(signal.SIGUSR1, dump, all_threads=True)
    _emptied.append(dump)
    nowhere = os.open(os.devnull, os.O_RDWR)
    sys.stdin = _NoTerminal(io.FileIO(0, closefd=False))

    def hang_up() -> None:
        """A fork that leaves the process group outlives a crash, and must not keep the channel open."""
        for descriptor in channel:
            os.dup2(nowhere, descriptor, inheritable=False)

    os.register_at_fork(after_in_child=hang_up)


def forget_output() -> None:
    """So that a crash is reported with the output of its own case alone."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        for descriptor in _emptied:
            os.ftruncate(descriptor, 0)


def serve(channel: int, dump: int, keep_log: bool) -> None:
    """The life of a `Child`."""
    for descriptor in (channel, dump):
        os.set_inheritable(descriptor, False)
    if not keep_log:
        _emptied.append(os.dup(2))
    _prepare(dump, channel)
    connection = Connection(channel)
    try:
        while True:
            connection.send_bytes(_answer(connection.recv_bytes()))
    except (EOFError, OSError):
        os._exit(0)  # gloo sometimes aborts in an ordinary shutdown


def _answer(request: bytes) -> bytes:
    """Pickles by hand, because `Connection.send` would put tensors into shared memory."""
    forget_output()
    try:
        function, arguments = pickle.loads(request)
        return pickle.dumps(("result", function(*arguments)))
    except UsageError as error:
        return pickle.dumps(("usage", str(error)))
    except Exception:
        return pickle.dumps(("error", traceback.format_exc()))
