"""The machines that `--host` names, and how a worker is started on one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import execnet
import pytest

from conformance.errors import UsageError

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
PYTEST_ENVIRONMENT = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


@contextmanager
def huge_pages() -> Iterator[None]:
    """Processes started inside get their heap in huge pages, which saves a worker about 3% of its time.

    glibc reads the variable as a process starts, so a worker's spec would set it too late.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLIBC_TUNABLES", os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"))
        yield


@dataclass(frozen=True)
class Host:
    """This machine, or a gateway. Workers are the gateway's children, so their crashes do not end it."""

    name: str = ""  # empty for this machine
    gateway: str = ""

    @property
    def worker_spec(self) -> str:
        environment = _ENVIRONMENT | PYTEST_ENVIRONMENT
        parts = ["popen", *(f"env:{name}={value}" for name, value in environment.items())]
        return "//".join([*parts, f"via={self.name}"] if self.name else parts)

    def label(self, device: str) -> str:
        return f"{device}@{self.name}" if self.name else device


def parse_hosts(specs: list[str]) -> list[Host]:
    hosts = [_parse_host(spec) for spec in specs] or [Host()]
    names = [host.name for host in hosts]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"--host names {name or 'local'} twice; tell them apart with //id=NAME")
    return hosts


def _parse_host(text: str) -> Host:
    if text == "local":
        return Host()
    try:
        spec = execnet.XSpec(text)
        address = spec.ssh or spec.socket
    except (ValueError, AttributeError, IndexError):
        address = None
    if not isinstance(address, str) or not address.strip():
        raise UsageError(f"--host {text!r}: expected ssh=HOST, socket=HOST:PORT or local")
    name = spec.id if isinstance(spec.id, str) else address.split()[-1].rpartition("@")[2]
    name = re.sub(r"[^\w.:-]", "-", name) or "host"
    parts = [part for part in text.split("//") if part.partition("=")[0] not in ("id", "execmodel")]
    # The gateway relays for several workers at once, which takes threads.
    return Host(name, "//".join([*parts, f"id={name}", "execmodel=thread"]))
