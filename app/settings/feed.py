"""`[feed]`: where live events come from."""

import os
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from warptape.connectors.live.feed import Dialect, FeedSettings
from warptape.kernels.records import SECOND_NS
from warptape.settings.values import DurationNs, Names, PositiveDurationNs, Section

_DURATIONS = {"delay", "idle", "handshake", "backfill", "warm_up"}


def _key_from_environment() -> SecretStr | None:
    key = os.environ.get("POLYGON_API_KEY", "").strip() or os.environ.get("MASSIVE_API_KEY", "").strip()
    return SecretStr(key) if key else None


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    _ = (parts.hostname or "").encode("idna"), parts.port  # each raises ValueError if malformed
    return url


WARM_UP_BARS_MAX = 50_000


class FeedSection(Section):
    url: Annotated[str, AfterValidator(_check_url)] = "wss://socket.polygon.io/stocks"
    subscribe: Names = ()
    api_key: SecretStr | None = Field(default_factory=_key_from_environment)
    dialect: Dialect | None = None
    rest_url: Annotated[str, AfterValidator(_check_url)] | None = None
    delay: DurationNs | None = None
    idle: PositiveDurationNs | None = None
    handshake: PositiveDurationNs | None = None
    backfill: DurationNs | None = None
    warm_up: PositiveDurationNs | None = None
    warm_up_bars: int = Field(default=FeedSettings.warm_up_bars, ge=0, le=WARM_UP_BARS_MAX)
    warm_up_symbols: Names = ()

    def connection(self, bar_ns: int, parts: int = 1) -> FeedSettings:
        """`FeedSettings` holds the defaults, and what each key means.

        Warm-up bars have the given length, and `parts` of them make one of the run's own.
        """
        durations = self.model_dump(include=_DURATIONS, exclude_none=True)
        return FeedSettings(
            **self.model_dump(exclude={"api_key", "warm_up_bars", *_DURATIONS}),
            **{f"{name}_s": length_ns / SECOND_NS for name, length_ns in durations.items()},
            api_key=self.api_key.get_secret_value() if self.api_key else None,
            warm_up_bar_ns=bar_ns,
            warm_up_bars=min(self.warm_up_bars * parts, WARM_UP_BARS_MAX),
        )
