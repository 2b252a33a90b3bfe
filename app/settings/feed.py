"""`[feed]`: where live events come from."""

import os

from pydantic import Field, SecretStr

from warptape.settings.values import Names, Section


def _key_from_environment() -> SecretStr | None:
    key = os.environ.get("POLYGON_API_KEY", "").strip() or os.environ.get("MASSIVE_API_KEY", "").strip()
    return SecretStr(key) if key else None


class FeedSection(Section):
    url: str = "wss://socket.polygon.io/stocks"
    subscribe: Names = ()
    api_key: SecretStr | None = Field(default_factory=_key_from_environment)
