"""`warptape demo`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from warptape.commands.options import FEATURE_OPTIONS, OUTPUT_OPTIONS, with_settings

if TYPE_CHECKING:
    from warptape.settings import Settings


@with_settings(*FEATURE_OPTIONS, *OUTPUT_OPTIONS, fallback="demo")
def demo(
    settings: "Settings",
    seconds: Annotated[
        float, typer.Option(min=0, metavar="S", help="How long to run; 0: until stopped.")
    ] = 20,
    symbols: Annotated[int, typer.Option(metavar="N", help="Symbols in the simulated market.")] = 20,
    rate: Annotated[float, typer.Option(metavar="N", help="Its events a second.")] = 5000,
    market: Annotated[
        Literal["stocks", "crypto"] | None,
        typer.Option(help="Only crypto has book depth. [default: that of the configured feed]"),
    ] = None,
) -> None:
    """Run the whole service on a simulated market, with no key, broker or GPU, and print a summary."""
    from warptape.tools.demo import demonstrate

    demonstrate(settings, seconds, symbols, rate, market)
