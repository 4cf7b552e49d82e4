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

# Each has a module here that defines the click command `command`, and this line in --help.
# A command raises UsageError for status 2, and SystemExit for any other status but 0.
COMMANDS = {
    "run": "Check an implementation of the layers against the reference.",
    "explain": "Shrink a failing case, and say where and how it goes wrong.",
    "simulate": "Run a GPU program unchanged on the CPU, in the simulator.",
    "report": "Print a run's summary again, or merge several runs.",
    "diff": "Say what changed between two runs.",
    "expect": "Draft a file of known failures from a run.",
    "compare": "Compare one training step's gradients under two layouts.",
    "replay": "Check again a layer call that shadow mode saved.",
    "list": "List the cases, the features, the clauses or the options.",
    "doctor": "Say what this machine can run, and what is missing.",
    "bench": "Measure fastimpl: timings on a GPU, and counts without one.",
    "faults": "Test the suite itself: plant bugs, and see them caught.",
}
_MODULES = {"list": "listing"}  # where it is not the command's name


def _where_to_look(ctx: click.Context) -> str:
    if ctx.invoked_subcommand:
        return f"See `conformance {ctx.invoked_subcommand} --help`."
    return f"The commands are {', '.join(COMMANDS)}."


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"{__name__}.{_MODULES.get(cmd_name, cmd_name)}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a subject's text may not fit the locale
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            message = f"{error.format_message().removesuffix('.')}. {_where_to_look(ctx)}"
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
    """Check fused training layers, such as Transformer Engine's or your own, against a PyTorch reference.

    \b
    conformance run               check fastimpl, our CUDA kernels
    conformance run my_layers.py  check your own layers

    The implementation under test is the subject. A case is one layer with one set of options and inputs. A
    clause is one promise that the subject must keep, such as how it adds to main_grad. No GPU is needed.

    The exit status is 0 if all is well, 1 if something is wrong or nothing was checked, and 2 if the command
    could not run.
    """
    gc.set_threshold(10_000)  # importing torch makes many objects, and no garbage
    name = click.get_current_context().invoked_subcommand
    if name in ("run", "bench", "faults") and os.environ.get(settings.VARIABLE):
        raise UsageError(f"`{name}` would take the pretend GPU for a real one; run it without `simulate`")
