"""The `conformance` command. A command's module is imported only when that command is asked for."""

import gc
import importlib
import io
import os
import sys
import traceback
from typing import Any

import click

from conformance.errors import UsageError, shadowing_hint
from conformance.versions import VERSION
from conformance.virtual_gpu import settings

# name: (the module that defines the click command `command`, its line in --help)
# A command raises UsageError for status 2, and SystemExit for any other status but 0.
COMMANDS = {
    "run": ("conformance.cli.run", "Check a subject against the contract."),
    "simulate": (
        "conformance.cli.simulate",
        "Run a GPU program unchanged, with its kernels in the simulator.",
    ),
    "list": ("conformance.cli.listing", "List a level's cases, the clauses, or the options of a case."),
    "report": ("conformance.cli.report", "Summarise a run, or merge several, and write the report."),
    "diff": ("conformance.cli.diff", "Say what changed between two runs."),
    "compare": (
        "conformance.cli.compare",
        "Compare the gradients of one step under two layouts or versions.",
    ),
    "explain": ("conformance.cli.explain", "Shrink a failing case, and say where and how it goes wrong."),
    "replay": ("conformance.cli.replay", "Judge a divergence that shadow mode saved."),
    "expect": ("conformance.cli.expect", "Write a first expectations file from a run."),
    "bench": ("conformance.cli.bench", "Measure fastimpl: timings on a GPU, and counts without one."),
    "faults": ("conformance.cli.faults", "Plant known faults, and say which clause catches each."),
    "doctor": ("conformance.cli.doctor", "Say what this machine can run, and what is missing."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(COMMANDS[cmd_name][0]).command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a subject's text may not fit the locale
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            message = error.format_message()
        except UsageError as error:
            message = str(error)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise  # click's own business; it ends quietly when a pager has closed
        except OSError as error:
            message = str(error)
        except Exception as error:  # Python's own status would be 1, which blames the subject
            if hint := shadowing_hint():
                message = f"{type(error).__name__}: {error}{hint}"
            else:
                traceback.print_exc()
                message = "internal error"
        line = " ".join("".join(c if c.isprintable() else " " for c in message).split())
        click.echo(f"conformance: {line}", err=True)
        sys.exit(2)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(VERSION)
def main() -> None:
    """The executable contract for fused training layers.

    Exit status: 0 conforms; 1 does not, or nothing was checked, or a planned case has no record; 2 the
    command could not run.
    """
    gc.set_threshold(10_000)  # importing torch makes many objects, and no garbage
    name = click.get_current_context().invoked_subcommand
    if name in ("run", "bench", "faults") and os.environ.get(settings.VARIABLE):
        raise UsageError(f"`{name}` would take the pretend GPU for a real one; run it without `simulate`")
