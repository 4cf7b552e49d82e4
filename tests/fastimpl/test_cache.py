import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from fastimpl import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYER_CONFORMANCE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Builder:
    calls = 0

    def __call__(self, scratch):
        self.calls += 1
        (scratch / "data").write_bytes(b"payload")


def test_an_entry_is_built_once_per_key():
    build = Builder()
    first = cache.entry("kind", ["a", b"bc"], build)
    assert cache.entry("kind", ["a", b"bc"], build) == first
    assert build.calls == 1
    assert cache.entry("kind", ["ab", b"c"], build) != first


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "data").write_bytes(b"pay"),
        lambda entry: (entry / "data").write_bytes(b"paylOad"),
        lambda entry: (entry / "data").unlink(),
        lambda entry: (entry / "manifest").unlink(),
        lambda entry: (entry / "manifest").write_bytes(b"\xff\x00"),
        lambda entry: (entry / "stray").mkdir(),
    ],
)
def test_a_damaged_entry_is_rebuilt(damage):
    build = Builder()
    damage(cache.entry("kind", ["a"], build))
    assert (cache.entry("kind", ["a"], build) / "data").read_bytes() == b"payload"
    assert build.calls == 2


def test_a_failed_or_killed_build_leaves_nothing_that_is_used(folder):
    def fail(scratch):
        (scratch / "data").write_bytes(b"half")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        cache.entry("kind", ["a"], fail)
    assert not [path for path in (folder / "kind").iterdir() if path.is_dir()]

    abandoned = (folder / "kind" / cache._digest(["a"])).with_suffix(".partial")
    abandoned.mkdir()
    (abandoned / "leftover").write_bytes(b"half")
    assert sorted(os.listdir(cache.entry("kind", ["a"], Builder()))) == ["data", "manifest"]


def test_parallel_workers_build_an_entry_once(tmp_path):
    script = (
        "import runpy, sys, time\n"
        "def build(scratch):\n"
        "    open(sys.argv[2], 'a').write('x'); time.sleep(0.3); (scratch / 'data').write_text('payload')\n"
        "print((runpy.run_path(sys.argv[1])['entry']('kind', ['a'], build) / 'data').read_text())"
    )
    command = [sys.executable, "-c", script, cache.__file__, tmp_path / "builds"]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [worker.communicate(timeout=120)[0] for worker in workers] == ["payload\n"] * 3
    assert (tmp_path / "builds").read_text() == "x"


def test_the_cache_is_private_whatever_the_umask(folder):
    previous = os.umask(0)
    try:
        entry = cache.entry("kind", ["a"], Builder())
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry.parent, entry)] == [0o700] * 3


def test_a_folder_that_others_could_write_to_is_not_trusted(folder):
    build = Builder()
    cache.entry("kind", ["a"], build).parent.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        entry = cache.entry("kind", ["a"], build)
    assert build.calls == 2
    assert not entry.is_relative_to(folder)


def test_an_unusable_folder_costs_a_warning(folder):
    folder.write_text("a file in the way")
    with pytest.warns(RuntimeWarning, match="LAYER_CONFORMANCE_CACHE"):
        assert (cache.entry("kind", ["a"], Builder()) / "data").exists()


def test_the_settings_are_tried_in_order(monkeypatch, folder):
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("HOME", "/home/someone")
    assert cache.root() == folder
    monkeypatch.delenv("LAYER_CONFORMANCE_CACHE")
    assert cache.root() == Path("/xdg/layer-conformance")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.root() == Path("/home/someone/.cache/layer-conformance")
