"""Runs the sample on a device, and compares its bits with the simulator's."""

import sys
from collections.abc import Sequence

import click
import torch
from torch import Tensor

from conformance.devices import Device, parse_device
from conformance.gpu_check import sample
from fastimpl import runtime

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# The generations whose tensor cores the simulator models.
_MODELS = {"sm_80": "sm_80", "sm_86": "sm_80", "sm_87": "sm_80", "sm_89": "sm_80", "sm_90a": "sm_90a"}
_APPROXIMATE_ULPS = 16  # of fp32, at the size of the largest result


@click.command()
@click.argument("device_name", metavar="DEVICE")
@click.option("--launch-only", is_flag=True, help="Compare nothing: for a run under compute-sanitizer.")
@click.option("-k", "keyword", default="", help="Only the items whose name contains this.")
def main(device_name: str, launch_only: bool, keyword: str) -> None:
    device = parse_device(device_name)
    device.activate()
    arch = runtime.target(device.torch_device).arch
    simulator, different = parse_device(f"sim:{_MODELS.get(arch, 'sm_80')}"), 0
    chosen = [item for item in sample.items() if keyword in item.name]
    for item in chosen:
        click.echo(f"{item.name}: ", nl=False)  # before the launch, so that a crash shows where it was
        results = run(item, device)
        if launch_only:
            click.echo("ran")
        elif item.tensor_cores and arch not in _MODELS:
            click.echo(f"not compared: the simulator does not model the tensor cores of {arch}")
        elif problem := difference(results, run(item, simulator), item.approximate):
            click.echo(f"DIFFERENT: {problem}")
            different += 1
        else:
            click.echo("as close as approximate instructions allow" if item.approximate else "the same bits")
    click.echo(
        f"{len(chosen)} items ran on {device.name}"
        + ("" if launch_only else f"; {different} differ from {simulator.name}")
    )
    sys.exit(1 if different or not chosen else 0)


def run(item: sample.Item, device: Device) -> list[Tensor]:
    device.activate()
    with sample.few_sms():
        results = item.run(torch.device(device.torch_device))
    return [result.cpu() for result in results if result is not None]


def difference(results: Sequence[Tensor], simulated: Sequence[Tensor], approximate: bool) -> str | None:
    for index, (actual, expected) in enumerate(zip(results, simulated, strict=True)):
        if approximate:
            size = expected.double().abs()
            slack = (
                torch.finfo(actual.dtype).eps * size
                + _APPROXIMATE_ULPS * torch.finfo(torch.float32).eps * size.max()
            )
            wrong = ~((actual.double() - expected.double()).abs() <= slack + torch.finfo(actual.dtype).tiny)
        else:
            integers = _INTEGERS[actual.element_size()]
            wrong = actual.view(integers) != expected.view(integers)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            return (
                f"result {index}, in {int(wrong.sum())} of {wrong.numel()} elements; at {list(at)} it is "
                f"{actual[at].item()!r}, and in the simulator {expected[at].item()!r}"
            )
    return None


if __name__ == "__main__":
    main()
