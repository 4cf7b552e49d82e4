"""Runs the example once for each argument, in one process for each rank, and prints the losses as JSON."""

import importlib
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch

import conformance.subjects


def use_upstreams_own_layers():
    """Those of `transformer_engine_cpu`, but left on the pretend GPU, where Megatron wants them."""
    name = "conformance.subjects.transformer_engine_cpu"
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [
        str(Path(conformance.subjects.__file__).with_name("transformer_engine_cpu"))
    ]
    importer = importlib.import_module(f"{name}.importer")
    importer.REWRITES.clear()
    parts = ("module", "attention.dot_product_attention", "distributed", "ops", "fp8")
    _, (layers, attention, *_) = importer.import_modules(*parts)
    classes = {key: value for key, value in vars(layers).items() if key[0].isupper()}
    vars(sys.modules["transformer_engine.pytorch"]).update(
        classes, DotProductAttention=attention.DotProductAttention
    )
    sys.modules["transformer_engine.pytorch.optimizers"] = None  # They are compiled, as the router is.
    sys.modules["transformer_engine.pytorch.router"] = mock.NonCallableMock()
    apex = sys.modules["fused_weight_gradient_mlp_cuda"] = types.ModuleType("apex")
    apex.wgrad_gemm_accum_fp32 = lambda x, dy, into: into.add_(dy.float().T @ x.float())
    gpt = importlib.import_module("megatron.core.models.gpt")
    gpt.GPTModel._set_attention_backend = lambda _: None  # It stays the unfused one.


if __name__ == "__main__":
    if "LAYER_CONFORMANCE_TRANSFORMER_ENGINE" not in os.environ:
        use_upstreams_own_layers()
    sys.path.append(str(Path(__file__).parents[3] / "examples"))
    import megatron_gpt

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    losses = [megatron_gpt.train(megatron_gpt.arguments(words.split())) for words in sys.argv[1:]]
    if torch.distributed.get_rank() == 0:
        print(json.dumps(losses))
    torch.distributed.destroy_process_group()
