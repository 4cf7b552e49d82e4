"""Reading a setting from the environment, quickly enough for every launch."""

import os


def environment(name: str) -> str | None:
    """`os.environ.get`, which raises and catches twice if `name` is unset, which is slow."""
    raw = getattr(os.environ, "_data", None) if os.supports_bytes_environ else None
    if raw is None:
        return os.environ.get(name)
    value = raw.get(name.encode())
    return None if value is None else value.decode(errors="replace")
