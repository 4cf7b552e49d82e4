"""`conformance replay`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from conformance.cli.terminal import say
from conformance.devices import choose_devices, parse_device
from conformance.errors import UsageError
from conformance.runner import flags

if TYPE_CHECKING:
    from conformance.live.observation import Observation


@click.command("replay")
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("subject", required=False)
@flags.comma_list("--devices", "Where SUBJECT runs, as for `run`. Default: the first that it can run on.")
def command(file: Path, subject: str | None, devices: list[str]) -> None:
    """Check again a layer call that shadow mode saved. It needs no GPU.

    FILE is the .safetensors file that conformance.shadow() wrote when a layer of a model in training
    disagreed with the reference.

    Alone, this runs the reference on the saved inputs and judges the saved results. With SUBJECT, it also
    makes the same call on that subject. The exit status is 1 if the results diverge: SUBJECT's if there is
    one, and else the saved ones.
    """
    from conformance.live import capture

    if devices and subject is None:
        raise UsageError("--devices says where SUBJECT runs, so name a subject")
    observation = capture.load(file)
    diverges = _judge_saved(observation, file)
    if subject is None:
        say("\nTo make the same call again, name a subject: conformance replay FILE SUBJECT")
    else:
        diverges = _judge_subject(observation, subject, devices)
    raise SystemExit(int(diverges))


def _judge_saved(observation: "Observation", file: Path) -> bool:
    from conformance.live.judge import judge
    from conformance.live.observation import UnsupportedLayer
    from conformance.live.shadow_report import Divergence

    context = observation.context
    shape = next((list(observation.given[name].shape) for name in context.spec.inputs), "none")
    say(f"Saved: {context.source} on {context.device}, {context.dtype}, input {shape}")
    try:
        findings = judge(observation).findings
    except (
        UnsupportedLayer,
        ValueError,
    ) as reason:  # the reference refuses what no layer could have been given
        raise UsageError(f"cannot judge {file}: {reason}") from reason
    divergence = Divergence(context.layer, context.step, context.phase, findings)
    say(str(divergence) if findings else "The saved results are within rounding of the reference.")
    return bool(findings)


def _judge_subject(observation: "Observation", name: str, names: list[str]) -> bool:
    from conformance import subjects
    from conformance.engine.signals import Raised, Unsupported
    from conformance.live.replay import run_again

    subject = subjects.load(name)
    devices = choose_devices(subject, [parse_device(word) for word in names])
    diverges = False
    for device in devices if names else devices[:1]:
        say(f"\nAgain: {name} on {device.name}{' (simulated)' * device.simulated}")
        try:
            (layer,) = run_again(observation, subject, device).layers.values()
        except Unsupported as error:
            raise UsageError(f"{name} cannot make this call: {error}") from error
        except Raised as error:
            say(f"It raised {error}")
            diverges = True
            continue
        if layer.verdict == "not judged":
            raise UsageError(f"the call on {name} was {layer}")
        if layer.divergence:
            layer.divergence.step = observation.context.step
        say(str(layer.divergence or layer))
        diverges |= layer.divergence is not None
    return diverges
