"""`warptape soak`."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from warptape.commands import simulate as shared

log = logging.getLogger(__name__)


def soak(
    paths: shared.Recordings = None,
    kafka: Annotated[str | None, Option(metavar="HOST:PORT", help="The broker that rows go through.")] = None,
    config: Annotated[
        str | None, Option("-c", "--config", metavar="FILE", help="The service's configuration.")
    ] = None,
    row_format: Annotated[
        Literal["json", "arrow"] | None, Option("--format", help="The form of messages.")
    ] = None,
    device: Annotated[
        Literal["auto", "cpu", "gpu"] | None, Option(help="Where features are computed.")
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")] = Path("soak-results"),
    seconds: Annotated[float, Option(metavar="S", help="How long events are sent for.")] = 900,
    p99: Annotated[str | None, Option(metavar="TIME", help="Fail if p99 is over this, such as 50ms.")] = None,
    clear: Annotated[str, Option(metavar="TIME", help="Fail if a burst's backlog lasts longer.")] = "10s",
    stall: Annotated[str, Option(metavar="TIME", help="Freeze the service once for this long.")] = "0s",
    market: Annotated[Literal["stocks", "crypto"], Option(help="The market to subscribe to.")] = "stocks",
    speed: Annotated[float, Option(metavar="FACTOR", help="The pace of recordings.")] = 1,
    symbols: shared.Symbols = 8000,
    rate: shared.Rate = 50_000,
    burst: shared.Burst = 350_000,
    burst_seconds: shared.BurstSeconds = 1,
    burst_every: shared.BurstEvery = 60,
    events_per_frame: shared.EventsPerFrame = 7,
    busiest_share: shared.BusiestShare = 0.04,
    trade_share: shared.TradeShare = 0.2,
    seed: shared.Seed = 0,
    fault: shared.FaultTexts = None,
) -> None:
    """Put the real service under load, read its rows back from Kafka, and report latency, loss and memory."""
    import uvloop

    from warptape.connectors.simulated_market.market import SimulatedMarket
    from warptape.connectors.simulated_market.schedule import Schedule
    from warptape.kernels.features.spec import duration_ns
    from warptape.tools.simulator.faults import read_faults
    from warptape.tools.soak.page import summary_of
    from warptape.tools.soak.plan import Recordings, SoakPlan
    from warptape.tools.soak.run import run_soak

    source: SimulatedMarket | Recordings
    if paths:
        source = Recordings(tuple(paths), speed)
    else:
        schedule = Schedule(rate, burst, burst_seconds, burst_every, events_per_frame)
        source = SimulatedMarket(
            symbols,
            seed,
            market=market,
            schedule=schedule,
            busiest_share=busiest_share,
            trade_share=trade_share,
        )
    plan = SoakPlan(
        source,
        market,
        seconds,
        read_faults(fault or [], seed),
        stall_s=duration_ns(stall) / 1e9,
        p99_ms_max=duration_ns(p99) / 1e6 if p99 else None,
        clear_s_max=duration_ns(clear) / 1e9,
    )
    flags = {"config": config, "kafka": kafka, "format": row_format, "device": device}
    results = uvloop.run(run_soak(plan, flags, out))

    for name, text in summary_of(results).items():
        typer.echo(f"{name:<18}{text}")
    for failure in results["failures"]:
        log.error("%s", failure)
    log.info("the soak %s: see %s", "passed" if results["passed"] else "failed", out / "soak.html")
    raise typer.Exit(0 if results["passed"] else 1)
