"""Options that several commands share, declared once. Each sets a key of `Settings`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import typer

from warptape.kernels.errors import WarptapeError
from warptape.logs import LogFormat, LogLevel, start_logging

Command = Callable[..., None]


def option(name: str, kind: Any, metavar: str | None, text: str, *spellings: str) -> inspect.Parameter:
    """A flag that is None unless it is given, so that variables and the file show through."""
    described = Annotated[kind | None, typer.Option(*spellings, metavar=metavar, help=text)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=described)


CONFIG_OPTIONS = (
    option("config", str, "FILE", "A TOML file, or a shipped one: stocks, crypto, demo.", "-c", "--config"),
    option("log_format", LogFormat, None, "How messages are written to stderr. [default: text]"),
    option("log_level", LogLevel, None, "The least severe message to show. [default: info]"),
)
FEATURE_OPTIONS = (
    option(
        "features",
        list[str],
        "NAME=EXPR",
        "A feature; repeatable. Replaces the configured features and model.",
        "-f",
        "--feature",
    ),
    # Not `Trigger` itself, whose module would make --help load NumPy.
    option("on", Literal["event", "trade", "quote", "book", "bar"], None, "When a row is emitted."),
    option("when", str, "EXPR", "Keep only the rows in which this is true."),
    option("bar", str, "LENGTH", "A bar: 1s, 5m, 1d, 1w, 1mo, '500 trades' or '5e6 dollars'. [default: 1m]"),
    option("empty_bars", bool, None, "Give intervals without a trade a flat bar.", "--empty-bars"),
    option("bar_origin", Literal["epoch", "open"], None, "Where hours are counted from. [default: epoch]"),
    option("conflate", str, "LENGTH", "Keep only each symbol's last row in each such interval."),
    option("model", str, "FILE", "A trained model, whose output is the column `score`.", "--model"),
    option("model_inputs", str, "A,B", "The features that the model reads, in order, unless its file says."),
    option(
        "model_window", int, "N", "How many of an instrument's latest rows it reads, unless its file says."
    ),
    option("device", Literal["auto", "cpu", "gpu"], None, "Where features are computed. [default: auto]"),
    option("max_batch", int, "N", "The most events in one batch. [default: 16384; up to 65536 for files]"),
    option("threads", int, "N", "How many share the work. [default: all cores for recordings; 1 live]"),
)
FORMAT_OPTION = option(
    "format", Literal["json", "arrow", "avro"], None, "The form of Kafka messages. [default: json]"
)
OUTPUT_OPTIONS = (
    option(
        "out",
        str,
        "PATH",
        "A .parquet, .csv or .jsonl file, - for JSON lines on stdout, shm://NAME for shared memory, or none.",
    ),
    option("kafka", str, "HOST:PORT", "Publish rows to this broker."),
    option("topic", str, "NAME", "The Kafka topic. [default: warptape.features]"),
    FORMAT_OPTION,
    option("report", str, "FILE.json", "Write counts and latencies here at the end."),
    option("http", str, "HOST:PORT|off", "Serve the page, health and metrics. [default: 127.0.0.1:8750]"),
)
FEED_OPTIONS = (
    option("plan", str, "NAME", "Your Polygon plan: starter, developer, advanced or business."),
    option("url", list[str], "ws://HOST:PORT/stocks", "A feed. [default: Polygon's stocks, by the plan]"),
    option("subscribe", list[str], "'T.*,Q.AAPL'", "Each feed's channels and symbols. [default: the plan's]"),
    option("state", str, "DIR", "The folder for the journal and checkpoints."),
)
FILE_OPTIONS = (
    option("symbol", str, "NAME", "The symbol of files that name none. [default: the file's name]"),
    option("timezone", str, "ZONE", "The zone of times that state none, such as America/New_York."),
    option("layout", str, "NAME", "The layout of all the tables. [default: recognised for each]"),
)
PERIOD_OPTIONS = (
    option("start", str, "TIME", "Give rows from this date or time on. Earlier events warm the features."),
    option("end", str, "TIME", "Stop just before this one. Both are in --timezone, or else in UTC."),
)


def with_settings(*options: inspect.Parameter, fallback: str = "stocks") -> Callable[[Command], Command]:
    """Give a command these options and `CONFIG_OPTIONS`, and call it with `Settings` first.

    `fallback` is the shipped configuration that applies when the user names no features.
    """
    return with_options((*CONFIG_OPTIONS, *options), functools.partial(_read_settings, fallback=fallback))


def with_options(
    shared: Sequence[inspect.Parameter], read: Callable[..., Any]
) -> Callable[[Command], Command]:
    """Give a command these options after its own, and call it first with what `read` makes of them."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**arguments: Any) -> None:
            command(read(**{each.name: arguments.pop(each.name) for each in shared}), **arguments)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [*own, *shared]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate


def _read_settings(features: list[str] | None = None, **flags: Any) -> Any:
    from warptape.settings import load_settings
    from warptape.settings.feeds import flags_of_feeds

    start_logging(flags["log_format"] or "text")
    flags |= flags_of_feeds(flags.get("url") or [], flags.get("subscribe") or [])
    settings = load_settings(features=_features_by_name(features or []) or None, **flags)
    start_logging(settings.log_format, settings.log_level)
    return settings


def _features_by_name(definitions: list[str]) -> dict[str, str]:
    features: dict[str, str] = {}
    for definition in definitions:
        name, equals, expression = (part.strip() for part in definition.partition("="))
        if not (equals and name.isidentifier()) or expression.startswith("="):
            raise WarptapeError(f"-f {definition!r}: write NAME=EXPR, as in -f 'trend=ema(price, 20)'")
        if name in features:
            raise WarptapeError(f"-f: the feature {name!r} is given twice")
        features[name] = expression
    return features
