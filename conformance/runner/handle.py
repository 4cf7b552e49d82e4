"""The controller's handle on a worker or a probe, on this host or another. `process` is its other end."""

import re
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import execnet

from conformance.runner import process

# What execnet raises when the other side has gone.
LOST = (OSError, EOFError, execnet.RemoteError)

_ISOLATE = """
import sys
sys.path[:] = channel.receive() or sys.path
from conformance.runner.process import isolate
channel.send(isolate())
"""
_REAP = """
from conformance.runner.process import reap_on_request
reap_on_request(channel, *channel.receive())
"""


def gist(error: BaseException) -> str:
    """The last line, which in a remote traceback is the exception."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1]


def _import_path() -> list[str]:
    """The controller's import path, made to hold this package even where it was never installed."""
    root = str(Path(__file__).parents[2])
    return list(dict.fromkeys([*sys.path, root]))


@dataclass
class Ending:
    status: int | None
    output: str
    host_lost: bool = False

    @property
    def cause(self) -> str:
        if self.status is None:
            return "was lost"
        if self.status >= 0:
            return f"exited with status {self.status}"
        if self.status == -signal.SIGKILL:
            return "was killed (SIGKILL), which is what the system does when memory runs out"
        names = {number.value: number.name for number in signal.Signals}
        return f"died of {names.get(-self.status, f'signal {-self.status}')}"

    @property
    def last_words(self) -> str:
        """The end of the output, without the part of a stack dump that is only the runner's own frames."""
        lines = self.output.splitlines()
        ours = re.compile(
            r'\s+File ".*(conformance/runner/|pluggy/|_pytest/|xdist/|execnet/|<string>)|Extension mod'
        )
        return "\n".join([line[:300] for line in lines if line.strip() and not ours.match(line)][-40:])


class Process:
    """A new gateway's process, from before it imports the subject until it and its children are gone."""

    def __init__(self, gateway: execnet.Gateway, via: execnet.Gateway | None) -> None:
        self.remote = via is not None
        if self.remote:
            # execnet raises when it shuts down a relayed gateway that has died, and has no public way to
            # forget one. `end` does that job instead.
            gateway._group._gateways.remove(gateway)
        channel = gateway.remote_exec(_ISOLATE)
        channel.send(None if via else _import_path())
        self._identity = channel.receive()
        channel.waitclose()
        self._reaper = via.remote_exec(_REAP) if via else None
        if self._reaper:
            self._reaper.send(self._identity)
        self._lock = threading.Lock()
        self._ending: Ending | None = None

    def end(self, state: str) -> Ending:
        """See `process.reap`. Later calls repeat the first one's answer."""
        with self._lock:
            if self._ending is None:
                self._ending = self._reap(state)
            return self._ending

    def _reap(self, state: str) -> Ending:
        if self._reaper is None:
            pid, log = self._identity
            return Ending(*process.reap(pid, log, state))
        try:
            self._reaper.send(state)
            return Ending(*self._reaper.receive(timeout=30))
        except LOST:
            return Ending(None, "", host_lost=True)
