"""Trains the Megatron example in shadow mode once for each argument, and prints each rank's verdicts as JSON.

An argument is the example's options, and after " ! " the name of a layer that gets a fault.
"""

import json
import os
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

import conformance


def plant_fault(layer):
    """Only the last microbatch's weight gradient counts. Megatron's own layers are 2% too large."""
    forward = layer.forward

    def overwriting(*args, **kwargs):
        layer.is_first_microbatch = True
        return forward(*args, **kwargs)

    def too_large(*args, **kwargs):
        output, bias = forward(*args, **kwargs)
        return output + 0.02 * output.detach(), bias

    layer.forward = overwriting if hasattr(layer, "is_first_microbatch") else too_large


def shadowed_training(words, victims):
    build, reports = megatron_gpt.build, []

    def build_shadowed(arguments):
        model = build(arguments)
        for name in victims:
            plant_fault(model.module.get_submodule(name))
        reports.append(block.enter_context(conformance.shadow(model.module, out=None)))
        return model

    with ExitStack() as block, mock.patch.object(megatron_gpt, "build", build_shadowed):
        megatron_gpt.train(megatron_gpt.arguments(words.split()))
    (report,) = reports
    print(report, file=sys.stderr)
    return {
        "ok": report.ok,
        "verdicts": {name: layer.verdict for name, layer in report.layers.items()},
        "left out": {name: layer.not_judged for name, layer in report.layers.items() if layer.not_judged},
        "skipped": sorted(set(report.skipped.values())),
    }


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3] / "examples"))
    import megatron_gpt

    warnings.filterwarnings("ignore", "shadow mode")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    found = []
    for argument in sys.argv[2:]:
        words, *victims = argument.split(" ! ")
        found.append(shadowed_training(words, victims))
    Path(sys.argv[1], f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()
