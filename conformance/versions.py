"""The versions of installed packages that can change a result."""

from importlib import metadata

# Kept here, and not read from the package's metadata, because a checkout need not be installed.
VERSION = "0.1.0"

_PACKAGES = ("numpy", "cupy-cuda13x", "cupy-cuda12x", "nvidia-cuda-nvrtc", "triton", "transformer-engine")


def version_of(package: str) -> str:
    """Empty for a package that is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def installed() -> dict[str, str]:
    found = {package: version for package in _PACKAGES if (version := version_of(package))}
    return {"layer-conformance": VERSION, **found}
