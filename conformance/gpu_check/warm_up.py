"""Compiles every kernel for one device, so that the steps which follow find them in the cache."""

import click

from conformance.bench import compiled
from conformance.devices import parse_device
from fastimpl import runtime


@click.command()
@click.argument("device_name", metavar="DEVICE")
def main(device_name: str) -> None:
    device = parse_device(device_name)
    device.activate()
    binaries = compiled.compile_all([runtime.target(device.torch_device).arch])
    click.echo(f"{len(binaries)} kernels compiled")


if __name__ == "__main__":
    main()
