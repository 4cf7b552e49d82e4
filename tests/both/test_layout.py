"""The two packages share no code, but they share their names, so a reader of one can read the other."""

import ast
import re
from pathlib import Path

import pytest

import fastimpl
import refimpl
from conformance.contract import CLAUSES

ROOT = Path(__file__).parents[2]
BELOW_THE_LAYERS = ("kernels", "runtime", "simulator", "cache.py", "environment.py", "tensor_map.py")

# What one package has and the other lacks: a whole file, or a class in a file that both have.
ONLY_IN = {
    refimpl: {
        "fastimpl has kernels for it": [
            "activation",
            "attention/sequences:Tokens",
            "dropout",
            "precision",
            "quant/scaling",
        ],
        "it is part of fastimpl's `FlatLayout`": ["sharding/flat_layout:Ranks"],
        "only the reference is stepped through": ["recording"],
        "it may import nothing but torch, and so not safetensors": ["quant/packed"],
        "autograd runs its stages": ["gemm:Call", "handoff:HandOff", "handoff:Write", "handoff:WgradQueue"],
        "it quantizes one matrix at a time": [
            "quantized_tensor:Codec",
            "quantized_tensor:Form",
            "quantized_tensor:Quantized",
        ],
        "fastimpl keeps this in `parameters` or `Setting`": [
            "gemm_layer:WeightInit",
            "layer:Declaration",
            "quant/call:Fp8Options",
        ],
        "fastimpl's is a union of the four": ["quant/recipe:Recipe"],
    },
    fastimpl: {
        "kernels need operands of one dtype and layout": ["cast", "parameters", "arguments:Setting"],
        "its backward is written out": [
            "attention/ring",
            "branches",
            "delay",
            "function",
            "moves",
            "linear:LinearCall",
            "norm:Norm",
            "norm:NormSite",
            "quant/gemm:Fp8ForwardGemm",
        ],
        "it quantizes all experts in one launch": [
            "quant/state:GemmRange",
            "quant/state:SlotQuantizer",
            "quant/state:WeightCache",
            "quant/weights",
            "quantized_tensor:Forms",
            "quantized_tensor:HasRule",
        ],
        "its copies share a process group": ["sharding/tensor_parallel:GroupHandle"],
    },
}


def classes_by_stem(package):
    folder = ROOT / package.__name__
    files = [path.relative_to(folder) for path in folder.rglob("*.py")]
    return {
        file.with_suffix("").as_posix(): {
            node.name
            for node in ast.parse((folder / file).read_bytes()).body
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
        }
        for file in files
        if file.parts[0] not in BELOW_THE_LAYERS
    }


@pytest.mark.parametrize(
    ("one", "other"), [(refimpl, fastimpl), (fastimpl, refimpl)], ids=lambda p: p.__name__
)
def test_files_and_classes_have_a_twin_or_a_reason(one, other):
    ours, theirs = classes_by_stem(one), classes_by_stem(other)
    alone = ours.keys() - theirs.keys()
    alone |= {f"{stem}:{name}" for stem in ours.keys() & theirs.keys() for name in ours[stem] - theirs[stem]}
    assert alone == {name for names in ONLY_IN[one].values() for name in names}


@pytest.mark.parametrize("folder", ["refimpl", "fastimpl", "conformance/faults"])
def test_every_id_that_the_source_cites_is_defined(folder):
    upstream_faults = re.findall(
        r"\bBUG-\d+", (ROOT / "docs/reference/upstream-faults.md").read_text(encoding="utf-8")
    )
    families = "|".join({"BUG", *(clause.partition("-")[0] for clause in CLAUSES)})
    files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".toml", ".cu", ".cuh")]
    cited = {name for path in files for name in re.findall(rf"\b(?:{families})-\d+", path.read_text("utf-8"))}
    assert cited
    assert cited - {*CLAUSES, *upstream_faults} == set()
