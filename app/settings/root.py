"""The whole configuration."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field, PrivateAttr

from warptape.connectors.feed.cores import usable_cores
from warptape.connectors.feed.settings import FeedSettings
from warptape.connectors.files.layouts import Layout
from warptape.connectors.symbols import canonical_symbol
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.calendar import usual_hours_s
from warptape.kernels.features.intervals import FROM_1970, FROM_OPEN, IN_DAYS, IN_MONTHS, counting_of
from warptape.kernels.features.spec import DAY_NS, HOUR_NS, FeatureSet, OutputSpec
from warptape.kernels.records import SECOND_NS
from warptape.logs import LogFormat, LogLevel
from warptape.research.strategy import Strategy
from warptape.settings.feed import FeedSection
from warptape.settings.feeds import FeedName, by_name
from warptape.settings.kafka import KafkaSection
from warptape.settings.outputs import (
    MAIN_OUTPUT,
    SHARED_KEYS,
    STDOUT,
    OutputName,
    OutputSection,
    Topic,
    with_output_name,
)
from warptape.settings.period import Time, read_period
from warptape.settings.state import StateSection
from warptape.settings.values import DurationNs, FilePath, Names, Section, host_and_port
from warptape.stream.instruments import INSTRUMENTS_MAX
from warptape.stream.period import Period

HTTP_OFF = "off"
_USUAL_THREADS_MAX = 32
FILE_KEYS = ("symbol", "timezone", "columns", "layout", "layouts")


def _check_http(address: str) -> str:
    if address != HTTP_OFF:
        host_and_port(address)
    return address


def _check_groups(groups: dict[str, Names]) -> dict[str, Names]:
    groups = {name: tuple(map(canonical_symbol, symbols)) for name, symbols in groups.items()}
    homes: dict[str, str] = {}
    for name, symbols in groups.items():
        for symbol in symbols:
            if homes.setdefault(symbol, name) != name:
                raise ValueError(f"{symbol} is in both {homes[symbol]} and {name}")
    return groups


class LimitsSection(Section):
    instruments: int = Field(default=INSTRUMENTS_MAX, ge=1, le=10_000_000)
    book_levels: int = Field(default=FeatureSet.book_levels_max, ge=1, le=1 << 24)
    window_memory: ByteSize = Field(default=ByteSize(FeatureSet.window_bytes_max), ge=1 << 10, le=1 << 33)
    gpu_memory_share: float = Field(default=0.8, gt=0, le=1)


class HealthSection(Section):
    lag_max: DurationNs = 5 * SECOND_NS
    unacknowledged_max: DurationNs = 5 * SECOND_NS
    stuck_max: DurationNs = 60 * SECOND_NS


class ScaleSection(Section):
    topic: Topic = "warptape-events"
    group_timeout: DurationNs = Field(default=10 * SECOND_NS, ge=SECOND_NS, le=3600 * SECOND_NS)


class Settings(OutputSection):
    """Made by `load_settings`. The keys of an output, at the top, describe the main output."""

    version: Literal[1] = 1
    functions: dict[str, str] = Field(default_factory=dict)
    groups: dict[str, Annotated[dict[str, Names], AfterValidator(_check_groups)]] = Field(
        default_factory=dict
    )
    outputs: dict[OutputName, OutputSection] = Field(default_factory=dict)
    labels: dict[str, str] = Field(default_factory=dict)
    label_end: bool = False
    strategy: Strategy = Field(default_factory=Strategy)
    grace: DurationNs = FeatureSet.grace_ns
    calendar: str = FeatureSet.calendar
    bar_origin: Literal["epoch", "open"] = FeatureSet.bar_origin

    device: Literal["auto", "cpu", "gpu"] = "auto"
    max_batch: int = Field(default=16384, ge=1, le=1 << 20)
    threads: int | None = Field(default=None, ge=1, le=256)
    memory: Literal["auto", "pinned", "unified", "plain"] = "auto"
    limits: LimitsSection = Field(default_factory=LimitsSection)

    feed: FeedSection = Field(default_factory=FeedSection)
    feeds: dict[FeedName, FeedSection] = Field(default_factory=dict)
    state: StateSection = Field(default_factory=StateSection)
    role: Literal["all", "ingest", "worker"] = "all"
    scale: ScaleSection = Field(default_factory=ScaleSection)
    symbol: str | None = None
    timezone: str | None = None
    start: Time | None = None
    end: Time | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    layout: str | None = None
    layouts: dict[str, Layout] = Field(default_factory=dict)

    kafka: KafkaSection = Field(default_factory=KafkaSection)
    report: FilePath | None = None
    http: Annotated[str, AfterValidator(_check_http)] | None = None
    http_hosts: Names = ()
    health: HealthSection = Field(default_factory=HealthSection)
    log_format: LogFormat = "text"
    log_level: LogLevel = "info"

    _fallback: str | None = PrivateAttr(None)
    _load: Callable[[], "Settings"] | None = PrivateAttr(None)

    @property
    def fallback(self) -> str | None:
        """The shipped configuration that gave the features, if the user named none."""
        return self._fallback

    def reread(self) -> "Settings":
        """A command's settings as its file now gives them, under the same flags and variables."""
        return self._load() if self._load else self

    @property
    def prints_rows(self) -> bool:
        return any(output.out == STDOUT for output in self.all_outputs().values())

    @property
    def recording_threads(self) -> int:
        """A recording takes all the cores that the process may use, where a live run takes one."""
        return self.threads or min(max(int(usable_cores()), 1), _USUAL_THREADS_MAX)

    def period(self) -> Period:
        return read_period(self.start, self.end, self.timezone)

    def all_feeds(self) -> dict[str, FeedSection]:
        return by_name(self.feed, self.feeds)

    def connections(self) -> dict[str, FeedSettings]:
        """Every feed by name, with its key."""
        bars = self.warm_up_bars() if self.all_outputs() else (self.bar_ns, 1)
        return {name: feed.connection(*bars) for name, feed in self.all_feeds().items()}

    def all_outputs(self) -> dict[str, OutputSection]:
        """Every output by name, the main one first, with what it takes from the top filled in."""
        main = OutputSection.model_construct(
            **{key: getattr(self, key) for key in OutputSection.model_fields}
        )
        outputs = {MAIN_OUTPUT: main} if self.features or self.models else {}
        is_alone = len(outputs) + len(self.outputs) == 1
        for name, output in self.outputs.items():
            defaults = {key: getattr(self, key) for key in SHARED_KEYS}
            if "topic" not in self.model_fields_set:
                defaults["topic"] = f"warptape.{name}"
            elif not is_alone:
                defaults["topic"] = f"{self.topic}.{name}"
            if not is_alone:
                defaults["out"] = with_output_name(self.out, name)
            missing = SHARED_KEYS - output.model_fields_set
            outputs[name] = output.model_copy(update={key: defaults[key] for key in missing})
        return outputs

    def warm_up_bars(self) -> tuple[int, int]:
        """The length of the vendor's bars that ours are joined from, and how many one of ours takes."""
        features = self.feature_set_of()
        units_ns = {FROM_1970: 0, IN_DAYS: DAY_NS}
        if self.bar_origin == "open":
            units_ns[FROM_OPEN] = math.gcd(HOUR_NS, usual_hours_s(self.calendar)[0] * SECOND_NS)
        parts_ns = {}
        for length_ns in (output.bar_ns for output in self.all_outputs().values()):
            counting = counting_of(length_ns, features)
            parts_ns[length_ns] = DAY_NS if counting == IN_MONTHS else math.gcd(length_ns, units_ns[counting])
        return math.gcd(*parts_ns.values()), max(
            -(-length_ns // part_ns) for length_ns, part_ns in parts_ns.items()
        )

    def feature_set(self) -> FeatureSet:
        """What the engine compiles. This reads the models' files."""
        if self.labels:
            raise WarptapeError(
                "[labels] look ahead, so they cannot run live: they are for `warptape dataset`"
            )
        if self.strategy.model_fields_set:
            raise WarptapeError(
                "[strategy] is for research: `warptape promote` makes a live configuration of it"
            )
        return self.feature_set_of(*(output.spec(name) for name, output in self.all_outputs().items()))

    def feature_set_of(self, *outputs: OutputSpec) -> FeatureSet:
        return FeatureSet(
            outputs,
            self.functions,
            self.grace,
            self.calendar,
            self.limits.book_levels,
            self.bar_origin,
            int(self.limits.window_memory),
            self.groups,
        )
