"""Runs `python ARGUMENTS` in a fork of a process that has already imported torch, and nothing of ours."""

import atexit
import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from subprocess import CompletedProcess

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo"])
TIMEOUT = 600


def python(arguments, folder, environment):
    """The arguments begin with a script, or with `-m` and a module."""
    process = CONTEXT.Process(target=_main, args=(arguments, folder, environment))
    process.start()
    process.join(TIMEOUT)
    if process.is_alive():
        process.kill()
        process.join()
    stdout, stderr = (Path(folder, name).read_text() for name in ("stdout.txt", "stderr.txt"))
    return CompletedProcess(arguments, process.exitcode, stdout, stderr)


def _main(arguments, folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path.insert(0, str(folder))
    for descriptor, name in ((1, "stdout.txt"), (2, "stderr.txt")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing ends a fork without them
