"""Finds a package that a built-in subject needs, and that the project does not depend on."""

import importlib.util
import os
import sys
from pathlib import Path

from conformance.errors import UsageError


def locate(package: str, peer: str, needs: str, requirements: str) -> None:
    """Makes it importable: from `$LAYER_CONFORMANCE_PEERS`, else the environment, else the checkout."""
    chosen = os.environ.get("LAYER_CONFORMANCE_PEERS")
    folder = Path(chosen or Path(__file__).resolve().parents[2] / ".peers") / peer
    installed = importlib.util.find_spec(package) is not None
    if (folder / package).is_dir() and (chosen or not installed):
        sys.path.insert(0, str(folder))
    elif not installed:
        raise UsageError(
            f"{needs}, which is neither installed nor in {folder}: "
            f"run `make peers` in a checkout, or `pip install {requirements}`"
        )
