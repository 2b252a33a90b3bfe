"""The `warptape` command. Each subcommand is a function in `commands`, and imports what it needs late."""

import logging
import sys
from typing import Annotated

import typer

from warptape.commands.features import features
from warptape.commands.fetch import fetch
from warptape.commands.live import demo, doctor, run, tail
from warptape.commands.options import Command
from warptape.commands.replay import inspect, profile, replay
from warptape.commands.research import backtest, batch, dataset, promote, sweep
from warptape.commands.simulation import simulate, soak
from warptape.kernels.errors import WarptapeError
from warptape.logs import start_logging
from warptape.stopping import heed_interrupts

log = logging.getLogger(__name__)

COMMANDS: list[Command] = [demo, run, replay, inspect, simulate, soak, tail, fetch, profile, doctor, features]
COMMANDS += [dataset, batch, sweep, backtest, promote]
_ON_FILES = {command.__name__ for command in (replay, profile, dataset, batch, sweep, backtest)}

cli = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in COMMANDS:
    cli.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"warptape {version('warptape')}")
        raise typer.Exit


@cli.callback()
def _warptape(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Turn market ticks into features and model scores, live or from files. Try `warptape demo`."""


def main() -> None:
    """Run the command line. Faults in the user's input or surroundings end in one message."""
    start_logging()
    if sys.argv[1:2] and sys.argv[1] in _ON_FILES:
        heed_interrupts()
    try:
        cli(prog_name="warptape")
    except (WarptapeError, OSError) as error:
        log.error("%s", error)
        sys.exit(1)
