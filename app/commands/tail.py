"""`warptape tail`: print a topic's rows."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from warptape.commands.options import option, with_settings

if TYPE_CHECKING:
    from warptape.settings import Settings

_DEFAULT_ADDRESS = "127.0.0.1:9092"


@with_settings(
    option("kafka", str, "HOST:PORT", f"The broker. [default: {_DEFAULT_ADDRESS}]"),
    option("topic", str, "NAME", "The topic. [default: that of the configuration's first output]"),
)
def tail(
    settings: "Settings",
    symbols: Annotated[
        list[str] | None, typer.Option("--symbol", "--symbols", metavar="A,B", help="Only these symbols.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--columns", "--column", metavar="A,B", help="Only these, after symbol, venue and ts."),
    ] = None,
    from_beginning: Annotated[
        bool, typer.Option("--from-beginning", help="Start at the oldest row.")
    ] = False,
    last: Annotated[
        int, typer.Option(metavar="N", min=0, help="Start N messages back in each partition; 0: only new.")
    ] = 10,
    follow: Annotated[bool, typer.Option(help="Wait for new rows, or stop at the topic's end.")] = True,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", metavar="N", min=1, help="Stop after N rows.")
    ] = None,
) -> None:
    """Print rows from Kafka as JSON lines, from either format and without repeats."""
    import orjson

    from warptape.connectors.kafka import Consumer

    kafka = settings.kafka.model_copy(update={"address": settings.kafka.address or _DEFAULT_ADDRESS})
    topic = next(iter(settings.all_outputs().values())).topic
    left = limit or sys.maxsize
    with Consumer(
        kafka.connection(),
        topic,
        symbols=symbols,
        columns=columns,
        start="beginning" if from_beginning else last,
        follow=follow,
    ) as consumer:
        for rows in consumer.batches():
            sys.stdout.buffer.writelines(orjson.dumps(row) + b"\n" for row in rows[:left])
            sys.stdout.buffer.flush()
            if (left := left - len(rows)) <= 0:
                return
