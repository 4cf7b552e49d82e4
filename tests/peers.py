"""Where `make peers` puts other people's implementations."""

import os
from pathlib import Path


def peer_folder(name, missing):
    root = Path(os.environ.get("LAYER_CONFORMANCE_PEERS") or Path(__file__).parents[1] / ".peers")
    if not (root / name).is_dir():
        missing(f"the peer {name}; run `make peers`")
    return (root / name).resolve()
