"""The `gemmtune` command: finds subcommands, and turns errors into one line and a status."""

import importlib
import logging
import os
import sys
from pathlib import Path

import click

from gemmtune import __version__
from gemmtune.tuner import gpu
from gemmtune.tuner.errors import GemmtuneError, printable

EXIT_FINDINGS = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130

_COMMANDS = Path(__file__).parent / "commands"
# A module has the `command` of its own name. These commands are functions in another's module.
_HOMES = {"retract": "uploads", "restore": "uploads", "explain": "space", "dump": "import_"}


class _LazyGroup(click.Group):
    """Imports only the command that runs: GPU nodes often have no web or database stack."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*(path.stem.rstrip("_") for path in _COMMANDS.glob("[a-z]*.py")), *_HOMES])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        home = "import_" if cmd_name == "import" else _HOMES.get(cmd_name, cmd_name)
        module = importlib.import_module(f".commands.{home}", __package__)
        command: click.Command = getattr(module, cmd_name if cmd_name in _HOMES else "command")
        # In the list of commands, click would cut the first sentence to fit one line.
        command.short_help = command.get_short_help_str(limit=200)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gemmtune")
def cli() -> None:
    """Find, check and serve the fastest configs of Triton kernels.

    Start with `run` for any program, `tune` for an engine's tables or for matrix products, and
    `lint` to check configs with no GPU.
    """


def main() -> None:
    gpu.is_command = True
    logging.basicConfig(format="gemmtune: %(message)s")
    try:
        try:
            status = cli.main(prog_name="gemmtune", standalone_mode=False)
        finally:
            sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = EXIT_BAD_INPUT
    except (click.ClickException, GemmtuneError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"gemmtune: {printable(' '.join(message.split()))}", err=True)
        status = EXIT_BAD_INPUT
    except click.Abort:
        status = EXIT_INTERRUPTED
    except BrokenPipeError:
        _abandon_stdout()  # the reader has left, as `head` does
        status = 0
    except OSError as error:
        _abandon_stdout()
        cause = error if error.filename else f"cannot write the output: {error.strerror or error}"
        click.echo(f"gemmtune: {printable(cause)}", err=True)
        status = EXIT_BAD_INPUT
    sys.exit(status)


def _abandon_stdout() -> None:
    """Keeps the flush at exit from failing again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
