"""The kernels that fastimpl ships, and what their instructions amount to."""

import re

from conformance.bench import compiled

SIMULATED = ("sm_80", "sm_90a")

# Instructions whose layouts, ordering or number formats only NVIDIA's hardware defines.
_FEATURES = re.compile(
    r"(mma|wgmma|ldmatrix|stmatrix|movmatrix|cp|tensormap|mbarrier|bar|barrier|fence|membar|setmaxnreg"
    r"|elect|shfl|vote|match|redux|atom|red)\.|cvt\..*(e4m3|e5m2|16x2)"
)
# What cannot change a result in a launch without clusters: cache hints, scopes, defaults spelled out.
_NEUTRAL = re.compile(
    r"\.(L[12]::\w+|cta|cluster|gpu|sys|tile|relaxed|acquire|release|acq_rel)\b|::(cta|cluster)\b"
)


def variants():
    """(kernel, architecture) for everything that a launcher module lists."""
    return [(k, arch) for k, archs in compiled.shipped().items() for arch in archs if arch in SIMULATED]


def feature_forms(opcodes):
    """`red` is `atom` with its result dropped."""
    return {
        re.sub(r"^red\.", "atom.", _NEUTRAL.sub("", opcode)) for opcode in opcodes if _FEATURES.match(opcode)
    }
