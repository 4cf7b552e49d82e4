"""What a rank does with the jobs that the pool sends."""

import os
import pickle
import sys
import traceback
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from conformance.engine.signals import Raised, Unsupported, blame_subject
from conformance.runs.records import Outcome

_number = 0
_inherited: set[str] = set()


def run_job(
    number: int, folder: str, path: list[str], environment: dict[str, str], job: bytes
) -> tuple[Outcome, Any]:
    """The job is still pickled, because its function may be found only on `path`."""
    global _number
    _number, sys.path[:] = number, path
    _adopt(environment)
    os.chdir(folder)
    function, args = pickle.loads(job)
    try:
        with blame_subject():
            return "pass", function(*args)
    except Unsupported as refusal:
        return "unsupported", str(refusal).removeprefix("NotImplementedError: ") or "NotImplementedError"
    except Raised as error:
        frames = traceback.format_tb((error.__cause__ or error).__traceback__, limit=-4)
        return error.outcome, f"{error}\n{''.join(frames)}".rstrip()


def _adopt(environment: dict[str, str]) -> None:
    """Follows the parent's variables, and keeps those that a subject has set here."""
    for name in _inherited - environment.keys():
        os.environ.pop(name, None)
    os.environ.update(environment)
    _inherited.clear()
    _inherited.update(environment)


def join(size: int, backend: str, store: str) -> None:
    options: dict[str, Any] = {}
    if backend == "nccl":
        torch.cuda.set_device(_number)
        options["device_id"] = torch.device("cuda", _number)
    # The pool keeps the time, so the group's own limit is out of the way.
    limit = timedelta(days=1)
    dist.init_process_group(
        backend, store=dist.FileStore(store, size), rank=_number, world_size=size, timeout=limit, **options
    )


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
