"""`warptape doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from warptape.commands.options import FEATURE_OPTIONS, FEED_OPTIONS, OUTPUT_OPTIONS, with_settings

if TYPE_CHECKING:
    from warptape.settings import Settings


@with_settings(*FEATURE_OPTIONS, *OUTPUT_OPTIONS, *FEED_OPTIONS)
def doctor(
    settings: "Settings",
    connect: Annotated[
        bool,
        typer.Option(
            "--connect",
            help="Open the vendor's socket too. This evicts a service that is using the same key.",
        ),
    ] = False,
) -> None:
    """Check the configuration, driver, key, feed, broker and folders, and say how to mend each."""
    from warptape.tools.doctor import FAIL, examine

    has_failed = False
    for subject, finding in examine(settings, connect):
        typer.echo(
            f"{finding.verdict:<6}{subject:<15}"
            + "\n".join(filter(None, finding[1:])).replace("\n", "\n" + " " * 21)
        )
        has_failed |= finding.verdict == FAIL
    raise typer.Exit(int(has_failed))
