from fastimpl.environment import environment


def test_the_shortcut_follows_os_environ(monkeypatch):
    for value in ("mma", "", "wgmma"):
        monkeypatch.setenv("FASTIMPL_GEMM", value)
        assert environment("FASTIMPL_GEMM") == value
    monkeypatch.delenv("FASTIMPL_GEMM")
    assert environment("FASTIMPL_GEMM") is None
