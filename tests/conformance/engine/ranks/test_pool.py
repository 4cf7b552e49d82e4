import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from conformance.engine.ranks import pool
from conformance.engine.ranks.pool import POOL, RankFailure
from conformance.errors import UsageError
from fastimpl.simulator import CannotSimulate


def sum_of_ranks():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return int(total)


def addresses():
    return {connection.laddr.ip for connection in psutil.Process().net_connections("inet")}


def raise_everywhere():
    raise KeyError("the cause")


def raise_on_rank_1():
    if dist.get_rank() == 1:
        raise KeyError("the cause")
    dist.barrier()


def beyond_the_simulator(other_error):
    if other_error and dist.get_rank() == 1:
        raise KeyError("the cause")
    raise CannotSimulate("no such instruction")


def die_on_rank_1():
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    dist.barrier()


def start_child():
    return subprocess.Popen(["sleep", "600"]).pid


def hang():
    time.sleep(600)


def assert_gone(pids):
    deadline = time.monotonic() + 30
    for pid in pids:
        try:
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"process {pid} is still there"
                time.sleep(0.05)
        except psutil.NoSuchProcess:
            pass


def test_processes_and_groups_are_reused():
    assert POOL.run(3, sum_of_ranks) == [6, 6, 6]
    pids, groups = POOL.pids, POOL.groups_made
    POOL.run(3, sum_of_ranks)
    assert POOL.groups_made == groups
    assert POOL.run(1, sum_of_ranks) == [1]
    assert POOL.run(2, sum_of_ranks) == [3, 3]
    assert POOL.pids == pids


@pytest.mark.parametrize(("other_error", "outcome"), [(False, "skipped"), (True, "error")])
def test_what_the_simulator_lacks_is_a_skip_and_hides_no_error(other_error, outcome):
    with pytest.raises(RankFailure) as raised:
        POOL.run(2, beyond_the_simulator, other_error)
    assert raised.value.outcome == outcome


def test_ranks_follow_the_environment(monkeypatch):
    POOL.run(1, int)
    monkeypatch.setenv("A_SETTING", "on")
    assert POOL.run(1, os.getenv, "A_SETTING") == ["on"]
    monkeypatch.delenv("A_SETTING")
    assert POOL.run(1, os.getenv, "A_SETTING") == [None]


def test_ranks_use_loopback_only():
    assert set.union(*POOL.run(2, addresses)) in ({"127.0.0.1"}, {"::1"})


def test_an_exception_on_every_rank_keeps_the_processes():
    POOL.run(2, sum_of_ranks)
    pids = POOL.pids
    with pytest.raises(
        RankFailure, match=r"(?s)rank 0: KeyError: 'the cause'.*in raise_everywhere"
    ) as caught:
        POOL.run(2, raise_everywhere)
    assert caught.value.outcome == "error"
    assert POOL.run(2, sum_of_ranks) == [3, 3]
    assert POOL.pids == pids


@pytest.mark.parametrize(
    ("size", "function", "timeout", "outcome", "message"),
    [
        (2, raise_on_rank_1, 300, "error", "rank 1: KeyError: 'the cause'"),
        (2, die_on_rank_1, 300, "crash", r"(?s)rank 1 was killed by signal 11 .*in die_on_rank_1"),
        (1, hang, 2, "timeout", r"did not finish in 2 s\nrank 0 was at\n.* in hang"),
    ],
)
def test_a_rank_in_trouble_ends_the_call_and_leaves_no_process(size, function, timeout, outcome, message):
    own = pool.Pool()
    try:
        pids = [*own.run(size, start_child)[:1], *own.pids]
        with pytest.raises(RankFailure, match=message) as caught:
            own.run(size, function, timeout=timeout)
        assert caught.value.outcome == outcome
        assert_gone(pids)
        if outcome == "timeout":
            assert own.run(1, sum_of_ranks) == [1]
    finally:
        own.close()


def test_a_busy_rank_exits_when_its_parent_is_killed(tmp_path):
    script = (
        "from conformance.engine.ranks.pool import POOL\n"
        "POOL.run(1, int)\n"
        "print(*POOL.pids, flush=True)\n"
        "POOL.run(1, exec, 'import os, time; os.kill(os.getppid(), 9); time.sleep(600)')\n"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=600)
    assert done.returncode == -signal.SIGKILL
    assert_gone([int(done.stdout)])


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_timeout_is_named(monkeypatch, text):
    monkeypatch.setenv("CONFORMANCE_RANK_TIMEOUT", text)
    with pytest.raises(UsageError, match="CONFORMANCE_RANK_TIMEOUT must be a number of seconds"):
        POOL.run(1, sum_of_ranks)


def test_a_users_file_in_the_working_directory_does_not_stand_in_for_this_package(tmp_path, monkeypatch):
    (tmp_path / "conformance.py").write_text("raise SystemExit('a file of the user was loaded')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if os.path.isabs(entry)])
    fresh = pool.Pool()
    try:
        assert fresh.run(1, sum_of_ranks) == [1]
    finally:
        fresh.close()
